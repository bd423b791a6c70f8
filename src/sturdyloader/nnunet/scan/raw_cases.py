"""Reading and checking the raw files of one case, each once."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sturdyloader.bad_samples.findings import MISSING, SHAPE_MISMATCH, Finding, examine
from sturdyloader.checks import Finite, Labels
from sturdyloader.nnunet.dataset_files import Description
from sturdyloader.nnunet.raw_checks import truncation_of
from sturdyloader.nnunet.scan import installed
from sturdyloader.text.units import counted

FACTS = "facts"
"""The kind of a finding that is none. Its value is for comparing the cases with each other."""

_LARGEST = 1e18  # whose square float32 holds, as normalising needs
_SPACING, _DIRECTION = 1e-3, 1e-2  # differences that saving with fewer digits does not explain


@dataclass
class Facts:
    digest: bytes = b""
    means: list[float] = field(default_factory=list)  # by channel
    deviations: list[float] = field(default_factory=list)
    labels: set[int] | None = None
    is_shifted: bool = False  # its label map has another origin


@dataclass(frozen=True)
class RawCase:
    name: str
    images: Sequence[Path]
    label: Path | None
    described: Description
    reader: Any
    bound: float | None = None

    def examine(self) -> list[Finding]:
        findings, facts, digest = self._examine_numbers(), Facts(), hashlib.sha256()
        first, channels = None, 0
        for file in self.images:
            if (image := self._read(file, findings)) is None:
                continue
            values, first = image[0], first or image
            findings += _differences(image, first, file, "this channel", "the first")
            wrong = examine({"image": values}, [Finite("image", self.bound or _LARGEST)], str(file))
            findings, channels = findings + wrong, channels + len(values)
            digest.update(np.ascontiguousarray(values).data)
            for channel in () if wrong else values:
                facts.means.append(float(channel.mean(dtype=float)))
                facts.deviations.append(float(channel.std(dtype=float)))
        if not findings and channels != (declared := self.described.channels or channels):
            message = f"it has {counted(channels, 'channel')}, but dataset.json names {declared}"
            kind = MISSING if channels < declared else SHAPE_MISMATCH
            findings.append(Finding(kind, message, str(self.images[0]), channels, 1))
        if self.label and (label := self._read(self.label, findings)) is not None:
            findings += self._examine_label(label, first, facts)
        facts.digest = digest.digest()
        return findings or [Finding(FACTS, "", value=facts)]

    def _examine_numbers(self) -> list[Finding]:
        """nnU-Net takes the files in their order, so a gap moves the channels after it."""
        start = f"{self.name}_"
        numbers = [each.name.removeprefix(start)[:4] for each in self.images]
        if not all(each.name.startswith(start) for each in self.images):
            return []
        is_short = len(numbers) < (self.described.channels or 0) and all(
            map(str.isdecimal, numbers)
        )
        gaps = [n for n in range(len(numbers)) if is_short and f"{n:04}" not in numbers]
        file = self.images[0].with_name(
            f"{start}{min(gaps, default=0):04}{self.described.file_ending}"
        )
        return [Finding(MISSING, "the file is missing", str(file))] if gaps else []

    def _read(self, file: Path, findings: list[Finding]) -> Any:
        """Return the array and its properties, or None."""
        if not os.path.exists(file):
            findings.append(Finding(MISSING, "the file is missing", str(file)))
        elif problem := truncation_of(str(file)):
            findings.append(Finding("truncated", problem, str(file)))
        else:
            try:
                return installed.read_raw(self.reader, file, is_label=file == self.label)
            except Exception as error:
                findings.append(Finding.unreadable(error, str(file)))
        return None

    def _examine_label(self, label: Any, image: Any, facts: Facts) -> list[Finding]:
        values, file, allowed = label[0], str(self.label), self.described.labels
        if len(values) != 1:
            message = f"the label map has {len(values)} channels. Save it with one, not in colour"
            return [Finding(SHAPE_MISMATCH, message, file, len(values), 1)]
        findings = _differences(label, image or label, Path(file), "the label map", "the image")
        findings += examine({"label": values}, [Labels("label", allowed)] if allowed else [], file)
        if not findings:
            flat = values.ravel("K")
            changes = flat[1:][flat[1:] != flat[:-1]]
            facts.labels = {int(each) for each in np.unique(np.append(changes, flat[0]))}
            (_, own), (_, other) = _placement(label[1]), _placement(image[1] if image else {})
            facts.is_shifted = own.shape == other.shape and not np.allclose(
                own, other, rtol=0, atol=min(np.abs(label[1]["spacing"]))
            )
        return findings


def _differences(own: Any, other: Any, file: Path, name: str, others: str) -> list[Finding]:
    shapes = [each[0].shape[1:] for each in (own, other)]
    spacings = [np.array(each[1]["spacing"], float) for each in (own, other)]
    first, second = (_placement(each[1])[0] for each in (own, other))
    if shapes[0] != shapes[1]:
        kind, what = SHAPE_MISMATCH, f"the shape {shapes[0]}, but {others} has {shapes[1]}"
    elif not np.allclose(spacings[0], spacings[1], rtol=_SPACING, atol=0):
        shown = [each.round(4).tolist() for each in spacings]
        kind, what = "spacing mismatch", f"the spacing {shown[0]}, but {others} has {shown[1]}"
    elif first.shape == second.shape and not np.allclose(first, second, rtol=0, atol=_DIRECTION):
        kind, what = "orientation mismatch", f"another orientation than {others}"
    else:
        return []
    return [Finding(kind, f"{name} has {what}. Resample it onto the same grid", str(file))]


def _placement(properties: Any) -> tuple[Any, Any]:
    """Return the directions of the axes and the origin, as far as the format has them."""
    if itk := properties.get("sitk_stuff"):
        return np.array(itk["direction"]), np.array(itk["origin"])
    if stuff := properties.get("nibabel_stuff"):
        affine = np.array(stuff.get("reoriented_affine", stuff["original_affine"]))
        return affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0), affine[:3, 3]
    return np.empty(0), np.empty(0)
