"""The segmentation of resampled logits, without resampling those that cannot matter.

Away from an organ's border, all eight voxels around a point have the same clear winner.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sturdyloader.nnunet import trials
from sturdyloader.nnunet.resampling import supported, volumes

# In float32, these two cannot round a larger difference between logits away.
SOFTMAX_GAP, SIGMOID_GAP = 1e-6, 3e-7
_MOST_CLASSES = 2**15 - 2


def segmentation(
    function: "functools.partial[Any]",
    logits: Any,
    new_shape: tuple[int, ...],
    spacings: tuple[Any, ...],
    regions: list[int] | None,
    softmax: bool,
) -> NDArray[Any] | None:
    """`regions` has the label of each. Return None if it takes every class to decide."""
    logits, kernels = np.asarray(logits), trials.resizing_kernels()
    if not kernels or logits.dtype == np.float64 or len(logits) > _MOST_CLASSES:
        return None
    if (shape := _linear_shape(function, logits.shape[1:], new_shape, spacings)) is None:
        return None
    if regions is None:
        rank, choose, gap = kernels.rank_classes, kernels.choose_classes, SOFTMAX_GAP * softmax
    else:
        rank, choose, gap = kernels.rank_regions, kernels.choose_regions, SIGMOID_GAP
    bits = logits.view(f"i{logits.itemsize}")
    winners = np.empty(bits.shape[1:], np.int16)
    others = np.empty(bits.shape[1:], np.float32 if regions is None else np.int16)
    for part in [slice(None)] if bits.flags.c_contiguous else range(len(winners)):
        lines = np.ascontiguousarray(bits[:, part]).reshape(len(bits), -1)
        if not rank(lines, gap, winners[part].ravel(), others[part].ravel()):
            return None
    if not choose(bits, winners, others, gap, labels := np.empty(shape, np.int16)):
        return None
    if regions is not None:
        by_number, labels = np.array([0, *regions], np.uint16), labels.view(np.uint16)
        for plane in labels:
            plane[...] = by_number.take(plane)
    return volumes.copy_slices(labels, new_shape if supported.changes_shape(function) else shape)


def _linear_shape(
    function: "functools.partial[Any]", old: Any, new: tuple[int, ...], spacings: tuple[Any, ...]
) -> list[int] | None:
    """Return the shape up to which `function` interpolates linearly, before it copies slices.

    Releases choose the axis of thick slices in different ways, so a small volume is tried.
    """
    from sturdyloader.nnunet.kernels import resizing

    if 0 in (*old, *new) or len(new) != 3:
        return None
    if tuple(old) == new or not supported.changes_shape(function):
        return list(old)
    small, target = np.random.default_rng(0).standard_normal((4, 3, 2)), (7, 6, 5)
    small[:, 0, 0] = small[0, :, 0] = small[0, 0] = -9  # every slice is clipped to the same range
    small[:, -1, -1] = small[-1, :, -1] = small[-1, -1] = 9
    try:
        expected = function(small[None], target, *spacings)[0]
    except (IndexError, ValueError):  # 2.4 mixes up the axes
        return None
    for axis in None, 0, 1, 2:
        ours = np.empty(volumes.shape_before_copying(small.shape, target, axis))
        resizing.interpolate_linearly(small, ours)
        if np.array_equal(volumes.copy_slices(ours.clip(-9, 9), target), expected):
            return volumes.shape_before_copying(old, new, axis)
    return None
