"""Each kind of leaf as bytes plus a recipe, and back. `codec` sends a type here by its class."""

import ctypes
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from sturdyloader.torch_private import tensors as torch_tensors
from sturdyloader.transport.arena import Arena, Bytes
from sturdyloader.transport.overlaps import Overlaps

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]

INLINE_LIMIT = 256
"""A leaf smaller than this is cheapest inside the pickle."""

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class _Stacked(NamedTuple):
    """A tensor in a slot, with all that is needed to use and to send it once more."""

    key: tuple[Any, ...]
    out: torch.Tensor
    size: int
    recipe: Recipe
    placement: tuple[pickle.PickleBuffer, tuple[int, int] | None]


def stack(tensors: Sequence[torch.Tensor], arena: Arena) -> torch.Tensor | None:
    """Stack ordinary tensors straight into `arena`. Return None for any other kind."""
    first = tensors[0]
    if type(first) is not torch.Tensor or not first.is_cpu or first.layout is not torch.strided:
        return None
    key = arena.used, len(tensors), first.dtype, first.shape  # a nested tensor raises here
    # Batches are mostly alike, so the slot's last batch has usually made this very tensor.
    place, layout = len(arena.stacked), arena.layout
    stacked = layout[place] if place < len(layout) else None
    if stacked is None or stacked.key != key or not arena.allocate_again(stacked.size):
        known = _NUMPY_TYPES.get(first.dtype)
        if known is None or not (size := first.nbytes * len(tensors)):
            return None
        span, offset = arena.allocate(size)
        shape, buffer = (len(tensors), *first.shape), _pickle_buffer(span)
        out = torch.from_numpy(np.ndarray(shape, known, span))
        recipe = _rebuild_dense, (buffer, known.char, shape)
        stacked = _Stacked(
            key, out, size, recipe, (buffer, None if offset is None else (offset, size))
        )
        layout[place:] = [] if offset is None else [stacked]
    arena.stacked[id(stacked.out)] = stacked
    return torch.stack(tensors, out=stacked.out)  # type: ignore[arg-type]


