"""A call of nnU-Net's resampling function that has been put off, to be made class by class."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sturdyloader.nnunet.resampling import known


@dataclasses.dataclass(frozen=True)
class Resampling:
    function: "functools.partial[Any]"
    logits: Any
    new_shape: tuple[int, ...]
    spacings: tuple[Any, ...]

    def whole(self) -> Any:
        return self.function(self.logits, self.new_shape, *self.spacings)

    def classes(self) -> Iterator[NDArray[Any]]:
        """Yield each class, resampled except for what `finish` does."""
        return self._classes(self._copied_axis)

    def finish(self, segmentation: NDArray[Any]) -> NDArray[Any]:
        """Copy the slices that nnU-Net would have copied in every class."""
        axis = self._copied_axis
        return segmentation if axis is None else self._copy_slices(segmentation, axis)

    def _classes(self, except_axis: int | None) -> Iterator[NDArray[Any]]:
        shape = list(self.new_shape)
        if except_axis is not None:
            shape[except_axis] = self.logits.shape[1 + except_axis]
        for index in range(len(self.logits)):
            one = self.logits[index : index + 1]
            yield np.asarray(self.function(one, shape, *self.spacings))[0]

    def _copy_slices(self, volume: NDArray[Any], axis: int) -> NDArray[Any]:
        old, new = [1, 1, 1], [1, 1, 1]
        old[axis], new[axis] = volume.shape[axis], self.new_shape[axis]
        numbers = np.arange(old[axis], dtype=float).reshape(1, *old)
        chosen = self.function(numbers, new, *self.spacings).ravel()
        indices: NDArray[np.intp] = np.rint(chosen).astype(np.intp)
        return volume.take(indices, axis)

    @functools.cached_property
    def _copied_axis(self) -> int | None:
        """The axis of thick slices, if nnU-Net resamples each slice and then takes the nearest.

        Its coordinates for that second step take as much memory as thirty classes.
        """
        if not known.changes_shape(self.function):
            return None
        axes = np.flatnonzero(np.not_equal(self.logits.shape[1:], self.new_shape)).tolist()
        axis: int | None = next(filter(self._is_copied, axes), None)
        # Asked for the shape that it has, the function would skip the first step.
        if axis is not None and len(axes) == 1 and not self._same_size_changes_nothing():
            return None
        return axis

    def _is_copied(self, axis: int) -> bool:
        """Try it on a small volume: releases decide in different ways, and 2.4 mixes up axes."""
        linear = functools.partial(self.function, order=1)
        small = Resampling(linear, np.arange(24.0).reshape(1, 4, 3, 2), (7, 6, 5), self.spacings)
        try:
            in_two_steps = small._copy_slices(next(small._classes(axis)), axis)
            return np.array_equal(in_two_steps, small.whole()[0])
        except (IndexError, ValueError):
            return False

    def _same_size_changes_nothing(self) -> bool:
        """Splines round, and a NaN or an infinity spreads to its neighbours."""
        linear = self.function.keywords.get("order") in (0, 1)
        return linear and all(np.isfinite(np.asarray(each)).all() for each in self.logits)
