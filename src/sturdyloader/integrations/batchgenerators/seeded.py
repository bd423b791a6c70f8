"""With `Policy.seed`, each of nnU-Net's batches has a seed of its own, whoever loads it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import threadpoolctl
import torch

from sturdyloader.nnunet import trainer as trainers
from sturdyloader.objects import graph
from sturdyloader.platform.ranks import this_process
from sturdyloader.randomness import rng

_SEEDS = "_sturdyloader_seeds"
_numbers = itertools.count(2)  # of augmenters that no trainer has


class BatchSeed(NamedTuple):
    """The request for a batch."""

    seed: int


@dataclass
class Seeds:
    """It stays with its augmenter, so new workers go on after the last batch that was taken."""

    entropy: tuple[int, ...]
    place: int

    @classmethod
    def of(cls, augmenter: Any, trainer: Any, seed: int) -> "Seeds":
        if _SEEDS not in vars(augmenter):
            if trainer is None:
                number, place = next(_numbers), 0
            else:
                role = trainers.role_of(trainer, augmenter)
                number, place = role == trainers.VALIDATION, trainers.batches_before(trainer, role)
            vars(augmenter)[_SEEDS] = cls((seed, this_process().rank or 0, int(number)), place)
        seeds: Seeds = vars(augmenter)[_SEEDS]
        return seeds

    def ahead(self, count: int) -> BatchSeed:
        return BatchSeed(rng.derive(*self.entropy, self.place + count))


class Seeder:
    """Seeds all that a source and its transforms draw from."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._generators: list[tuple[Any, int]] = []
        first_states: dict[str, int] = {}  # generators that are in step stay so
        for node in graph.Walk(parts, rng.is_generator):
            if rng.is_generator(node.value) and not rng.is_global(node.value):
                state = repr(rng.get_state(node.value))
                self._generators.append(
                    (node.value, first_states.setdefault(state, len(first_states)))
                )
            elif type(node.value).__name__ == "GaussianBlurTransform":
                node.value.benchmark = False  # it would choose by the clock how to round

    def seed(self, request: BatchSeed) -> None:
        rng.seed_all(request.seed, devices=False)
        for generator, number in self._generators:
            rng.reseed(generator, rng.derive(request.seed, 4, number) % 2**32)


class AsInWorker:
    """For loading in the trainer, whose own draws must not depend on that."""

    def __init__(self) -> None:
        torch.get_num_threads()  # it sets its own number at first use
        self._threads = threadpoolctl.ThreadpoolController()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        state = rng.get_global_state()
        try:
            with self._threads.limit(limits=1):  # sums depend on the number of threads
                yield
        finally:
            rng.set_global_state(state)