class LeafWriter:
    """Writes the visible elements of each leaf into an arena."""

    def __init__(self, arena: Arena, overlaps: Overlaps | None = None) -> None:
        self._arena, self._overlaps = arena, overlaps
        self.written: list[torch.Tensor] = []
        self._placements: dict[int, tuple[pickle.PickleBuffer, tuple[int, int] | None]] = {}
        self.spans: list[tuple[int, int]] = []

    def is_inline(self, buffer: pickle.PickleBuffer) -> bool:
        """pickle's `buffer_callback`. It records each buffer that lies in the slot."""
        found = self._placements.pop(id(buffer), None)
        if found is None or found[1] is None:
            return True
        self.spans.append(found[1])
        return False

    def tensor(self, tensor: torch.Tensor) -> Any:
        if stacked := self._arena.stacked.get(id(tensor)):
            self._placements[id(stacked.placement[0])] = stacked.placement
            return stacked.recipe
        if type(tensor) is torch.Tensor and not tensor.__dict__:
            if not tensor.is_cpu and not tensor.is_meta:
                # By way of main memory: torch's handles to a device's memory die with the worker.
                return _on_device, (tensor.detach().cpu(), tensor.device, tensor.requires_grad)
            if tensor.layout in _SPARSE:
                return self._sparse(tensor)
            if tensor.is_mkldnn:
                return _as_mkldnn, (tensor.to_dense(),)
            if tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested):
                return self._strided(tensor)
        return torch_tensors.reduce_subclass(tensor)

    def storage(self, storage: torch.UntypedStorage) -> Recipe:
        return _storage_of, (
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage),
        )

    def array(self, array: npt.NDArray[Any]) -> Any:
        if array.dtype.hasobject or array.nbytes == 0:
            return array.__reduce__()
        # The stock loaders' pickles give C or Fortran order and the native byte order.
        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        dtype = array.dtype
        if dtype.byteorder in "<>" and not dtype.isnative:
            dtype = dtype.newbyteorder("=")
        span, offset = self._allocate(array.nbytes)
        np.copyto(np.ndarray(array.shape, dtype, span, order=order), array)
        return _rebuild_array, (self._buffer(span, offset), dtype, array.shape, order)

    def _strided(self, tensor: torch.Tensor) -> Recipe:
        given, requires_grad = tensor, tensor.requires_grad
        if requires_grad or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        dtype, shape, strides = tensor.dtype, tuple(tensor.shape), tensor.stride()
        count = math.prod(shape)
        if count == 0:
            return _rebuild_empty, (dtype, shape, strides, requires_grad)
        if self._overlaps is not None and (recipe := self._overlaps.recipe(given)):
            return recipe
        self.written.append(tensor)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = min(extent, count) * tensor.element_size()
        placed = self._arena.claim(tensor.data_ptr(), size) if extent <= count else None
        if placed is None:
            placed = self._allocate(size)
            if extent <= count:  # dense, or expanded from something smaller: keep the strides
                _copy_extent(placed[0], tensor)
            else:
                strides = _compact_strides(shape, strides)
                _rebuild_tensor(placed[0], dtype, shape, strides, False).copy_(tensor)
        return _rebuild_tensor, (self._buffer(*placed), dtype, shape, strides, requires_grad)

    def _sparse(self, tensor: torch.Tensor) -> Recipe:
        # torch's own recipe keeps each rebuilt tensor in a global list, and with it the slot.
        coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
        parts = torch_tensors.sparse_parts(tensor.detach())
        layout = _SPARSE.index(tensor.layout)
        return _rebuild_sparse, (layout, parts, tensor.shape, coalesced, tensor.requires_grad)

    def _allocate(self, size: int) -> tuple[Bytes, int | None]:
        if size < INLINE_LIMIT:
            return np.empty(size, np.uint8), None
        return self._arena.allocate(size)

    def _buffer(self, span: Bytes, offset: int | None) -> pickle.PickleBuffer:
        buffer = _pickle_buffer(span)
        if offset is not None:
            self._placements[id(buffer)] = buffer, (offset, len(span))
        return buffer


def _pickle_buffer(span: Any) -> pickle.PickleBuffer:
    # Never of `span.data`: the garbage collector may clear a memoryview that is still exported.
    return pickle.PickleBuffer(span)


def _copy_extent(span: Bytes, tensor: torch.Tensor) -> None:
    # Through the address, since Tensor.numpy() would stop the dataset's storage from resizing.
    ctypes.memmove(span.__array_interface__["data"][0], tensor.data_ptr(), len(span))


def _compact_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return strides without gaps that keep the order of the dimensions in memory."""
    compact, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis)):
        compact[axis] = step
        step *= shape[axis]
    return tuple(compact)


def _on_device(tensor: torch.Tensor, device: torch.device, requires_grad: bool) -> torch.Tensor:
    return tensor.to(device).requires_grad_(requires_grad)


def _as_mkldnn(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_mkldnn()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _rebuild_array(
    buffer: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any
) -> npt.NDArray[Any]:
    return np.ndarray(shape, dtype, buffer, order=order)


def _rebuild_dense(buffer: Any, code: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, code, buffer))


def _rebuild_empty(
    dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> torch.Tensor:
    return torch.empty_strided(
        shape, strides, dtype=dtype, device="cpu", requires_grad=requires_grad
    )


def _rebuild_tensor(
    buffer: Any,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    # from_numpy ties the array to the storage, which every view of the tensor shares.
    if (known := _NUMPY_TYPES.get(dtype)) is not None:
        steps = [stride * known.itemsize for stride in strides]
        tensor = torch.from_numpy(np.ndarray(shape, known, buffer, 0, steps))
    else:
        storage = torch.from_numpy(np.ndarray(len(buffer), np.uint8, buffer)).untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_sparse(
    layout: int, parts: Any, shape: torch.Size, coalesced: bool, requires_grad: bool
) -> torch.Tensor:
    options: Any = {"size": shape, "requires_grad": requires_grad, "check_invariants": False}
    if _SPARSE[layout] == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=_SPARSE[layout], **options)
