"""What torch does inside a worker: seeding and collation."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings
from torch.utils.data._utils import collate, worker

from sturdyloader.torch_private import unsupported


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    return list(worker._generate_state(base_seed, worker_id))


def set_worker_info(worker_id: int, workers: int, seed: int, dataset: Any) -> None:
    try:
        info = worker.WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)
    except TypeError as error:
        raise unsupported("WorkerInfo takes other arguments") from error
    worker._worker_info = info
    if get_worker_info() is not info:  # each worker would read all of a stream
        raise unsupported("get_worker_info() looks elsewhere")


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
        if stacked is not None:
            return stacked
        if not batch[0].is_nested and len({getattr(each, "shape", None) for each in batch}) > 1:
            torch.stack(batch)  # with `out`, as torch calls it in a worker, the error has no sizes
        return stock(batch, collate_fn_map=collate_fn_map)

    functions = {**collate.default_collate_fn_map, torch.Tensor: collate_tensors}
    return functools.partial(collate.collate, collate_fn_map=functions)


def redirect_shared_storage(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Serve the storage that collation asks for in a worker, which torch puts in /dev/shm."""

    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        if torch.device(device).type == "cpu":
            return allocate(size)
        return torch.UntypedStorage(size, device=device)

    cast(Any, torch.UntypedStorage)._new_shared = classmethod(new_shared)


def is_barred_from_devices() -> bool:
    """Whether this is a fork in which torch would refuse to start a GPU."""
    modules = (getattr(torch, name, None) for name in ("cuda", "xpu", "mtia"))
    return any(getattr(module, "_is_in_bad_fork", bool)() for module in modules)
