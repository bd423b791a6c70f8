"""`SpatialTransform`, which draws its parameters first and then reads only what they touch."""

import copy
import functools
import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from sturdyloader.nnunet.augmentation import elastic
from sturdyloader.nnunet.augmentation.crops import Crop, Point, is_plain, with_tensors
from sturdyloader.nnunet.kernels import warping

_SUPPORTED = {  # the first is what releases without that argument do
    "mode_image": ("bilinear",),
    "mode_seg": ("bilinear", "nearest"),
    "padding_mode_image": ("zeros", "constant"),
    "padding_value_image": (0,),
    "border_mode_seg": ("zeros", "constant"),
    "align_corners": (False,),
    "seg_tiebreak": ("nearest", "lowest"),
}
_CORNERS = np.array([*itertools.product((-0.5, 0.5), repeat=3)])
_NO_OFFSETS = np.empty((0, 0, 0), np.float32)
_ELASTIC = "elastic_deform_scale", "elastic_deform_magnitude"


class _NoKernel(Exception):
    """This sample is to be deformed in a way that only the transform knows."""


def unsupported_argument(stock: Any) -> str | None:
    for name, values in _SUPPORTED.items():
        if getattr(stock, name, values[0]) not in values:
            return f"{name}={getattr(stock, name)!r}"
    if callable(stock.rotation) or callable(stock.scaling):  # which may look at the image
        return "a function for rotation or scaling"
    if (padding := getattr(stock, "padding_value_seg", 0)) != int(padding) or abs(padding) >= 2**15:
        return f"padding_value_seg={padding!r}"
    return None


@dataclass
class _Offsets:
    values: npt.NDArray[np.float32]  # as `warping` takes them
    largest: npt.NDArray[Any]  # along each of three axes


