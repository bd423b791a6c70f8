"""What an augmenter's worker does."""

import multiprocessing
import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sturdyloader.bad_samples import culprits
from sturdyloader.bad_samples.checking import Check
from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.bad_samples.skipping import HOLE, SkippingReader
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.integrations.batchgenerators.seeded import BatchSeed, Seeder
from sturdyloader.nnunet.augmentation.acceleration import Acceleration
from sturdyloader.nnunet.reader import CaseReader
from sturdyloader.nnunet.source import CaseCatalog, is_v1
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.protocol.tasks import Recovery, Replay, Reseed, Signal
from sturdyloader.randomness import rng
from sturdyloader.recovery import source_state
from sturdyloader.text.private_text import PrivateText, joined, public
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import summary
from sturdyloader.worker.job import Job


def is_endless(source: Any) -> bool:
    """Whether the source draws random batches for ever, as nnU-Net v1's do without saying so."""
    return getattr(source, "infinite", False) is True or is_v1(source)


@dataclass(eq=False)
class AugmenterJob(Job):
    """A request is None or a `BatchSeed` for a batch, or the position of a case to load alone."""

    data_loader: Any
    transform: Any
    checks: Sequence[Check]
    catalog: CaseCatalog | None
    ordered: bool
    endless: bool
    acceleration: Acceleration | None = None
    is_seeded: bool = False  # each request has its seed

    @property
    def recovery(self) -> Recovery:
        if self.catalog is not None:
            return Reseed(self.catalog.cases, "Preprocess that case again, or remove it.")
        return Reseed() if self.endless else Replay()

    @property
    def is_in_pass(self) -> bool:
        """The source begins each pass by itself."""
        return True

    def parts(self) -> dict[str, Any]:
        return {"data_loader": self.data_loader, "transform": self.transform, "checks": self.checks}

    def prepare_seeds(self, seeds: Any, *, from_global: bool) -> None:
        """In the trainer, for a job that is to have workers."""
        self._seeds = list(seeds)
        # Drawn here, so that a replay can use it again.
        self._entropy = random.getrandbits(128) if from_global else secrets.randbits(128)
        # Given seeds, the ordered augmenter seeds only NumPy. Forks inherit torch's generator.
        self._torch_state = rng.get_state(torch.default_generator)
        self._torch_seed = torch.initial_seed()
        self._stock_forks = multiprocessing.get_start_method() == "fork"

    def attach(self, page: StatusPage, errors: ErrorHandler) -> None:
        super().attach(page, errors)
        source, self._stream = self.data_loader, "the stream"
        self._items = SkippingReader(source, errors, finite=not self.endless)
        self._reader: CaseReader | None = None
        self._seeder: Seeder | None = None
        if self.catalog is not None:
            steps = self._transform, self.checks
            self._reader = CaseReader(source, self.catalog, *steps, page, errors, self.acceleration)

    def open(self, worker: int, salt: int) -> None:
        self._stream = f"worker {worker}'s stream"
        seeded_on_import = torch.initial_seed() == self._torch_seed
        rng.seed_all(rng.derive(self._entropy, worker, salt))
        if self.is_seeded:
            self._seeder = Seeder(self.parts())
        elif salt:
            self._reseed_own_generators()
        elif (seed := self._seeds[worker]) is not None:
            np.random.seed(seed)
            if not self.ordered:
                rng.seed_torch(seed)
            elif self._stock_forks:
                rng.set_state(torch.default_generator, self._torch_state)
            elif seeded_on_import:
                rng.seed_torch(self._torch_seed)
        self.data_loader.set_thread_id(worker)

    def load(self, request: Any, arena: Arena) -> Any:
        self.page.enter(Phase.LOAD)
        try:
            if self._reader is not None:
                if isinstance(request, BatchSeed):
                    self._seeder = self._seeder or Seeder(self.parts())
                    self._seeder.seed(request)
                    request = None
                reader = self._reader
                arena = arena if self.transform is None else Arena()  # which might keep its input
                return reader.next_batch(arena) if request is None else reader.case_alone(request)
            return self._next_batch()
        except StopIteration as error:
            if not self.ordered:
                raise LoaderError(
                    "the data loader ran out of batches, but NonDetMultiThreadedAugmenter needs an "
                    "endless one. Make it infinite, or use MultiThreadedAugmenter."
                ) from error
            self._items.taken = 0
            return Signal.END

    def single_sample(self, request: Any, position: int) -> int:
        return position

    def close(self) -> None:
        vars(self).clear()

    def has_source_state(self) -> bool:
        return source_state.is_kept(self.data_loader)

    def source_state(self, *, of_pass: bool = True) -> Any:
        state = source_state.save(self.data_loader)
        return (state, self._items.taken) if state and self._items.is_in_step else None

    def resume(self, state: Any) -> None:
        source_state.restore(self.data_loader, state[0])
        self._items.taken = state[1]

    def _reseed_own_generators(self) -> None:
        """A replacement's copies of these are back at their start, and would repeat their draws."""
        # The workers split a finite epoch by the shuffle that they all draw from `rs`.
        kept = "" if is_endless(self.data_loader) else "data_loader.rs"
        self.errors.own.reseed(random.getrandbits(62), but=kept)

    def _transform(self, item: Any) -> Any:
        if self.transform is not None:
            self.page.enter(Phase.LOAD)
            item = self.transform(**item)
        if self.ordered and isinstance(item, str) and item == "end":
            raise StopIteration
        return item

    def _check(self, batch: Any) -> None:
        def name(row: int | None) -> SampleRef:
            if row is None:
                return self._place()
            if keys := culprits.keys_of(batch):
                return SampleRef.of_sample(keys[row])
            return SampleRef(f"item {row} of {self._place().text}")

        culprits.check_rows(batch, self.checks, name)

    def _next_batch(self) -> Any:
        reader = self._items
        while True:
            batch = reader.take(lambda error: self._name(None, error)[0])
            if batch is not HOLE:
                try:
                    batch = self._transform(batch)
                    self._check(batch)
                except StopIteration:
                    raise
                except Exception as error:
                    reader.leave_out(error, *self._name(batch, error))
                else:
                    reader.note_good(batch)
                    return batch
            if not self.endless and not reader.fills_holes:
                return Signal.NOTHING  # it keeps its turn, or this worker's epochs would drift
            if (batch := reader.filling()) is not HOLE:
                return batch

    def _name(self, batch: Any, error: Exception) -> list[SampleRef]:
        if not self.endless:  # the whole batch is lost
            return [*map(SampleRef.of_sample, culprits.keys_of(batch))] or [self._place()]
        if isinstance(error, BadBatch) and error.sample is not None:
            return [SampleRef.of_sample(error.sample)]
        # The same sample will be drawn again, and only its error can tell that it is the same.
        cause = error.problem if isinstance(error, BadBatch) else summary(error)
        shown = PrivateText(cause, public(summary(error)))
        return [SampleRef(joined(["each batch with this fault (", shown, ")"]))]

    def _place(self) -> SampleRef:
        return SampleRef(f"batch {self._items.taken - 1} of {self._stream}")
