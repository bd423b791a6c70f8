"""Saving and restoring a source through `state_dict()`, without its user noticing."""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sturdyloader.objects.checksum import fingerprint
from sturdyloader.platform import CAN_FORK_AFTER_IMPORTS, fork_call
from sturdyloader.protocol.status_page import Phase
from sturdyloader.randomness.own_generators import OwnGenerators, RandomState
from sturdyloader.transport import codec
from sturdyloader.worker.job import Job

_T = TypeVar("_T")

_SECONDS = 10.0


def is_kept(source: Any) -> bool:
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    code = getattr(method := source.state_dict, "__code__", None)  # litdata's needs arguments
    return code is None or code.co_argcount - len(method.__defaults__ or ()) <= 1


def save(source: Any) -> tuple[Any, ...]:
    """Return the source's state in a tuple, which is empty if it keeps none."""
    if not is_kept(source):
        return ()
    # Some draw a seed for the resumed run, which must not change this one.
    with RandomState.preserved(OwnGenerators({"source": source})):
        return (source.state_dict(),)


def snapshot(source: Any) -> tuple[Any, ...]:
    return copy.deepcopy(save(source))


def restore(source: Any, saved: tuple[Any, ...]) -> None:
    for state in saved:
        source.load_state_dict(state)


class SourceStates:
    """A source whose state cannot be had or sent is still replayed from further back."""

    def __init__(self, job: Job, *, may_fork: bool) -> None:
        self._job, self._page = job, job.page
        self._may_fork = may_fork and CAN_FORK_AFTER_IMPORTS
        self._is_stuck = False

    def pickled(self, *, of_pass: bool = True, must_succeed: bool = False) -> bytes | None:
        """Unless it is `of_pass`, a stream's state is only that of its dataset."""
        if must_succeed:
            state = self._job.source_state(of_pass=of_pass)
            return None if state is None else codec.dumps(state)
        return self._take(codec.dumps, of_pass)

    def checksum(self) -> int | None:
        return self._take(lambda state: fingerprint(state, 0))

    def _take(self, convert: Callable[[Any], _T], of_pass: bool = True) -> _T | None:
        def take() -> _T | None:
            try:
                state = self._job.source_state(of_pass=of_pass)
                return None if state is None else convert(state)
            except Exception:
                return None

        if self._is_stuck or not self._job.has_source_state():
            return None
        # A fork has none of the source's threads. Without one, only its generators are put back.
        if not self._may_fork or threading.active_count() > 1 or torch.cuda.is_initialized():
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
