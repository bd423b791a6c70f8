"""Drop-in PyTorch and batchgenerators data loaders that survive dead workers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sturdyloader import checks
    from sturdyloader.errors import BadBatch, LoaderError, WorkerCrashed, WorkerHung
    from sturdyloader.frontends.augmenters import (
        MultiThreadedAugmenter,
        NonDetMultiThreadedAugmenter,
    )
    from sturdyloader.frontends.dataloader import DataLoader
    from sturdyloader.frontends.install import install
    from sturdyloader.frontends.monai_loader import MonaiDataLoader as MonaiDataLoader
    from sturdyloader.frontends.resuming.loader import StatefulDataLoader
    from sturdyloader.policy import Policy
    from sturdyloader.stats import Stats

# MonaiDataLoader is public too, but `import *` must work without MONAI.
__all__ = [
    "BadBatch",
    "DataLoader",
    "LoaderError",
    "MultiThreadedAugmenter",
    "NonDetMultiThreadedAugmenter",
    "Policy",
    "StatefulDataLoader",
    "Stats",
    "WorkerCrashed",
    "WorkerHung",
    "checks",
    "install",
]

# Names load on first use: `sturdyloader run` imports this package into every Python process.
_HOMES = {
    "BadBatch": "errors",
    "DataLoader": "frontends.dataloader",
    "LoaderError": "errors",
    "MonaiDataLoader": "frontends.monai_loader",
    "MultiThreadedAugmenter": "frontends.augmenters",
    "NonDetMultiThreadedAugmenter": "frontends.augmenters",
    "Policy": "policy",
    "StatefulDataLoader": "frontends.resuming.loader",
    "Stats": "stats",
    "WorkerCrashed": "errors",
    "WorkerHung": "errors",
    "install": "frontends.install",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "checks":
            return importlib.import_module(f"{__name__}.checks")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
