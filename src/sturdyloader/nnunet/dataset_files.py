"""The JSON files of a preprocessed data set: dataset.json, the plans and the splits.

The loader and `scan` both read them here, each file once. A fault in a file is kept and not raised,
because the loader goes on without what it cannot read, and `scan` reports it.
"""

import contextlib
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgenerators.utilities.file_and_folder_operations import load_json

DESCRIPTION = "dataset.json"
SPLITS = "splits_final.json"
FINGERPRINT = "dataset_fingerprint.json"
GROUND_TRUTH = "gt_segmentations"

_UNREADABLE = OSError, ValueError, RecursionError

# nnU-Net's own schemes leave no value above the square root of a volume's number of voxels.
_NORMALISING = {
    "ZScoreNormalization",
    "CTNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
}
_NORMALISED_BOUND = 1e5
_RAW_BOUND = 1e12


@dataclass(frozen=True)
class JsonFile:
    path: Path
    content: Any = None
    nnunet_error: Exception | None = None
    """Why nnU-Net cannot read it. If only the encoding is at fault, there is still `content`."""
    error: Exception | None = None
    """Why there is no `content`."""

    @classmethod
    def read(cls, path: Path) -> "JsonFile":
        try:
            return cls(path, load_json(str(path)))
        except _UNREADABLE as nnunet_error:
            try:
                return cls(path, json.loads(path.read_bytes()), nnunet_error)
            except _UNREADABLE as error:
                return cls(path, None, nnunet_error, error)

    def get(self, key: str) -> Any:
        return self.content.get(key) if isinstance(self.content, dict) else None


@dataclass(frozen=True)
class Description:
    """What dataset.json declares, even where nnU-Net would refuse it, so that cases are checked."""

    labels: tuple[int, ...] = ()
    label_error: str | None = None  # why there are no `labels`
    ignore: int | None = None
    channels: int | None = None
    file_ending: str | None = None
    cases: int | None = None

    @classmethod
    def of(cls, file: JsonFile) -> "Description":
        numbers, label_error, ignore = set(), None, None
        try:
            labels = file.content["labels"]
            values = labels.keys() if is_in_old_order(labels) else labels.values()
            numbers = {0, *(number for value in values for number in label_numbers(value))}
            ignore = labels.get("ignore")
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            label_error = f"{type(error).__name__}: {error}"
        content = file.content if isinstance(file.content, dict) else {}
        channels = content.get("modality", content.get("channel_names"))
        ending, cases = content.get("file_ending"), content.get("numTraining")
        return cls(
            labels=tuple(sorted(numbers)),
            label_error=label_error,
            ignore=ignore if isinstance(ignore, int) else None,
            channels=len(channels) or None if isinstance(channels, dict | list) else None,
            file_ending=ending or None if isinstance(ending, str) else None,
            cases=int(str(cases)) if str(cases).isdecimal() else None,
        )


@dataclass(frozen=True)
class Configuration:
    file: Path
    plans: dict[str, Any]
    name: str
    settings: dict[str, Any]
    """With those that it inherits."""

    @classmethod
    def of(cls, plans: JsonFile, name: str) -> "Configuration":
        """Raise `ValueError` if "inherits_from" cannot be followed."""
        settings: dict[str, Any] = {}
        current, seen = name, []
        while current not in seen:
            seen.append(current)
            own = plans.get("configurations").get(current) if isinstance(current, str) else None
            if not isinstance(own, dict):
                raise ValueError(f"{json.dumps(current)} is not a configuration of these plans")
            settings = own | settings
            if "inherits_from" not in own:
                return cls(plans.path, plans.content, name, settings)
            current = own["inherits_from"]
        raise ValueError(f'"inherits_from" leads back to {current}')

    @property
    def folder(self) -> Path:
        return self.file.parent / str(self.settings["data_identifier"])

    @property
    def next_stages(self) -> list[Any]:
        stages = self.settings.get("next_stage")
        return [] if stages is None else stages if isinstance(stages, list) else [stages]


class DatasetFiles:
    """`root` holds these files, and a `folder` of cases for each configuration."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @functools.cached_property
    def description(self) -> JsonFile:
        return JsonFile.read(self.root / DESCRIPTION)

    @functools.cached_property
    def described(self) -> Description:
        return Description.of(self.description)

    @functools.cached_property
    def splits(self) -> JsonFile:
        return JsonFile.read(self.root / SPLITS)

    @functools.cached_property
    def plans(self) -> list[JsonFile]:
        """Plans may have any name, and other JSON files may lie beside them."""
        others = (
            JsonFile.read(path)
            for path in sorted(self.root.glob("*.json"))
            if path.name not in (DESCRIPTION, SPLITS, FINGERPRINT) and path.name[0] != "."
        )
        return [file for file in others if _holds_plans(file)]

    def names_in_splits(self) -> set[str]:
        with contextlib.suppress(TypeError, KeyError):
            parts = (fold[part] for fold in self.splits.content for part in ("train", "val"))
            return {name for part in parts for name in part}
        return set()

    def labels_for_loader(self) -> tuple[int, ...]:
        """Return the declared labels, with those in regions. In nnU-Net 1 the trainer has them."""
        labels = self.described.labels
        return () if labels and is_in_old_order(self.description.get("labels")) else labels

    def channels_for(self, folder: Path) -> int | None:
        """Return the number of channels that the loader can demand of this folder's images."""
        names = self.description.get("channel_names")  # nnU-Net 1 has "modality", and is unchecked
        is_certain = isinstance(names, dict | list) and not self._has_own_preprocessor(folder)
        return len(names) if is_certain else None

    def bound_for(self, folder: Path) -> float:
        """Return the magnitude that no valid value in this folder's images exceeds."""
        schemes = [
            scheme
            for settings in self._settings_naming(folder)
            for scheme in settings.get("normalization_schemes") or ["inherited"]
        ]
        is_normalised = schemes and _NORMALISING.issuperset(schemes)
        if is_normalised and not self._has_own_preprocessor(folder):
            return _NORMALISED_BOUND
        return _RAW_BOUND

    def _has_own_preprocessor(self, folder: Path) -> bool:
        return any(map(names_own_preprocessor, self._settings_naming(folder)))

    def _settings_naming(self, folder: Path) -> list[dict[str, Any]]:
        """Return the settings of each configuration that itself names this folder, in any plans."""
        found = []
        for file in self.plans:
            with contextlib.suppress(AttributeError):  # they are not objects
                every = file.get("configurations").values()
                found += [each for each in every if each.get("data_identifier") == folder.name]
        return found


def names_own_preprocessor(settings: dict[str, Any]) -> bool:
    """Such a preprocessor may add channels or leave large values, for a trainer of its own."""
    return settings.get("preprocessor_name") not in (None, "DefaultPreprocessor")


def is_in_old_order(labels: dict[str, Any]) -> bool:
    """nnU-Net 1 maps numbers to names. Version 2 maps names to a number, or a region's numbers."""
    return all(key.isdecimal() for key in labels)


def label_numbers(value: Any) -> list[int]:
    return [int(each) for each in (value if isinstance(value, list) else [value])]


def _holds_plans(file: JsonFile) -> bool:
    if isinstance(file.content, dict):
        return isinstance(file.get("configurations"), dict) or "plans_name" in file.content
    return "plans" in file.path.name.lower()
