"""A folder of preprocessed cases: its files, and what the plans beside it say about them."""

import contextlib
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

_ENDINGS = (".b2nd", ".npy", ".npz", ".pkl")

# nnU-Net's own schemes leave no value above the square root of a volume's number of voxels.
_NORMALISING = {
    "ZScoreNormalization",
    "CTNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
}
_NORMALISED_BOUND = 1e5
_RAW_BOUND = 1e12


def case_files(folder: Path) -> dict[str, list[str]]:
    """Return the names of each case's files, with the image's first."""
    names = [name for name in os.listdir(folder) if name.endswith(_ENDINGS) and name[0] != "."]
    # A case may itself be called something_seg.
    certain = {name[:-4] for name in names if name.endswith((".npz", ".pkl"))}
    cases = defaultdict(list)
    for name in sorted(names, key=lambda name: (_ENDINGS.index(Path(name).suffix), name)):
        stem = Path(name).stem
        cases[stem if stem in certain else stem.removesuffix("_seg")].append(name)
    return dict(sorted(cases.items()))


def channels_for(folder: Path) -> int | None:
    """Return the number of image channels that the data set declares, if the cases must have it."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        declared = len(json.loads((folder.parent / "dataset.json").read_bytes())["channel_names"])
        return None if _has_own_preprocessor(folder) else declared
    return None


def labels_for(folder: Path) -> list[int]:
    """Return the labels that the data set declares, with those in its regions."""
    with contextlib.suppress(OSError, ValueError, AttributeError, LookupError, TypeError):
        labels = json.loads((folder.parent / "dataset.json").read_bytes())["labels"].values()
        return [int(n) for each in labels for n in (each if isinstance(each, list) else [each])]
    return []


def bound_for(folder: Path) -> float:
    """Return the magnitude that no valid value in this folder's images exceeds."""
    schemes = [
        scheme
        for configuration in _configurations(folder)
        for scheme in configuration.get("normalization_schemes") or ["inherited"]
    ]
    is_normalised = schemes and _NORMALISING.issuperset(schemes)
    return _NORMALISED_BOUND if is_normalised and not _has_own_preprocessor(folder) else _RAW_BOUND


def _has_own_preprocessor(folder: Path) -> bool:
    names = (each.get("preprocessor_name") for each in _configurations(folder))
    return any(name not in (None, "DefaultPreprocessor") for name in names)


def _configurations(folder: Path) -> list[dict[str, Any]]:
    """Return those of all plans that use this folder."""
    found = []
    for path in folder.parent.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, AttributeError, LookupError, TypeError):
            configurations = json.loads(path.read_bytes())["configurations"].values()
            found += [each for each in configurations if each.get("data_identifier") == folder.name]
    return found


def shortfall(folder: Path) -> str | None:
    """Say that preprocessing has not finished, if so. nnU-Net would train on what is there."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        declared = json.loads((folder.parent / "dataset.json").read_bytes())["numTraining"]
        if (found := len(case_files(folder))) < declared:
            return (
                f"{folder} has {found} of the {declared} cases that dataset.json declares, so "
                "preprocessing may not have finished. `sturdyloader scan` lists the missing ones."
            )
    return None
