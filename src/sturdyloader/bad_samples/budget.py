"""The trainer's record of the samples that a loader has left out, and its budget for them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sturdyloader.events.bus import EventBus
from sturdyloader.events.types import SampleReturned, SampleSkipped
from sturdyloader.platform.ranks import ProcessRef, is_one_rank_of_many
from sturdyloader.policy import Policy, spelt
from sturdyloader.protocol.samples import MOST_IN_A_ROW, Skip
from sturdyloader.protocol.tasks import Recovery
from sturdyloader.stats import Skipped
from sturdyloader.text.units import counted
from sturdyloader.transport.exceptions import PackedException, add_note, rebuilt, summary

_AUTO_MOST = 100


class Skips(NamedTuple):
    """The samples that one batch lacks."""

    samples: Sequence[Skip]
    process: ProcessRef
    shortens_epoch: bool  # whether skipping them makes the epoch shorter


@dataclass
class _Passes:
    """What one worker's stream has left out."""

    before: set[Hashable] = field(default_factory=set)
    now: set[Hashable] = field(default_factory=set)
    is_under_way: bool = False


class SkipBudget:
    """Samples count when their batch is delivered, so prefetching plays no part."""

    def __init__(self, events: EventBus, delivered: Callable[[], int]) -> None:
        self._emit = events.emit
        self._delivered = delivered
        self._streak = 0, 0  # batches delivered, and results with skips since then
        self._reported = 0
        self._passes: defaultdict[int, _Passes] = defaultdict(_Passes)  # by worker
        self._named = 0  # the others are whole batches, or places in a stream
        self._texts: dict[Hashable, str] = {}  # which know what the run log may show
        self.samples: dict[Hashable, Skipped] = {}
        self.poison: dict[Hashable, PackedException] = {}  # never given to a worker again

    def charge(self, skips: Skips, policy: Policy, recovery: Recovery) -> BaseException | None:
        """Record what a batch lacks. Return the error to raise in its place, if there is one."""
        size, is_of_stream = recovery.size(), recovery.skip_shortens_epoch
        delivered, streak = self._streak
        streak = streak + 1 if delivered == self._delivered() else 0
        self._streak = self._delivered(), streak
        for ref, error in skips.samples:
            if error is None:
                self._take_back(ref.key)
                continue
            if is_of_stream:
                self._passes[_worker_of(skips.process)].now.add(ref.key)
            refusal = None
            if skips.shortens_epoch and policy.on_error == "skip" and is_one_rank_of_many():
                refusal = (
                    "Skipping it could leave this rank with fewer batches than the others, which "
                    'would then wait for ever. Use on_error="replace".'
                )
            elif streak > MOST_IN_A_ROW + 2 * len(self.samples):
                refusal = "The sampler yields nothing but bad samples."
            elif ref.key in self.samples:
                continue
            else:
                named = self._named + (ref.sample is not None)
                refusal = over_budget(len(self.samples) + 1, named, size, policy)
            if refusal:
                real = rebuilt(error)
                add_note(real, ref.note(skips.process))
                add_note(real, f"sturdyloader: {refusal}")
                return real
            facts = ref.text, summary(error)
            self._reported += 1
            event = SampleSkipped(
                *facts, policy.on_error, self._reported == 1, process=skips.process
            )
            self._emit(replace(event, is_routine=self._reported > len(self.samples) + _AUTO_MOST))
            self._named += ref.sample is not None
            self._texts[ref.key] = ref.text
            self.samples[ref.key] = Skipped(ref.sample, *map(str, facts))
        return None

    def note_loaded(self, request: Any, skips: Skips | None, recovery: Recovery) -> None:
        """A batch of a map-style dataset has come. Its samples are no longer out, unless again."""
        lacking = {ref.key for ref, _ in skips.samples} if skips else ()
        for key in recovery.keys(request):
            if key in self.samples and key not in lacking:
                self._take_back(key)

    def note_step(self, worker: int, *, ends_pass: bool) -> None:
        """A stream's item is no longer out once a whole pass of its worker has not failed there."""
        passes = self._passes[worker]
        if ends_pass and passes.is_under_way:
            for key in (passes.before - passes.now) & self.samples.keys():
                self._take_back(key)
            passes.before, passes.now = passes.now, set()
        passes.is_under_way = not ends_pass

    def _take_back(self, key: Hashable) -> None:
        if skipped := self.samples.pop(key, None):
            self._named -= skipped.sample is not None
            self._emit(SampleReturned(self._texts.pop(key)))


def over_budget(left_out: int, named: int, size: int | None, policy: Policy) -> str | None:
    """Say why that many may not be left out, if so. `named` of them are samples of the dataset."""
    most = _AUTO_MOST if policy.max_skipped == "auto" else policy.max_skipped
    setting = spelt("max_skipped", policy.max_skipped)
    if isinstance(most, int) and left_out > most:
        others = counted(left_out - 1, "other sample")
        return f"{others} had been left out, and {setting} allows no more."
    if policy.max_skipped == "auto" and size and 2 * named > size:
        return (
            f"That would leave out {named:,} of {counted(size, 'sample')}, which is more than "
            f"half, and {setting} allows no more. To go on, set it to a number or None."
        )
    return None


def _worker_of(process: ProcessRef) -> int:
    return process.name if isinstance(process.name, int) else 0
