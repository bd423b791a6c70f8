"""Saving and restoring a source through `state_dict()`, without its user noticing."""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sturdyloader.objects.checksum import fingerprint
from sturdyloader.platform import CAN_FORK_AFTER_IMPORTS, fork_call
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import OwnGenerators
from sturdyloader.transport import codec
from sturdyloader.worker.job import Job

_T = TypeVar("_T")

_SECONDS = 10.0


def is_kept(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def save(source: Any) -> tuple[Any, ...]:
    """Return the source's state in a tuple, which is empty if it keeps none."""
    if not is_kept(source):
        return ()
    # Some draw a seed for the resumed run, which must not change this one.
    own = OwnGenerators({"source": source})
    generators, states = rng.capture(), own.capture()
    try:
        return (source.state_dict(),)
    finally:
        if rng.capture() != generators:
            rng.restore(generators)
        own.restore(
            {
                path: states[path]
                for path, now in own.capture().items()
                if states.get(path, now) != now
            }
        )


def snapshot(source: Any) -> tuple[Any, ...]:
    return copy.deepcopy(save(source))


def restore(source: Any, saved: tuple[Any, ...]) -> None:
    for state in saved:
        source.load_state_dict(state)


class SourceStates:
    """A source whose state cannot be had or sent is still replayed from further back."""

    def __init__(self, job: Job, page: StatusPage) -> None:
        self._job, self._page = job, page
        self._is_stuck = False

    def pickled(self) -> bytes | None:
        return self._take(codec.dumps)

    def checksum(self) -> int | None:
        return self._take(lambda state: fingerprint(state, 0))

    def _take(self, convert: Callable[[Any], _T]) -> _T | None:
        def take() -> _T | None:
            try:
                return None if (state := self._job.source_state()) is None else convert(state)
            except Exception:
                return None

        if self._is_stuck or not self._job.has_source_state():
            return None
        # A fork has none of the source's threads. Without one, only its generators are put back.
        if (
            not CAN_FORK_AFTER_IMPORTS
            or threading.active_count() > 1
            or torch.cuda.is_initialized()
        ):
            return take()
        try:
            return fork_call.call(take, _SECONDS, lambda: self._page.enter(Phase.IDLE))
        except fork_call.NoAnswer:
            self._is_stuck = True
        except OSError:
            pass
        finally:
            self._page.enter(Phase.LOAD)
        return None
