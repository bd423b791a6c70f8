"""What an augmenter's worker does."""

import multiprocessing
import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sturdyloader import rng
from sturdyloader.contract.samples import Subject
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.integrations.nnunet.reader import CaseReader
from sturdyloader.integrations.nnunet.source import Knowledge, is_v1
from sturdyloader.loading import checking, source_state
from sturdyloader.loading.checking import Check
from sturdyloader.loading.skipping import HOLE, Sieve
from sturdyloader.processes.status import Board, Phase
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.error_handler import Triage, headline
from sturdyloader.worker.job import Job, Signal


def is_endless(source: Any) -> bool:
    """Whether the source draws random batches for ever, as nnU-Net v1's do without saying so."""
    return getattr(source, "infinite", False) is True or is_v1(source)


@dataclass(eq=False)
class AugmenterJob(Job):
    """A request is None, for the next batch, or the position of a case to load alone."""

    data_loader: Any
    transform: Any
    checks: Sequence[Check]
    knowledge: Knowledge | None
    ordered: bool
    endless: bool

    def prepare_seeds(self, seeds: Any) -> None:
        """In the trainer, for a job that is to have workers."""
        self._seeds = list(seeds)
        self._entropy = secrets.randbits(128)  # drawn here, so that a replay can use it again
        # Given seeds, the ordered augmenter seeds only NumPy. Forks inherit torch's generator.
        self._torch_state = rng.capture_torch()
        self._torch_seed = torch.initial_seed()
        self._stock_forks = multiprocessing.get_start_method() == "fork"

    def attach(self, board: Board, triage: Triage) -> None:
        super().attach(board, triage)
        source, self._stream = self.data_loader, "the stream"
        self._sieve = Sieve(source, triage, finite=not self.endless)
        self._reader: CaseReader | None = None
        if self.knowledge is not None:
            steps = self._transform, self.checks
            self._reader = CaseReader(source, self.knowledge, *steps, board, triage)

    def open(self, worker: int, salt: int) -> None:
        self._stream = f"worker {worker}'s stream"
        seed = self._seeds[worker]
        seeded_on_import = torch.initial_seed() == self._torch_seed
        rng.seed_all(rng.derive(self._entropy, worker, salt))
        if salt:
            _reseed_own_generators(self.data_loader, self.transform)
        elif seed is not None:
            np.random.seed(seed)
            if not self.ordered:
                rng.seed_torch(seed)
            elif self._stock_forks:
                rng.restore_torch(self._torch_state)
            elif seeded_on_import:
                rng.seed_torch(self._torch_seed)
        self.data_loader.set_thread_id(worker)

    def load(self, request: Any, arena: Arena) -> Any:
        self._board.enter(Phase.LOAD)
        try:
            if self._reader is not None:
                reader = self._reader
                return reader.next_batch() if request is None else reader.case_alone(request)
            return self._next_batch()
        except StopIteration as error:
            if not self.ordered:
                raise LoaderError(
                    "the data loader ran out of batches, but NonDetMultiThreadedAugmenter needs an "
                    "endless one. Make it infinite, or use MultiThreadedAugmenter."
                ) from error
            self._sieve.taken = 0
            return Signal.END

    def narrow(self, request: Any, position: int) -> int:
        return position

    def close(self) -> None:
        vars(self).clear()

    def source_state(self) -> Any:
        state = source_state.save(self.data_loader)
        return (state, self._sieve.taken) if state and self._sieve.is_level else None

    def resume(self, state: Any) -> None:
        source_state.restore(self.data_loader, state[0])
        self._sieve.taken = state[1]

    def _transform(self, item: Any) -> Any:
        if self.transform is not None:
            self._board.enter(Phase.LOAD)
            item = self.transform(**item)
        if self.ordered and isinstance(item, str) and item == "end":
            raise StopIteration
        return item

    def _verify(self, batch: Any) -> None:
        try:
            checking.inspect(batch, self.checks)
        except BadBatch as whole:
            error, subject, keys = whole, self._place(), checking.keys_of(batch)
            if found := checking.first_bad_row(batch, self.checks):
                row, error = found
                in_place = Subject(f"item {row} of {subject.text}")
                subject = Subject.of_sample(keys[row]) if keys else in_place
            raise checking.blame(error, subject) from error.__cause__

    def _next_batch(self) -> Any:
        sieve = self._sieve
        while True:
            batch = sieve.take(lambda error: self._name(None, error)[0])
            if batch is not HOLE:
                try:
                    batch = self._transform(batch)
                    self._verify(batch)
                except StopIteration:
                    raise
                except Exception as error:
                    sieve.leave_out(error, *self._name(batch, error))
                else:
                    sieve.note_good(batch)
                    return batch
            if not self.endless and not sieve.fills_holes:
                return Signal.NOTHING  # it keeps its turn, or this worker's epochs would drift
            if (batch := sieve.filling()) is not HOLE:
                return batch

    def _name(self, batch: Any, error: Exception) -> list[Subject]:
        if not self.endless:  # the whole batch is lost
            return [*map(Subject.of_sample, checking.keys_of(batch))] or [self._place()]
        if isinstance(error, BadBatch) and error.sample is not None:
            return [Subject.of_sample(error.sample)]
        # The same sample will be drawn again, and only its error can tell that it is the same.
        cause = error.problem if isinstance(error, BadBatch) else headline(error)
        return [Subject(f"each batch with this fault ({cause})")]

    def _place(self) -> Subject:
        return Subject(f"batch {self._sieve.taken - 1} of {self._stream}")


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
