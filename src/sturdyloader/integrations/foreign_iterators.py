"""Choosing our iterator for a library that builds torch's iterator itself, or a subclass of it."""

from typing import Any

from sturdyloader import policy as policies
from sturdyloader.dataloader.iterators import WorkerIterator, uses_threads
from sturdyloader.policy import Policy
from sturdyloader.torch_private.base_iterators import require_known_behaviour
from sturdyloader.torch_private.foreign import is_stock_worker_iterator

_FASTAI = "fastai.data.load._FakeLoader"
_LITDATA = "litdata.streaming.dataloader._StreamingMultiProcessingDataLoaderIter"
_TORCHDATA = (
    "torchdata.stateful_dataloader.stateful_dataloader._StatefulMultiProcessingDataLoaderIter"
)


def new_iterator(cls: type, loader: Any, policy: Policy | None) -> Any:
    """Return an iterator for `cls.__new__`, a reason to leave it alone, or None if it is unknown.

    Python goes on to call `__init__` only if the result is an instance of `cls`.
    """
    if not is_stock_worker_iterator(cls) and _name(cls) not in (_LITDATA, _TORCHDATA):
        return None  # an unknown subclass may depend on any detail of torch's workers
    if uses_threads(loader):
        return "its workers are threads"
    require_known_behaviour()
    policy = policies.resolve(policy)
    if _name(cls) == _LITDATA:
        from sturdyloader.integrations import litdata

        return litdata.obstacle(loader) or _blank(litdata.SupervisedIterator, policy)
    if _name(cls) == _TORCHDATA:
        from sturdyloader.integrations import torchdata

        if obstacle := torchdata.obstacle(loader):
            return obstacle
        from sturdyloader.integrations.torchdata.supervised_iterator import SupervisedIterator

        return _blank(SupervisedIterator, policy)
    if _name(type(loader)) == _FASTAI:
        from sturdyloader.integrations import fastai

        return fastai.SupervisedIterator(loader, policy, ())
    return WorkerIterator(loader, policy, ())


def _blank(cls: type, policy: Policy) -> Any:
    iterator: Any = object.__new__(cls)
    iterator.policy = policy
    return iterator


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
