"""Loading batches from a map-style dataset."""

from typing import Any

from torch.utils.data import Subset

from sturdyloader.contract.samples import Indices
from sturdyloader.dataloader.dataset_job import DatasetJob
from sturdyloader.dataloader.map_batches import MapBatchBuilder
from sturdyloader.processes.status import Phase
from sturdyloader.transport.arena import Arena

_LOAD = Phase.LOAD


class MapJob(DatasetJob):
    """A request is what the sampler yielded, or `Indices`."""

    def single_sample(self, request: Any, position: int) -> Any:
        index = Indices.of(request).candidates(self.batched)[position]
        return [index] if self.batched else index

    def load(self, request: Any, arena: Arena) -> Any:
        self._arena = arena
        if self._is_guarded:
            indices = Indices.of(request)
            if indices.indices(self.batched):
                together = self.batched and _loads_together(self.dataset)
                return MapBatchBuilder(self, indices, self._fetch, together=together).batch()
            request = indices.index
        if self.batched:
            return self.finish(self._samples(request))
        self.page.enter(_LOAD, 0)
        return self.finish(self.dataset[request])

    def _fetch(self, indices: Any) -> Any:
        if self.batched and (fetch_all := getattr(self.dataset, "__getitems__", None)):
            return fetch_all(indices)
        return [self.dataset[index] for index in indices]

    def _samples(self, indices: Any) -> Any:
        dataset = self.dataset
        if _loads_together(dataset):
            self.page.enter(_LOAD, samples=len(indices) if hasattr(indices, "__len__") else 1)
            return dataset.__getitems__(indices)
        is_subset = getattr(dataset, "__getitems__", None)
        return self.page.load_each(_OneByOne(dataset) if is_subset else dataset, indices)


class _OneByOne:
    """A subset's samples by way of its `__getitems__`, which is the one that torch calls."""

    def __init__(self, subset: Any) -> None:
        self._subset = subset

    def __getitem__(self, index: Any) -> Any:
        return self._subset.__getitems__([index])[0]


def _loads_together(dataset: Any) -> bool:
    """Whether `__getitems__` does more than loop, so that a fault's sample cannot be told."""
    method = getattr(dataset, "__getitems__", None)
    if method and getattr(method, "__func__", None) is getattr(
        Subset, "__getitems__", NotImplemented
    ):
        return _loads_together(dataset.dataset)
    return bool(method)
