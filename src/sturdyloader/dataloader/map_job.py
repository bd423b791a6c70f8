"""Loading batches from a map-style dataset, one sample after another or in threads."""

import contextlib
import time
from bdb import BdbQuit
from collections.abc import Callable, Container, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data import Subset

from sturdyloader.bad_samples import culprits
from sturdyloader.dataloader.dataset_job import DatasetJob
from sturdyloader.dataloader.map_batches import MapBatchBuilder
from sturdyloader.errors import LoaderError
from sturdyloader.protocol.samples import Indices
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.randomness.own_generators import OwnGenerators, RandomState
from sturdyloader.recovery import source_state
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import summary

_LOAD = Phase.LOAD
_SEARCH_SECONDS = 10.0


class MapJob(DatasetJob):
    """A request is what the sampler yielded, or `Indices`."""

    _threads: "FetchThreads | None" = None

    @property
    def may_forget(self) -> bool:
        """ultralytics keeps the latest images only to draw a mosaic's other parts from."""
        return any(
            each.__module__ == "ultralytics.data.base" for each in type(self.dataset).__mro__
        )

    def open(self, worker: int, salt: int) -> None:
        super().open(worker, salt)
        count = self.errors.policy.fetch_threads
        if count > 1 and self.batched and not _loads_together(self.dataset):
            self._threads = FetchThreads(count, self.page)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
        super().close()

    def single_sample(self, request: Any, position: int) -> Any:
        index = Indices.of(request).candidates(self.batched)[position]
        return [index] if self.batched else index

    def has_source_state(self) -> bool:
        return source_state.is_kept(self.dataset)

    def source_state(self, *, of_pass: bool = True) -> Any:
        return source_state.save(self.dataset) or None

    def resume(self, state: Any) -> None:
        source_state.restore(self.dataset, state)

    def load(self, request: Any, arena: Arena) -> Any:
        try:
            return self._load(request, arena)
        except StopIteration as error:
            if not isinstance(self.dataset, Sized):  # it has no other way to end an epoch
                raise
            raise early_end_error() from error

    def _load(self, request: Any, arena: Arena) -> Any:
        self._arena = arena
        if self._is_guarded:
            indices = Indices.of(request)
            if indices.indices(self.batched):
                together = self.batched and _loads_together(self.dataset)
                with self._started(indices.indices(self.batched), self.errors.excluded) as ahead:
                    return MapBatchBuilder(
                        self, indices, self._fetch, ahead, together=together
                    ).batch()
            request = indices.index
        if self.batched:
            return self.finish(self._samples(request))
        self.page.enter(_LOAD, 0)
        return self.finish(self.dataset[request])

    def _started(
        self, indices: list[Any], excluded: Container[int]
    ) -> AbstractContextManager[dict[int, "Future[Any]"]]:
        if self._threads is None:
            return nullcontext({})
        wanted = [each for each in enumerate(indices) if each[0] not in excluded]
        return self._threads.started(lambda index: self._fetch([index])[0], wanted)

    def _fetch(self, indices: Any) -> Any:
        if self.batched and (fetch_all := getattr(self.dataset, "__getitems__", None)):
            return fetch_all(indices)
        return [self.dataset[index] for index in indices]

    def _samples(self, indices: Any) -> Any:
        dataset = self.dataset
        if _loads_together(dataset):
            self.page.enter(_LOAD, samples=len(indices) if hasattr(indices, "__len__") else 1)
            try:
                return dataset.__getitems__(indices)
            except Exception as error:
                if not self.errors.retries_left:
                    self._enter_culprit(indices, error)
                raise
        if self._threads is not None:
            indices = list(indices)
            with self._started(indices, ()) as ahead:
                return [self._threads.take(ahead, position) for position in range(len(indices))]
        if fetch_all := getattr(dataset, "__getitems__", None):  # a subset's, which torch calls
            return [fetch_all([index])[0] for index in self.page.each(indices)]
        return [dataset[index] for index in self.page.each(indices)]

    def _enter_culprit(self, indices: Any, error: Exception) -> None:
        position = first_failing_alone(self.dataset, indices, error, self.page, self.errors.own)
        self.page.enter(_LOAD, -1 if position is None else position)


def first_failing_alone(
    dataset: Any, indices: Any, error: Exception, page: StatusPage, own: OwnGenerators
) -> int | None:
    """Find the sample behind an error of `__getitems__`, unless that takes long."""
    if type(indices) is not list or isinstance(error, LoaderError | BdbQuit | MemoryError):
        return None
    if len(indices) == 1:
        return 0
    deadline = time.monotonic() + _SEARCH_SECONDS
    with RandomState.preserved(own):
        for position, index in enumerate(page.each(indices)):
            fault = culprits.failure_of(dataset.__getitems__, [index])
            if fault is not None and summary(fault) == summary(error):
                # One that fails whatever it is given has no culprit.
                others = position or not culprits.failure_of(dataset.__getitems__, indices[-1:])
                return position if others else None
            if time.monotonic() > deadline:
                break
    return None


def early_end_error() -> RuntimeError:
    return RuntimeError(
        "a map-style dataset or its collate_fn raised StopIteration, which would end the epoch "
        "early without a word. Look for a next() that has no default."
    )


def _loads_together(dataset: Any) -> bool:
    """Whether `__getitems__` does more than loop, so that a fault's sample cannot be told."""
    method = getattr(dataset, "__getitems__", None)
    if method and getattr(method, "__func__", None) is getattr(
        Subset, "__getitems__", NotImplemented
    ):
        return _loads_together(dataset.dataset)
    return bool(method)


class FetchThreads:
    """Fetches a batch's samples at once. The status page names the one that is being waited for."""

    def __init__(self, count: int, page: StatusPage) -> None:
        self._threads = ThreadPoolExecutor(count, "sturdyloader-fetch")
        self._page = page

    @contextlib.contextmanager
    def started(
        self, load: Callable[[Any], Any], indices: Iterable[tuple[int, Any]]
    ) -> Iterator[dict[int, "Future[Any]"]]:
        """Yield the samples to come, by position. No thread is still fetching afterwards."""
        ahead = {position: self._threads.submit(_call, load, index) for position, index in indices}
        try:
            yield ahead
        except Exception:
            self._finish(ahead)
            raise
        self._finish(ahead)

    def take(self, ahead: dict[int, "Future[Any]"], position: int) -> Any:
        self._page.enter(Phase.LOAD, position)
        return ahead.pop(position).result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _finish(self, ahead: dict[int, "Future[Any]"]) -> None:
        running = {position: future for position, future in ahead.items() if not future.cancel()}
        if running:
            status = self._page.read()
            for position, future in running.items():
                self._page.enter(Phase.LOAD, position)
                future.exception()
            self._page.enter(status.phase, -1 if status.position is None else status.position)


def _call(load: Callable[[Any], Any], index: Any) -> Any:
    """A frame of ours, by which a dump of stacks knows this thread for a busy one."""
    return load(index)
