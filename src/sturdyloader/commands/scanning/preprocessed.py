"""nnU-Net's preprocessed cases as something to scan. nnU-Net itself is not needed."""

import importlib.util
import json
import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sturdyloader.checks import Finite, Labels
from sturdyloader.commands.scanning.findings import Finding, ScanUsageError, examine
from sturdyloader.errors import BadBatch
from sturdyloader.integrations.nnunet import folder as folders
from sturdyloader.integrations.nnunet.source import PADDING, check_shapes


@dataclass(frozen=True)
class _Case:
    folder: Path
    name: str
    files: list[str]
    bound: float
    channels: int | None


class Preprocessed:
    """A dataset whose samples are lists of findings."""

    def __init__(self, target: str, bound: float | None) -> None:
        root = _locate(target)
        own = _cases_in(root, bound)
        subfolders = sorted(path for path in root.iterdir() if path.is_dir())
        self._cases = own or [case for folder in subfolders for case in _cases_in(folder, bound)]
        if not self._cases:
            raise ScanUsageError(
                f"{root} holds no preprocessed cases (b2nd, npz or npy). Run nnUNetv2_preprocess "
                "first. For raw images, use nnU-Net's --verify_dataset_integrity."
            )
        has_blosc = any(case.files[0].endswith(".b2nd") for case in self._cases)
        if has_blosc and importlib.util.find_spec("blosc2") is None:
            raise ScanUsageError("reading b2nd files needs blosc2. Install it, as nnU-Net does.")
        labels = _declared_labels((root.parent if own else root) / "dataset.json")
        self._labels = [Labels("label", [PADDING, *labels])] if labels else []
        self.unchecked = "" if labels else "Labels were not checked: there is no dataset.json."

    def __len__(self) -> int:
        return len(self._cases)

    def name(self, index: int) -> str:
        return self._cases[index].name

    def file(self, index: int) -> str:
        case = self._cases[index]
        return str(case.folder / case.files[0])

    def __getitem__(self, index: int) -> list[Finding]:
        case = self._cases[index]
        stem, findings = str(case.folder / case.name), []
        endings = {name.removeprefix(case.name) for name in case.files}
        if endings & {".b2nd", "_seg.b2nd"} or endings == {".pkl"}:
            findings += self._examine(case, f"{stem}.b2nd", f"{stem}_seg.b2nd")
        if ".npz" in endings:
            findings += self._examine(case, f"{stem}.npz", f"{stem}.npz")
        if endings & {".npy", "_seg.npy"}:  # training reads these in place of the npz
            image, label = (
                stem + (ending if ending in endings or ".npz" not in endings else ".npz")
                for ending in (".npy", "_seg.npy")
            )
            known = {(each.kind, each.message) for each in findings}
            unpacked = self._examine(case, image, label)
            findings += [each for each in unpacked if (each.kind, each.message) not in known]
        _read(f"{stem}.pkl", lambda path: pickle.loads(Path(path).read_bytes()), findings)
        return findings

    def _examine(self, case: _Case, image_file: str, label_file: str) -> list[Finding]:
        findings: list[Finding] = []
        image = _read(image_file, lambda path: _array(path, "data"), findings)
        label = None
        if re.fullmatch(r"nnUNetData.*_stage\d", case.folder.name):
            if image is not None:  # v1 keeps the label as the last channel
                image, label, label_file = image[:-1], image[-1:], image_file
        elif image is not None or label_file != image_file:
            label = _read(label_file, lambda path: _array(path, "seg"), findings)
        if image is not None:
            findings += examine({"image": image}, [Finite("image", case.bound)], image_file)
        if label is not None:
            findings += examine({"label": label}, self._labels, label_file)
        try:
            check_shapes(case.channels, image, label)
        except BadBatch as error:
            file = image_file if error.field == "image" else label_file
            findings.append(
                Finding("shape mismatch", error.problem, file, error.value, error.count)
            )
        return findings


def _read(path: str, read: Callable[[str], Any], findings: list[Finding]) -> Any:
    try:
        os.stat(path)
        return read(path)
    except Exception as error:
        finding = Finding.unreadable(error, path)
        is_missing = isinstance(error, FileNotFoundError)
        findings.append(replace(finding, message="the file is missing") if is_missing else finding)
        return None


def _array(path: str, member: str) -> Any:
    if path.endswith(".b2nd"):
        import blosc2

        blosc2.set_nthreads(1)
        return blosc2.open(path, mode="r")[...]
    if path.endswith(".npy"):
        return np.load(path)
    with np.load(path) as archive:
        return archive[member]


def _cases_in(folder: Path, bound: float | None) -> list[_Case]:
    cases = folders.case_files(folder)
    if all(name.endswith(".pkl") for files in cases.values() for name in files):
        return []
    bound = bound or folders.bound_for(folder)
    channels = folders.channels_for(folder)
    return [_Case(folder, name, files, bound, channels) for name, files in cases.items()]


def _locate(target: str) -> Path:
    if os.path.isdir(target):
        return Path(target).resolve()
    home = os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
    if not home or not os.path.isdir(home):
        state = f"names {home}, which is not a folder" if home else "is not set"
        raise ScanUsageError(
            f"{target!r} is neither a folder nor module:callable, and it cannot be looked up as an "
            f"nnU-Net data set, because nnUNet_preprocessed {state}."
        )
    if target.isdecimal():
        patterns = (f"{kind}{int(target):03}_*" for kind in ("Dataset", "Task"))
        found = [path for pattern in patterns for path in Path(home).glob(pattern)]
    else:
        found = [Path(home, target)] if target else []
    found = sorted(path.resolve() for path in found if path.is_dir())
    if len(found) != 1:
        names = ", ".join(path.name for path in found or sorted(Path(home).iterdir())) or "nothing"
        problem = "fits several data sets" if found else "is not a data set"
        raise ScanUsageError(f"{target!r} {problem} in {home}. Choose from: {names}.")
    return found[0]


def _declared_labels(path: Path) -> list[int]:
    if not path.exists():
        return []
    try:
        labels = json.loads(path.read_bytes())["labels"]
        # v1 maps numbers to names. v2 maps names to a number, or for a region to several.
        is_v1 = all(key.isdecimal() for key in labels)
        groups = [
            each if isinstance(each, list) else [each]
            for each in (labels.keys() if is_v1 else labels.values())
        ]
        return [0, *(int(label) for group in groups for label in group)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ScanUsageError(
            f'cannot read the "labels" of {path} ({type(error).__name__}: {error}). They should '
            'look like {"background": 0, "liver": 1}.'
        ) from None
