"""Whether a transform is, at this moment, the one that its kernel was written for."""

import sys
from typing import Any

from sturdyloader.nnunet.augmentation import labels, spatial
from sturdyloader.nnunet.recognition import edit_in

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


def stock_name(transform: Any) -> str | None:
    """Return the name of its class, if that is batchgeneratorsv2's own."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("batchgeneratorsv2.") else None


def obstacle(stock: Any) -> str | None:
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
        operators = map(vars(sys.modules[type(stock).__module__]).get, labels.STEPS)
        return next(filter(None, map(edit_in, operators)), None)
    return None
