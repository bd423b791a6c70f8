"""The trainer's record of the samples that a loader has left out, and its budget for them."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from sturdyloader.events.bus import EventBus
from sturdyloader.events.types import SampleReturned, SampleSkipped
from sturdyloader.platform.ranks import ProcessRef, is_one_rank_of_many
from sturdyloader.policy import SETTINGS, Policy, spelt
from sturdyloader.protocol.samples import MOST_IN_A_ROW, Skip
from sturdyloader.stats import Skipped
from sturdyloader.text.units import counted
from sturdyloader.transport.exceptions import PackedException, add_note, rebuilt, summary


class Skips(NamedTuple):
    """The samples that one batch lacks."""

    samples: Sequence[Skip]
    process: ProcessRef
    shortens_epoch: bool  # whether skipping them makes the epoch shorter


class SkipBudget:
    """Samples count when their batch is delivered, so prefetching plays no part."""

    def __init__(self, events: EventBus, delivered: Callable[[], int]) -> None:
        self._emit = events.emit
        self._delivered = delivered
        self._streak = 0, 0  # batches delivered, and results with skips since then
        self._has_skipped = False
        self._named = 0  # the others are whole batches, or places in a stream
        self.samples: dict[Hashable, Skipped] = {}
        self.poison: dict[Hashable, PackedException] = {}  # never given to a worker again

    def charge(self, skips: Skips, policy: Policy, size: int | None = None) -> BaseException | None:
        """Record what a batch lacks. Return the error to raise in its place, if there is one.

        `size` is that of the dataset.
        """
        delivered, streak = self._streak
        streak = streak + 1 if delivered == self._delivered() else 0
        self._streak = self._delivered(), streak
        for ref, error in skips.samples:
            if error is None:
                if self.samples.pop(ref.key, None):
                    self._named -= 1
                    self._emit(SampleReturned(ref.text))
                continue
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
                refusal = over_budget(len(self.samples) + 1, policy) or over_half(
                    named, size, policy
                )
            if refusal:
                real = rebuilt(error)
                add_note(real, ref.note(skips.process))
                add_note(real, f"sturdyloader: {refusal}")
                return real
            facts = ref.text, summary(error)
            is_first, self._has_skipped = not self._has_skipped, True
            self._emit(SampleSkipped(*facts, policy.on_error, is_first, process=skips.process))
            self._named += ref.sample is not None
            self.samples[ref.key] = Skipped(ref.sample, *map(str, facts))
        return None


def over_budget(left_out: int, policy: Policy) -> str | None:
    """Say why that many samples may not be left out, if they may not."""
    most = policy.max_skipped
    if most is not None and left_out > most:
        others = counted(left_out - 1, "other sample")
        return f"{others} had been left out, and {spelt('max_skipped', most)} allows no more."
    return None


def over_half(left_out: int, size: int | None, policy: Policy) -> str | None:
    if policy.max_skipped == SETTINGS["max_skipped"].default and size and 2 * left_out > size:
        return (
            f"That would leave out {left_out:,} of {counted(size, 'sample')}, which is more than "
            "half. To go on all the same, use Policy(max_skipped=None) or `run --max-skipped none`."
        )
    return None
