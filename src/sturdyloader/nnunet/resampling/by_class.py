"""Stand-ins for nnU-Net's managers, which label by cell or else resample one class at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.nnunet.resampling import by_cell, supported
from sturdyloader.nnunet.substitution import StandIn

_BLOCK = 1 << 15  # voxels: few enough to stay in the cache, and for torch to start no threads
_SLAB = 1 << 22  # bytes


@dataclasses.dataclass(frozen=True)
class Resampling:
    """A call of nnU-Net's resampling function that is put off, to be made class by class."""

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

        We copy slices of the finished segmentation instead, because nnU-Net's coordinates for that
        second step take as much memory as thirty classes.
        """
        if not supported.changes_shape(self.function):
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


def _applies_softmax(manager: Any) -> bool:
    """Whether this release takes the largest probability, and not the largest logit."""
    logits = np.zeros((manager.num_segmentation_heads, 1, 1, 1), np.float32)
    logits[1] = 1e-12
    return not manager.convert_logits_to_segmentation(logits).any()


def _largest(classes: Iterator[NDArray[Any]], count: int, softmax: bool) -> NDArray[Any] | None:
    """Return `argmax`, where the first of equals wins and NaN beats all.

    After a softmax, return None if a class is so close to the winner that rounding decides. That
    rounding depends on all classes, and on the voxel's place in torch's loop.
    """
    first = next(classes)
    shape = first.shape
    dtype = np.float32 if softmax else np.promote_types(first.dtype, np.float32)
    best = first.astype(dtype, order="C").ravel()
    del first
    labels = np.zeros(best.size, np.min_scalar_type(count))
    close = np.zeros(best.size, bool)
    for label in range(1, count):
        for block, new in _blocks(next(classes), dtype):
            old = best[block]
            with np.errstate(all="ignore"):
                wins = ~(new <= old) & (old == old)
                if softmax:
                    close[block] = (close[block] & ~wins) | (
                        wins & (new - old < by_cell.SOFTMAX_GAP)
                    )
                np.maximum(old, new, out=old)
            # Labels only rise, and this is much quicker than assigning through a mask.
            np.maximum(labels[block], wins * labels.dtype.type(label), out=labels[block])
    if softmax:
        finite = np.isfinite(best)  # elsewhere, every probability is NaN
        if (close & finite).any():
            return None
        labels *= finite
    return labels.reshape(shape)


def _regions(classes: Iterator[NDArray[Any]], manager: Any) -> NDArray[Any]:
    """Give each voxel the label of the last region whose probability is above a half."""
    first = next(classes)
    segmentation = np.zeros(first.shape, np.uint16)
    classes = itertools.chain(iter([first]), classes)
    del first
    for label in manager.regions_class_order:
        for block, logits in _blocks(next(classes), np.float32):
            inside = logits > 0
            if (close := inside & (logits < by_cell.SIGMOID_GAP)).any():
                inside[close] = np.asarray(manager.apply_inference_nonlin(logits[close])) > 0.5
            segmentation.ravel()[block][inside] = label
    return segmentation


def _blocks(values: NDArray[Any], dtype: Any) -> Iterator[tuple[slice, NDArray[Any]]]:
    values = values.ravel()
    for start in range(0, values.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        if values.dtype == np.float16 and values.flags.writeable:  # NumPy converts it slowly
            yield block, torch.from_numpy(values[block]).float().numpy()
        else:
            yield block, values[block].astype(dtype, copy=False)


def _segmentation(
    manager: Any, resampling: Resampling, softmax: bool, by_class: bool = True
) -> Any:
    """Return None if it takes all classes at once."""
    logits = resampling.logits
    if not (supported.is_stock_manager(manager) and supported.are_plain_logits(logits, manager)):
        return None
    regions = manager.regions_class_order if manager.has_regions else None
    softmax = not regions and (softmax or _applies_softmax(manager))
    call = resampling.function, logits, resampling.new_shape, resampling.spacings
    if (segmentation := by_cell.segmentation(*call, regions, softmax)) is not None or not by_class:
        return segmentation
    if regions:
        return resampling.finish(_regions(resampling.classes(), manager))
    segmentation = _largest(resampling.classes(), len(logits), softmax)
    return None if segmentation is None else resampling.finish(segmentation)


def _in_slabs(nonlinearity: Any, logits: Any) -> torch.Tensor:
    """At once, it would make two more arrays of this size."""
    out = torch.empty(logits.shape, dtype=torch.float32, device="cpu")
    step = max(_SLAB // logits[:, 0].nbytes, 1)
    for start in range(0, out.shape[1], step):
        out[:, start : start + step] = nonlinearity(logits[:, start : start + step])
    return out


@dataclasses.dataclass(frozen=True)
class _Probabilities:
    resampling: Resampling


class _LabelManager(StandIn):
    def apply_inference_nonlin(self, logits: Any) -> Any:
        if not isinstance(logits, Resampling):
            return self._inner.apply_inference_nonlin(logits)
        if not self.needs_probabilities:
            return _Probabilities(logits)
        # NumPy's `argmax` across classes is slow.
        segmentation = _segmentation(self._inner, logits, softmax=True, by_class=False)
        if segmentation is None:
            return self._inner.apply_inference_nonlin(logits.whole())
        self.made = _in_slabs(self._inner.apply_inference_nonlin, logits.whole()), segmentation
        return self.made[0]

    def revert_cropping_on_probabilities(self, probabilities: Any, box: Any, shape: Any) -> Any:
        is_whole = np.array_equal(box, [[0, size] for size in shape])
        if is_whole and not edit_in(self._inner, "revert_cropping_on_probabilities"):
            return probabilities
        return self._inner.revert_cropping_on_probabilities(probabilities, box, shape)

    def convert_logits_to_segmentation(self, logits: Any) -> Any:
        if isinstance(logits, Resampling):
            if (segmentation := _segmentation(self._inner, logits, softmax=False)) is not None:
                return segmentation
            logits = logits.whole()
        return self._inner.convert_logits_to_segmentation(logits)

    def convert_probabilities_to_segmentation(self, probabilities: Any) -> Any:
        made, decided = vars(self).pop("made", (None, None))
        if isinstance(probabilities, _Probabilities):
            resampling = probabilities.resampling
            if (segmentation := _segmentation(self._inner, resampling, softmax=True)) is not None:
                return segmentation
            probabilities = self._inner.apply_inference_nonlin(resampling.whole())
        elif probabilities is made:
            return decided
        return self._inner.convert_probabilities_to_segmentation(probabilities)


def with_stand_ins(arguments: dict[str, Any], classes: int) -> dict[str, Any]:
    """Return the arguments of an export function, with stand-ins for the managers."""
    configuration, plans = arguments["configuration_manager"], arguments["plans_manager"]
    function = configuration.resampling_fn_probabilities

    def resample(logits: Any, new_shape: Any, *spacings: Any, **options: Any) -> Any:
        if options or len(logits) != classes:  # a fork that resamples a few classes by itself
            return function(logits, new_shape, *spacings, **options)
        return Resampling(function, logits, tuple(new_shape), spacings)

    def get_label_manager(*args: Any, **kwargs: Any) -> Any:
        return _LabelManager(plans.get_label_manager(*args, **kwargs), needs_probabilities=False)

    changed = {
        "configuration_manager": StandIn(configuration, resampling_fn_probabilities=resample)
    }
    if "label_manager" in arguments:
        needs = arguments.get("return_probabilities")
        changed["label_manager"] = _LabelManager(
            arguments["label_manager"], needs_probabilities=needs
        )
    else:
        changed["plans_manager"] = StandIn(plans, get_label_manager=get_label_manager)
    return arguments | changed
