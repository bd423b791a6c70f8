"""The transforms of labels, in the same form as those in `intensity`."""

import functools
import sys
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.augmentation.samples import Sample, array_of
from sturdyloader.nnunet.kernels import filters, pointwise

STEPS = {  # whether each dilates or erodes
    "binary_dilation_torch": (True,),
    "binary_erosion_torch": (False,),
    "binary_opening_torch": (False, True),
    "binary_closing_torch": (True, False),
}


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
