"""The global generators of Python, NumPy and torch."""

import ctypes
import pickle
import random
import sys
from typing import Any

import numpy as np
import numpy.random  # NumPy would import it on first use, anew in every worker
import torch

_PYTHON_STATE_SIZE = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_numpy_twister = np.random.get_bit_generator  # type: ignore[attr-defined]
_NUMPY_STATE_SIZE = 625 * 4  # 624 words and a position


def capture() -> bytes:
    """Return the state of all three, with the gaussians that each has cached."""
    numpy_state = np.random.get_state(legacy=False)
    return pickle.dumps((random.getstate(), numpy_state, capture_torch()), 5)


def restore(state: bytes) -> None:
    python_state, numpy_state, torch_state = pickle.loads(state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    restore_torch(torch_state)


class Watcher:
    """Tells whether any of the three has moved, in a tenth of the time that `capture` takes.

    It compares the generators' memory, where their getters would build hundreds of objects.
    """

    def __init__(self) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._twister = _numpy_twister()
        self._seen: object = None
        self._views: list[memoryview] = []
        if type(self._twister) is np.random.MT19937 and sys.implementation.name == "cpython":
            self._views = [
                _view(id(self._python) + object.__basicsize__, _PYTHON_STATE_SIZE),
                _view(self._twister.ctypes.state_address, _NUMPY_STATE_SIZE),
            ]

    def has_moved(self) -> bool:
        if not self._views or _numpy_twister() is not self._twister:
            return True
        torch_state = torch.default_generator.get_state().numpy().data
        now = b"".join([*self._views, torch_state]), self._python.gauss_next
        if now == self._seen:
            return False
        # Drawing NumPy's cached gaussian would not show, so with one in store nothing is certain.
        self._seen = None if np.random.get_state(legacy=False)["has_gauss"] else now
        return True


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


def capture_torch() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def restore_torch(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def seed_torch(seed: int) -> None:
    # torch formats the whole stack for each kind of device, which is a tenth of a restart's time.
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def derive(*entropy: int) -> int:
    """Return a seed of 62 bits that is unrelated to the seeds from any other `entropy`."""
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) >> 2


def seed_all(seed: int) -> None:
    """Give the three generators unrelated streams, though two of them use the same algorithm."""
    random.seed(derive(seed, 1))
    np.random.seed(np.random.SeedSequence((seed, 2)).generate_state(4))
    seed_torch(derive(seed, 3))
