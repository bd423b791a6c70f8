"""torchdata's iterator, on supervised workers."""

import dataclasses
import threading
import types
from typing import Any

from torchdata.stateful_dataloader import stateful_dataloader as stock

from sturdyloader.integrations.torchdata.worker_queues import Workers
from sturdyloader.policy import Policy
from sturdyloader.text import log
from sturdyloader.torch_private.foreign import PinningInPool

_Stock: Any = stock._StatefulMultiProcessingDataLoaderIter


class SupervisedIterator(_Stock, PinningInPool):  # type: ignore[misc]
    policy: Policy
    _shutdown = True  # until torchdata has begun to set up

    def __init__(self, loader: Any, next_iter_state: Any) -> None:
        self._supervised = workers = Workers(loader.timeout, ordered=loader.in_order)
        context = types.SimpleNamespace(Queue=_Queue, Event=threading.Event, Process=workers.add)
        _Stock.__init__(self, _WithContext(loader, context), next_iter_state)

    @property
    def _workers(self) -> list[Any]:
        """Always empty, or torch's signal handler would raise when one of them dies."""
        return []

    @_workers.setter
    def _workers(self, processes: list[Any]) -> None:
        pass

    def _reset(self, loader: Any, first_iter: bool = False, prime_prefetch: bool = True) -> None:
        if first_iter:
            self._supervised.open(loader.real, _without_skipping(self.policy), self.pin)
        else:
            self._supervised.abandon_epoch()
        _Stock._reset(self, loader, first_iter, prime_prefetch)

    def _get_data(self) -> Any:
        return self._supervised.get()

    def _shutdown_workers(self) -> None:
        super()._shutdown_workers()
        self._supervised.finish()

    def __del__(self) -> None:
        super()._shutdown_workers()  # a finalizer must not wait, and a dropped pool ends by itself


def _without_skipping(policy: Policy) -> Policy:
    if policy.on_error != "raise":
        log.warn_once(
            "on_error does not apply to torchdata's StatefulDataLoader, whose state cannot record "
            "samples that were left out. To use it, take sturdyloader.StatefulDataLoader."
        )
    return dataclasses.replace(policy, on_error="raise")


class _WithContext:
    """The loader, but with another `multiprocessing_context`."""

    def __init__(self, loader: Any, context: Any) -> None:
        self.real = loader
        self.multiprocessing_context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class _Queue:
    """`Workers.add` gives `put` to those that lead to a worker."""

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass
