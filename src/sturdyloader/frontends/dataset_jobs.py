"""What a DataLoader's worker does."""

import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, Subset

from sturdyloader import torch_private
from sturdyloader.engine import randomness
from sturdyloader.engine.job import Job, NewPass, Signal
from sturdyloader.frontends import stateful
from sturdyloader.processes.board import Board, Phase
from sturdyloader.transport.arena import Arena

_LOAD = Phase.LOAD


@dataclass(eq=False)
class DatasetJob(Job):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    drop_last: bool
    workers: int
    base_seed: int
    shared_seed: int | None

    def open(self, worker: int, salt: int, board: Board) -> None:
        self._board = board
        self._arena: Arena | None = None
        self._collating_into: Arena | None = None
        self._thread = threading.get_ident()
        torch_private.redirect_shared_storage(self._allocate)
        base_seed = self._base_for_generators(salt)
        random.seed(base_seed + worker)
        randomness.seed_torch(base_seed + worker)
        np.random.seed(torch_private.numpy_seed(base_seed, worker))
        torch_private.seed_data_pipe(self.dataset, self.shared_seed)
        seed = randomness.derive(self.base_seed, worker, salt) if salt else self.base_seed + worker
        torch_private.set_worker_info(worker, self.workers, seed, self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        self._collates_in_slot = torch_private.is_stock_collate(self.collate_fn)

    def close(self) -> None:
        torch_private.clear_worker_info()
        vars(self).clear()

    def _base_for_generators(self, salt: int) -> int:
        return self.base_seed

    def _collate(self, samples: Any) -> Any:
        self._board.enter(Phase.COLLATE, samples=len(samples) if type(samples) is list else 1)
        # Any other collate_fn might keep what it makes, and see it change with the next loan.
        self._collating_into = self._arena if self._collates_in_slot else None
        try:
            return self.collate_fn(samples)
        finally:
            self._collating_into = None

    def _allocate(self, size: int) -> torch.UntypedStorage:
        # A thread of the dataset's own may be collating too, and may keep the result.
        if self._collating_into is None or size == 0 or threading.get_ident() != self._thread:
            return torch.UntypedStorage(size)
        return torch.from_numpy(self._collating_into.allocate_ahead(size)).untyped_storage()


class MapJob(DatasetJob):
    """A request is what the sampler yielded."""

    def load(self, request: Any, arena: Arena) -> Any:
        self._arena = arena
        if self.batched:
            return self._collate(self._samples(request))
        self._board.enter(_LOAD, 0)
        return self._collate(self.dataset[request])

    def narrow(self, request: Any, position: int) -> Any:
        return [list(request)[position]] if self.batched else request

    def _samples(self, indices: Any) -> Any:
        dataset, enter = self.dataset, self._board.enter
        if _loads_together(dataset):
            enter(_LOAD, samples=len(indices) if hasattr(indices, "__len__") else 1)
            return dataset.__getitems__(indices)
        through_subset = getattr(dataset, "__getitems__", None)
        samples = []
        for position, index in enumerate(indices):
            enter(_LOAD, position)
            samples.append(through_subset([index])[0] if through_subset else dataset[index])
        return samples


def _loads_together(dataset: Any) -> bool:
    """Whether `__getitems__` does more than loop, so that a fault's sample cannot be told."""
    method = getattr(dataset, "__getitems__", None)
    if method and getattr(method, "__func__", None) is getattr(
        Subset, "__getitems__", NotImplemented
    ):
        return _loads_together(dataset.dataset)
    return bool(method)


class IterableJob(DatasetJob):
    """A request is the number of samples in a batch, or `NewPass`."""

    _fetcher: Any = None
    _failure: Exception | None = None

    def load(self, request: Any, arena: Arena) -> Any:
        self._arena = arena
        if isinstance(request, NewPass):
            self._board.enter(_LOAD)
            torch_private.seed_data_pipe(self.dataset, request.seed)
            self._begin()
            return None
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        if self._fetcher is not None:
            self._board.enter(_LOAD)
            try:
                return self._fetcher.fetch(_Positions(request, self._board))
            except StopIteration:
                self._fetcher = None
        return Signal.END

    def source_state(self) -> Any:
        if self._fetcher is None or self._fetcher.ended or isinstance(self.dataset, IterDataPipe):
            return None
        states = stateful.save(self.dataset), stateful.save(self._distinct_iterator())
        return states if any(states) else None

    def resume(self, state: Any) -> None:
        stateful.restore(self.dataset, state[0])
        self._begin()
        stateful.restore(self._distinct_iterator(), state[1])

    def _base_for_generators(self, salt: int) -> int:
        return randomness.derive(self.base_seed, salt) if salt else self.base_seed

    def _begin(self) -> None:
        self._fetcher = self._failure = None
        try:
            self._fetcher = torch_private.iterable_fetcher(
                self.dataset, self.batched, self._collate, self.drop_last
            )
        except Exception as error:  # this request has no result, so the next one carries it
            self._failure = error

    def _distinct_iterator(self) -> Any:
        iterator = torch_private.iterator_of(self._fetcher)
        return None if iterator is self.dataset else iterator


@dataclass(frozen=True)
class _Positions:
    """Stands for a batch's indices, and notes each step as torch's fetcher takes it."""

    count: int
    board: Board

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[None]:
        for position in range(self.count):
            self.board.enter(_LOAD, position)
            yield None
