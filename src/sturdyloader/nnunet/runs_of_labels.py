"""The steps of preprocessing and evaluation that nnU-Net takes over all voxels for each label.

A label map is mostly long runs of one value, so these work on the runs.
"""

import inspect
import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sturdyloader.nnunet import trials
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.nnunet.trials import Function

Array = NDArray[Any]
_SHORTEST_RUNS = 4  # on average. For noise, nnU-Net's own passes are as quick


def _runs(*volumes: Array) -> tuple[Array, Array]:
    """Return the start and the length of each stretch in which none of them changes."""
    size = volumes[0].size
    changes = np.zeros(size, bool)
    changes[0] = True
    for flat in (volume.reshape(-1) for volume in volumes):
        changes[1:] |= flat[1:] != flat[:-1]
    starts = np.flatnonzero(changes)
    return starts, np.diff(starts, append=size)


def _is_plain(volume: Any) -> bool:
    return type(volume) is np.ndarray and volume.dtype.kind in "iuf" and volume.size > 0


def sample_locations(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`DefaultPreprocessor._sample_foreground_locations`"""
    owner = sys.modules[stock.__module__].DefaultPreprocessor
    if "min_num_samples" in inspect.signature(stock).parameters:  # earlier ones draw otherwise
        seg = args[0] if args else kwargs.get("seg")
        edit = edit_in(owner, stock.__name__)
        if _is_plain(seg) and trials.may_replace(stock, edit, _samples_alike):
            return _locations(**_arguments(stock, *args, **kwargs))
    return stock(*args, **kwargs)


def _arguments(stock: Function, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _locations(
    seg: Array,
    classes_or_regions: Any,
    seed: int,
    verbose: bool,
    min_num_samples: int,
    min_percent_coverage: float,
) -> dict[Any, Any]:
    """nnU-Net numbers a region's voxels label by label, and draws from those numbers."""
    seg = np.ascontiguousarray(seg)
    starts, lengths = _runs(seg)
    values, draws = seg.reshape(-1)[starts], np.random.RandomState(seed)
    locations: dict[Any, Any] = {}
    for wanted in classes_or_regions:
        is_region = isinstance(wanted, tuple | list)
        labels = tuple(map(int, wanted if is_region else [wanted]))
        key = labels if is_region else labels[0]
        runs = np.concatenate([starts[:0], *(np.flatnonzero(values == each) for each in labels)])
        if len(runs) == 0:
            locations[key] = []
            continue
        ends = np.cumsum(lengths[runs])
        total = int(ends[-1])
        count = max(min(min_num_samples, total), math.ceil(total * min_percent_coverage))
        numbers = draws.choice(total, count, replace=False)
        found = np.searchsorted(ends, numbers, side="right")
        voxels = (starts[runs] + lengths[runs] - ends)[found] + numbers
        locations[key] = np.stack(np.unravel_index(voxels, seg.shape), axis=1)
        if verbose:
            print(wanted, count)
    return locations


def _small_labels(seed: int) -> Array:
    labels = np.random.default_rng(seed).integers(-1, 5, (1, 5, 6, 4))
    return labels.astype(np.float32).repeat(2 * _SHORTEST_RUNS, -1)


def _samples_alike(stock: Function) -> bool:
    seg, wanted = _small_labels(0), [1, 7, (3, 2), [-1, 0, 4], 2]
    calls = [_arguments(stock, seg, wanted, min_num_samples=count) for count in (1, 20, 10_000)]
    return all(trials.are_equal(stock(**call), _locations(**call)) for call in calls)


def compute_metrics(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """nnU-Net's own function scores one voxel for each pair of labels, weighted by its count."""
    if len(args) > 2 and trials.may_replace(stock, edit_in(stock), _scores_alike):
        return _scores(stock, *args, **kwargs)
    return stock(*args, **kwargs)


def _scores(
    stock: Function, reference: Any, prediction: Any, reader: Any, /, *args: Any, **kwargs: Any
) -> Any:
    volumes, properties = zip(*map(reader.read_seg, (reference, prediction)), strict=True)
    read = zip(_pairs(*volumes), properties, strict=True)
    stand_in = SimpleNamespace(read_seg=lambda _: next(read))
    return stock(reference, prediction, stand_in, *args, **kwargs)


def _pairs(reference: Any, prediction: Any) -> tuple[Any, ...]:
    volumes = reference, prediction
    if not all(map(_is_plain, volumes)) or reference.shape != prediction.shape:
        return volumes
    axes = np.argsort(reference.strides)[::-1]  # some readers transpose what they read
    flats = [each.transpose(axes).reshape(-1) for each in volumes]
    starts, lengths = _runs(*flats)
    if len(starts) * _SHORTEST_RUNS > reference.size:
        return volumes
    (first, rows), (second, columns) = (
        np.unique(each[starts], return_inverse=True) for each in flats
    )
    pairs, which = np.unique(rows * len(second) + columns, return_inverse=True)
    counts = np.bincount(which, lengths).astype(np.int64)

    class Weighted(np.ndarray[Any, Any]):
        def sum(self, *_: Any, **__: Any) -> Any:
            return counts[np.asarray(self)].sum()

    return first[pairs // len(second)].view(Weighted), second[pairs % len(second)].view(Weighted)


def _scores_alike(stock: Function) -> bool:
    reader = SimpleNamespace(read_seg=lambda seed: (_small_labels(seed), {}))
    calls = [(0, 1, reader, [1, 7, (2, 3)], ignored) for ignored in (None, 4)]
    return all(trials.are_equal(stock(*call), _scores(stock, *call)) for call in calls)


def nonzero_mask(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`create_nonzero_mask`, whose filling of holes passes over the volume again and again."""
    data: Any = args[0] if len(args) == 1 and not kwargs else None
    if (
        _is_plain(data)
        and np.ndim(data) == 4
        and trials.may_replace(stock, edit_in(stock), _masks_alike)
    ):
        return _filled(args[0])
    return stock(*args, **kwargs)


def _filled(data: Array) -> Array:
    from scipy import ndimage

    zeros = np.ascontiguousarray((data == 0).all(axis=0))
    if not any(zeros.take([0, -1], axis).any() for axis in range(3)):
        return np.ones_like(zeros)
    parts, count = ndimage.label(zeros)
    is_inside = np.ones(count + 1, bool)
    for axis in range(3):
        is_inside[parts.take([0, -1], axis)] = False
    is_inside[0] = True
    for plane, out in zip(parts, zeros, strict=True):
        is_inside.take(plane, out=out)
    return zeros


def _masks_alike(stock: Function) -> bool:
    images = (np.random.default_rng(0).random((2, 7, 8, 9)) < 0.45).astype(np.float32)
    return all(trials.are_equal(stock(each), _filled(each)) for each in (images, images + 1))
