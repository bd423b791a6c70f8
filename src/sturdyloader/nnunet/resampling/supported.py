"""Telling nnU-Net's own label manager and resampling from a user's, which may mix the classes."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.recognition import edit_in

_LABELS = "nnunetv2.utilities.label_handling.label_handling"
_METHODS = (
    "apply_inference_nonlin",
    "convert_logits_to_segmentation",
    "convert_probabilities_to_segmentation",
)
_DEFAULT = "nnunetv2.preprocessing.resampling.default_resampling", "resample_data_or_seg_to_shape"
_NONE = "nnunetv2.preprocessing.resampling.no_resampling", "no_resampling_hack"


def _name(thing: Any) -> tuple[str, str]:
    return getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")


def is_stock_manager(manager: Any) -> bool:
    if _name(type(manager)) != (_LABELS, "LabelManager") or vars(manager).keys() & set(_METHODS):
        return False
    softmax = getattr(sys.modules[_LABELS], "softmax_helper_dim0", None)
    return manager.inference_nonlin is (torch.sigmoid if manager.has_regions else softmax)


def is_stock_resampling(resample: Any) -> bool:
    """Resampling with torch does not count, as its rounding depends on the number of classes."""
    if type(resample) is not functools.partial or resample.args:
        return False
    return _name(resample.func) in (_DEFAULT, _NONE) and not resample.keywords.get("is_seg")


def edit_in_export(
    export: Callable[..., Any], resample: "functools.partial[Any]", manager: Any
) -> str | None:
    """The export's imported helpers may be edited: they see only the finished segmentation."""
    return (
        edit_in(export, imports=False)
        or edit_in(resample.func)
        or edit_in(manager, *_METHODS)
        or (None if manager.has_regions else edit_in(manager.inference_nonlin))
    )


def changes_shape(resample: "functools.partial[Any]") -> bool:
    return _name(resample.func) == _DEFAULT


def are_plain_logits(logits: Any, manager: Any) -> bool:
    """Anything else is left to nnU-Net, which has its own errors for it."""
    if type(logits) is torch.Tensor:
        floats = logits.dtype in (torch.float16, torch.float32, torch.float64)
        plain = floats and logits.device.type == "cpu" and not logits.requires_grad
    else:
        plain = type(logits) is np.ndarray and logits.dtype in ("f2", "f4", "f8")
    return plain and logits.ndim == 4 and 1 < len(logits) == manager.num_segmentation_heads
