"""The samples that kernels take: an image and its labels, as nnU-Net passes them."""

from typing import Any

import numpy.typing as npt
import torch

Sample = dict[str, Any]

_KEYS = {"image", "segmentation", "nchannels_img", "nchannels_seg"}  # the last two during a 2d warp


def is_plain(sample: Sample, *label_types: torch.dtype) -> bool:
    return (
        _is_volume(sample.get("image"), torch.float32)
        and _is_volume(sample.get("segmentation"), torch.int16, *label_types)
        and sample.keys() <= _KEYS
    )


def array_of(sample: Sample, key: str) -> npt.NDArray[Any]:
    """Return an array through which that part is changed."""
    tensor: torch.Tensor = sample[key].contiguous()
    sample[key] = tensor
    return tensor.numpy()


def _is_volume(tensor: Any, *dtypes: torch.dtype) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in dtypes
        and tensor.is_cpu
        and tensor.ndim in (3, 4)
        and tensor.numel() > 0
        and not tensor.requires_grad
    )
