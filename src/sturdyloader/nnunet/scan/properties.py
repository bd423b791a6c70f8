"""What nnU-Net reads from a case's pkl file."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sturdyloader.nnunet.scan.description import Description

_CROPPED, _WHOLE, _BOX = (
    "shape_after_cropping_and_before_resampling",
    "shape_before_cropping",
    "bbox_used_for_cropping",
)
_OF_READERS = {
    "SimpleITKIO": ("sitk_stuff", "direction"),
    "SimpleITKIOWithReorient": ("sitk_stuff", "original_orientation"),
    "NibabelIO": ("nibabel_stuff", "original_affine"),
    "NibabelIOWithReorient": ("nibabel_stuff", "reoriented_affine"),
}


def training_problems(properties: Any, described: Description, *, is_blosc: bool) -> Iterator[str]:
    locations = properties.get("class_locations") if isinstance(properties, Mapping) else None
    if not isinstance(locations, Mapping):
        yield 'it has no "class_locations", from which nnU-Net draws its patches'
        return
    if not all(_shape(each) == (0,) or _shape(each)[1:] == (4,) for each in locations.values()):
        yield 'its "class_locations" are not rows of a channel and three coordinates'
    if described.ignore is not None:
        annotated = tuple(label for label in described.labels if label != described.ignore)
        # The key has begun with -1 since nnU-Net 2.6, which also brought b2nd.
        if (-1, *annotated) not in locations and (is_blosc or annotated not in locations):
            yield "it was preprocessed with other labels than dataset.json has, or no ignore label"


def validation_problems(properties: Mapping[str, Any], reader: str) -> Iterator[str]:
    shapes = {"spacing": (3,), _CROPPED: (3,), _WHOLE: (3,), _BOX: (3, 2)}
    if wrong := [key for key, shape in shapes.items() if _shape(properties.get(key)) != shape]:
        yield f"the validation after the training needs its {', '.join(wrong)} for three axes"
    if reader in _OF_READERS:
        group, key = _OF_READERS[reader]
        if not (isinstance(properties.get(group), Mapping) and key in properties[group]):
            yield f"it was not preprocessed with {reader}, with which the plans write predictions"


def original_shape(properties: Mapping[str, Any], axes: list[int]) -> tuple[int, ...]:
    return tuple(int(properties[_WHOLE][axis]) for axis in axes)


def _shape(value: Any) -> tuple[int, ...]:
    try:
        return np.asarray(value, dtype=np.float64).shape
    except (TypeError, ValueError):
        return ()
