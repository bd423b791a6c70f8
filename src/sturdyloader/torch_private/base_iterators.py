"""The DataLoader's iterators and fetchers."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader
from torch.utils.data._utils import pin_memory

from sturdyloader.torch_private import unsupported, warning_origin

AnyLoader = dataloader.DataLoader[Any]

warning_origin.skip_our_frames()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep our own work out of the user's profile."""
    if not torch.autograd._profiler_enabled():
        yield
        return
    torch.autograd._enable_record_function(False)  # for this thread alone
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


class _PlainNames(dataloader._BaseDataLoaderIter):
    """torch's iterator base, which draws the seeds and owns the sampler, under plain names."""

    runs_on_sturdyloader = True

    def __init__(self, loader: AnyLoader) -> None:
        super().__init__(loader)
        self.dataset = self._dataset
        self.base_seed = cast(int, self._base_seed)
        self.batched: bool = self._auto_collation
        self.iterable: bool = self._dataset_kind == dataloader._DatasetKind.Iterable
        self.pins: bool = self._pin_memory

    def wrap_sampler(self, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._sampler_iter = wrap(self._sampler_iter)


class BaseIterator(_PlainNames):
    """For an iterator that has workers."""

    def next_batch(self) -> Any:
        raise NotImplementedError

    def before_epoch(self, *, first: bool) -> None:
        """Called just before the sampler's `__iter__`."""

    def begin_epoch(self, loader: AnyLoader, *, first: bool) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __next__(self) -> Any:
        if self.iterable or torch.autograd._profiler_enabled():
            return super().__next__()
        batch = self.next_batch()  # without the profiler's marker, which costs as much as a batch
        self._num_yielded += 1
        return batch

    def next_index(self) -> Any:
        return cast(Any, self)._next_index()

    @property
    def shared_seed(self) -> int | None:
        """The seed that all workers give their data pipes in this epoch."""
        return self._shared_seed

    @shared_seed.setter
    def shared_seed(self, seed: int | None) -> None:
        self._shared_seed = seed

    def init_function(self, loader: AnyLoader) -> Callable[[int], None] | None:
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            shard = dataloader._sharding_worker_init_fn
            return functools.partial(shard, loader.worker_init_fn, self._world_size, self._rank)
        return loader.worker_init_fn

    def pin_function(self) -> Callable[[Any], Any]:
        return functools.partial(pin_memory.pin_memory, device=self._pin_memory_device)

    def _next_data(self) -> Any:
        return self.next_batch()

    def _reset(self, loader: AnyLoader, first_iter: bool = False) -> None:
        self.before_epoch(first=first_iter)
        super()._reset(loader, first_iter)
        self.begin_epoch(loader, first=first_iter)

    def first_epoch(self, loader: AnyLoader) -> None:
        self._reset(loader, first_iter=True)

    def _shutdown_workers(self) -> None:
        """Training frameworks end persistent workers by this name."""
        self.close()


class _AsMapStyle:
    """The loader, but its iterator makes a fetcher that does not touch the dataset."""

    _dataset_kind = dataloader._DatasetKind.Map

    def __init__(self, loader: AnyLoader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class InProcessIterator(_PlainNames, dataloader._SingleProcessDataLoaderIter):
    """torch's iterator for `num_workers=0`."""

    def __init__(self, loader: AnyLoader, *, begins_pass: bool = True) -> None:
        """Unless it `begins_pass`, it does not call the dataset's `__iter__`."""
        super().__init__(loader if begins_pass else cast(Any, _AsMapStyle(loader)))
        self._dataset_kind = loader._dataset_kind
        self.iterable = self._dataset_kind == dataloader._DatasetKind.Iterable
        self.fetcher = self._dataset_fetcher
        fetch = weakref.WeakMethod(self._fetch)  # a cycle would keep the dataset's iterator alive
        self._dataset_fetcher = types.SimpleNamespace(fetch=lambda index: cast(Any, fetch())(index))

    def _fetch(self, index: Any) -> Any:
        return self.fetcher.fetch(index)


def indices_of(loader: AnyLoader) -> Iterator[Any]:
    return cast(Iterator[Any], iter(loader._index_sampler))


def has_persistent_iterator(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def drop_persistent_iterator(loader: AnyLoader) -> None:
    loader._iterator = None


def stock_worker_iterator(loader: AnyLoader) -> Any:
    return dataloader._MultiProcessingDataLoaderIter(loader)


def iterable_fetcher(
    dataset: Any, batched: bool, collate_fn: Callable[[Any], Any], drop_last: bool
) -> Any:
    kind = dataloader._DatasetKind
    return kind.create_fetcher(kind.Iterable, dataset, batched, collate_fn, drop_last)


def fetcher_of(loader: AnyLoader) -> Any:
    arguments = loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
    return dataloader._DatasetKind.create_fetcher(loader._dataset_kind, *arguments)


def iterator_of(fetcher: Any) -> Any:
    return fetcher.dataset_iter


@functools.cache
def require_known_behaviour() -> None:
    """Try out what we override or set. If torch no longer looked at it, nothing would raise."""
    try:
        with torch.device("cpu"), unrecorded():
            works = _trial_works()
    except Exception as error:
        raise unsupported(f"the DataLoader's iterator has changed ({error})") from error
    if not works:
        raise unsupported("the DataLoader's iterator has changed")


def _trial_works() -> bool:
    epochs = []

    class WithWorkers(BaseIterator):
        def begin_epoch(self, loader: AnyLoader, *, first: bool) -> None:
            epochs.append(first)
            self.wrap_sampler(lambda indices: (-index for index in indices))
            self.needs = self.shared_seed, self._world_size, self._rank, self.pin_function()
            self.iterable = first  # to take both ways through `__next__`

        def next_batch(self) -> Any:
            return self.next_index()

    class InProcess(InProcessIterator):
        def _fetch(self, index: Any) -> Any:
            return -super()._fetch(index)

    class Loader(dataloader.DataLoader[Any]):
        def _get_iterator(self) -> Any:
            if not self.num_workers:
                return InProcess(self)
            (iterator := WithWorkers(self)).first_epoch(self)
            return iterator

    data: Any = range(3)
    loader = Loader(data, None, num_workers=1, persistent_workers=True, generator=torch.Generator())
    passes = [list(loader), list(loader)]
    drop_persistent_iterator(loader)
    passes += [list(loader), list(Loader(data, None, generator=torch.Generator()))]
    fetcher = iterable_fetcher(data, True, list, False)
    stream = next(iterator_of(fetcher)), fetcher.fetch([None] * 3), fetcher.ended
    return (passes, epochs, stream) == ([[0, -1, -2]] * 4, [True, False, True], (0, [1, 2], True))
