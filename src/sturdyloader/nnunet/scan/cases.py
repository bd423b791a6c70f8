"""Reading and checking all files of one preprocessed case."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sturdyloader.bad_samples.findings import INVALID, SHAPE_MISMATCH, Finding, examine
from sturdyloader.checks import Finite, Labels
from sturdyloader.errors import BadBatch
from sturdyloader.nnunet import case_files
from sturdyloader.nnunet.case_files import CaseFiles
from sturdyloader.nnunet.dataset_files import (
    GROUND_TRUTH,
    Configuration,
    Description,
    names_own_preprocessor,
)
from sturdyloader.nnunet.raw_checks import truncation_of
from sturdyloader.nnunet.scan import installed
from sturdyloader.nnunet.source import PADDING, check_shapes

STALE = "stale"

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


def is_version_one(folder: Path) -> bool:
    return re.fullmatch(r"nnUNetData.*_stage\d", folder.name) is not None


@dataclass(frozen=True)
class Case:
    files: CaseFiles
    bound: float
    described: Description
    configuration: Configuration | None = None
    previous_stages: Sequence[Path] = ()
    reader: Any = None
    """The class that reads its ground truth, if there is one to read."""

    @property
    def name(self) -> str:
        return self.files.key

    def examine(self) -> list[Finding]:
        """Read it in every form that it has, since releases of nnU-Net choose different ones."""
        files, findings = self.files, []
        has_only_properties = files.names == [f"{self.name}.pkl"]
        is_blosc = files.is_blosc or has_only_properties
        if is_blosc:
            findings += self._examine_arrays(files.path(".b2nd"), files.path("_seg.b2nd"))
        if files.has(".npz"):
            findings += self._examine_arrays(files.path(".npz"), files.path(".npz"))
        if files.has(".npy") or files.has("_seg.npy"):  # training reads these in place of the npz
            image, label = (
                files.path(ending if files.has(ending) or not files.has(".npz") else ".npz")
                for ending in (".npy", "_seg.npy")
            )
            known = {(each.kind, each.message) for each in findings}
            unpacked = self._examine_arrays(image, label)
            findings += [each for each in unpacked if (each.kind, each.message) not in known]
        shape = self._examine_properties(files.path(".pkl"), is_blosc, findings)
        return findings + self._examine_ground_truth(shape)

    def _examine_arrays(self, image_file: Path, label_file: Path) -> list[Finding]:
        findings: list[Finding] = []
        image, label = _read(image_file, _read_image, findings), None
        if is_version_one(self.files.folder):
            if image is not None:
                (image, label), label_file = case_files.split_version_one(image), image_file
        elif image is not None or label_file != image_file:
            label = _read(label_file, _read_labels, findings)
        if image is not None:
            findings += examine({"image": image}, [Finite("image", self.bound)], str(image_file))
        if label is not None:
            findings += self._examine_labels("label", label, label_file)
        if image is None:
            return findings
        findings += self._examine_shapes(image, image_file, label, label_file)
        for file in self.previous_stages:
            if (previous := _read(file, _read_labels, findings)) is not None:
                findings += self._examine_labels("previous stage", previous, file)
                if previous.shape != image.shape[1:]:
                    message = (
                        f"the previous stage has the shape {previous.shape}, but the image has "
                        f"{image.shape[1:]}. Run that stage again with --val"
                    )
                    findings.append(Finding(SHAPE_MISMATCH, message, str(file), previous.shape, 1))
        return findings

    def _examine_labels(self, field: str, array: Any, file: Path) -> list[Finding]:
        labels = self.described.labels
        return examine(
            {field: array}, [Labels(field, [PADDING, *labels])] if labels else [], str(file)
        )

    def _examine_shapes(
        self, image: Any, image_file: Path, label: Any, label_file: Path
    ) -> list[Finding]:
        if image.ndim != 4 or image.size == 0:
            message = f"the image has the shape {image.shape}, not channels and three axes"
            return [Finding(SHAPE_MISMATCH, message, str(image_file), image.shape, 1)]
        try:
            check_shapes(self.described.channels, image, label)
        except BadBatch as error:
            file = image_file if error.field == "image" else label_file
            return [Finding(SHAPE_MISMATCH, error.problem, str(file), error.value, error.count)]
        is_own = self.configuration and names_own_preprocessor(self.configuration.settings)
        if label is not None and not is_own and label.shape[:-3] != (1,):
            message = f"the label has the shape {label.shape}, not one channel and three axes"
            return [Finding(SHAPE_MISMATCH, message, str(label_file), label.shape, 1)]
        return []

    def _examine_properties(
        self, file: Path, is_blosc: bool, findings: list[Finding]
    ) -> tuple[int, ...] | None:
        """Return the shape of the raw image, if it is known."""
        before = len(findings)
        content = _read(file, case_files.read_properties, findings)
        if len(findings) > before or is_version_one(self.files.folder):
            return None
        problems = list(_training_problems(content, self.described, is_blosc=is_blosc))
        plans = self.configuration and self.configuration.plans
        if plans and not problems:
            problems += _validation_problems(content, plans["image_reader_writer"])
        findings += [Finding(INVALID, f"{each}. Preprocess again", str(file)) for each in problems]
        if problems or not plans:
            return None
        return _original_shape(content, plans["transpose_backward"])

    def _examine_ground_truth(self, shape: tuple[int, ...] | None) -> list[Finding]:
        findings: list[Finding] = []
        if self.reader is None:
            return findings
        file = self.files.folder.parent / GROUND_TRUTH / f"{self.name}{self.described.file_ending}"
        truth = _read(file, self._read_ground_truth, findings)
        if truth is not None and shape is not None and truth.shape[1:] != shape:
            message = (
                f"the ground truth has the shape {truth.shape[1:]}, but the prediction will have "
                f"{shape}. Copy it from the raw labelsTr, or preprocess again"
            )
            findings.append(Finding(SHAPE_MISMATCH, message, str(file), truth.shape[1:], 1))
        return findings

    def _read_ground_truth(self, file: Path) -> Any:
        if problem := truncation_of(str(file)):
            raise EOFError(problem)
        return installed.read_raw(self.reader, file, is_label=True)[0]


def _read(path: Path, read: Callable[[Path], Any], findings: list[Finding]) -> Any:
    try:
        os.stat(path)
        return read(path)
    except Exception as error:
        finding = Finding.unreadable(error, str(path))
        is_missing = isinstance(error, FileNotFoundError)
        findings.append(replace(finding, message="the file is missing") if is_missing else finding)
        return None


def _read_image(path: Path) -> Any:
    return case_files.read_array(path, "data")


def _read_labels(path: Path) -> Any:
    return case_files.read_array(path, "seg")


def _training_problems(properties: Any, described: Description, *, is_blosc: bool) -> Iterator[str]:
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


def _validation_problems(properties: Mapping[str, Any], reader: str) -> Iterator[str]:
    shapes = {"spacing": (3,), _CROPPED: (3,), _WHOLE: (3,), _BOX: (3, 2)}
    if wrong := [key for key, shape in shapes.items() if _shape(properties.get(key)) != shape]:
        yield f"the validation after the training needs its {', '.join(wrong)} for three axes"
    if reader in _OF_READERS:
        group, key = _OF_READERS[reader]
        if not (isinstance(properties.get(group), Mapping) and key in properties[group]):
            yield f"it was not preprocessed with {reader}, with which the plans write predictions"


def _original_shape(properties: Mapping[str, Any], axes: list[int]) -> tuple[int, ...]:
    return tuple(int(properties[_WHOLE][axis]) for axis in axes)


def _shape(value: Any) -> tuple[int, ...]:
    try:
        return np.asarray(value, dtype=np.float64).shape
    except (TypeError, ValueError):
        return ()
