"""Warning of mistakes that silently repeat data. Each is said once, and changes nothing."""

import re
import sys
import traceback
from typing import Any

import torch

from sturdyloader.events.bus import EventBus
from sturdyloader.events.types import FirstDraws, GeneratorUsed, Notice, StreamBegan
from sturdyloader.text import private_text

_SAME_DRAWS = (
    "all workers draw the same random numbers from {path}, of which each has a copy. Seed it in "
    "worker_init_fn, from get_worker_info().seed."
)
_SAME_STREAM = (
    "all {workers} workers yield the same batches, so an epoch has each sample {workers} times. "
    "Split the stream by get_worker_info().id in __iter__, or use one worker."
)
_SAME_EPOCHS = (
    "each epoch draws the same random numbers from {path}, so its augmentations repeat. Seed it in "
    "worker_init_fn from get_worker_info().seed, which differs between epochs."
)
_SAME_ORDER = (
    "each epoch has the same order, and on each rank the same samples. If this loader is for "
    "training, call its DistributedSampler's set_epoch(epoch) before each epoch."
)
_MIXING = "dataset._iterator._rng"  # by which litdata chooses the dataset, and not the sample
_GLOBALS = "`random`", "`numpy.random`", "torch's global generator"
_EVALUATING = re.compile(r"valid|eval|predict|infer|^_*(val|test)(_(loop|step|epoch))?$")


class Repeats:
    """One loader's. Workers send checksums of how they begin."""

    def __init__(self, events: EventBus) -> None:
        self._events = events
        self._said: set[str] = set()
        self._alike: dict[str, dict[int, int]] = {}  # by path and worker
        self._first_draws: dict[int, dict[str | int, int]] = {}  # by worker, in the epoch before
        self._repeating: dict[int, set[str | int]] = {}
        self._order: object = None
        self._may_be_training = False

    def begin_epoch(self) -> None:
        """In the caller. A validation may well repeat itself."""
        self._repeating = {}
        self._may_be_training = torch.is_grad_enabled() and not any(
            _EVALUATING.search(frame.f_code.co_name)
            for frame, _ in traceback.walk_stack(sys._getframe())
        )

    def end_epoch(self, sampler: Any) -> None:
        if type(sampler) is torch.utils.data.DistributedSampler and sampler.shuffle:
            before, self._order = self._order, (sampler.seed, sampler.epoch)
            if before == self._order and self._may_be_training:
                self._say(_SAME_ORDER)

    def note(
        self, event: GeneratorUsed | StreamBegan | FirstDraws, worker: int, workers: int
    ) -> None:
        if isinstance(event, FirstDraws):
            before, self._first_draws[worker] = self._first_draws.get(worker, {}), event.checksums
            same = self._repeating[worker] = {
                path for path, _ in before.items() & event.checksums.items()
            }
            same = same.intersection(*self._repeating.copy().values())
            if same and len(self._repeating) == workers and self._may_be_training:
                self._say(_SAME_EPOCHS, path=_shown(min(same, key=str)))
        elif workers > 1 and getattr(event, "path", "") != _MIXING:
            path = event.path if isinstance(event, GeneratorUsed) else ""
            checksums = self._alike.setdefault(path, {})
            checksums[worker] = event.checksum
            if len(checksums) == workers and len({*self._alike.pop(path).values()}) == 1:
                self._say(_SAME_DRAWS if path else _SAME_STREAM, path=_shown(path), workers=workers)

    def _say(self, text: str, **values: Any) -> None:
        # A generator that all workers share repeats between epochs too, and has the same remedy.
        if text not in self._said and not (text is _SAME_EPOCHS and _SAME_DRAWS in self._said):
            self._said.add(text)
            self._events.emit(Notice(private_text.formatted(text, **values), once=True))


def _shown(path: str | int) -> str:
    return _GLOBALS[path] if isinstance(path, int) else private_text.of_path(path)
