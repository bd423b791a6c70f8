"""`Pool`: the methods of `multiprocessing.Pool`."""

import contextlib
import dataclasses
import functools
import multiprocessing
import multiprocessing.pool
import multiprocessing.process
import operator
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, NoReturn, TypeVar, cast

from sturdyloader import policy as policies
from sturdyloader.engine.processes import HANDLER_SECONDS
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.engine.worker_group import WorkerGroup, WorkerView
from sturdyloader.errors import LoaderError
from sturdyloader.mp_pool import call_job
from sturdyloader.mp_pool.call_job import CallJob
from sturdyloader.mp_pool.feeder import Feeder, Submission
from sturdyloader.mp_pool.results import ApplyResult, Callback, IMapIterator, MapResult
from sturdyloader.policy import Policy
from sturdyloader.protocol.tasks import CALLS, JobSpec, Rerun
from sturdyloader.stats import Stats

_S = TypeVar("_S")
_T = TypeVar("_T")

_TERMINATED = "the pool was terminated before this task had finished."


@dataclasses.dataclass(frozen=True, eq=False)
class _WorkerView(WorkerView):
    """It is among `active_children()` too, which must not keep a dropped pool's workers running."""

    _has_ended: threading.Event
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def is_alive(self) -> bool:
        """Even if the pool has failed: then its results have the cause, and a poll would not."""
        with contextlib.suppress(ReferenceError):
            return not (self._has_ended.is_set() and self._group.wait_until_stopped(0))
        return False

    @property
    def _popen(self) -> Any:
        def poll() -> int | None:
            with contextlib.suppress(ReferenceError):
                return 0 if self._group.wait_until_stopped(0) else None
            return 0

        return types.SimpleNamespace(poll=poll, terminate=self.terminate)


