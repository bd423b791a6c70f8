"""fastai's loaders, which show torch a stream of batches even if the dataset has indices.

A stream without a state has to be replayed after a death, which takes too long late in an epoch. So
this gives it one: the number of indices that the worker has used.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from fastai.data.load import DataLoader

from sturdyloader.dataloader.iterators import WorkerIterator
from sturdyloader.engine.worker_group import WorkerGroup


class SupervisedIterator(WorkerIterator):
    def _start_workers(self, loader: Any) -> WorkerGroup:
        if _reads_no_index_ahead(loader.d):
            self.dataset = _Batches(loader.d)  # type: ignore[assignment]
        return super()._start_workers(loader)


def _reads_no_index_ahead(loader: Any) -> bool:
    return bool(loader.indexed) and all(
        getattr(getattr(loader, name), "__func__", None) is getattr(DataLoader, name)
        for name in ("create_batches", "chunkify")
    )


class _Batches:
    def __init__(self, loader: Any) -> None:
        self.d = loader  # fastai's worker_init_fn looks for it under this name

    def __iter__(self) -> "_Pass":
        return _Pass(self.d)


class _Pass:
    def __init__(self, loader: Any) -> None:
        self._used = 0
        self._indices = iter(loader.sample())
        self._batches = loader.create_batches(self._counted())

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def state_dict(self) -> int:
        return self._used

    def load_state_dict(self, used: int) -> None:
        self._used, self._indices = used, itertools.islice(self._indices, used, None)

    def _counted(self) -> Iterator[Any]:
        for index in self._indices:
            self._used += 1
            yield index
