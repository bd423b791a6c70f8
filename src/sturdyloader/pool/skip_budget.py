"""The trainer's record of the samples that a loader has left out, and its budget for them."""

import os
from collections.abc import Callable, Hashable, Sequence

import torch.distributed

from sturdyloader.policy import Policy
from sturdyloader.stats import Skipped
from sturdyloader.transport.exceptions import PackedException, add_note
from sturdyloader.units import counted
from sturdyloader.worker.error_handler import MOST_IN_A_ROW, Skip, first_line


class SkipBudget:
    """Samples count when their batch is delivered, so prefetching plays no part."""

    def __init__(self, log: Callable[[str], None], delivered: Callable[[], int]) -> None:
        self._delivered = delivered
        self._streak = 0, 0  # batches delivered, and results with omissions since then
        self._log = log
        self.samples: dict[Hashable, Skipped] = {}
        self.poison: dict[Hashable, PackedException] = {}  # never given to a worker again

    def charge(
        self, skips: Sequence[Skip], policy: Policy, where: str, *, shortens_epoch: bool
    ) -> BaseException | None:
        """Record what a batch lacks. Return the error to raise in its place, if there is one."""
        delivered, streak = self._streak
        streak = streak + 1 if delivered == self._delivered() else 0
        self._streak = self._delivered(), streak
        for ref, error in skips:
            refusal = None
            if shortens_epoch and policy.on_error == "skip" and _is_one_rank_of_many():
                refusal = (
                    "Skipping it could leave this rank with fewer batches than the others, which "
                    'would then wait for ever. Use on_error="replace".'
                )
            elif streak > MOST_IN_A_ROW + 2 * len(self.samples):
                refusal = "The sampler yields nothing but bad samples."
            elif ref.key in self.samples:
                continue
            elif policy.max_skipped is not None and len(self.samples) >= policy.max_skipped:
                refusal = (
                    f"{counted(len(self.samples), 'other sample')} had been left out, and "
                    f"Policy(max_skipped={policy.max_skipped}) allows no more."
                )
            if refusal:
                real = error.rebuild() if isinstance(error, PackedException) else error
                add_note(real, ref.note(where))
                add_note(real, f"sturdyloader: {refusal}")
                return real
            if not self.samples:
                self._log(_CONSEQUENCES[policy.on_error])
            self._log(f"leaving out {ref.text} in {where}: {first_line(error)}.")
            self.samples[ref.key] = Skipped(ref.sample, ref.text, first_line(error))
        return None


_CONSEQUENCES = {
    "skip": "this loader skips bad samples. Its batches may be smaller or fewer, and metrics "
    "computed from it no longer cover the whole data set.",
    "replace": "this loader replaces bad samples. Metrics computed from it now cover other "
    "samples: some not at all, and some twice.",
}


def _is_one_rank_of_many() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")
