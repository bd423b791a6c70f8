"""Which transforms have a kernel, and the trial that each must pass before it replaces one."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sturdyloader.nnunet.augmentation import intensity, known, labels, self_check, spatial
from sturdyloader.nnunet.augmentation.samples import Sample, is_plain

Apply = Callable[[Any, Sample, Sample], bool]

_KERNELS: dict[str, Apply] = {
    "GaussianBlurTransform": intensity.blur,
    "MedianFilterTransform": intensity.median,
    "SimulateLowResolutionTransform": intensity.low_resolution,
    "ContrastTransform": intensity.contrast,
    "GammaTransform": intensity.gamma,
    "MaskImageTransform": labels.mask_image,
    "RemoveLabelTransform": labels.remove,
    "RemoveLabelTansform": labels.remove,
    "ConvertSegmentationToRegionsTransform": labels.to_regions,
    "MoveSegAsOneHotToDataTransform": labels.to_channels,
    "ApplyRandomBinaryOperatorTransform": labels.binary_operator,
    "DownsampleSegForDSTransform": labels.downsample,
}
_DIFFERS = "the installed release gives other results"


class Unsupported(Exception):
    """Its message says why a transform stays as it is."""


@dataclass
class Replacement:
    """The stock transform draws the parameters, and applies them too if the kernel cannot."""

    stock: Any
    apply: Apply

    def __call__(self, **sample: Any) -> Any:
        drawn = self.stock.get_parameters(**sample)
        is_known = is_plain(sample, *[torch.bool] * (self.apply is labels.downsample))
        if is_known and self.apply(self.stock, sample, drawn):
            return sample
        return self.stock.apply(sample, **drawn)


def replacement_for(stock: Any, axes: int) -> Any:
    """`axes` is the number that the patches have."""
    name = known.stock_name(stock)
    if name != "SpatialTransform" and name not in _KERNELS:
        raise Unsupported("no kernel" if name else "not batchgeneratorsv2's own")
    if reason := known.obstacle(stock):
        raise Unsupported(reason)
    if name not in _KERNELS:
        return _spatial(stock)
    wrap = functools.partial(Replacement, apply=_KERNELS[name])
    if not self_check.transforms_agree(*_trial(stock, axes), wrap, seeds=4):
        raise Unsupported(_DIFFERS)
    return wrap(stock)


def _trial(stock: Any, axes: int) -> tuple[Any, Sample]:
    """Return a copy that has work to do on a small sample, and that sample."""
    scales = [[1] * axes, [0.5] * axes, [1, 0.25, 0.5][-axes:]]
    trial = self_check.variant(
        stock, p_per_channel=0.8, benchmark=False, ds_scales=scales, p_per_label=1
    )
    lists = map(vars(stock).get, ("allowed_channels", "apply_to_channels", "channel_idx"))
    channels = max((abs(index) + 1 for each in lists for index in each or ()), default=2)
    sample = self_check.small_sample(channels, (12, 16, 20)[-axes:], [-1, 0, 1, 2, 3])
    if hasattr(stock, "strel_size"):  # it takes sparse masks
        trial = self_check.variant(trial, channel_idx=[0, 1], strel_size=(1, 3))
        noise = sample["image"][0]
        sample["image"] = torch.stack([noise > 2.3, noise < -2.3]).float()
    return trial, sample


def _spatial(stock: Any) -> spatial.Spatial:
    axes = len(stock.patch_size)
    shape, patch = (13, 18, 15)[-axes:], (10, 13, 17)[-axes:]
    small = self_check.variant(stock, patch_size=patch, patch_center_dist_from_border=[3] * axes)
    trials = [
        self_check.variant(small, p_rotation=1, rotation=(-1, 1), p_scaling=1, scaling=(0.7, 1.4)),
        self_check.variant(small, p_rotation=0, p_scaling=1, scaling=2, random_crop=False),  # ties
        self_check.variant(small, p_rotation=0, p_scaling=0),
        small,
    ]
    samples = [self_check.small_sample(2, shape, each) for each in ([-1, 0, 1, 2, 5], [3, 4])]
    for transposes, pads_labels in (False, True), (False, False), (True, False):
        wrap = functools.partial(spatial.Spatial, transposes=transposes, pads_labels=pads_labels)
        pairs = itertools.product(trials, samples)
        if all(self_check.transforms_agree(trial, each, wrap, seeds=2) for trial, each in pairs):
            return wrap(stock)
    raise Unsupported(_DIFFERS)
