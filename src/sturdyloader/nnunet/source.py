"""Recognising one of nnU-Net's data loaders, listing its cases, and checking what they hold."""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.checking import Check
from sturdyloader.checks import Finite, Labels, SameShape
from sturdyloader.errors import BadBatch
from sturdyloader.nnunet.case_files import CaseFiles, cases_in
from sturdyloader.nnunet.dataset_files import DatasetFiles
from sturdyloader.objects.walking import ARRAYS
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.text.units import counted
from sturdyloader.transport.exceptions import add_note

PADDING = -1  # also marks what lies outside the body


@dataclass(frozen=True)
class CaseCatalog:
    """`checks` apply to one crop: its `image`, `label` and, in a cascade, `previous stage`."""

    cases: tuple[SampleRef, ...]
    checks: tuple[Check, ...]
    channels: int | None
    files: tuple[CaseFiles, ...]

    def blame(self, position: int, error: Exception) -> SampleRef:
        """Name the case with the very file that is at fault, if that can be told."""
        files = self.files[position]
        if isinstance(error, BadBatch):
            path = files.previous_stage if error.field == "previous stage" else None
        elif path := files.first_unreadable():
            add_note(error, f"sturdyloader: the file that cannot be read is {path}.")
        return files.ref_to(path) if path else files.ref

    def check_whole(self, image: Any, label: Any, previous: Any) -> None:
        """Read a whole case, and check those of its parts that are not None."""
        if self.checks:
            check_shapes(self.channels, image, label, previous)
        parts = {"image": image, "label": label, "previous stage": previous}
        case = {name: np.empty(0) if part is None else part[:] for name, part in parts.items()}
        checking.inspect(case | {"label": case["label"][:1]}, self.checks)

    def has_bad_files(self, position: int, *, with_label: bool = True) -> bool:
        """If the files are good, the user's code made what failed a check, and may mean it."""
        try:
            if (stored := self.files[position].stored()) is not None:
                self.check_whole(stored[0], stored[1] if with_label else None, stored[2])
        except Exception:
            return True
        return False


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
        if not is_v1(source) and not hasattr(source._data, "load_case"):
            return None
        keys = getattr(source, keys_attribute(source))
        return catalog_of(
            source._data,
            keys,
            _labels(source, trainer),
            checked=checked,
            has_previous=getattr(source, "has_prev_stage", True),
        )
    except (AttributeError, LookupError, TypeError):
        return None


def catalog_of(
    data: Any,
    keys: Iterable[Any],
    labels: Sequence[int],
    *,
    checked: bool,
    has_previous: bool = True,
) -> CaseCatalog:
    """`data` is nnU-Net's dataset object."""
    distinct = list(dict.fromkeys(map(str, keys)))
    folder, previous = _locate(data, distinct[0])
    previous = previous if has_previous else None
    dataset, names = DatasetFiles(folder.parent), {}
    with contextlib.suppress(OSError):
        names = {key: case.names for key, case in cases_in(folder).items()}
    files = tuple(
        CaseFiles(
            key,
            folder,
            names.get(key, []),
            previous and _previous_stage(data, key, previous, names.get(key, [])),
        )
        for key in distinct
    )
    cases = tuple(each.ref for each in files)
    if not checked:
        return CaseCatalog(cases, (), None, files)
    checks: list[Check] = [Finite("image", dataset.bound_for(folder))]
    if labels:
        declared = dataset.labels_for_loader()  # a trainer may merge some, and then knows fewer
        fields = ("label", "previous stage")[: 1 + bool(previous)]
        checks += [Labels(field, [PADDING, *labels, *declared]) for field in fields]
    return CaseCatalog(cases, tuple(checks), dataset.channels_for(folder), files)


def with_ignore_label(labels: Iterable[Any], has_ignore: bool) -> list[int]:
    values = [int(label) for label in labels]
    return [*values, max(values) + 1] if values and has_ignore else values


def check_shapes(channels: int | None, image: Any, *segmentations: Any) -> None:
    """Check the shapes of a whole case, without reading its values."""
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


def _locate(data: Any, key: str) -> tuple[Path, Path | None]:
    """Return the folder of the cases, and in a cascade that of the previous stage."""
    if hasattr(data, "source_folder"):  # 2.6 and later
        previous = data.folder_with_segs_from_previous_stage
        return Path(data.source_folder), previous and Path(previous)
    entry = _entry(data, key)
    previous = entry.get("seg_from_prev_stage_file")
    return Path(entry["data_file"]).parent, previous and Path(previous).parent


def _entry(data: Any, key: str) -> Any:
    return (data if isinstance(data, Mapping) else data.dataset)[key]


def _previous_stage(data: Any, key: str, folder: Path, names: list[str]) -> Path:
    if not hasattr(data, "source_folder"):
        return Path(_entry(data, key)["seg_from_prev_stage_file"])
    return folder / (key + (".npz" if f"{key}.npz" in names else ".b2nd"))


def _labels(source: Any, trainer: Any) -> list[int]:
    if is_v1(source):
        classes = getattr(trainer, "classes", None)
        return [] if classes is None else [0, *map(int, classes)]
    labels = getattr(source, "annotated_classes_key", ())
    return with_ignore_label(labels, getattr(source, "has_ignore", False))


class Verdicts:
    """Decides whether a crop that fails a check is certainly wrong.

    A trainer may add labels or channels as it loads a case, or repair values in a transform. So a
    fault counts only if it outlasts the transforms, and is a value that is not finite or that is in
    the files.
    """

    def __init__(self, catalog: CaseCatalog) -> None:
        self._checks = catalog.checks
        self.has_bad_files = functools.cache(catalog.has_bad_files)

    def faults_in(self, image: Any, channels: Any) -> list[BadBatch]:
        """`channels` are the label and, in a cascade, the previous stage. Either may be None."""
        crop = {} if image is None else {"image": image}
        if isinstance(channels, ARRAYS):
            crop |= {"label": channels[:1], "previous stage": channels[1:2]}
        faults = []
        for check in self._checks:
            if getattr(check, "field", None) not in crop:
                continue
            try:
                checking.inspect(crop, [check])
            except BadBatch as fault:
                faults.append(fault)
        return faults

    def non_finite_in(self, sample: Any) -> BadBatch | None:
        try:
            if isinstance(sample, dict) and isinstance(sample.get("image"), ARRAYS):
                Finite("image")(sample)
        except BadBatch as fault:
            return fault
        return None

    def left_in(self, sample: Any, faults: list[BadBatch]) -> list[BadBatch]:
        """Return the faults in a crop's labels that the transformed sample may still have."""
        if not faults or not isinstance(sample, dict):
            return faults
        labels = sample.get("segmentation")
        labels = labels[0] if isinstance(labels, list) and labels else labels
        left = {fault.field for fault in self.faults_in(None, labels)}
        # Regions, and the masks of a previous stage, show a wrong label as background.
        left.add("previous stage")
        if not isinstance(labels, torch.Tensor) or labels.dtype == torch.bool:
            left.add("label")
        return [fault for fault in faults if fault.field in left]

    def is_certain(self, fault: BadBatch, position: int | None) -> bool:
        if isinstance(fault.value, float) and not math.isfinite(fault.value):
            return True
        return position is not None and self.has_bad_files(position)