@dataclass
class Spatial:
    """The last three say how the installed release works, as the self-check has found."""

    stock: Any
    transposes: bool  # it multiplies row vectors by the matrix
    pads_labels: bool  # and does not mask them afterwards
    deforms: bool = False  # and its elastic deformation is that of `elastic`

    def __call__(self, **sample: Any) -> Any:
        image, labels = sample.get("image"), sample.get("segmentation")
        if not isinstance(image, Crop):
            if not is_plain(sample):
                return self.stock(**sample)
            image, labels = Crop.around(sample["image"], 0), Crop.around(sample["segmentation"], 0)
        assert isinstance(labels, Crop)
        if image.shape[1:] != labels.shape[1:] or image.ndim - 1 != len(self.stock.patch_size):
            return self.stock(**with_tensors(sample))
        try:
            affine, center, offsets = self._draw(image.shape)
        except _NoKernel:
            return self.stock(**with_tensors(sample))
        patch = np.array(self.stock.patch_size, np.int64)
        padding = self.stock.padding_value_seg if self._pads_with_label else 0
        for key, crop, fill in ("image", image, 0), ("segmentation", labels, padding):
            size = np.array([crop.size[0], *patch][-3:])
            if affine is None:
                start = np.array([0, *(np.floor(center) - patch // 2)][-3:], np.int64)
                values = crop.read(start, start + size, fill)
            else:
                grid = self._grid(affine, center, crop.size)
                values = self._warp(crop, grid, offsets, size, fill)
            sample[key] = torch.from_numpy(values.reshape(-1, *patch))
        return sample

    @property
    def _pads_with_label(self) -> bool:
        return getattr(self.stock, "border_mode_seg", None) == "constant"

    def _draw(self, shape: tuple[int, ...]) -> tuple[Any, Any, _Offsets]:
        """The transform draws for itself, but with a patch so small that its grid costs nothing."""
        tiny, axes = copy.copy(self.stock), len(shape) - 1
        tiny.patch_size = (2,) * axes
        scales: list[float] = []
        magnitudes: list[float] = []
        if getattr(tiny, "p_elastic_deform", 0):
            numpy_state, torch_state = np.random.get_state(), torch.get_rng_state()
            for name, values in zip(_ELASTIC, (scales, magnitudes), strict=True):
                setattr(tiny, name, functools.partial(self._draw_elastic, name, values))
        try:
            drawn = tiny.get_parameters(image=torch.empty(()).expand(shape))
        except _NoKernel:
            np.random.set_state(numpy_state)
            raise
        affine, center = drawn["affine"], np.array(drawn["center_location_in_pixels"], float)
        if not scales:
            return affine, center, _Offsets(_NO_OFFSETS, np.zeros(3))
        torch.set_rng_state(torch_state)
        patch, affine = self.stock.patch_size, np.eye(axes) if affine is None else affine
        fields = elastic.offsets(patch, (scales * axes)[:axes], magnitudes)
        if getattr(self.stock, "center_deformation", True):
            means = fields.flatten(1).mean(1).numpy()
            center -= (affine.T if self.transposes else affine) @ means
        moves = fields.numpy().reshape(axes, -1, patch[-2] * patch[-1])
        return affine, center, _Offsets(moves, np.array([0, *np.abs(magnitudes)][-3:]))

    def _draw_elastic(self, name: str, drawn: list[float], /, **_: Any) -> float:
        if not self.deforms or any(callable(getattr(self.stock, each)) for each in _ELASTIC):
            raise _NoKernel
        sample_scalar = sys.modules[type(self.stock).__module__].sample_scalar
        drawn.append(sample_scalar(getattr(self.stock, name)))
        return drawn[-1]

    def _grid(self, affine: Any, center: Any, size: Point) -> npt.NDArray[np.float32]:
        grid, first = np.zeros((3, 5), np.float32), 3 - len(center)
        grid[first:, first:3] = affine.T if self.transposes else affine
        grid[first:, 3] = center - size[first:] / 2
        grid[:, 4] = np.inf
        if not self.pads_labels and self._pads_with_label and self.stock.padding_value_seg:
            grid[first:, 4] = 1 - 1 / size[first:][::-1].astype(np.float32)  # reversed there too
        return grid

    def _warp(
        self, crop: Crop, grid: Any, offsets: _Offsets, size: Point, padding: int
    ) -> npt.NDArray[Any]:
        is_flat, is_image, rule = crop.ndim == 3, crop.dtype is np.float32, self._rule()
        out = np.empty((crop.channels, *size), crop.dtype)
        if not is_image and rule == warping.WITHOUT_PADDING and not padding:
            self._warp_without_padding(crop, grid, offsets, out)
            return out
        extent = size - 1 + 2 * offsets.largest
        corners = _CORNERS * extent @ grid[:, :3].T + grid[:, 3] + (crop.size - 1) / 2
        corners = np.clip(np.nan_to_num(corners), 0, crop.size).astype(np.int64)
        start, end = corners.min(axis=0) - 1, corners.max(axis=0) + 3
        if is_flat:
            start[0], end[0] = 0, crop.size[0]
        start, end = crop.clip(start, end)
        box = crop.read(start, end), np.array([start, crop.size]), grid, offsets.values, is_flat
        if is_image:
            warping.warp_image(*box, out)
        else:
            warping.warp_labels(*box, rule, crop.fill, np.full(len(out), padding, np.int16), out)
        return out

    def _warp_without_padding(self, crop: Crop, grid: Any, offsets: _Offsets, out: Any) -> None:
        """Where nothing votes, the lowest label of the whole crop wins, or of its slice."""
        values, is_flat = crop.read(0 * crop.size, crop.size), crop.ndim == 3
        if is_flat:
            values, out = (each.reshape(-1, 1, *each.shape[2:]) for each in (values, out))
        frame = np.array([(0, 0, 0), values.shape[1:]], np.int64)
        lowest = values.min(axis=(1, 2, 3))
        where = frame, grid, offsets.values, is_flat
        warping.warp_labels(values, *where, warping.WITHOUT_PADDING, 0, lowest, out)

    def _rule(self) -> int:
        if getattr(self.stock, "mode_seg", None) == "nearest":
            return warping.NEAREST
        if not self.pads_labels:
            return warping.WITHOUT_PADDING
        is_by_nearest = getattr(self.stock, "seg_tiebreak", None) == "nearest"
        return warping.TIE_TO_NEAREST if is_by_nearest else warping.TIE_TO_LOWEST
