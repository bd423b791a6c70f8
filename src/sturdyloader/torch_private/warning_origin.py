"""Keeping our frames out of the origin of torch's warnings, which users' filters go by."""

import inspect
import warnings
from typing import Any

from torch.utils.data import dataloader


class _Warnings:
    """Stands for the `warnings` module in torch's own, and differs only if we are the caller."""

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        frame, level = inspect.currentframe(), 1
        while stacklevel > 0 and frame is not None and (frame := frame.f_back):
            level += 1
            stacklevel -= not frame.f_globals.get("__name__", "").startswith("sturdyloader.")
        warnings.warn(message, category, level, **options)


def skip_our_frames() -> None:
    if vars(dataloader).get("warnings") is warnings:
        vars(dataloader)["warnings"] = _Warnings()
