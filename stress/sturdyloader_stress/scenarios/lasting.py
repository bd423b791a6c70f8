"""Long runs, and runs on the site's own data."""

import gc
import itertools
import os
import pkgutil
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import psutil
import torch

from sturdyloader.text.units import MIB, number_text
from sturdyloader_stress import isolation, machine
from sturdyloader_stress.scenarios.data import Pattern
from sturdyloader_stress.scenarios.faults import kill_along
from sturdyloader_stress.scenarios.stage import Failed, Skipped, Stage, scenario

_ALLOWED_GROWTH = {"descriptors": 8, "mappings": 64, "MiB": 64, "threads": 2, "processes": 1}
_SETTLING_SECONDS = 3.0
_FEWEST_EPOCHS = 12 if isolation.FORKS else 8  # enough for one lost pipe an epoch to show


def _footprint() -> dict[str, float]:
    gc.collect()
    trainer: Any = psutil.Process()
    return {
        "descriptors": trainer.num_handles() if machine.IS_WINDOWS else trainer.num_fds(),
        "mappings": len(trainer.memory_maps(grouped=False)) if machine.IS_LINUX else 0,
        "MiB": trainer.memory_info().rss / MIB,
        "threads": trainer.num_threads(),
        "processes": 1 + len(trainer.children(recursive=True)),
    }


def _lasting_growth(baseline: dict[str, float]) -> str | None:
    """Workers end in the background, so give them a moment before calling it a leak."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        now = _footprint()
        grown = [
            name for name, room in _ALLOWED_GROWTH.items() if now[name] > baseline[name] + room
        ]
        if not grown:
            return None
        if time.monotonic() > deadline:
            return f"{number_text(baseline[grown[0]])} to {number_text(now[grown[0]])} {grown[0]}"
        time.sleep(0.05)


def _look_for_leaks(stage: Stage, seconds: float) -> str:
    pattern = Pattern(800, seed=stage.options.seed)
    loader = stage.loader(pattern, 4)
    deadline = time.monotonic() + seconds
    baseline: dict[str, float] = {}
    for epoch in itertools.count(1):
        batches = pattern.checked(loader, 4)
        if stage.kit.has_policy and epoch % 2:
            kill_along(stage, batches, [stage.random.randrange(150)])
        else:
            sum(1 for _ in batches)
        if epoch <= 2:
            baseline = _footprint()
        elif growth := _lasting_growth(baseline):
            raise Failed(f"it leaks: from {growth} in {epoch} epochs.")
        if epoch >= _FEWEST_EPOCHS and time.monotonic() > deadline:
            break
    return f"flat over {epoch} epochs"


@scenario()
def leaks(stage: Stage) -> str:
    """Descriptors, mappings, memory, threads and processes stay flat from epoch to epoch."""
    return _look_for_leaks(stage, stage.scaled(2))


@scenario(lambda options: (options.soak or 0) + 120, needs="soak")
def soak(stage: Stage) -> str:
    """The same for as long as --soak says."""
    return _look_for_leaks(stage, stage.options.soak or 0)


def checksum(value: Any, total: int = 0) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        flat = value.detach().as_subclass(torch.Tensor).flatten()
        dense = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
        return zlib.crc32(dense.view(torch.uint8).numpy().data, total)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.astype(value.dtype.newbyteorder("=")).tobytes(), total)
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            total = checksum(part, total)
        return total
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode(), total)
    return total


def _sealed(index: int, sample: Any) -> dict[str, Any]:
    return {"index": index, "pid": [os.getpid()], "checksum": checksum(sample), "sample": sample}


class _Sealed(torch.utils.data.Dataset[Any]):
    """The bytes of a site's samples are not known beforehand, so the worker takes a checksum."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        return _sealed(index, self.dataset[index])


class _SealedStream(torch.utils.data.IterableDataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return itertools.starmap(_sealed, enumerate(self.dataset))


def _as_it_is(sample: Any) -> Any:
    return sample


def find_dataset(name: str) -> Any:
    sys.path.insert(0, os.getcwd())
    return pkgutil.resolve_name(name)


@scenario(600, needs="dataset")
def site_dataset(stage: Stage) -> str:
    """The data of --dataset, in random order from the site's own storage."""
    dataset = find_dataset(stage.options.dataset or "")()
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    sealed: Any
    order: Any = itertools.count()
    if is_stream or not hasattr(dataset, "__getitem__"):
        workers, extra, sealed = 1, {}, _SealedStream(dataset)  # it may not split between workers
    else:
        order = stage.random.sample(range(len(dataset)), min(len(dataset), 1_000_000))
        workers, extra, sealed = min(stage.options.cpus, 16), {"sampler": order}, _Sealed(dataset)
    loader = stage.loader(sealed, None, collate_fn=_as_it_is, num_workers=workers, **extra)
    began, count, due = time.monotonic(), 0, iter(order)
    for item in loader:
        count += 1
        if item["index"] != (wanted := next(due, None)):
            raise Failed(f"expected sample {wanted}, but got {item['index']}.")
        if item["checksum"] != checksum(item["sample"]):
            raise Failed(f"sample {wanted} arrived with wrong bytes.")
        if time.monotonic() - began > stage.scaled(10):
            break
    else:
        if extra and count < len(order):
            raise Failed(f"the data ended after {count} of {len(order)} samples.")
    if not count:
        raise Skipped("the dataset is empty.")
    rate = count / (time.monotonic() - began)
    stage.throughput.append({"workers": workers, "rate": rate})
    return f"{count} samples at {number_text(rate)} a second"
