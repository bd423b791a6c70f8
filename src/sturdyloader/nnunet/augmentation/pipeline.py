"""Running a loader's transforms, with a kernel for each that has one.

A kernel replaces a transform only if that is unedited, and if both agree in a trial.
"""

import copy
import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sturdyloader.nnunet.augmentation import self_check, spatial, transforms
from sturdyloader.nnunet.augmentation.crops import Sample, is_plain, with_tensors
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.text import log

_CONTAINERS = {  # and the attribute that holds what they contain
    "ComposeTransforms": "transforms",
    "RandomTransform": "transform",
    "OneOfTransform": "list_of_transforms",
}
_RESHAPING = ("Convert3DTo2DTransform", "Convert2DTo3DTransform")


Apply = Callable[[Any, Sample, Sample], bool]

_KERNELS: dict[str, Apply] = {
    "GaussianBlurTransform": transforms.blur,
    "MedianFilterTransform": transforms.median,
    "SimulateLowResolutionTransform": transforms.low_resolution,
    "ContrastTransform": transforms.contrast,
    "GammaTransform": transforms.gamma,
    "MaskImageTransform": transforms.mask_image,
    "RemoveLabelTransform": transforms.remove,
    "RemoveLabelTansform": transforms.remove,
    "ConvertSegmentationToRegionsTransform": transforms.to_regions,
    "MoveSegAsOneHotToDataTransform": transforms.to_channels,
    "ApplyRandomBinaryOperatorTransform": transforms.binary_operator,
    "DownsampleSegForDSTransform": transforms.downsample,
}
_DIFFERS = "the installed release gives other results"


# The attributes that each kernel was written for. One more may be a setting that it would ignore.
_REMOVAL = "label_value segmentation_channels set_to"
_ATTRIBUTES = {
    "SpatialTransform": """
        _grid_cache align_corners bg_style_seg_sampling border_mode_seg center_deformation
        elastic_deform_magnitude elastic_deform_scale mode_image mode_seg p_elastic_deform
        p_rot_per_axis p_rotation p_scaling p_synchronize_def_scale_across_axes
        p_synchronize_scaling_across_axes padding_mode_image padding_value_image padding_value_seg
        patch_center_dist_from_border patch_size random_crop rotation scaling seg_tiebreak""",
    "GaussianBlurTransform": """
        benchmark benchmark_num_runs benchmark_use_fft blur_sigma p_per_channel synchronize_axes
        synchronize_channels""",
    "MedianFilterTransform": "filter_size p_per_channel p_same_for_each_channel",
    "SimulateLowResolutionTransform": """
        allowed_channels ignore_axes p_per_channel scale synchronize_axes synchronize_channels
        upmodes""",
    "ContrastTransform": "contrast_range p_per_channel preserve_range synchronize_channels",
    "GammaTransform": "gamma p_invert_image p_per_channel p_retain_stats synchronize_channels",
    "MaskImageTransform": "apply_to_channels channel_idx_in_seg set_outside_to",
    "RemoveLabelTransform": _REMOVAL,
    "RemoveLabelTansform": _REMOVAL,
    "ConvertSegmentationToRegionsTransform": "channel_in_seg regions",
    "MoveSegAsOneHotToDataTransform": "all_labels remove_channel_from_source source_channel_idx",
    "ApplyRandomBinaryOperatorTransform": "any_of_these channel_idx p_per_label strel_size",
    "DownsampleSegForDSTransform": "ds_scales",
}


