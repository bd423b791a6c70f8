"""`Policy.seed` for the program itself: each global generator is seeded when it is imported."""

import random
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sturdyloader.import_hook import patch_now_and_on_import
from sturdyloader.platform.ranks import this_process

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}
_seed = 0  # of this process


def seed_program(seed: int) -> None:
    """Other ranks, and processes that multiprocessing spawns, get seeds that follow from it."""
    rank = this_process().rank
    _seed_all(_mixed(seed, rank) if rank else seed)
    patch_now_and_on_import(_patch_for)


def _mixed(seed: int, name: object) -> int:
    return random.Random(zlib.crc32(f"{seed} {name}".encode())).getrandbits(32)


def _seed_all(seed: int) -> None:
    global _seed
    _seed = seed
    random.seed(seed)
    for name in _SEEDERS.keys() & sys.modules.keys():
        _seed_module(sys.modules[name])


def _seed_module(module: ModuleType) -> None:
    getattr(module, _SEEDERS[module.__name__])(_seed)


def _patch_spawn(module: ModuleType) -> None:
    stock = module.prepare

    def prepare(data: dict[str, Any]) -> None:
        _seed_all(_mixed(_seed, data.get("name")))
        stock(data)

    vars(module)["prepare"] = prepare


def _patch_for(name: str) -> Callable[[ModuleType], None] | None:
    if name in _SEEDERS:
        return _seed_module
    return _patch_spawn if name == "multiprocessing.spawn" else None
