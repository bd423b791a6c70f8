"""Loading one batch of a map-style dataset with checks, and around its bad samples."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from sturdyloader.bad_samples import checking, culprits
from sturdyloader.dataloader.dataset_job import DatasetJob
from sturdyloader.errors import BadBatch
from sturdyloader.protocol.samples import Indices, SampleRef, Skip
from sturdyloader.protocol.status_page import Phase
from sturdyloader.protocol.tasks import Signal
from sturdyloader.transport.exceptions import add_note, rebuilt


class MapBatchBuilder:
    """Samples are known by their positions in `request`. Each is loaded once, if possible.

    `fetch` loads the samples at some indices, all at once if `together`. Threads may be fetching
    some `ahead`.
    """

    def __init__(
        self,
        job: DatasetJob,
        request: Indices,
        fetch: Callable[[Any], Any],
        ahead: dict[int, "Future[Any]"],
        *,
        together: bool,
    ) -> None:
        self._job, self._page, self._errors = job, job.page, job.errors
        self._request = request
        self._fetch, self._ahead = fetch, ahead
        self._together = together
        self._indices = request.candidates(job.batched)
        self._size = len(self._indices) - len(request.replacements)
        self._loaded: dict[int, Any] = {}
        self._untouched: dict[int, Any] = {}  # as the dataset returned them
        self._bad: set[int] = set(job.errors.excluded)

    def batch(self) -> Any:
        errors = self._errors
        errors.skips[:] = [
            Skip(self._ref(position), error)
            for position, error in errors.excluded.items()
            if position < self._size
        ]
        if not self._together:
            self._load_around_bad_samples()
        while positions := self._choose_positions():
            try:
                return self._build(positions, final=True)
            except Exception as error:
                failure = error
            # Outside the handler, so that one error does not become the next one's context.
            for position, fault in self._faults(positions, failure).items():
                self._leave_out(position, fault)
        if errors.policy.on_error == "skip":
            return Signal.NOTHING
        raise self._without_replacement()

    def _load_around_bad_samples(self) -> None:
        """In one pass, however many are bad."""
        replaces = self._errors.policy.on_error == "replace"
        replacements = iter(range(self._size, len(self._indices)) if replaces else ())
        # Those that kill are replaced last, so that the others draw what they draw in a probe.
        for position in sorted(range(self._size), key=self._errors.excluded.__contains__):
            if not self._is_loadable(position):
                any(map(self._is_loadable, replacements))

    def _is_loadable(self, position: int) -> bool:
        if (
            position not in self._bad
            and (error := culprits.failure_of(self._load, position)) is not None
        ):
            self._leave_out(position, error)
        return position not in self._bad

    def _load(self, position: int) -> None:
        self._page.enter(Phase.LOAD, position)
        future = self._ahead.pop(position, None)
        (sample,) = [future.result()] if future else self._fetch([self._indices[position]])
        self._untouched[position], self._loaded[position] = sample, self._job.backup(sample)

    def _take(self, position: int) -> Any:
        """Return the sample for collation, which may change it, and keep a copy."""
        if position not in self._loaded:
            self._load(position)
        if position in self._untouched:
            return self._untouched.pop(position)
        sample = self._loaded[position]
        self._loaded[position] = self._job.backup(sample)
        return sample

    def _choose_positions(self) -> list[int]:
        good = [position for position in range(len(self._indices)) if position not in self._bad]
        own = [position for position in good if position < self._size]
        if self._errors.policy.on_error != "replace" or not good:
            return own
        stand_ins = good[len(own) :] + own
        gaps = [position for position in range(self._size) if position in self._bad]
        chosen = {gap: stand_ins[count % len(stand_ins)] for count, gap in enumerate(gaps)}
        return [chosen.get(position, position) for position in range(self._size)]

    def _build(self, positions: list[int], *, final: bool) -> Any:
        if self._together and not self._loaded.keys() >= {*positions}:
            for each in (
                positions[1:] and positions
            ):  # try replacements alone, so that a crash names one
                if each >= self._size and each not in self._loaded:
                    self._fetch_together([each])
            samples = self._fetch_together(positions)
            if not self._loaded.keys() >= {*positions}:
                return self._job.finish(samples, final)
        samples = list(map(self._take, positions))
        return self._job.finish(samples if self._job.batched else samples[0], final)

    def _fetch_together(self, positions: list[int]) -> Any:
        self._page.enter(Phase.LOAD, -1 if positions[1:] else positions[0], len(positions))
        given, indices = self._request.index, [self._indices[position] for position in positions]
        # The dataset gets the kind of object that the sampler makes.
        if positions == list(range(self._size)):
            samples = self._fetch(given)
        elif isinstance(given, torch.Tensor | np.ndarray):
            samples = self._fetch((torch if isinstance(given, torch.Tensor) else np).stack(indices))
        else:
            samples = self._fetch(tuple(indices) if type(given) is tuple else indices)
        if isinstance(samples, list) and len(samples) == len(positions):
            self._loaded.update(zip(positions, samples, strict=True))
        return samples

    def _faults(self, positions: list[int], error: Exception) -> dict[int, Exception]:
        """Find the samples behind `error`, or raise it."""
        status, distinct = self._page.read(), list(dict.fromkeys(positions))
        if status.position is not None or len(distinct) == 1:
            return {distinct[0] if status.position is None else status.position: error}
        if not culprits.is_searchable(error, self._errors.carries_on):
            raise error
        if faults := self._unfit_replacements(distinct):
            return faults
        found = culprits.behind(error, distinct, self._try, carries_on=self._errors.carries_on)
        faults = dict(itertools.islice(found, None if self._errors.carries_on else 1))
        if not faults and status.phase is Phase.COLLATE and not isinstance(error, BadBatch):
            faults = dict.fromkeys(self._misfits(distinct), error)
        if faults:
            return faults
        self._page.enter(status.phase)
        if isinstance(error, BadBatch):
            checking.attach_sample(error, self._ref(None))
        if self._errors.carries_on:
            add_note(
                error, "sturdyloader: no sample fails alone, so on_error cannot leave one out."
            )
        raise error

    def _unfit_replacements(self, positions: list[int]) -> dict[int, Exception]:
        """One may be good and still not belong here, as when batches are grouped by shape."""
        first, *others = sorted(positions)
        replacements = [position for position in others if position >= self._size]
        if not replacements or culprits.failure_of(self._try, first):
            return {}
        beside_first = functools.partial(self._try, first)
        return dict(culprits.failing_alone(replacements, beside_first, Exception))

    def _misfits(self, positions: list[int]) -> list[int]:
        """Return the samples that do not collate with the majority, as for their shape."""

        def fits(position: int) -> bool:
            return position == usual or culprits.failure_of(self._try, usual, position) is None

        usual, votes = positions[0], 0  # Boyer and Moore's vote finds a majority in one pass
        for position in positions:
            usual = usual if votes else position
            votes += 1 if fits(position) else -1
        misfits = [position for position in positions if not fits(position)]
        return misfits if 2 * len(misfits) < len(positions) else []

    def _try(self, *positions: int) -> None:
        self._build(list(positions), final=False)

    def _leave_out(self, position: int, error: Exception) -> None:
        self._page.enter(Phase.LOAD, position)
        ref = self._ref(position)
        if isinstance(error, BadBatch):
            checking.attach_sample(error, ref)
        # A bad replacement is not recorded here, because its own batch records it.
        if position < self._size and not self._errors.try_skip(error, ref):
            raise error
        self._bad.add(position)

    def _without_replacement(self) -> BaseException:
        ref, cause = self._errors.skips[0]
        self._errors.skips.clear()
        assert cause is not None
        error = rebuilt(cause)
        add_note(error, f"sturdyloader: every sample tried in place of {ref.text} is bad too.")
        self._page.enter(Phase.LOAD)
        return error

    def _ref(self, position: int | None) -> SampleRef:
        if position is None:
            return SampleRef.of_indices(self._request, self._job.batched, None)
        return SampleRef.of_sample(self._indices[position], self._batch).with_files(
            self._job.dataset
        )

    @functools.cached_property
    def _batch(self) -> list[Any] | None:
        return self._request.plain_indices(True) if self._job.batched else None
