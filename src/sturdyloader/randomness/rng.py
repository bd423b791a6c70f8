"""Random state: the global generators of Python, NumPy and torch, and those that objects own."""

import os
import pickle
import random
import sys
import zlib
from typing import Any, cast

import numpy as np
import numpy.random  # NumPy would import it on first use, anew in every worker
import torch

IMPORTED_BY = os.getpid()

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_PARTS = (np.random.BitGenerator, np.random.SeedSequence)  # of which generators are made
_SPAWNING = "seed sequence"
_GLOBAL = (
    cast(Any, random.random).__self__,
    cast(Any, np.random.rand).__self__,
    torch.default_generator,
)
_BACKENDS: list[Any] = [
    backend
    for backend in (torch.cuda, getattr(torch, "xpu", None))
    if hasattr(backend, "default_generators")
]


def get_global_state() -> tuple[Any, Any, bytes]:
    """Return the state of all three, with the gaussians that each has cached."""
    return random.getstate(), np.random.get_state(legacy=False), get_state(torch.default_generator)


def set_global_state(state: tuple[Any, Any, bytes]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    set_state(torch.default_generator, state[2])


def capture() -> bytes:
    return pickle.dumps(get_global_state(), 5)


def unpack(captured: bytes) -> Any:
    return pickle.loads(captured)


def restore(captured: bytes) -> None:
    set_global_state(unpack(captured))


def mark() -> int:
    """Return a checksum of where the global generators stand."""
    python, numpy, torchs = get_global_state()
    position = python[1][-2:], int(numpy["state"].get("pos", 0))
    return zlib.crc32(torchs[8:], zlib.crc32(repr(position).encode()))


def is_generator(value: Any) -> bool:
    kind = type(value)  # a lazy proxy would wake up for `isinstance`
    return issubclass(kind, _GENERATORS + _PARTS) and not issubclass(kind, random.SystemRandom)


def is_readable(generator: Any) -> bool:
    """Reading a GPU's generator starts that device in this process, and fails in a fork."""
    if not isinstance(generator, torch.Generator) or generator.device.type == "cpu":
        return True
    backend = getattr(torch, generator.device.type, None)
    return bool(getattr(backend, "is_initialized", bool)())


def device_generators() -> dict[str, Any]:
    """Return the default generators of the GPUs, if this process has started them."""
    return {
        f"{backend.__name__}.default_generators[{index}]": generator
        for backend in _BACKENDS
        if backend.default_generators and backend.is_initialized()
        for index, generator in enumerate(backend.default_generators)
    }


def is_global(generator: Any) -> bool:
    return any(generator is each for each in _GLOBAL)


def generators_of(owner: Any) -> dict[str, Any]:
    """Return the generators among the object's own attributes, by name."""
    attributes = getattr(owner, "__dict__", {}).items()
    found = {name: value for name, value in attributes if is_generator(value)}
    return {name: value for name, value in found.items() if not isinstance(value, _PARTS)}


def seed_sequence(generator: Any) -> Any:
    """Return what a NumPy generator's `spawn()` draws from, which its state leaves out."""
    return getattr(getattr(generator, "bit_generator", None), "_seed_seq", None)


def spawn_count(generator: Any) -> int:
    return getattr(seed_sequence(generator), "n_children_spawned", 0)


def get_state(generator: Any) -> Any:
    if isinstance(generator, _PARTS):
        return generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        state, seeds = dict(generator.bit_generator.state), seed_sequence(generator)
        return state | {_SPAWNING: seeds.state} if spawn_count(generator) else state
    is_pythons = isinstance(generator, random.Random)
    return generator.getstate() if is_pythons else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.SeedSequence):
        cast(Any, generator).__init__(**state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = {key: state[key] for key in state if key != _SPAWNING}
        if _SPAWNING in state or spawn_count(generator):
            seeds = seed_sequence(generator)
            seeds.__init__(**state.get(_SPAWNING, seeds.state | {"n_children_spawned": 0}))
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, _PARTS):
        set_state(generator, type(generator)(seed).state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
        if type(seeds := seed_sequence(generator)) is np.random.SeedSequence:
            cast(Any, seeds).__init__(seed)
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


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


def initial_seed() -> int:
    return torch.default_generator.initial_seed()


def set_initial_seed(seed: int) -> None:
    """Change what `torch.initial_seed()` says, and not what torch draws."""
    state = get_state(torch.default_generator)
    set_state(torch.default_generator, seed.to_bytes(8, sys.byteorder) + state[8:])


def derive(*entropy: int) -> int:
    """Return a seed of 62 bits that is unrelated to the seeds from any other `entropy`."""
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) >> 2


def seed_all(seed: int, *, devices: bool = True) -> None:
    """Give the three generators unrelated streams, though two of them use the same algorithm."""
    random.seed(derive(seed, 1))
    np.random.seed(np.random.SeedSequence((seed, 2)).generate_state(4))
    (seed_torch if devices else torch.default_generator.manual_seed)(derive(seed, 3))
