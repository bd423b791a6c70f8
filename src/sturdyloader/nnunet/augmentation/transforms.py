"""The transforms of image values and of labels, computed with the kernels.

Each gets the stock transform, the sample and the parameters that the stock transform drew. It
returns False, and has changed nothing, if the stock transform has to do the work.
"""

import functools
import math
import sys
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.augmentation.crops import Sample, array_of
from sturdyloader.nnunet.kernels import filters, pointwise

_EPSILON = 1e-7  # the least that gamma divides by
_LARGEST = 1e15  # beyond this, float32 overflows differently in the stock code and in the kernels


STEPS = {  # the steps of each operator: True dilates, and False erodes
    "binary_dilation_torch": (True,),
    "binary_erosion_torch": (False,),
    "binary_opening_torch": (False, True),
    "binary_closing_torch": (True, False),
}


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


def remove(stock: Any, sample: Sample, drawn: Sample) -> bool:
    if not _are_labels(stock.label_value, stock.set_to):
        return False
    labels, chosen = array_of(sample, "segmentation"), stock.segmentation_channels
    for channel in range(len(labels)) if chosen is None else chosen:
        pointwise.replace_label(labels[channel].reshape(-1), stock.label_value, stock.set_to)
    return True


def mask_image(stock: Any, sample: Sample, drawn: Sample) -> bool:
    image, labels = array_of(sample, "image"), array_of(sample, "segmentation")
    if image.shape[1:] != labels.shape[1:]:
        return False
    for channel in stock.apply_to_channels:
        mask = labels[stock.channel_idx_in_seg].reshape(-1)
        pointwise.fill_outside(image[channel].reshape(-1), mask, float(stock.set_outside_to))
    return True


def to_regions(stock: Any, sample: Sample, drawn: Sample) -> bool:
    regions = [region.tolist() for region in stock.regions]
    if not all(_are_labels(*region) for region in regions):
        return False
    labels = array_of(sample, "segmentation")[stock.channel_in_seg]
    masks = np.zeros((len(regions), *labels.shape), bool)
    for mask, region in zip(masks, regions, strict=True):
        for label in region:
            mask |= labels == int(label)
    sample["segmentation"] = torch.from_numpy(masks)
    return True


def to_channels(stock: Any, sample: Sample, drawn: Sample) -> bool:
    image, labels = array_of(sample, "image"), array_of(sample, "segmentation")
    source = stock.source_channel_idx
    if image.shape[1:] != labels.shape[1:] or source < 0 or not _are_labels(*stock.all_labels):
        return False
    channels = np.empty((len(image) + len(stock.all_labels), *image.shape[1:]), np.float32)
    channels[: len(image)] = image
    for channel, label in zip(channels[len(image) :], stock.all_labels, strict=True):
        channel[...] = labels[source] == label
    sample["image"] = torch.from_numpy(channels)
    if stock.remove_channel_from_source:
        sample["segmentation"] = torch.from_numpy(np.delete(labels, source, axis=0))
    return True


def downsample(stock: Any, sample: Sample, drawn: Sample) -> bool:
    """Only by whole factors, for which the nearest voxel does not depend on rounding."""
    labels, results = sample["segmentation"], []
    sizes = np.array(labels.shape[1:])
    for scale in stock.ds_scales:
        new_sizes = np.round(sizes * np.array(scale, float)).astype(int)
        if not (new_sizes > 0).all() or (sizes % new_sizes).any():
            return False
        steps = [slice(step // 2, None, step) for step in (sizes // new_sizes).tolist()]
        results.append(labels[(slice(None), *steps)].contiguous())
    sample["segmentation"] = results
    return True


def binary_operator(stock: Any, sample: Sample, drawn: Sample) -> bool:
    def faster(operator: Any) -> Any:
        is_known = operator in map(vars(sys.modules[type(stock).__module__]).get, STEPS)
        return functools.partial(_morph, STEPS[operator.__name__]) if is_known else operator

    if max(drawn["strel_size"], default=0) > 100:
        return False
    stock.apply(sample, **drawn | {"operators": [*map(faster, drawn["operators"])]})
    return True


def _morph(steps: tuple[bool, ...], mask: torch.Tensor, element: torch.Tensor) -> torch.Tensor:
    values, ball = (np.array(each.numpy(), order="C", ndmin=3) for each in (mask, element))
    for dilates in steps:
        values = filters.dilate(values, ball) if dilates else ~filters.dilate(~values, ball)
    return torch.from_numpy(values).view(mask.shape)


def _are_labels(*values: Any) -> bool:
    return all(value == int(value) and abs(value) < 2**15 for value in values)
