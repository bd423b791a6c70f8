"""Getting a call to its worker, as often as it takes. Large arrays lie in shared memory."""

import pickle
from types import FunctionType
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from sturdyloader.launch import serialized_job
from sturdyloader.mp_pool import tensor_writes
from sturdyloader.platform import Mapping, Segment
from sturdyloader.platform.handles import Handle
from sturdyloader.torch_private import tensors as torch_tensors
from sturdyloader.transport import codec, pickling
from sturdyloader.transport.arena import Arena, Bytes, SlotWriter
from sturdyloader.transport.leaves import LeafWriter

_LEAST_SHARED = 1 << 18  # a smaller array is quicker in the message than in fresh pages
_LEAST_LARGE = 1 << 16
_SCALARS = frozenset({int, float, str, bytes, bool, type(None)})

Request = tuple[codec.Encoded, int]
"""The pickle, and the bytes that it uses of the segment, which is the last handle."""


class Packed(NamedTuple):
    request: Request
    handles: list[Handle]
    memory: SlotWriter | None  # kept mapped, so that it counts as this process's
    storages: list[torch.UntypedStorage]  # kept, so that workers can open them by name
    tensors: list[torch.Tensor]  # the caller's, of which the worker gets copies
    is_large: bool

    @property
    def size(self) -> int:
        return self.request[1] + len(self.request[0][0])


class _Arena(Arena):
    """It makes a segment of `size` bytes, or one that grows, once an array calls for it."""

    def __init__(self, size: int, in_message: bool) -> None:
        super().__init__(None, size if size or in_message or not Segment.GROWS else 1 << 62)
        self._size = size
        self.segment: Segment | None = None

    @property
    def slot(self) -> SlotWriter | None:
        return self._slot

    def allocate(self, size: int) -> tuple[Bytes, int | None]:
        if size < _LEAST_SHARED:
            return np.empty(size, np.uint8), None
        if self._slot is None and self._allowance:
            try:
                self.segment = Segment(size=self._size)
            except OSError:  # the message carries it, then
                self._allowance = 0
            else:
                self._slot = SlotWriter(self.segment)
                self._slot.size = self._size
        return super().allocate(size)


class _Leaves(LeafWriter):
    """A tensor that is in shared memory stays shared, so that the caller sees what is written."""

    def __init__(self, arena: Arena, *, writes_back: bool) -> None:
        super().__init__(arena)
        self._writes_back = writes_back
        self.tensors: list[torch.Tensor] = []
        self.storages: list[torch.UntypedStorage] = []

    def tensor(self, tensor: torch.Tensor) -> Any:
        is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        if is_dense and type(tensor) in pickling.REGISTERED and tensor.is_shared():
            return pickling.REGISTERED[type(tensor)](tensor)
        reduced = super().tensor(tensor)
        is_plain = type(tensor) in pickling.REGISTERED
        if not (self._writes_back and is_plain and tensor_writes.can_follow(tensor)):
            return reduced
        self.tensors.append(tensor)
        reduced = tensor.__reduce_ex__(5) if reduced is NotImplemented else reduced
        return tensor_writes.rebuild, (len(self.tensors) - 1, *reduced[:2]), *reduced[2:]

    def storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type == "cpu" and cast(Any, storage).is_shared():
            return torch_tensors.share_with_many(storage, self.storages)
        return super().storage(storage)


def pack(
    value: Any, size: int = 0, *, in_message: bool = False, writes_back: bool = False
) -> Packed:
    """Arrays that travel `in_message` take no descriptor."""
    arena, collector = _Arena(size, in_message), serialized_job.HandleCollector()
    leaves = _Leaves(arena, writes_back=writes_back)
    with collector.spawning():
        encoded = codec.encode_with(leaves, value, arena)
    if arena.wanted and not (size or in_message or Segment.GROWS):
        return pack(value, arena.wanted, writes_back=writes_back)
    handles = collector.handles + ([arena.segment.handle] if arena.segment and arena.used else [])
    is_large = bool(handles) or len(encoded[0]) > _LEAST_LARGE
    request = encoded, arena.used
    return Packed(request, handles, arena.slot, leaves.storages, leaves.tensors, is_large)


def pack_plain(call: tuple[Any, Any, Any, bool]) -> Packed | None:
    """A quicker `pack`, for a function with numbers and strings."""
    function, keywords, items, _ = call
    if keywords or type(function) is not FunctionType or not _SCALARS.issuperset(map(type, items)):
        return None
    try:
        data = pickle.dumps(call, 5)
    except Exception:  # `pack` says why
        return None
    return Packed(((data, []), 0), [], None, [], [], len(data) > _LEAST_LARGE)


def unpack(request: Request, handles: list[Handle]) -> Any:
    """Whatever the call writes to its arrays, the next `unpack` gives them as they were sent."""
    (structure, spans), size = request
    buffers = []
    if size:
        *handles, last = handles
        memory = np.asarray(Mapping(Segment(last), size, private=True))
        buffers = [memory[start : start + length] for start, length in spans]
        if not isinstance(structure, bytes):
            structure = cast(Any, memory[structure[0] : sum(structure)])
    tensor_writes.arrived.clear()
    serialized_job.receive([handle.duplicate().detach() for handle in handles])
    return pickle.loads(cast(bytes, structure), buffers=buffers)
