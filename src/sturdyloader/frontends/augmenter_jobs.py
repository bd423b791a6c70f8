"""What an augmenter's worker does."""

import multiprocessing
import random
import secrets
from typing import Any

import numpy as np
import torch

from sturdyloader.engine import randomness
from sturdyloader.engine.job import Job, Signal
from sturdyloader.errors import LoaderError
from sturdyloader.frontends import stateful
from sturdyloader.processes.board import Board, Phase
from sturdyloader.transport.arena import Arena


def is_endless(source: Any) -> bool:
    """Whether the source draws random batches for ever, as nnU-Net v1's do without saying so."""
    modules = (cls.__module__ for cls in type(source).__mro__)
    return getattr(source, "infinite", False) is True or any(
        module.startswith("nnunet.training.dataloading") for module in modules
    )


class AugmenterJob(Job):
    """Every request asks for the next batch."""

    def __init__(self, source: Any, transform: Any, seeds: Any, *, ordered: bool) -> None:
        self.data_loader = source
        self.transform = transform
        self._seeds = list(seeds)
        self._ordered = ordered
        self._entropy = secrets.randbits(128)  # drawn here, so that a replay can use it again
        # Given seeds, the ordered augmenter seeds only NumPy. Forks inherit torch's generator.
        self._torch_state = randomness.capture_torch()
        self._torch_seed = torch.initial_seed()
        self._stock_forks = multiprocessing.get_start_method() == "fork"

    def open(self, worker: int, salt: int, board: Board) -> None:
        self._board = board
        seed = self._seeds[worker]
        seeded_on_import = torch.initial_seed() == self._torch_seed
        randomness.seed_all(randomness.derive(self._entropy, worker, salt))
        if salt:
            _reseed_own_generators(self.data_loader, self.transform)
        elif seed is not None:
            np.random.seed(seed)
            if not self._ordered:
                randomness.seed_torch(seed)
            elif self._stock_forks:
                randomness.restore_torch(self._torch_state)
            elif seeded_on_import:
                randomness.seed_torch(self._torch_seed)
        self.data_loader.set_thread_id(worker)

    def load(self, request: Any, arena: Arena) -> Any:
        self._board.enter(Phase.LOAD)
        try:
            item = next(self.data_loader)
            if self.transform is not None:
                self._board.enter(Phase.LOAD)
                item = self.transform(**item)
        except StopIteration as error:
            if not self._ordered:
                raise LoaderError(
                    "the data loader ran out of batches, but NonDetMultiThreadedAugmenter needs an "
                    "endless one. Make it infinite, or use MultiThreadedAugmenter."
                ) from error
            return Signal.END
        return Signal.END if self._ordered and isinstance(item, str) and item == "end" else item

    def close(self) -> None:
        self.data_loader = self.transform = None

    def source_state(self) -> Any:
        return stateful.save(self.data_loader) or None

    def resume(self, state: Any) -> None:
        stateful.restore(self.data_loader, state)


def _reseed_own_generators(source: Any, transform: Any) -> None:
    """A replacement's copies of these are back at their start, and would repeat their draws."""
    owners = [source, transform, getattr(source, "transforms", None)]
    owners += [step for owner in owners[1:] for step in _steps_of(owner)]
    for owner in owners:
        for name, value in getattr(owner, "__dict__", {}).items():
            if owner is source and name == "rs" and not is_endless(source):
                continue  # the workers split a finite epoch by this shared shuffle
            seed = random.getrandbits(32)
            if isinstance(value, np.random.RandomState | random.Random):
                value.seed(seed)
            elif isinstance(value, torch.Generator):
                value.manual_seed(seed)
            elif isinstance(value, np.random.Generator):
                value.bit_generator.state = type(value.bit_generator)(seed).state


def _steps_of(transform: Any) -> list[Any]:
    steps = getattr(transform, "transforms", None)
    return list(steps) if isinstance(steps, list | tuple) else []
