"""The transforms of image values. Each gets the stock transform, the sample and what that drew.

Each returns False, and has changed nothing, if the stock transform has to do it.
"""

import math
import sys
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.augmentation.samples import Sample, array_of
from sturdyloader.nnunet.kernels import filters, pointwise

_EPSILON = 1e-7  # the least that gamma divides by
_LARGEST = 1e15  # beyond which float32 overflows in one way there and in another here


def blur(stock: Any, sample: Sample, drawn: Sample) -> bool:
    image, channels = array_of(sample, "image"), np.flatnonzero(drawn["apply_to_channel"])
    sigmas = [drawn["sigmas"]] * len(channels) if stock.synchronize_channels else drawn["sigmas"]
    weigh = sys.modules[type(stock).__module__]._build_kernel
    weights = [[weigh(sigma, truncate=6).numpy() for sigma in each] for each in sigmas]
    for each in weights:
        if any(len(taps) // 2 >= size for taps, size in zip(each, image.shape[1:], strict=True)):
            return False
    for channel, each in zip(channels, weights, strict=True):
        filters.blur(_volume(image[channel]), *[np.ones(1, np.float32), *each][-3:])
    return True


def median(stock: Any, sample: Sample, drawn: Sample) -> bool:
    image, chosen = array_of(sample, "image"), np.flatnonzero(drawn["apply_channel"])
    sizes = [drawn["filter_sizes"][channel] for channel in chosen]
    if not all(0 < size <= min(image.shape[1:]) for size in sizes) or np.isnan(image[chosen]).any():
        return False
    for channel, size in zip(chosen, sizes, strict=True):
        keys = image[channel].view(np.int32)
        _sort_as_floats(keys)
        padded = np.pad(keys, (size // 2, (size - 1) // 2), "symmetric")
        filters.median(_volume(padded), _volume(keys))
        _sort_as_floats(keys)
    return True


def _sort_as_floats(bits: Any) -> None:
    """Give the bits of floats the order of those floats. Doing it again undoes it."""
    bits ^= bits >> 31 & 0x7FFFFFFF


def low_resolution(stock: Any, sample: Sample, drawn: Sample) -> bool:
    image = array_of(sample, "image")
    if stock.upmodes[image.ndim - 1] not in ("bilinear", "trilinear"):
        return False
    for channel, scales in zip(map(int, drawn["apply_to_channel"]), drawn["scales"], strict=True):
        sizes = [
            round(n * scale) for n, scale in zip(image.shape[1:], scales.tolist(), strict=True)
        ]
        whole = sample["image"][channel][None, None]
        small = torch.nn.functional.interpolate(whole, sizes, mode="nearest-exact")[0, 0]
        filters.resize_linearly(_volume(small.contiguous().numpy()), _volume(image[channel]))
    return True


def contrast(stock: Any, sample: Sample, drawn: Sample) -> bool:
    if (channels := _with_ranges(sample, drawn)) is None:
        return False
    for place, (values, low, high) in enumerate(channels):
        mean, _ = pointwise.mean_and_deviation(values)
        limits = (low, high) if stock.preserve_range else (-math.inf, math.inf)
        pointwise.rescale(values, mean, float(drawn["multipliers"][place]), mean, *limits)
    return True


def gamma(stock: Any, sample: Sample, drawn: Sample) -> bool:
    channels = _with_ranges(sample, drawn)
    if channels is None or (channels and not all(0 < each < 1e3 for each in drawn["gamma"])):
        return False
    for place, (values, low, high) in enumerate(channels):
        before = drawn["retain_stats"][place] and pointwise.mean_and_deviation(values)
        start, sign = (high, -1) if drawn["invert_image"][place] else (low, 1)
        spans = sign * max(high - low, _EPSILON), sign * (high - low)
        pointwise.gamma(values, start, *spans, float(drawn["gamma"][place]))
        if before:
            mean, deviation = pointwise.mean_and_deviation(values)
            factor = before[1] / max(deviation, _EPSILON)
            pointwise.rescale(values, mean, factor, before[0], -math.inf, math.inf)
    return True


def _volume(channel: Any) -> Any:
    return channel if channel.ndim == 3 else channel[None]


def _with_ranges(sample: Sample, drawn: Sample) -> list[tuple[Any, Any, Any]] | None:
    """Return the chosen channels with their lowest and highest values, if those are ordinary."""
    image = array_of(sample, "image")
    chosen = [image[int(channel)].reshape(-1) for channel in drawn["apply_to_channel"]]
    channels = [(values, values.min(), values.max()) for values in chosen]
    is_ordinary = all(low > -_LARGEST and high < _LARGEST for _, low, high in channels)
    return channels if is_ordinary and image[0].size > 1 else None
