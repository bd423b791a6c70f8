"""The functions of nnU-Net that one of ours is wrapped around, in whichever process calls them.

Ours is imported at the first call. It gets the stock function, and then the call's arguments.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from sturdyloader.nnunet.substitution import StandIn, rebind

EXPORTS = "nnunetv2.inference.export_prediction", "totalsegmentator.nnunet_runtime_patches"
"""The second has its own copy of the first's functions."""

_CONVERT = "convert_predicted_logits_to_segmentation_with_correct_shape"

WRAPPERS: dict[str, dict[str, str]] = {
    # `export_prediction_from_logits` looks the first one up at each call.
    **dict.fromkeys(
        EXPORTS, dict.fromkeys([_CONVERT, "resample_and_save"], "resampling.export.export")
    ),
    "nnunetv2.preprocessing.resampling.default_resampling": {
        "resample_data_or_seg": "resampling.volumes.resample"
    },
    "nnunetv2.preprocessing.cropping.cropping": {
        "create_nonzero_mask": "runs_of_labels.nonzero_mask"
    },
    "nnunetv2.preprocessing.preprocessors.default_preprocessor": {
        "DefaultPreprocessor._sample_foreground_locations": "runs_of_labels.sample_locations"
    },
    "nnunetv2.evaluation.evaluate_predictions": {
        "compute_metrics": "runs_of_labels.compute_metrics"
    },
}


def patch(module: ModuleType) -> None:
    """Wrap the functions of one of the `WRAPPERS`' modules, unless that has been done."""
    if module.__name__ in EXPORTS and getattr(vars(module).get("np"), "__name__", 0) == "numpy":
        from sturdyloader.nnunet.writing import savez_compressed

        vars(module)["np"] = StandIn(sys.modules["numpy"], savez_compressed=savez_compressed)
    for name, ours in WRAPPERS[module.__name__].items():
        cls, _, name = name.rpartition(".")
        owner = vars(module).get(cls) if cls else module
        found = getattr(owner, "__dict__", {}).get(name)
        stock = found.__func__ if isinstance(found, staticmethod) else found
        # What another package has put here, as TotalSegmentator does, is pickled by its name there.
        is_own = isinstance(stock, FunctionType) and stock.__module__ == module.__name__
        if stock is not None and is_own and not hasattr(stock, "runs_on_sturdyloader"):
            wrapper = _wrap(stock, ours)
            setattr(owner, name, wrapper if found is stock else staticmethod(wrapper))
            if not cls and not getattr(module.__spec__, "_initializing", False):
                rebind(stock, wrapper)


def patch_for(name: str) -> Callable[[ModuleType], None] | None:
    return patch if name in WRAPPERS else None


def _wrap(stock: Callable[..., Any], ours: str) -> Callable[..., Any]:
    home, _, name = f"{__package__}.{ours}".rpartition(".")

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(home), name)(stock, *args, **kwargs)

    vars(wrapper)["runs_on_sturdyloader"] = True
    return wrapper


def unwrapped(live: Any) -> Any:
    """Return nnU-Net's own function if `live` is our wrapper, and not a user's around that."""
    while isinstance(live, FunctionType) and live.__globals__ is globals():
        live = vars(live)["__wrapped__"]
    return live
