"""A batch as a pickle of its structure, with the bytes of its leaves in a slot."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from sturdyloader.errors import LoaderError
from sturdyloader.platform import locks
from sturdyloader.torch_private import tensors as torch_tensors
from sturdyloader.transport import pickling
from sturdyloader.transport.arena import Arena, Bytes
from sturdyloader.transport.leaves import LeafWriter
from sturdyloader.transport.overlaps import Overlaps
from sturdyloader.transport.ring import Lease

COPY_LIMIT = 1 << 16
"""A leaf smaller than this is copied out, so that a list of labels does not hold slots."""

_STRUCTURE_LIMIT = 1 << 15  # a larger pickle goes through the slot too

Span = tuple[int, int]


Encoded = tuple[bytes | Span, list[Span]]
"""The pickled structure or its place in the slot, and the places of the leaves."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, leaves: LeafWriter) -> None:
        super().__init__(file, 5, buffer_callback=leaves.is_inline)
        self._leaves = leaves

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            return self._leaves.tensor(value)
        if kind is np.ndarray:
            return self._leaves.array(value)
        if issubclass(kind, torch.Tensor):
            return self._leaves.tensor(value)
        if issubclass(kind, type):
            return pickling.reduce_class(value)
        if kind is torch.TypedStorage:
            return torch_tensors.typed, (torch_tensors.untyped(value), value.dtype)
        if kind is torch.UntypedStorage:
            return self._leaves.storage(value)
        if (reducer := pickling.REGISTERED.get(kind)) is not None:
            return reducer(value)
        locks.refuse_if_only_for_forks(value)
        return NotImplemented


def _dump(value: Any, leaves: LeafWriter) -> bytes:
    file = io.BytesIO()
    _Pickler(file, leaves).dump(value)
    return file.getvalue()


def dumps(value: Any) -> bytes:
    """Pickle `value` whole, by the rules for batches. `pickle.loads` reads the result."""
    if type(value) is list and set(map(type, value)) == {int}:  # as most requests are
        return pickle.dumps(value, 5)
    return _dump(value, LeafWriter(Arena()))


def encode(batch: Any, arena: Arena) -> Encoded:
    try:
        before, leaves = arena.mark(), LeafWriter(arena)
        encoded = encode_with(leaves, batch, arena)
        if len(leaves.written) > 1 and (overlaps := Overlaps(leaves.written)):
            arena.go_back_to(before)
            return encode_with(LeafWriter(arena, overlaps), batch, arena)
        return encoded
    except MemoryError:
        raise
    except Exception as error:
        raise unsendable(batch, "batch", error) from error


def encode_with(leaves: LeafWriter, value: Any, arena: Arena) -> Encoded:
    """Like `encode`, but it raises what pickle raises."""
    structure = _dump(value, leaves)
    if len(structure) > _STRUCTURE_LIMIT and arena.used == arena.wanted:  # no leaf overflowed
        span, offset = arena.allocate(len(structure))
        if offset is not None:
            span[:] = np.frombuffer(structure, np.uint8)
            return (offset, len(structure)), leaves.spans
    return structure, leaves.spans


def unsendable(value: Any, name: str, error: Exception) -> LoaderError:
    """Explain why `value` could not be pickled."""
    path, part = pickling.unpicklable(value, name, dumps)
    return LoaderError(
        f"{path} cannot be sent between processes: it is a {type(part).__qualname__}, which cannot "
        f"be pickled ({type(error).__name__}: {error}). Leave it out, or turn it into plain data."
    )


def _may_share() -> bool:
    # An asynchronous copy to Apple's GPU holds on to the pages, but not to their lease.
    return not torch.backends.mps.is_available()


def decode(encoded: Encoded, lease: Lease | None) -> Any:
    """Rebuild a batch. Its large leaves are views of the slot if the lease allows that."""
    structure, spans = encoded
    buffers: list[Bytes | bytearray] = []
    if lease is not None:
        slot, share = np.asarray(lease), None
        view = slot.data
        for offset, size in spans:
            if size < COPY_LIMIT:
                buffers.append(bytearray(view[offset : offset + size]))
                continue
            share = (_may_share() and lease.hand_out()) if share is None else share
            span = slot[offset : offset + size]
            buffers.append(span if share else span.copy())
        if not isinstance(structure, bytes):
            structure = slot[structure[0] : sum(structure)].tobytes()
        lease.mark_decoded()
    assert isinstance(structure, bytes)
    try:
        return pickle.loads(structure, buffers=buffers)
    except MemoryError:
        raise
    except Exception as error:
        raise LoaderError(
            "a part of the batch was pickled in the worker but cannot be unpickled in the trainer "
            f"({type(error).__name__}: {error}). Leave it out, or turn it into plain data."
        ) from error
