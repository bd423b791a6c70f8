"""nnU-Net's export in the memory of a few classes, with the same segmentation.

Its own functions still run. They get stand-ins that put off the resampling until the segmentation
is asked for, and then do it class by class. Nothing heavy is imported before the first export.
"""

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from sturdyloader.nnunet.substitution import rebind

MODULES = "nnunetv2.inference.export_prediction", "totalsegmentator.nnunet_runtime_patches"
"""The second has its own copy of the first's functions."""

# `export_prediction_from_logits` looks the first one up at each call, so it needs no wrapper.
_NAMES = "convert_predicted_logits_to_segmentation_with_correct_shape", "resample_and_save"


def patch(module: ModuleType) -> None:
    """Wrap the functions of one of the `MODULES`, unless that has been done."""
    for name in _NAMES:
        stock = vars(module).get(name)
        # What another package has put here, as TotalSegmentator does, is pickled by its name there.
        is_own = isinstance(stock, FunctionType) and stock.__module__ == module.__name__
        if stock is not None and is_own and not hasattr(stock, "runs_on_sturdyloader"):
            wrapper = _wrap(stock)
            setattr(module, name, wrapper)
            rebind(stock, wrapper)


def _wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from sturdyloader.nnunet.resampling.export import export

        return export(stock, args, kwargs)

    vars(wrapper)["runs_on_sturdyloader"] = True
    return wrapper
