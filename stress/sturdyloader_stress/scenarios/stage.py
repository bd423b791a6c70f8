"""What a scenario is, and what it is given."""

import contextlib
import multiprocessing
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch.utils.data
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter

import sturdyloader
from sturdyloader_stress import isolation, report
from sturdyloader_stress.exchange import Place


class Failed(Exception):
    """The loader did something wrong."""


class Skipped(Exception):
    """The scenario cannot run here."""


@dataclass(frozen=True)
class Kit:
    """The classes under test."""

    name: str
    loader: Callable[..., Any]
    augmenter: Callable[..., Any]
    pool: Callable[..., Any]
    has_policy: bool


OURS = Kit(
    report.OURS,
    sturdyloader.DataLoader,
    sturdyloader.NonDetMultiThreadedAugmenter,
    sturdyloader.Pool,
    True,
)
STOCK = Kit(
    report.STOCK,
    torch.utils.data.DataLoader,
    NonDetMultiThreadedAugmenter,
    multiprocessing.Pool,
    False,
)


@dataclass(frozen=True)
class Options:
    cpus: int = 2
    memory: int = 1 << 32  # that the scenarios may use
    quick: bool = True
    seed: int = 0
    soak: float | None = None
    dataset: str | None = None
    path: str | None = None
    place: Place = field(default_factory=Place)


@dataclass
class Stage:
    kit: Kit
    options: Options
    scratch: Path
    throughput: list[dict[str, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.options.seed)

    def scaled(self, count: int) -> int:
        return count if self.options.quick else 5 * count

    def restarts(self, count: int) -> int:
        """Like `scaled`, but fewer where each new worker has to import torch."""
        return self.scaled(count if isolation.FORKS else max(1, count // 10))

    def loader(self, dataset: Any, batch_size: int | None, policy: Any = None, **extra: Any) -> Any:
        extra = {"num_workers": 2} | self._policy(policy) | extra
        return self.kit.loader(dataset, batch_size, **extra)

    @contextlib.contextmanager
    def augmenter(self, source: Any, workers: int = 2, **extra: Any) -> Iterator[Any]:
        cached = max(4, workers // 2)
        augmenter = self.kit.augmenter(source, None, workers, cached, **self._policy(None), **extra)
        try:
            yield augmenter
        finally:
            augmenter._finish()

    def pool(self) -> Any:
        return self.kit.pool(2, **self._policy(None))

    def generator(self) -> torch.Generator:
        """For loaders whose workers are to get the same seeds."""
        return torch.Generator().manual_seed(self.options.seed % (1 << 63))

    def kill(self, pid: int) -> bool:
        """Kill a worker or its launcher, if it is still there and provably ours."""
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            worker = psutil.Process(pid)
            if psutil.Process() in worker.parents() and worker.status() != psutil.STATUS_ZOMBIE:
                worker.kill()
                return True
        return False

    def _policy(self, settings: dict[str, Any] | None) -> dict[str, Any]:
        settings = {"max_restarts": 10**9, "on_error": "raise", "retries": 0, **(settings or {})}
        return {"policy": sturdyloader.Policy(**settings)} if self.kit.has_policy else {}


@dataclass(frozen=True)
class Scenario:
    """`play` returns a few words on what it did, or raises."""

    name: str
    description: str
    play: Callable[[Stage], str]
    seconds: Callable[[Options], float]
    ends_by: int | None = None  # the signal, for one that kills its own process
    needs: str | None = None  # the option without which it is not run


def scenario(
    seconds: float | Callable[[Options], float] = 60, **details: Any
) -> Callable[[Callable[[Stage], str]], Scenario]:
    """`seconds` is the time limit of the quick form."""

    def limit(options: Options) -> float:
        return seconds(options) if callable(seconds) else seconds * (1 if options.quick else 2)

    def make(play: Callable[[Stage], str]) -> Scenario:
        name = play.__name__.replace("_", "-")
        return Scenario(name, play.__doc__ or "", play, limit, **details)

    return make
