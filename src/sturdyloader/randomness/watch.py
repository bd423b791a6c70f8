"""Whether a generator has moved. This is the one place that reads CPython's memory."""

import ctypes
import functools
import pickle
import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sturdyloader.randomness import rng

_PYTHON_STATE_SIZE = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_numpy_twister = np.random.get_bit_generator  # type: ignore[attr-defined]
_SELF_CONTAINED = (random.Random, np.random.MT19937, np.random.PCG64)  # state lies in the object
_NUMPY_STATE_SIZE = 625 * 4  # 624 words and a position


class Watcher:
    """Tells that in a tenth of the time that `rng.capture` takes.

    It compares the generators' memory, where their getters would build hundreds of objects.
    """

    def __init__(self) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._twister = _numpy_twister()
        self._seen: tuple[list[bytes], float | None] | None = None
        self._torch_memory = ctypes.c_char * torch.default_generator.get_state().numel()
        self._views: list[memoryview] = []
        if type(self._twister) is np.random.MT19937 and sys.implementation.name == "cpython":
            self._views = [
                _view(id(self._python) + object.__basicsize__, _PYTHON_STATE_SIZE),
                _view(self._twister.ctypes.state_address, _NUMPY_STATE_SIZE),
            ]

    def has_moved(self) -> bool:
        if not self._views or _numpy_twister() is not self._twister:
            return True
        torch_state = torch.default_generator.get_state()
        views: list[Any] = [*self._views, self._torch_memory.from_address(torch_state.data_ptr())]
        seen = self._seen
        if (
            seen is not None
            and all(map(bytes.startswith, seen[0], views))  # which compares without a copy
            and seen[1] == self._python.gauss_next
        ):
            return False
        now = [*map(bytes, views)], self._python.gauss_next
        # Drawing NumPy's cached gaussian would not show, so with one in store nothing is certain.
        self._seen = None if np.random.get_state(legacy=False)["has_gauss"] else now
        return True


class StateCache:
    """Pickles one generator's state, with as little work as its moves since the last time allow."""

    _mark: object = None

    def pickled(self, generator: Any) -> bytes:
        mark, position = _mark_of(generator)
        if mark is None or mark != self._mark:
            self._pickled = pickle.dumps(rng.get_state(generator), 5)
            self._mark, self._position = mark, position
        if position == self._position:
            return self._pickled
        return pickle.dumps(_Moved(self._pickled, position), 5)


@dataclass
class _Moved:
    """A `RandomState` renews its 624 words only when it has used them all."""

    state: bytes
    position: int

    def __reduce__(self) -> Any:
        return _at_position, (self.state, self.position)


def _at_position(pickled: bytes, position: int) -> Any:
    state = pickle.loads(pickled)
    state["state"]["pos"] = position
    return state


def _mark_of(generator: Any) -> tuple[object, int]:
    """Return the generator's memory, if its state lies there, and apart from that its position."""
    is_legacy = type(generator) is np.random.RandomState
    core = generator._bit_generator if is_legacy else getattr(generator, "bit_generator", generator)
    if type(core) not in _SELF_CONTAINED or sys.implementation.name != "cpython":
        return None, 0
    memory = _memory_of(core)
    if not is_legacy:
        return (memory, getattr(core, "gauss_next", None), rng.spawn_count(generator)), 0
    gaussian = _memory_of(generator)
    if type(core) is not np.random.MT19937:
        return (memory, gaussian), 0
    at = _position_offset()
    position = int.from_bytes(memory[at : at + 4], sys.byteorder)
    return (memory[:at], gaussian), position


def _memory_of(value: Any) -> bytes:
    start = object.__basicsize__
    return ctypes.string_at(id(value) + start, type(value).__basicsize__ - start)


@functools.cache
def _position_offset() -> int:
    twister = np.random.MT19937(0)
    words = int(twister.ctypes.state_address) - id(twister) - object.__basicsize__
    return words + _NUMPY_STATE_SIZE - 4


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))
