"""Kernels that change each voxel by itself, in place, in a flat array."""

from typing import Any

import numpy as np
from numba import float32, int32

from sturdyloader.nnunet.kernels.compiling import helper, kernel

_PIECE = 1024  # voxels, whose sum float32 holds precisely enough
_ROOT_OF_HALF = int(np.float32(0.5**0.5).view(np.int32))
_LOG = tuple(np.float32(2 / np.log(2) / odd) for odd in (7, 5, 3, 1))
_EXP = tuple(np.float32(np.log(2) ** n / np.prod(range(1, n + 1))) for n in range(6, -1, -1))


@kernel("UniTuple(f8, 2)(f4[::1])", fastmath={"reassoc", "contract"})
def mean_and_deviation(values: Any) -> tuple[float, float]:
    count, mean, squares = 0, 0.0, 0.0
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE]
        first, total, own = piece[0], float32(0), float32(0)
        for x in range(len(piece)):
            step = piece[x] - first
            total += step
            own += step * step
        size, shift = len(piece), total / len(piece)
        distance, count = first + shift - mean, count + size
        squares += max(own - total * shift, 0.0) + distance**2 * size * (count - size) / count
        mean += distance * size / count
    return mean, np.sqrt(squares / (count - 1))


@kernel("void(f4[::1], f4, f4, f4, f4, f4)")
def rescale(values: Any, center: Any, factor: Any, new_center: Any, low: Any, high: Any) -> None:
    for x in range(len(values)):
        values[x] = min(max((values[x] - center) * factor + new_center, low), high)


@helper
def _polynomial(factors: Any, x: Any) -> Any:
    total = float32(0)
    for factor in factors:
        total = total * x + factor
    return total


@helper
def _power(base: Any, exponent: Any) -> Any:
    """For a base from 0 to 1, to about six digits. Unlike `**`, it compiles to vector code."""
    bits = np.float32(base).view(np.int32)
    whole = int32(int32(bits - _ROOT_OF_HALF) >> 23)
    mantissa = np.int32(bits - (whole << 23)).view(np.float32)
    ratio = (mantissa - float32(1)) / (mantissa + float32(1))
    logarithm = float32(whole) + ratio * _polynomial(_LOG, ratio * ratio)
    scaled = max(logarithm * exponent, float32(-126))
    rounded = np.rint(scaled)
    power_of_two = np.int32((int32(rounded) + 127) << 23).view(np.float32)
    return power_of_two * _polynomial(_EXP, scaled - rounded) if base > 0 else float32(0)


@kernel("void(f4[::1], f4, f4, f4, f4)", fastmath={"contract"})
def gamma(values: Any, start: Any, span: Any, new_span: Any, exponent: Any) -> None:
    """The values lie from `start` to `start + span`. A negative span inverts the curve."""
    for x in range(len(values)):
        values[x] = _power((values[x] - start) / span, exponent) * new_span + start


@kernel("void(i2[::1], i2, i2)")
def replace_label(labels: Any, old: int, new: int) -> None:
    for x in range(len(labels)):
        labels[x] = new if labels[x] == old else labels[x]


@kernel("void(f4[::1], i2[::1], f4)")
def fill_outside(values: Any, labels: Any, fill: Any) -> None:
    for x in range(min(len(values), len(labels))):
        values[x] = fill if labels[x] < 0 else values[x]
