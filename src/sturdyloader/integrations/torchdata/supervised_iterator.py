"""torchdata's iterator, with supervised workers that answer its messages as its own would."""

import dataclasses
import functools
import inspect
import threading
import time
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import stateful_dataloader
from torchdata.stateful_dataloader import worker as stock
from torchdata.stateful_dataloader.incremental_state import _IncrementalWorkerState

from sturdyloader.dataloader.in_process import recovery_of
from sturdyloader.dataloader.map_job import MapJob
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.interrupts import interrupted
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.integrations.torchdata.stream_job import (
    Ended,
    Fetch,
    FirstPass,
    StreamJob,
    state_from,
)
from sturdyloader.policy import Policy
from sturdyloader.protocol.tasks import JobSpec, NewPass, Signal
from sturdyloader.text import log
from sturdyloader.torch_private.foreign import PinningInPool

_Stock: Any = stateful_dataloader._StatefulMultiProcessingDataLoaderIter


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


class Workers:
    """Map-style datasets have no state here, so only streams are asked for theirs."""

    def __init__(self, timeout: float, *, ordered: bool) -> None:
        self._timeout, self._ordered = timeout, ordered
        self._arguments: list[dict[str, Any]] = []  # of each of torchdata's processes
        self._messages: dict[int, Any] = {}  # that await an answer, by task and oldest first
        self._answers: deque[Any] = deque()  # that need no worker
        self._ended: set[int] = set()
        self._states: dict[int, Any] = {}  # from which each worker's next change is counted

    def add(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        """Stands for `multiprocessing.Process`."""
        arguments = dict(inspect.signature(target).bind(*args).arguments)
        arguments.pop("index_queue").put = functools.partial(self._put, arguments["worker_id"])
        self._arguments.append(arguments)
        return types.SimpleNamespace(start=lambda: None)

    def open(self, loader: Any, policy: Policy, pin: Callable[[Any], Any] | None) -> None:
        given, count = self._arguments[0], len(self._arguments)
        self.dataset, self.batched = given["dataset"], given["auto_collation"]
        self.iterable = isinstance(self.dataset, IterableDataset)
        self._kind = given["dataset_kind"]
        job = (StreamJob if self.iterable else MapJob)(
            dataset=self.dataset,
            collate_fn=given["collate_fn"],
            checks=(),
            worker_init_fn=given["init_fn"],
            batched=self.batched,
            drop_last=given["drop_last"],
            workers=count,
            base_seed=given["base_seed"],
            shared_seed=given["shared_seed"],
        )
        if isinstance(job, StreamJob):
            job.kind, job.saved = self._kind, [each["worker_state"] for each in self._arguments]
        window = loader.prefetch_factor * count
        spec = JobSpec(count, window, recovery_of(self), caller_may_help=True, pin=pin)
        self._group = runtime_of(loader).start_workers(
            job, spec, policy, loader.multiprocessing_context
        )

    def abandon_epoch(self) -> None:
        self._group.abandon_results()
        self._messages.clear()
        self._answers.clear()
        self._ended.clear()

    def finish(self) -> None:
        self._group.finish()

    def get(self) -> Any:
        """Return the next item of torchdata's queue of results."""
        if self._answers:
            return self._answers.popleft()
        began = time.monotonic()
        while self._messages:
            due = next(iter(self._messages)) if self._ordered else None
            result = self._group.peek(due, self._timeout)
            answer = self._answer(self._messages[result.task_id], result)
            self._group.remove(result)
            del self._messages[result.task_id]
            if result.error is None and not result.is_empty:
                self._group.count_delivery(began)
            if answer is not None:
                return answer
        raise interrupted()  # only that can have lost the answer that torchdata is waiting for

    def _put(self, worker: int, message: Any) -> None:
        if message is None:  # the workers end together, in `finish`
            return
        if isinstance(message, tuple):
            index, wants_state = message[1]
            size = len(index) if self.batched and hasattr(index, "__len__") else 1
            if self.iterable:
                task = self._group.submit(Fetch(size, wants_state), worker)
            else:
                task = self._group.submit(index, worker, samples=size)
        elif not self.iterable:
            state = stock._make_state_dict(worker, self._kind, None, self.dataset)
            self._answers.append((message, stock._AckStartup(worker, state)))
            return
        elif isinstance(message, stock._AckStartup):
            task = self._group.submit(FirstPass(None), worker)
        else:
            task = self._group.submit(NewPass(message.seed), worker)
        self._messages[task] = message

    def _answer(self, message: Any, result: Result) -> Any:
        """A result without a batch is marked as empty, so that it is not counted as one."""
        worker = result.worker
        if not isinstance(message, tuple):
            return message, self._acknowledgement(message, result)
        if worker in self._ended:  # as torchdata's workers, which ignore the rest
            result.batch = Signal.NOTHING
            return None
        if result.error is not None:
            return message[0], (_Failure(result), worker, None)
        if not self.iterable:
            return message[0], (result.batch, worker, None)
        states = self._states[worker]
        if result.ends_pass:  # without `Ended`, which only an inexact recovery can bring about
            batch, state = Ended(), states.get_state()
        else:
            batch, state = result.batch[0], state_from(result.batch[1])
        if isinstance(batch, Ended):
            batch, result.batch = stock._IterableDatasetStopIteration(worker), Signal.NOTHING
            self._ended.add(worker)
            self._group.submit(Fetch(1, False), worker, wanted=False)  # so that it records its end
        return message[0], (batch, worker, state and states.generate_delta(state))

    def _acknowledgement(self, message: Any, result: Result) -> Any:
        worker = result.worker
        if result.error is not None:
            return stock._AckStartup(worker, _Failure(result))
        state, result.batch = state_from(result.batch[1]), Signal.NOTHING
        saved = self._arguments[worker]["worker_state"]
        if saved is None or not isinstance(message, stock._AckStartup):
            self._states[worker] = _IncrementalWorkerState(state)
            return stock._AckStartup(worker, state)
        self._states[worker] = states = _IncrementalWorkerState(saved)
        return stock._AckStartup(worker, states.generate_delta(state), is_delta=True)


class _Failure(stock.ExceptionWrapper):  # type: ignore[misc]
    """Raises the worker's own exception, and not a copy that is made from its text."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def reraise(self) -> None:
        self._result.unwrap()
