"""What a task writes into a tensor argument, on its way back to the caller's tensor.

The standard pool moves the tensor to /dev/shm and shares it. Ours sends a copy, so that a second
run gets it unchanged. The elements that differ afterwards return with the result.
"""

import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sturdyloader.errors import LoaderError
from sturdyloader.torch_private import tensors as torch_tensors

arrived: dict[int, torch.Tensor] = {}
"""In a worker: the latest call's tensors, by their number."""

_WHOLE_NUMBERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Write(NamedTuple):
    tensor: int  # its number
    where: Any  # a mask
    values: Any
    earlier: int  # a checksum of what was there


class WithWrites(NamedTuple):
    results: list[Any]
    writes: list[Write]


def can_follow(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    return tensor.layout is torch.strided and not (
        is_lazy or tensor.is_nested or tensor.is_quantized or not tensor.numel()
    )


def rebuild(number: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    tensor = function(*arguments)
    arrived[number] = _bits(tensor)
    return tensor


class Watch:
    """Make it before the call."""

    def __init__(self) -> None:
        self._tensors = dict(arrived)
        self._checksums = {number: _checksum(each) for number, each in arrived.items()}
        arrived.clear()

    def writes(self, unpack_again: Callable[[], object]) -> list[Write]:
        tensors = self._tensors
        changed = [n for n in tensors if _checksum(tensors[n]) != self._checksums[n]]
        if changed:
            unpack_again()
        writes = []
        for number in changed:
            now, before = _array(tensors[number]), _array(arrived[number])
            where = np.asarray(now != before)
            writes.append(Write(number, where, now[where], zlib.crc32(before[where])))
        arrived.clear()
        return writes


def apply(writes: list[Write], tensors: list[torch.Tensor]) -> None:
    """In the caller."""
    for number, where, values, earlier in writes:
        present = _array(target := _bits(tensors[number]))
        if zlib.crc32(present[where]) != earlier:
            raise LoaderError(
                "a task has written to elements of a tensor argument that another task or the "
                "caller has changed meanwhile. Call share_memory_() on the tensor to share it, or "
                "clone() it in the task to leave the caller's alone."
            )
        present[where] = values
        if not target.is_cpu:
            target.copy_(torch.from_numpy(present))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view as integers, in which NaN equals itself."""
    plain = tensor.detach()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    return plain.view(_WHOLE_NUMBERS[plain.element_size()])


def _array(bits: torch.Tensor) -> Any:
    """Return a writable view. Unlike `numpy()`, this leaves the storage resizable."""
    view = torch_tensors.as_array(bits.cpu())
    interface = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=view))


def _checksum(bits: torch.Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(_array(bits)).data)
