"""What transforms are given: a sample of tensors, or crops that are read only as far as needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Point = npt.NDArray[np.int64]


Sample = dict[str, Any]

_KEYS = {"image", "segmentation", "nchannels_img", "nchannels_seg"}  # the last two during a 2d warp


@dataclass(frozen=True)
class Crop:
    """It has three axes after the channels, whatever `shape` it shows to the transforms."""

    arrays: Sequence[Any]  # whole cases, on disk or in memory. One with three axes is one channel
    origin: Point  # within the case
    size: Point
    shape: tuple[int, ...]
    dtype: type[np.generic]
    fill: int  # where it reaches outside the case
    check: Callable[[Any], None] | None = None  # for all that is read

    @classmethod
    def around(cls, tensor: torch.Tensor, fill: int) -> "Crop":
        array = tensor.numpy() if tensor.ndim == 4 else tensor.numpy()[None]
        size = np.array(array.shape[1:], np.int64)
        return cls([array], 0 * size, size, tuple(tensor.shape), array.dtype.type, fill)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def channels(self) -> int:
        return sum(array.shape[0] if len(array.shape) == 4 else 1 for array in self.arrays)

    def reshape(self, shape: Sequence[int]) -> "Crop":
        """For turning slices into channels."""
        return replace(self, shape=tuple(shape))

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.read(0 * self.size, self.size).reshape(self.shape))

    def in_memory(self) -> "Crop":
        """Return a copy that does not keep its case open."""
        return replace(self, arrays=[self.read(0 * self.size, self.size)], origin=0 * self.size)

    def clip(self, start: Point, end: Point) -> tuple[Point, Point]:
        """Return the part of that box which lies in both the crop and the case."""
        extent = np.max([array.shape[-3:] for array in self.arrays], axis=0)
        low, high = np.maximum(-self.origin, 0), np.minimum(extent - self.origin, self.size)
        start = np.maximum(start, low)
        return start, np.maximum(np.minimum(end, high), start)

    def read(self, start: Point, end: Point, padding: float = 0) -> npt.NDArray[Any]:
        """Return a box that the caller may change. Outside the crop it holds `padding`."""
        low = _clamp(start, 0, self.size)
        high = _clamp(end, low, self.size)
        parts = [
            self._read_from(array, low + self.origin, high + self.origin) for array in self.arrays
        ]
        values = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if self.check is not None:
            self.check(values)
        return _padded(values, low - start, end - start, padding)

    def _read_from(self, array: Any, start: Point, end: Point) -> npt.NDArray[Any]:
        low = _clamp(start, 0, array.shape[-3:])
        high = _clamp(end, low, array.shape[-3:])
        channels = array.shape[:-3]
        if (high == low).any():
            return np.full((*(channels or [1]), *(end - start)), self.fill, self.dtype)
        stored = array[(*[slice(None)] * len(channels), *map(slice, low.tolist(), high.tolist()))]
        is_view = isinstance(array, np.ndarray)
        values = np.asarray(stored).astype(self.dtype, order="C", copy=is_view)
        return _padded(values.reshape(-1, *(high - low)), low - start, end - start, self.fill)


def with_tensors(sample: dict[str, Any]) -> dict[str, Any]:
    return {key: part.tensor() if isinstance(part, Crop) else part for key, part in sample.items()}


def _clamp(point: Point, low: Any, high: Any) -> Point:
    """`np.clip` takes several times as long, which counts with small 2d crops."""
    return np.minimum(np.maximum(point, low), high)  # type: ignore[no-any-return]


def _padded(values: npt.NDArray[Any], offset: Point, size: Point, fill: float) -> npt.NDArray[Any]:
    if (size == values.shape[1:]).all():
        return values
    if values.size == 0:
        return np.full((len(values), *size), fill, values.dtype)
    widths = zip(offset, size - offset - values.shape[1:], strict=True)
    return np.pad(values, [(0, 0), *widths], constant_values=fill)


def is_plain(sample: Sample, *label_types: torch.dtype) -> bool:
    return (
        _is_volume(sample.get("image"), torch.float32)
        and _is_volume(sample.get("segmentation"), torch.int16, *label_types)
        and sample.keys() <= _KEYS
    )


def array_of(sample: Sample, key: str) -> npt.NDArray[Any]:
    """Return an array through which that part is changed."""
    tensor: torch.Tensor = sample[key].contiguous()
    sample[key] = tensor
    return tensor.numpy()


def _is_volume(tensor: Any, *dtypes: torch.dtype) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in dtypes
        and tensor.is_cpu
        and tensor.ndim in (3, 4)
        and tensor.numel() > 0
        and not tensor.requires_grad
    )