class Pipeline:
    """It follows the loader's own tree of transforms for each sample, as that may change."""

    def __init__(self, stock: Any, axes: int) -> None:
        self.replaced: list[str] = []
        self.kept: dict[str, str] = {}  # by name: why
        self._replacements: list[Any] = []
        self._try(stock, axes)

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **sample: Any) -> Any:
        """Do what `stock` does. The sample may have a `Crop` for a tensor."""
        result = self._run(stock, *args, **sample)
        return with_tensors(result) if type(result) is dict else result

    def _run(self, stock: Any, /, *args: Any, **sample: Any) -> Any:
        name = None if args else _stock_name(stock)
        if name in _CONTAINERS and not edit_in(stock, "__call__"):
            return self._with_kernels(stock, _CONTAINERS[name])(**sample)
        if name == _RESHAPING[0] and not edit_in(stock, "__call__"):
            return stock(**sample)
        faster = next((each for each in self._replacements if each.stock is stock), None)
        if name is None or faster is None:
            return stock(*args, **with_tensors(sample))
        if reason := _obstacle(stock):
            log.say_once(f"fast augmentation leaves {name} unchanged from now on ({reason}).")
            return stock(**with_tensors(sample))
        return faster(**(sample if isinstance(faster, spatial.Spatial) else with_tensors(sample)))

    def _with_kernels(self, stock: Any, attribute: str) -> Any:
        container, inner = copy.copy(stock), getattr(stock, attribute)
        if attribute == "transform":
            setattr(container, attribute, functools.partial(self._run, inner))
        else:
            setattr(container, attribute, [functools.partial(self._run, each) for each in inner])
        return container

    def _try(self, stock: Any, axes: int) -> None:
        name, shown = _stock_name(stock), getattr(stock, "__name__", type(stock).__name__)
        if name in _CONTAINERS:
            if edit := edit_in(stock, "__call__"):
                self.kept[f"all in {name}"] = edit
                return
            inner = getattr(stock, _CONTAINERS[name], ())
            for each in inner if isinstance(inner, list | tuple) else [inner]:
                self._try(each, axes)
        elif name not in _RESHAPING:
            try:
                self._replacements.append(replacement_for(stock, axes))
                self.replaced.append(shown)
            except Unsupported as error:
                self.kept[shown] = str(error)
            except Exception:
                self.kept[shown] = "its trial failed"


class Unsupported(Exception):
    """Its message says why a transform stays as it is."""


@dataclass
class Replacement:
    """The stock transform draws the parameters, and applies them too if the kernel cannot."""

    stock: Any
    apply: Apply

    def __call__(self, **sample: Any) -> Any:
        drawn = self.stock.get_parameters(**sample)
        is_known = is_plain(sample, *[torch.bool] * (self.apply is transforms.downsample))
        if is_known and self.apply(self.stock, sample, drawn):
            return sample
        return self.stock.apply(sample, **drawn)


def replacement_for(stock: Any, axes: int) -> Any:
    """`axes` is the number that the patches have."""
    name = _stock_name(stock)
    if name != "SpatialTransform" and name not in _KERNELS:
        raise Unsupported("no kernel" if name else "not batchgeneratorsv2's own")
    if reason := _obstacle(stock):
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
    small = self_check.variant(small, p_elastic_deform=0)
    elastic = {"elastic_deform_scale": (0.05, 0.3), "elastic_deform_magnitude": (1, 3)}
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
            deforms = all(
                self_check.transforms_agree(
                    self_check.variant(trial, p_elastic_deform=1, **elastic),
                    samples[0],
                    functools.partial(wrap, deforms=True),
                    seeds=2,
                )
                for trial in trials[::2]
            )
            return wrap(stock, deforms=deforms)
    raise Unsupported(_DIFFERS)


def _stock_name(transform: Any) -> str | None:
    """Return the name of its class, if that is batchgeneratorsv2's own."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("batchgeneratorsv2.") else None


def _obstacle(stock: Any) -> str | None:
    """Say why this transform, whose class has a kernel, must run as it is."""
    name = type(stock).__name__
    is_spatial = name == "SpatialTransform"
    # The other kernels let the stock transform draw from the real image.
    if edit := edit_in(stock, "__call__", still_run=() if is_spatial else ("sample_scalar",)):
        return edit
    if unknown := vars(stock).keys() - _ATTRIBUTES[name].split():
        return f"no kernel for the attribute {min(unknown)}"
    if is_spatial and (argument := spatial.unsupported_argument(stock)):
        return f"no kernel for {argument}"
    if name == "ApplyRandomBinaryOperatorTransform":
        operators = map(vars(sys.modules[type(stock).__module__]).get, transforms.STEPS)
        return next(filter(None, map(edit_in, operators)), None)
    return None
