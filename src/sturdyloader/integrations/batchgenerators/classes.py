"""`sturdyloader.NonDetMultiThreadedAugmenter` and `sturdyloader.MultiThreadedAugmenter`."""

import sys
from collections.abc import Iterable
from typing import Any, cast

from batchgenerators.dataloading import multi_threaded_augmenter as ordered
from batchgenerators.dataloading import nondet_multi_threaded_augmenter as unordered

from sturdyloader import policy as policies
from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.checking import Check
from sturdyloader.engine.runtime import Supervised, settings_of
from sturdyloader.integrations.batchgenerators import methods
from sturdyloader.policy import Policy


class _Augmenter(Supervised):
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __next__(self) -> Any:
        return methods.next_batch(self, cast(Any, super()).__next__)

    def _start(self) -> None:
        methods.start(self, *settings_of(self))

    def _finish(self, timeout: float = 10, force: bool = False) -> None:
        methods.finish(self, timeout, force)

    def _close(self, grace: float) -> None:
        methods.finish(self, grace)

    def __del__(self) -> None:
        if not self._is_finalizing():  # by then the workers are gone, and any module may be
            methods.abandon(self)
            cast(Any, super()).__del__()


class NonDetMultiThreadedAugmenter(_Augmenter, unordered.NonDetMultiThreadedAugmenter):  # type: ignore[misc]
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


class MultiThreadedAugmenter(_Augmenter, ordered.MultiThreadedAugmenter):  # type: ignore[misc]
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
        with methods.without_semaphores():
            super().__init__(data_loader, transform, *arguments)
