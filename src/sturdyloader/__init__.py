"""Drop-in PyTorch and batchgenerators data loaders that survive dead workers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sturdyloader import checks
    from sturdyloader.dataloader.loader import DataLoader
    from sturdyloader.dataloader.reproducing import reproduce
    from sturdyloader.dataloader.stateful.stateful_loader import StatefulDataLoader
    from sturdyloader.engine.runtime import stats_of
    from sturdyloader.errors import BadBatch, LoaderError, WorkerCrashed, WorkerHung
    from sturdyloader.integrations.batchgenerators.augmenters import (
        MultiThreadedAugmenter,
        NonDetMultiThreadedAugmenter,
    )
    from sturdyloader.integrations.install import install
    from sturdyloader.integrations.monai import MonaiDataLoader as MonaiDataLoader
    from sturdyloader.mp_pool.pool import Pool
    from sturdyloader.policy import Policy
    from sturdyloader.shared_list import SharedList
    from sturdyloader.stats import Stats

    __version__: str

# MonaiDataLoader is public too, but `import *` must work without MONAI.
__all__ = [
    "BadBatch",
    "DataLoader",
    "LoaderError",
    "MultiThreadedAugmenter",
    "NonDetMultiThreadedAugmenter",
    "Policy",
    "Pool",
    "SharedList",
    "StatefulDataLoader",
    "Stats",
    "WorkerCrashed",
    "WorkerHung",
    "checks",
    "install",
    "reproduce",
    "stats_of",
]

# Names load on first use: `sturdyloader run` imports this package into every Python process.
_HOMES = {
    "BadBatch": "errors",
    "DataLoader": "dataloader.loader",
    "LoaderError": "errors",
    "MonaiDataLoader": "integrations.monai",
    "MultiThreadedAugmenter": "integrations.batchgenerators.augmenters",
    "NonDetMultiThreadedAugmenter": "integrations.batchgenerators.augmenters",
    "Policy": "policy",
    "Pool": "mp_pool.pool",
    "SharedList": "shared_list",
    "StatefulDataLoader": "dataloader.stateful.stateful_loader",
    "Stats": "stats",
    "WorkerCrashed": "errors",
    "WorkerHung": "errors",
    "install": "integrations.install",
    "stats_of": "engine.runtime",
    "reproduce": "dataloader.reproducing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name == "checks":
            return importlib.import_module(f"{__name__}.checks")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name.endswith("DataLoader"):
            importlib.import_module(f"{__name__}.integrations.install").follow_accelerate()
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
