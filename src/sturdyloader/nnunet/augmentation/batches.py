"""Drawing a batch as nnU-Net's loader does, but from lazy crops and straight into the ring."""

import copy
import enum
import functools
import math
import sys
from collections import UserDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.augmentation.crops import Crop
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.nnunet.source import PADDING
from sturdyloader.nnunet.substitution import substituted
from sturdyloader.transport.arena import Arena

_MOST_OPEN = 8  # cases that stay open at once. A 2d batch can draw from hundreds
_LOADER = "nnunetv2.training.dataloading.data_loader", "nnUNetDataLoader"
_STILL_RUN = "get_indices", "get_do_oversample", "get_bbox"


class Order(enum.Enum):
    """The order in which the loader draws its random numbers, which differs between releases."""

    CASE_BY_CASE = enum.auto()
    CROPS_FIRST = enum.auto()


@dataclass(frozen=True)
class Loop:
    """How the installed release's loop works, as the self-check has found."""

    order: Order
    pads_unsigned: bool  # whether it converts unsigned labels first, and so pads them with -1 too


def obstacle(source: Any) -> str | None:
    """Say why this loader must read its crops and build its batches by itself."""
    if (type(source).__module__, type(source).__name__) != _LOADER:
        return f"this {type(source).__name__} works in another way"
    return edit_in(source, "generate_train_batch", still_run=_STILL_RUN)


def can_defer_properties(source: Any) -> bool:
    """A case's properties are slow to load, and nnU-Net's own code often does not use them."""
    return not (edit_in(source._data, "load_case") or edit_in(source, "get_bbox"))


@torch.no_grad()
def draw(source: Any, loop: Loop, defers: bool, arena: Arena) -> dict[str, Any]:
    """The source's `transforms` must take a `Crop` for a tensor."""
    keys = source.get_indices()
    crops: Iterable[dict[str, Crop]] = (
        _crops(source, loop, defers, row, key) for row, key in enumerate(keys)
    )
    if loop.order is Order.CROPS_FIRST:
        keep = Crop.in_memory if len(keys) > _MOST_OPEN else copy.copy
        crops = [{name: keep(crop) for name, crop in each.items()} for each in crops]
    columns: list[torch.Tensor] = []
    for row, crop in enumerate(crops):
        sample = source.transforms(**crop)
        has_scales = isinstance(targets := sample["segmentation"], list)
        parts = [sample["image"], *(targets if has_scales else [targets])]
        if loop.order is Order.CASE_BY_CASE:  # the other releases keep the image's type
            parts[0] = parts[0].float()
        columns = columns or [_allocate(arena, len(keys), part) for part in parts]
        for column, part in zip(columns, parts, strict=True):
            column[row] = part
        del sample, targets, parts, part  # before the next sample takes as much memory
    return {"data": columns[0], "target": columns[1:] if has_scales else columns[1], "keys": keys}


def _crops(source: Any, loop: Loop, defers: bool, row: int, key: Any) -> dict[str, Crop]:
    needs_foreground = source.get_do_oversample(row)
    case = _load_deferring(source._data, key) if defers else source._data.load_case(key)
    image, labels, previous_stage, properties = case
    needs_places = needs_foreground or source.has_ignore or not defers
    places = properties["class_locations"] if needs_places else None
    corners = source.get_bbox(image.shape[1:], needs_foreground, places)
    layers = [labels] if previous_stage is None else [labels, previous_stage]
    is_whole_patch = np.array_equal(np.subtract(corners[1], corners[0]), source.patch_size)
    if not (is_whole_patch and _is_plain(image, layers, loop)):
        return _stock_crops(source, (image, labels, previous_stage), corners)
    origin, end = np.array(corners, np.int64)
    size = end - origin
    shown = tuple(size[1:].tolist() if source.patch_size_was_2d else size.tolist())
    channels = labels.shape[0] + len(layers) - 1
    # nnU-Net has zeros for a crop that misses its case altogether.
    fill = PADDING if (end > 0).all() and (origin < labels.shape[1:]).all() else 0
    return {
        "image": Crop([image], origin, size, (image.shape[0], *shown), np.float32, 0),
        "segmentation": Crop(layers, origin, size, (channels, *shown), np.int16, fill),
    }


def _is_plain(image: Any, layers: list[Any], loop: Loop) -> bool:
    kinds = np.ndarray, np.memmap, getattr(sys.modules.get("blosc2"), "NDArray", None)
    label_types = ("i1", "i2", "u1", "u2") if loop.pads_unsigned else ("i1", "i2")
    return (
        all(type(each) in kinds for each in (image, *layers))
        and image.dtype == np.float32
        and all(each.dtype in label_types for each in layers)
        and [len(each.shape) for each in (image, *layers)] in ([4, 4], [4, 4, 3])
        and all(each.shape[-3:] == image.shape[-3:] for each in layers)
    )


def _stock_crops(source: Any, arrays: tuple[Any, ...], corners: Any) -> dict[str, Crop]:
    """Have the loader's own loop cut out this box, as a batch of one without transforms."""
    one = copy.copy(source)
    one.batch_size, one.get_indices, one.transforms = 1, lambda: [None], dict
    one._data = SimpleNamespace(load_case=lambda _: (*arrays, {"class_locations": None}))
    one.get_do_oversample, one.get_bbox = lambda _: False, lambda *_: corners
    if hasattr(source, "data_shape"):
        one.data_shape, one.seg_shape = (1, *source.data_shape[1:]), (1, *source.seg_shape[1:])
    batch = type(source).generate_train_batch(one)
    return {
        "image": Crop.around(batch["data"][0], 0),
        "segmentation": Crop.around(batch["target"][0], PADDING),
    }


def _load_deferring(dataset: Any, key: Any) -> Any:
    module = sys.modules.get(type(dataset).__module__)
    if module is None or not hasattr(module, "load_pickle"):
        return dataset.load_case(key)
    with substituted(module, "load_pickle", functools.partial(_LazyDict, module.load_pickle)):
        return dataset.load_case(key)


class _LazyDict(UserDict[str, Any]):
    def __init__(self, load: Callable[[str], Any], path: str) -> None:
        self._load = functools.partial(load, path)

    @functools.cached_property
    def data(self) -> Any:  # type: ignore[override]
        return self._load()


def _allocate(arena: Arena, rows: int, like: torch.Tensor) -> torch.Tensor:
    shape = rows, *like.shape
    memory = arena.allocate_ahead(math.prod(shape) * like.element_size())
    return torch.from_numpy(memory).view(like.dtype).view(shape)
