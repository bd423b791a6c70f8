"""Checksums of a dataset's contents, to tell within one process whether it has changed.

Generators and shared memory are left out, and large data is only sampled.
"""

import array
import contextlib
import ctypes
import io
import itertools
import mmap
import re
import threading
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.managers import BaseProxy
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import torch

from sturdyloader.objects import counters, graph, members
from sturdyloader.objects.counters import Slot
from sturdyloader.objects.graph import Node
from sturdyloader.randomness import rng
from sturdyloader.torch_private import tensors as torch_tensors

_ITEMS, _BYTES = 100_000, 4 << 20  # that are read whole, in all
_SAMPLE, _SAMPLE_BYTES = 1024, 1 << 16  # of what is past that
_SHARED_MEMORY = (mmap.mmap, memoryview, ctypes.Array)
_SHARED_VALUES = (BaseProxy, SynchronizedBase, SharedMemory, ctypes.Array, ctypes._SimpleCData)
_RUNNING = {
    "multiprocessing",
    "threading",
    "_thread",
    "queue",
    "subprocess",
    "socket",
    "asyncio",
    "concurrent",
}


@dataclass
class Digest:
    checksums: dict[str, int] = field(default_factory=dict)  # by path
    numbers: dict[Slot, float] = field(default_factory=dict)
    is_complete: bool = True  # nothing was sampled, and nothing has a position that it hides
    has_shared_parts: bool = False  # which other processes may change
    _items_left: int = _ITEMS
    _bytes_left: int = _BYTES

    @classmethod
    def of(
        cls, roots: Mapping[str, Any], *, is_quick: bool = False, nodes: list[Node] | None = None
    ) -> "Digest":
        """A quick one only samples large data. The objects that it meets are added to `nodes`."""
        digest = cls(_items_left=_SAMPLE, _bytes_left=_SAMPLE_BYTES) if is_quick else cls()
        for node in (walk := graph.Walk(roots, _is_closed)):
            if not rng.is_generator(node.value):
                digest._add(node)
                if nodes is not None and not node.is_data:
                    nodes.append(node)
        digest.is_complete &= walk.is_complete
        return digest

    def differences(self, other: "Digest") -> list[str]:
        """Return the paths at which they differ."""
        ours, theirs = self.checksums, other.checksums
        return sorted(path for path in ours | theirs if ours.get(path) != theirs.get(path))

    def _add(self, node: Node) -> None:
        try:
            content = self._content(node.value)
        except Exception:  # of a kind that cannot be read, or changing in another thread
            content, self.is_complete = id(node.value), False
        if slot := counters.slot_of(node):
            self.numbers.setdefault(slot, node.value)
        while node.is_data and node.parent:
            node = node.parent
        path = node.path
        self.checksums[path] = hash((self.checksums.get(path), content))

    def _content(self, value: Any) -> object:
        kind = type(value)
        if kind is int:
            return hex(value)  # hash(-1) is hash(-2)
        if kind in graph.SCALARS or issubclass(kind, graph.CONSTANTS) or kind is re.Pattern:
            return kind, value if kind in (str, bytes) else repr(value)
        if issubclass(kind, torch.Tensor):
            edition = torch_tensors.edition(value)  # which misses writes through NumPy
            self.has_shared_parts |= value.device.type == "cpu" and not edition
            return edition and (edition, self._array(torch_tensors.as_array(value)))
        if issubclass(kind, np.ndarray | array.array | bytearray):
            return self._array(np.asarray(value))
        if kind in (set, frozenset) or members.is_container(value):
            return kind, self._items(value)
        if issubclass(kind, io.IOBase | Iterator):
            self.is_complete = False
            with contextlib.suppress(OSError, ValueError):
                return value.tell() if kind in (io.BufferedReader, io.BytesIO) else kind
        self.has_shared_parts |= issubclass(kind, _SHARED_VALUES)
        if members.is_code(value):
            return id(value)
        if members.is_opaque(kind) and not _is_closed(value):
            self.is_complete = False
            return id(value)
        return kind

    def _items(self, container: Any) -> object:
        is_set = not members.is_container(container)
        size = len(container) if is_set else members.size(container)
        if size <= graph.LONG and not is_set:  # the walk visits the rest
            return tuple(dict.keys(container)) if issubclass(type(container), dict) else size
        is_whole = size <= self._items_left
        self._items_left -= size * is_whole
        count = size if is_whole else _SAMPLE
        items = (
            tuple(itertools.islice(container, count))
            if is_set
            else members.contents(container, count)
        )
        is_plain = graph.SCALARS.issuperset(map(type, items))
        self.is_complete &= is_whole and is_plain
        return size, hash(items if is_plain else tuple(map(id, items)))

    def _array(self, values: Any) -> object:
        owner = values
        while isinstance(owner, np.ndarray):
            owner = owner.base
        owner = owner.obj if type(owner) is memoryview else owner
        if isinstance(owner, _SHARED_MEMORY) or (torch.is_tensor(owner) and owner.is_shared()):
            self.has_shared_parts |= values.flags.writeable
            return id(owner)  # workers see it as it is anyway
        is_whole = values.nbytes <= self._bytes_left
        self._bytes_left -= values.nbytes * is_whole
        self.is_complete &= is_whole and not values.dtype.hasobject
        if not is_whole and values.ndim:
            count = max(1, min(_SAMPLE, _SAMPLE_BYTES // values.itemsize))
            places = np.arange(0, values.size, values.size // count | 1)
            return values.shape, zlib.crc32(
                _bytes_of(values[np.unravel_index(places, values.shape)])
            )
        return values.shape, zlib.crc32(_bytes_of(values))


def _bytes_of(values: Any) -> bytes:
    is_text = values.dtype.kind == "T"  # whose bytes are addresses in each copy's own store
    return ascii(values.tolist()).encode() if is_text else bytes(values.tobytes())


def _is_closed(value: Any) -> bool:
    if issubclass(type(value), threading.local):  # a new launcher would get another thread's
        return False
    is_running = str(type(value).__module__).partition(".")[0] in _RUNNING
    return is_running or rng.is_generator(value) or issubclass(type(value), io.IOBase)
