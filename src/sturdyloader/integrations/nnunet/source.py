"""Recognising one of nnU-Net's data loaders, and what its cases should hold."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sturdyloader.checks import Finite, Labels, SameShape
from sturdyloader.contract.samples import SampleRef
from sturdyloader.errors import BadBatch
from sturdyloader.integrations.nnunet import folder as folders
from sturdyloader.loading.checking import Check
from sturdyloader.units import counted

PADDING = -1  # also marks what lies outside the body


@dataclass(frozen=True)
class CaseCatalog:
    """`checks` apply to one crop: its `image`, `label` and, in a cascade, `previous stage`."""

    cases: tuple[SampleRef, ...]
    checks: tuple[Check, ...]
    channels: int | None


def is_v1(source: Any) -> bool:
    return _comes_from(source, "nnunet.training.dataloading")


def is_nnunet(source: Any) -> bool:
    return is_v1(source) or _comes_from(source, "nnunetv2.training.dataloading")


def keys_attribute(source: Any) -> str:
    """Return the name of the list that the source draws its cases from."""
    return "list_of_keys" if is_v1(source) else "indices"


def describe(source: Any, trainer: Any, *, checked: bool) -> CaseCatalog | None:
    """Return None unless `source` is nnU-Net's, and built in a way that is known here."""
    if not is_nnunet(source):
        return None
    try:
        keys = [str(key) for key in getattr(source, keys_attribute(source))]
        folder, is_cascade = _locate(source, keys[0])
    except (AttributeError, LookupError, TypeError):
        return None
    files = {}
    with contextlib.suppress(OSError):
        files = folders.case_files(folder)
    cases = tuple(_case(key, folder, files.get(key, [])) for key in dict.fromkeys(keys))
    if not checked:
        return CaseCatalog(cases, (), None)
    checks: list[Check] = [Finite("image", folders.bound_for(folder))]
    if labels := _labels(source, trainer):
        checks += [Labels(field, labels) for field in ("label", "previous stage")[: 1 + is_cascade]]
    return CaseCatalog(cases, tuple(checks), folders.channels_for(folder))


def check_shapes(channels: int | None, image: Any, *segmentations: Any) -> None:
    """For a whole case, of which nothing is read."""
    if channels and hasattr(image, "shape") and (found := image.shape[0]) != channels:
        # nnU-Net would broadcast it into the batch, or fail at the next, good case.
        problem = f"the image has {counted(found, 'channel')}, but dataset.json names {channels}"
        raise BadBatch(problem, field="image", value=found, count=1, allowed=channels)
    for field, segmentation in zip(("label", "previous stage"), segmentations, strict=False):
        if hasattr(image, "shape") and hasattr(segmentation, "shape"):
            outlines = (np.broadcast_to(0, each.shape) for each in (image, segmentation))
            case = dict(zip(("image", field), outlines, strict=True))
            SameShape("image", field, max(len(image.shape) - 1, 1))(case)


def _comes_from(source: Any, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(source).__mro__)


def _locate(source: Any, key: str) -> tuple[Path, bool]:
    """Return the folder of the cases, and whether they come with a previous stage."""
    data = source._data
    if hasattr(data, "source_folder"):  # 2.6 and later
        return Path(data.source_folder), data.folder_with_segs_from_previous_stage is not None
    entry = (data if isinstance(data, Mapping) else data.dataset)[key]
    is_cascade = "seg_from_prev_stage_file" in entry and getattr(source, "has_prev_stage", True)
    return Path(entry["data_file"]).parent, is_cascade


def _case(key: str, folder: Path, files: list[str]) -> SampleRef:
    arrays = [name for name in files if not name.endswith(".pkl")]
    where = ", ".join([str(folder / arrays[0]), *arrays[1:]]) if arrays else f"in {folder}"
    return SampleRef(f"case {key!r} ({where})", key)


def _labels(source: Any, trainer: Any) -> list[int]:
    if is_v1(source):
        classes = getattr(trainer, "classes", None)
        return [] if classes is None else [PADDING, 0, *map(int, classes)]
    labels = [int(label) for label in getattr(source, "annotated_classes_key", ())]
    if labels and getattr(source, "has_ignore", False):
        labels.append(max(labels) + 1)
    return labels and [PADDING, *labels]
