"""litdata's `StreamingDataLoader`. Its own iterator class prepares the dataset, and ours loads."""

import copy
import weakref
from typing import Any

from litdata.streaming import dataloader as stock

from sturdyloader.dataloader.iterators import WorkerIterator
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.policy import Policy
from sturdyloader.torch_private.foreign import Delegating

_Stock: Any = stock._StreamingMultiProcessingDataLoaderIter

# `Delegating` has the first two run, and `_Workers` does what the last one does.
_KNOWN_METHODS = {"__init__", "_shutdown_workers", "_try_put_index"}


def obstacle(loader: Any) -> str | None:
    methods = {name for name, value in vars(_Stock).items() if callable(value)}
    if methods - _KNOWN_METHODS or not _resumes_as_known():
        return "this release of litdata differs from the known ones"
    if getattr(loader, "_profile_batches", False) or getattr(loader, "_profile_cprofile", False):
        return "litdata's profilers need torch's own workers"
    return None


def _resumes_as_known() -> bool:
    return {"restore", "_indexes", "pop"} <= {*_Stock._try_put_index.__code__.co_names}


class _Delegating(Delegating):
    policy: Policy
    _indexes: list[int]

    def make_inner(self, loader: Any) -> WorkerIterator:
        return _Workers(loader, self.policy, self._indexes)


class SupervisedIterator(_Stock, _Delegating):  # type: ignore[misc]
    pass


class _Workers(WorkerIterator):
    def __init__(self, loader: Any, policy: Policy, first_workers: list[int]) -> None:
        """After a resume, `first_workers` finish the round that was cut short."""
        self._loader = weakref.ref(loader)
        self._first_workers = first_workers
        super().__init__(loader, policy, ())

    def _assign(self, index: Any) -> None:
        if self._first_workers and getattr(self._loader(), "restore", False):
            self._submit(index, self._first_workers.pop(0))
        else:
            super()._assign(index)

    def _start_workers(self, loader: Any) -> WorkerGroup:
        given = loader.collate_fn
        loader.collate_fn = _without_shared_memory(given)
        try:
            return super()._start_workers(loader)
        finally:
            loader.collate_fn = given


def _without_shared_memory(collate_fn: Any) -> Any:
    """litdata's own segments outlast a killed worker, and hide a batch from a replay's checksum."""
    if not isinstance(collate_fn, stock.StreamingDataLoaderCollateFn):
        return collate_fn
    plain = copy.copy(collate_fn)
    plain.shm_coalesce, plain.collate_fn = False, _without_shared_memory(plain.collate_fn)
    return plain
