"""batchgenerators' augmenters on supervised workers.

Their methods are plain functions, so that both the public subclasses and `install()` can use them.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from batchgenerators.dataloading import multi_threaded_augmenter as ordered_module
from batchgenerators.dataloading import nondet_multi_threaded_augmenter as unordered_module
from batchgenerators.dataloading.data_loader import DataLoader

from sturdyloader import policy as policies
from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.checking import Check
from sturdyloader.engine.loop import GRACE, SHORT_GRACE
from sturdyloader.engine.runtime import Supervised, runtime_of, settings_of
from sturdyloader.integrations.batchgenerators.runs import InlineRun, OrderedRun, Run
from sturdyloader.nnunet.source import is_nnunet
from sturdyloader.platform import locks
from sturdyloader.policy import Policy

_RUN = "_sturdyloader_run"
_FINALIZER_GRACE = 2.0  # as in later releases of batchgenerators
_starting = locks.RLock()


class _Augmenter(Supervised):
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __next__(self) -> Any:
        return next_batch(self, cast(Any, super()).__next__)

    def _start(self) -> None:
        start(self, *settings_of(self))

    def _finish(self, timeout: float = 10, force: bool = False) -> None:
        finish(self, timeout, force)

    def _close(self, grace: float) -> None:
        finish(self, grace)

    def __del__(self) -> None:
        if not self._is_finalizing():  # at exit the workers are gone, and modules may be too
            abandon(self)
            cast(Any, super()).__del__()


class NonDetMultiThreadedAugmenter(_Augmenter, unordered_module.NonDetMultiThreadedAugmenter):  # type: ignore[misc]
    """batchgenerators' class of this name, with supervised workers and a shared-memory ring."""

    __module__ = "sturdyloader"

    def __init__(
        self,
        data_loader: Any,
        transform: Any,
        num_processes: int,
        num_cached: int = 2,
        seeds: Any = None,
        pin_memory: bool = False,
        wait_time: float = 0.02,
        *,
        policy: Policy | None = None,
        checks: Iterable[Check] | None = None,
    ) -> None:
        self.policy = policies.resolve(policy)
        self.checks = checking.resolve(checks)
        super().__init__(
            data_loader, transform, num_processes, num_cached, seeds, pin_memory, wait_time
        )


class MultiThreadedAugmenter(_Augmenter, ordered_module.MultiThreadedAugmenter):  # type: ignore[misc]
    """batchgenerators' class of this name, with supervised workers and a shared-memory ring."""

    __module__ = "sturdyloader"

    def __init__(
        self,
        data_loader: Any,
        transform: Any,
        num_processes: int,
        num_cached_per_queue: int = 2,
        seeds: Any = None,
        pin_memory: bool = False,
        timeout: float = 10,
        wait_time: float = 0.02,
        *,
        policy: Policy | None = None,
        checks: Iterable[Check] | None = None,
    ) -> None:
        self.policy = policies.resolve(policy)
        self.checks = checking.resolve(checks)
        arguments = num_processes, num_cached_per_queue, seeds, pin_memory, timeout, wait_time
        with without_semaphores():
            super().__init__(data_loader, transform, *arguments)


@contextlib.contextmanager
def without_semaphores() -> Iterator[None]:
    """The ordered augmenter's constructor makes two events in /dev/shm, which we never share."""
    with _starting:
        stock, ordered_module.Event = ordered_module.Event, threading.Event
        try:
            yield
        finally:
            ordered_module.Event = stock


def _is_ordered(augmenter: Any) -> bool:
    return isinstance(augmenter, ordered_module.MultiThreadedAugmenter)


def _flag(augmenter: Any) -> str:
    return "was_initialized" if _is_ordered(augmenter) else "initialized"


def _is_started(augmenter: Any) -> bool:
    return bool(getattr(augmenter, _flag(augmenter), False))


def start(augmenter: Any, policy: Policy | None, checks: Sequence[Check] = ()) -> None:
    with _starting:
        if _is_started(augmenter):
            return
        source, ordered = augmenter.generator, _is_ordered(augmenter)
        if hasattr(source, "was_initialized") if ordered else isinstance(source, DataLoader):
            source.was_initialized = False
        run: Run | InlineRun
        if augmenter.num_processes == 0:
            source.set_thread_id(0)
            run = InlineRun(augmenter, source, policies.resolve(policy), checks, ordered=ordered)
        else:
            run = (OrderedRun if ordered else Run)(augmenter, policies.resolve(policy), checks)
        vars(augmenter)[_RUN] = run
        augmenter._processes = run.views()
        augmenter.abort_event, augmenter.pause_event = threading.Event(), threading.Event()
        setattr(augmenter, _flag(augmenter), True)


def next_batch(augmenter: Any, stock_next: Callable[[], Any]) -> Any:
    run = vars(augmenter).get(_RUN)
    if run is None:
        with _starting:
            if not _is_started(augmenter):
                augmenter._start()
            run = vars(augmenter).get(_RUN)
    if run is None:  # it has stock workers: from before `install()`, or started in its own way
        return stock_next()
    try:
        return run.next_batch()
    except Exception:
        # As in batchgenerators, a failure ends the workers and the next call starts new ones.
        if run.has_failed and vars(augmenter).get(_RUN) is run:
            finish(augmenter, SHORT_GRACE)
        raise


def unthreaded_run(augmenter: Any, policy: Policy | None) -> InlineRun | None:
    """Return what loads for a `SingleThreadedAugmenter`, if it reads from nnU-Net."""
    source, run = augmenter.data_loader, vars(augmenter).get(_RUN)
    if not is_nnunet(source):
        return None
    if not isinstance(run, InlineRun) or not run.serves(source, augmenter.transform):
        run = InlineRun(augmenter, source, policies.resolve(policy), (), ordered=False)
        vars(augmenter)[_RUN] = run
    return run


def abandon(augmenter: Any) -> None:
    """For finalizers, which must not wait. That of batchgenerators 0.25 passes no `force`."""
    finish(augmenter, _FINALIZER_GRACE, force=True)


def finish(augmenter: Any, timeout: float, force: bool = False) -> None:
    """With `force`, do not wait for the workers to end."""
    run = vars(augmenter).pop(_RUN, None)
    if run is None:
        return
    setattr(augmenter, _flag(augmenter), False)
    augmenter._processes = []
    augmenter.abort_event.set()
    if not _is_ordered(augmenter):
        augmenter.abort_event = augmenter.pause_event = None
    if force:
        run.abandon(min(timeout, GRACE))
    else:
        runtime_of(augmenter).close(min(timeout, GRACE))
