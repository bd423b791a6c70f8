"""Every use of torch's private names."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch.multiprocessing import reductions
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker

AnyLoader = dataloader.DataLoader[Any]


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


class InProcessIterator(_PlainNames, dataloader._SingleProcessDataLoaderIter):
    """torch's iterator for `num_workers=0`."""

    def __init__(self, loader: AnyLoader) -> None:
        super().__init__(loader)
        self.fetcher = self._dataset_fetcher
        fetch = weakref.WeakMethod(self._fetch)  # a cycle would keep the dataset's iterator alive
        self._dataset_fetcher = types.SimpleNamespace(fetch=lambda index: cast(Any, fetch())(index))

    def _fetch(self, index: Any) -> Any:
        return self.fetcher.fetch(index)


def indices_of(loader: AnyLoader) -> Iterator[Any]:
    return cast(Iterator[Any], iter(loader._index_sampler))


def drop_persistent_iterator(loader: AnyLoader) -> None:
    loader._iterator = None


def stock_worker_iterator(loader: AnyLoader) -> Any:
    return dataloader._MultiProcessingDataLoaderIter(loader)


def iterable_fetcher(
    dataset: Any, batched: bool, collate_fn: Callable[[Any], Any], drop_last: bool
) -> Any:
    kind = dataloader._DatasetKind
    return kind.create_fetcher(kind.Iterable, dataset, batched, collate_fn, drop_last)


def iterator_of(fetcher: Any) -> Any:
    return fetcher.dataset_iter


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    return list(worker._generate_state(base_seed, worker_id))


def set_worker_info(worker_id: int, workers: int, seed: int, dataset: Any) -> None:
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=workers, seed=seed, dataset=dataset
    )


def clear_worker_info() -> None:
    worker._worker_info = None


def seed_data_pipe(dataset: Any, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def is_stock_collate(collate_fn: Callable[[Any], Any]) -> bool:
    """Whether only torch's own code would run, which keeps nothing of what it makes."""
    functions: Iterable[Any] = collate.default_collate_fn_map.values()
    return collate_fn is collate.default_collate and all(
        getattr(function, "__module__", None) == collate.__name__ for function in functions
    )


def stock_collate_with(stack: Callable[[Any], torch.Tensor | None]) -> Callable[[Any], Any]:
    """Return `default_collate`, but with `stack` for the tensors that it does not refuse."""
    stock = collate.default_collate_fn_map[torch.Tensor]

    def collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        try:
            stacked = stack(batch)
        except Exception:  # torch's own function will raise torch's own error
            stacked = None
        return stock(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    functions = {**collate.default_collate_fn_map, torch.Tensor: collate_tensors}
    return functools.partial(collate.collate, collate_fn_map=functions)


def redirect_shared_storage(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Serve the storage that collation asks for in a worker, which torch puts in /dev/shm."""

    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        if torch.device(device).type == "cpu":
            return allocate(size)
        return torch.UntypedStorage(size, device=device)

    cast(Any, torch.UntypedStorage)._new_shared = classmethod(new_shared)


@dataclasses.dataclass(frozen=True)
class SubclassRecipe:
    """torch's pickle of a tensor subclass, with a plain tensor in place of the whole storage."""

    rebuild: Callable[..., Any]
    plain: torch.Tensor
    cls: type
    state: Any


def subclass_recipe(tensor: torch.Tensor, reduced: Any) -> SubclassRecipe | None:
    """Return None unless `reduced`, the tensor's own reduction, is the standard one."""
    if not isinstance(reduced, tuple) or reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return None
    inner, cls, _, state = reduced[1]
    if inner.__name__ not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        plain.requires_grad_(tensor.requires_grad)
    return SubclassRecipe(reduced[0], plain, cls, state)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the indices and values of a sparse tensor, coalesced or not."""
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def share_with_many(storage: torch.UntypedStorage) -> Any:
    """Return a reduction of `storage` that any number of processes may open.

    Where torch shares by name, as on macOS and Windows, its own counts on one. After the second
    the memory would lose its name while the trainer still uses it.
    """
    rebuild, arguments = reductions.reduce_storage(storage)
    if rebuild is not reductions.rebuild_storage_filename:
        return rebuild, arguments
    cast(Any, storage)._shared_decref()
    return _open_by_name, arguments


def _open_by_name(*arguments: Any) -> Any:
    storage = reductions.rebuild_storage_filename(*arguments)
    storage._shared_incref()
    return storage


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
