"""A DataLoader's iterator without workers, and what the one with workers has in common with it."""

import time
import weakref
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from sturdyloader.bad_samples.checking import Check
from sturdyloader.bad_samples.replacements import Replacements
from sturdyloader.dataloader.iterable_job import IterableJob
from sturdyloader.dataloader.map_job import MapJob, early_end_error, first_failing_alone
from sturdyloader.engine.inline import Inline, InlineTotals
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.platform.ranks import this_process
from sturdyloader.policy import Policy
from sturdyloader.protocol.sample_files import lengths_now
from sturdyloader.protocol.samples import Indices, SampleRef
from sturdyloader.protocol.status_page import StatusPage
from sturdyloader.protocol.tasks import Recovery, Reissue, Replay, Signal
from sturdyloader.randomness.own_generators import OwnGenerators
from sturdyloader.recovery.runner import Request
from sturdyloader.torch_private import base_iterators as torch_iterators
from sturdyloader.torch_private.base_iterators import AnyLoader
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import add_note, with_notes_shown


def recovery_of(iterator: Any) -> Recovery:
    if iterator.iterable:
        return Replay()
    if not hasattr(iterator.dataset, "__weakref__"):  # a plain list, whose files we do not name
        return Reissue(iterator.batched)
    return Reissue(iterator.batched, weakref.ref(iterator.dataset), lengths_now(iterator.dataset))


def with_replacements(indices: Iterator[Any], iterator: Any, seed: int) -> Iterator[Any]:
    if iterator.policy.on_error != "replace" or iterator.iterable:
        return indices
    return Replacements(indices, iterator.batched, seed)


def sampler_of(loader: AnyLoader) -> Any:
    """fastai's stand-in for a loader has neither."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(batches, "sampler", getattr(loader, "sampler", None))


class InProcessIterator(torch_iterators.InProcessIterator):
    """torch's own, with a job in place of its fetcher if samples may be checked or left out."""

    def __init__(
        self,
        loader: AnyLoader,
        policy: Policy,
        checks: Sequence[Check],
        *,
        is_recorded: bool = False,
    ) -> None:
        """If it `is_recorded`, a subclass begins a stream's pass and overrides `_run`."""
        super().__init__(loader, begins_pass=not is_recorded)
        self.policy = policy
        self._runtime = runtime_of(loader)
        self._totals = InlineTotals(self._runtime, policy)
        self._runtime.totals.repeats.begin_epoch()
        self._sampler, self._fetch_began = sampler_of(loader), 0.0
        self._job: IterableJob | MapJob | None = None
        if is_recorded or checks or policy.retries or policy.on_error != "raise":
            self._job = (IterableJob if self.iterable else MapJob)(
                loader.dataset, loader.collate_fn, checks, self.batched, loader.drop_last
            )
            self._inline = Inline(self._job, recovery_of(self), policy, runtime_of(loader))
            if isinstance(self._job, IterableJob) and not is_recorded:
                self._job.adopt(self.fetcher)
            self.wrap_sampler(lambda each: with_replacements(each, self, self.base_seed))

    def _fetch(self, index: Any) -> Any:
        self._fetch_began = time.monotonic()
        if not self.iterable:
            self._totals.last_batches.append(index)
        try:
            return self._load(index)
        except StopIteration as error:
            if self.iterable or not isinstance(self.dataset, Sized):
                raise
            refusal = early_end_error()
            ref = SampleRef.of_indices(Indices.of(index), self.batched, None)
            add_note(refusal, ref.note(this_process()))
            raise with_notes_shown(refusal) from error

    def _load(self, index: Any) -> Any:
        if self._job is None:
            return super()._fetch(index) if self.iterable else self._fetch_naming_errors(index)
        if self.iterable:
            index = len(index) if self.batched else 1
        elif self.batched and isinstance(index, Iterator):
            index = list(index)
        if (batch := self._inline.load(index, self._run)) is Signal.END:
            raise StopIteration
        return batch

    def _fetch_naming_errors(self, index: Any) -> Any:
        is_plain = self.batched and type(index) is list
        is_together = is_plain and bool(getattr(self.dataset, "__getitems__", None))
        places = iter(range(len(index) + 1 if is_plain else 0))
        try:
            # zip takes one place for each sample, and one more once all are loaded.
            counted = (each for _, each in zip(places, index, strict=False)) if is_plain else index
            return super()._fetch(index if is_together else counted)
        except Exception as error:
            if isinstance(error, StopIteration):
                raise
            position: int | None = next(places, 0) - 1
            if is_together:
                own = OwnGenerators({"dataset": self.dataset})
                position = first_failing_alone(self.dataset, index, error, StatusPage(), own)
            ref = recovery_of(self).name(index, None if position == -1 else position, ())
            if ref is not None:
                add_note(error, ref.note(this_process()))
            raise with_notes_shown(error)  # noqa: B904 (it is the same error)

    def _run(self, request: Request, arena: Arena) -> Any:
        return self._inline.run(request, arena)

    def __next__(self) -> Any:
        self._totals.begin()
        batch, in_sampler = Signal.NOTHING, 0.0
        while batch is Signal.NOTHING:
            began = time.monotonic()
            try:
                batch = super().__next__()
            except StopIteration:
                sampler, self._sampler = self._sampler, None
                self._runtime.totals.repeats.end_epoch(sampler)
                raise
            in_sampler += max(self._fetch_began - began, 0)
        self._totals.count(in_sampler)
        return batch
