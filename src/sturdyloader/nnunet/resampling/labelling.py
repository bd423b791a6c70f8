"""The segmentation that nnU-Net's label manager would give, from one class at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# In float32, softmax and sigmoid cannot round a larger difference between logits away.
_CLOSE = 1e-6
_BLOCK = 1 << 15  # so few voxels stay in the cache, and torch starts no threads for them


def applies_softmax(manager: Any) -> bool:
    """Whether this release takes the largest probability, and not the largest logit."""
    logits = np.zeros((manager.num_segmentation_heads, 1, 1, 1), np.float32)
    logits[1] = 1e-12
    return not manager.convert_logits_to_segmentation(logits).any()


def largest(classes: Iterator[NDArray[Any]], count: int, softmax: bool) -> NDArray[Any] | None:
    """Return `argmax`, where the first of equals wins and NaN beats all.

    After a softmax, return None if a class is so close to the winner that rounding decides. That
    rounding depends on all classes, and on the voxel's place in torch's loop.
    """
    first = next(classes)
    shape = first.shape
    dtype = np.float32 if softmax else np.promote_types(first.dtype, np.float32)
    best = first.astype(dtype, order="C").ravel()
    del first
    labels = np.zeros(best.size, np.min_scalar_type(count))
    close = np.zeros(best.size, bool)
    for label in range(1, count):
        for block, new in _blocks(next(classes), dtype):
            old = best[block]
            with np.errstate(all="ignore"):
                wins = ~(new <= old) & (old == old)
                if softmax:
                    close[block] = (close[block] & ~wins) | (wins & (new - old < _CLOSE))
                np.maximum(old, new, out=old)
            # Labels only rise, and this is much quicker than assigning through a mask.
            np.maximum(labels[block], wins * labels.dtype.type(label), out=labels[block])
    if softmax:
        finite = np.isfinite(best)  # elsewhere, every probability is NaN
        if (close & finite).any():
            return None
        labels *= finite
    return labels.reshape(shape)


def regions(classes: Iterator[NDArray[Any]], manager: Any) -> NDArray[Any]:
    """Give each voxel the label of the last region whose probability is above a half."""
    first = next(classes)
    segmentation = np.zeros(first.shape, np.uint16)
    classes = itertools.chain(iter([first]), classes)
    del first
    for label in manager.regions_class_order:
        for block, logits in _blocks(next(classes), np.float32):
            inside = logits > 0
            if (close := inside & (logits < _CLOSE)).any():
                inside[close] = np.asarray(manager.apply_inference_nonlin(logits[close])) > 0.5
            segmentation.ravel()[block][inside] = label
    return segmentation


def _blocks(values: NDArray[Any], dtype: Any) -> Iterator[tuple[slice, NDArray[Any]]]:
    values = values.ravel()
    for start in range(0, values.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        if values.dtype == np.float16 and values.flags.writeable:  # NumPy converts it slowly
            yield block, torch.from_numpy(values[block]).float().numpy()
        else:
            yield block, values[block].astype(dtype, copy=False)