class Pool(multiprocessing.pool.Pool):
    """`multiprocessing.Pool` for tasks that are safe to run twice.

    A task whose worker dies is run again, and one that keeps killing fails alone with
    `WorkerCrashed`. A task starts only if it fits into `policy.memory_limit`.
    """

    __module__ = "sturdyloader"

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: BaseContext | None = None,
        *,
        policy: Policy | None = None,
    ) -> None:
        if processes is None:
            processes = getattr(os, "process_cpu_count", os.cpu_count)() or 1
        if processes < 1:
            raise ValueError("Number of processes must be at least 1")
        is_count = isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        if maxtasksperchild is not None and not is_count:
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        context = context or multiprocessing.get_context()
        policy = self._settle_policy(policies.resolve(policy), context)
        self._job = job = self._make_job(
            initializer, tuple(initargs) if initializer else (), maxtasksperchild
        )
        self._runtime = runtime_of(self)
        name = cast(Any, context).Process.__name__.replace("Process", "PoolWorker")
        spec = JobSpec(processes, processes, Rerun(), workload=CALLS, name=name)
        self._workers = self._runtime.start_workers(job, spec, policy)
        self._feeder = Feeder(self._workers, processes, self._name_call)
        self._processes, self._owner = processes, os.getpid()
        self._state = "RUN"
        self._has_ended = threading.Event()
        group = weakref.proxy(self._workers)
        self._pool = [_WorkerView(group, seat, self._has_ended) for seat in range(processes)]
        cast(Any, multiprocessing.process)._children.update(self._pool)

    def stats(self) -> Stats:
        """Return the totals so far. A batch is a chunk of tasks here."""
        return self._runtime.stats()

    def apply(
        self, func: Callable[..., _T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}
    ) -> _T:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Callable[..., _T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callable[[_T], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> "multiprocessing.pool.AsyncResult[_T]":
        self._check_running()
        result = ApplyResult(callback, error_callback)
        self._submit(Submission(func, dict(kwds), True, result, packs_at_once=True), [args], 1)
        return result

    def map(
        self, func: Callable[[_S], _T], iterable: Iterable[_S], chunksize: int | None = None
    ) -> list[_T]:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(  # type: ignore[override]
        self,
        func: Callable[[_S], _T],
        iterable: Iterable[_S],
        chunksize: int | None = None,
        callback: Callable[[list[_T]], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> "multiprocessing.pool.AsyncResult[list[_T]]":
        return self._map(func, iterable, False, chunksize, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[_T]:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callable[[list[_T]], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> "multiprocessing.pool.AsyncResult[list[_T]]":
        return self._map(func, iterable, True, chunksize, callback, error_callback)

    def imap(
        self, func: Callable[[_S], _T], iterable: Iterable[_S], chunksize: int | None = 1
    ) -> "multiprocessing.pool.IMapIterator[_T]":
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Callable[[_S], _T], iterable: Iterable[_S], chunksize: int | None = 1
    ) -> "multiprocessing.pool.IMapIterator[_T]":
        return self._imap(func, iterable, chunksize, ordered=False)

    def close(self) -> None:
        """Take no more tasks. The workers end once those, and their threads, have finished."""
        if self._state == "RUN":
            self._state = "CLOSE"
            self._feeder.when_done(functools.partial(_end, self._workers, self._has_ended))

    def terminate(self) -> None:
        """End the workers now. Results that were not ready raise `LoaderError`."""
        self._state = "TERMINATE"
        if os.getpid() == self._owner:
            error = LoaderError(_TERMINATED)
            self._feeder.stop(error)
            self._workers.close(grace=0, wait=False)
            self._feeder.abandon(error)
            self._workers.wait_until_stopped(HANDLER_SECONDS)
            self._runtime.close(grace=0)
            self._has_ended.set()

    def join(self) -> None:
        if self._state == "RUN":
            raise ValueError("Pool is still running")
        self._feeder.wait()
        while not self._workers.wait_until_stopped(1):
            pass
        self._runtime.close()
        self._has_ended.set()

    def __enter__(self) -> "Pool":
        self._check_running()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        self.terminate()

    def __del__(self) -> None:
        """Its workers end by themselves, once the last task has finished."""

    def __repr__(self) -> str:
        return f"<sturdyloader.Pool state={self._state} pool_size={self._processes}>"

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    # What a subclass for one program's tasks may change.

    def _make_job(self, *args: Any) -> CallJob:
        return CallJob(*args)

    @staticmethod
    def _name_call(function: Any, args: Any, keywords: Any) -> str:
        return call_job.call_text(function, args, keywords)

    def _settle_policy(self, policy: Policy, context: BaseContext) -> Policy:
        """Tasks see the globals and the allocator that they would in the standard pool."""
        if policy.start_method == "auto":
            method = context.get_start_method()
            is_fresh = policy.fresh_workers or method == "spawn"
            method = "spawn" if is_fresh else method
            policy = dataclasses.replace(policy, start_method=method, fresh_workers=is_fresh)
        return dataclasses.replace(policy, reuse_memory=False)

    def _submit(self, submission: Submission, items: Iterable[Any], chunksize: int) -> None:
        self._job.note_function(submission.function)
        self._feeder.submit(submission, items, chunksize)

    def _check_running(self) -> None:
        if self._state != "RUN":
            raise ValueError("Pool not running")
        if os.getpid() != self._owner:
            raise LoaderError(
                f"this pool belongs to process {self._owner}, which this one was forked from. "
                "Make a new one here."
            )

    def _map(
        self,
        function: Callable[..., Any],
        iterable: Iterable[Any],
        is_spread: bool,
        chunksize: int | None,
        callback: Callback,
        error_callback: Callback,
    ) -> MapResult:
        self._check_running()
        items: Sequence[Any] = iterable if isinstance(iterable, range | tuple) else list(iterable)
        if chunksize is None:
            chunksize = max(-(-len(items) // (4 * self._processes)), 1)
        result = MapResult(len(items), chunksize, callback, error_callback)
        if items:
            self._submit(Submission(function, {}, is_spread, result), items, _checked(chunksize))
        return result

    def _imap(
        self,
        function: Callable[..., Any],
        iterable: Iterable[Any],
        chunksize: int | None,
        *,
        ordered: bool,
    ) -> IMapIterator:
        self._check_running()
        size = _checked(1 if chunksize is None else chunksize)
        result = IMapIterator(ordered=ordered, chunked=size > 1)
        self._submit(Submission(function, {}, False, result), iterable, size)
        return result


def _end(workers: WorkerGroup, has_ended: threading.Event) -> None:
    workers.drain()
    has_ended.set()


def _checked(chunksize: int) -> int:
    if operator.index(chunksize) < 1:
        raise ValueError(f"Chunksize must be 1+, not {chunksize!r}")
    return chunksize
