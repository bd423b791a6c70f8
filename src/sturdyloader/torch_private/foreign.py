"""Bases that go between another library's iterator class and torch's, from which that derives."""

import functools
from typing import Any

import torch.distributed
from torch.utils.data import dataloader
from torch.utils.data._utils import pin_memory

from sturdyloader.torch_private.base_iterators import AnyLoader, BaseIterator


def is_stock_worker_iterator(cls: type) -> bool:
    return cls is dataloader._MultiProcessingDataLoaderIter


class Delegating(dataloader._MultiProcessingDataLoaderIter):
    """Starts none of torch's workers, and passes on all that it is asked to one of ours."""

    runs_on_sturdyloader = True
    inner: BaseIterator | None = None

    def __init__(self, loader: AnyLoader) -> None:
        self.inner = self.make_inner(loader)

    def make_inner(self, loader: AnyLoader) -> BaseIterator:
        raise NotImplementedError

    def __next__(self) -> Any:
        if self.inner is None:
            raise StopIteration
        return next(self.inner)

    @property
    def _runtime(self) -> Any:
        return getattr(self.inner, "_runtime", None)

    def __len__(self) -> int:
        return 0 if self.inner is None else len(self.inner)

    def _reset(self, loader: AnyLoader, first_iter: bool = False) -> None:
        if self.inner is None:
            self.inner = self.make_inner(loader)
        else:
            self.inner._reset(loader, first_iter)

    def _shutdown_workers(self) -> None:
        self.inner = None  # which ends its workers in a way that is safe in a finalizer


class PinningInPool(dataloader._BaseDataLoaderIter):
    """Keeps a subclass from starting torch's pinning thread, and holds the function instead."""

    runs_on_sturdyloader = True

    def __init__(self, loader: AnyLoader) -> None:
        super().__init__(loader)
        pin = functools.partial(pin_memory.pin_memory, device=self._pin_memory_device)
        self.pin = pin if self._pin_memory else None
        self._pin_memory = False


def store_of_ranks() -> Any:
    """Return the store through which the ranks have found each other, if there are any."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.distributed_c10d._get_default_store()
