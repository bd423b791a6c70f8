"""nnU-Net's `resample_data_or_seg` with the kernels, for label maps, images and logits."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sturdyloader.nnunet import trials
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.nnunet.trials import Function

Array = NDArray[Any]
_RULES = "most weight", "half of the weight"  # by which batchgenerators' releases choose a label


def resample(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        call = inspect.signature(stock).bind(*args, **kwargs)
    except TypeError:  # the stock call words it better
        return stock(*args, **kwargs)
    call.apply_defaults()
    if _has_kernel(call.arguments) and trials.resizing_kernels():
        rule = trials.may_replace(stock, edit_in(stock), _rule_of)
        if rule and (result := _with_kernels(call.arguments, rule)) is not None:
            return result
    return stock(*args, **kwargs)


def _has_kernel(arguments: dict[str, Any]) -> bool:
    data, shape = arguments.get("data"), np.asarray(arguments.get("new_shape"))
    if not (type(data) is np.ndarray and data.ndim == 4 and data.size and data.dtype.isnative):
        return False
    if not (shape.shape == (3,) and shape.dtype.kind in "iu" and shape.min() > 0):
        return False
    if arguments.get("do_separate_z"):
        axes = np.ravel(arguments.get("axis", [])).tolist()
        if axes not in ([0], [1], [2]) or arguments.get("order_z") != 0:
            return False
    if (shape == data.shape[1:]).all() or arguments.get("dtype_out") is not None:
        return False
    if arguments.get("is_seg"):
        return arguments.get("order") == 1 and data.dtype.kind in "iuf"
    # Only rounding to float32 hides that a spline's sums are in another order.
    types = {1: ("f2", "f4", "f8"), 3: ("f4",)}
    return data.dtype in types.get(arguments.get("order", 0), ())


def _with_kernels(arguments: dict[str, Any], rule: str) -> Array | None:
    """Return None for values that are left to nnU-Net: NaN, infinity and unusual labels."""
    data, shape = arguments["data"], [int(size) for size in arguments["new_shape"]]
    axis = int(np.ravel(arguments["axis"])[0]) if arguments["do_separate_z"] else None
    in_plane = shape_before_copying(data.shape[1:], shape, axis)
    if arguments["is_seg"]:
        result = _labels(data, in_plane, rule)
    elif arguments["order"] == 1:
        result = _linear(data, in_plane, axis)
    else:
        result = _cubic(data, in_plane, axis)
    return None if result is None else copy_slices(result, shape)


def shape_before_copying(old: Sequence[int], new: Sequence[int], axis: int | None) -> list[int]:
    """Thick slices are each resized alone, and then the nearest is copied."""
    return [old[each] if each == axis else new[each] for each in range(3)]


def copy_slices(volumes: Array, shape: Sequence[int]) -> Array:
    for axis in range(-3, 0):
        if (old := volumes.shape[axis]) != (new := shape[axis]):
            places = old / new * (np.arange(new) + 0.5) - 0.5
            volumes = volumes.take(np.floor(places + 0.5).astype(np.intp), axis, mode="clip")
    return volumes


def _labels(data: Array, shape: list[int], rule: str) -> Array | None:
    from sturdyloader.nnunet.kernels import resizing

    with np.errstate(invalid="ignore"):
        labels = data.astype(np.int16, order="C")
    if labels.min() < resizing.LOWEST_LABEL or not (labels == data).all():
        return None
    result = np.empty((len(data), *shape), np.int16)
    for channel, out in zip(labels, result, strict=True):
        resizing.resize_labels(channel, rule == _RULES[1], out)
    return result.astype(data.dtype, copy=False)


def _linear(data: Array, shape: list[int], axis: int | None) -> Array | None:
    from sturdyloader.nnunet.kernels import resizing

    result = np.empty((len(data), *shape), data.dtype)
    values, resized = np.empty(data.shape[1:]), np.empty(shape)
    for channel, out in zip(data, result, strict=True):
        _widen(channel, values)
        if not np.isfinite(values.sum()):
            return None
        resizing.interpolate_linearly(values, resized)
        if data.dtype == np.float64:  # the other types round back into the range
            resized.clip(*_range_of(values, axis), out=resized)
        out[...] = resized
    return result


def _widen(narrow: Array, out: Array) -> None:
    if narrow.dtype == np.float16 and narrow.flags.writeable and min(narrow.strides) >= 0:
        # NumPy converts it slowly.
        for plane, target in zip(narrow, out, strict=True):
            torch.from_numpy(target).copy_(torch.from_numpy(plane))
    else:
        out[...] = narrow


def _cubic(data: Array, shape: list[int], axis: int | None) -> Array | None:
    result = np.empty((len(data), *shape), data.dtype)
    for channel, out in zip(data, result, strict=True):
        low, high = _range_of(channel, axis)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            return None
        # One plane at a time, which stays in the cache.
        is_resized_across = len(channel) != len(out)
        planes = np.empty((len(channel), *shape[1:])) if is_resized_across else out
        for plane, target in zip(channel, planes, strict=True):
            target[...] = _spline(_spline(plane.astype(float), shape[1]).T, shape[2]).T
        for row in range(shape[1] if is_resized_across else 0):
            out[:, row] = _spline(planes[:, row], shape[0])
        out.clip(low, high, out=out)
    return result


def _spline(columns: Array, length: int) -> Array:
    from sturdyloader.nnunet.kernels import resizing

    if len(columns) == length:
        return columns
    out = np.empty_like(columns, shape=(length, columns.shape[1]))
    resizing.interpolate_cubically(columns, out)
    return out


def _range_of(volume: Array, axis: int | None) -> tuple[Array, Array]:
    """Values stay within the range of what is resized at once: the volume, or a thick slice."""
    axes = tuple(each for each in range(3) if each != axis)
    return volume.min(axes, keepdims=True), volume.max(axes, keepdims=True)


def _rule_of(stock: Function) -> str | None:
    """Return the rule for labels with which the kernels give all that `stock` gives."""
    draws = np.random.default_rng(0)
    image, labels = draws.standard_normal((2, 4, 6, 9)), draws.integers(-1, 3, (1, 4, 6, 9), "i2")
    kinds = (labels, True, 1), (image, False, 1), (image.astype("f4"), False, 3)
    rules = _RULES
    for (data, is_seg, order), axis, shape in itertools.product(
        kinds, [None, 0, 1, 2], [(2, 9, 6), (7, 3, 14)]
    ):
        arguments = {"data": data, "new_shape": shape, "is_seg": is_seg, "order": order}
        arguments |= {"do_separate_z": axis is not None, "axis": axis}
        try:
            expected = stock(**arguments)
        except TypeError:  # up to 2.4, the axis comes in an array
            expected = stock(**arguments | {"axis": np.array([axis])})
        tolerance = 2e-7 if order == 3 else 0
        rules = tuple(  # type: ignore[assignment]
            rule
            for rule in rules
            if (ours := _with_kernels(arguments, rule)) is not None
            and (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
            and np.allclose(ours, expected, tolerance, 0)
        )
    return next(iter(rules), None)
