"""The global generators of Python, NumPy and torch."""

import pickle
import random
import sys

import numpy as np
import numpy.random  # NumPy would import it on first use, anew in every worker
import torch


def capture() -> bytes:
    """Return the state of all three, with the gaussians that each has cached."""
    numpy_state = np.random.get_state(legacy=False)
    return pickle.dumps((random.getstate(), numpy_state, capture_torch()), 5)


def restore(state: bytes) -> None:
    python_state, numpy_state, torch_state = pickle.loads(state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    restore_torch(torch_state)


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
