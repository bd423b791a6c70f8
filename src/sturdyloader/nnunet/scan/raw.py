"""Listing the raw cases of a data set or of a prediction, and comparing them with each other."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sturdyloader.bad_samples.findings import INVALID, MISSING, Overview, ScanUsageError, listed
from sturdyloader.nnunet.dataset_files import DESCRIPTION, DatasetFiles, JsonFile
from sturdyloader.nnunet.scan import installed, inventory, json_files
from sturdyloader.nnunet.scan.raw_cases import Facts, RawCase
from sturdyloader.text.units import counted

_FEWEST_TO_COMPARE = 5
_SPREADS = 10  # median distances from the median, beyond which a case is far from the others


def is_raw(folder: Path) -> bool:
    description = JsonFile.read(folder / DESCRIPTION)
    is_listed = description.get("dataset") and not DatasetFiles(folder).plans
    return (folder / "imagesTr").is_dir() or bool(is_listed)


def training_cases(root: Path, bound: float | None, overview: Overview) -> list[RawCase]:
    dataset = DatasetFiles(root)
    json_files.require_labels(dataset)
    json_files.check_description(dataset, overview, labels=True)
    described, ending = dataset.described, dataset.described.file_ending
    if ending is None:
        return []
    reader = _reader(dataset.description.get("overwrite_image_reader_writer"), ending)
    files: Mapping[str, tuple[list[Path], Path]]
    if (listing := dataset.description.get("dataset")) is not None:
        files = _listed_files(root, listing, overview)
    else:
        images, labels = _images_in(root / "imagesTr", ending, overview), root / "labelsTr"
        files = {name: (paths, labels / (name + ending)) for name, paths in images.items()}
        if spare := inventory.files_in(labels) - {label.name for _, label in files.values()}:
            overview.note(f"nnU-Net does not use these files in {labels}: {listed(spare)}.")
    if files and described.cases not in (None, len(files)):
        message = f'"numTraining" is {described.cases}, but there are {counted(len(files), "case")}'
        overview.add(INVALID, dataset.description.path, f"{message}. Correct that, or add the rest")
    return [
        RawCase(name, paths, label, described, reader, bound)
        for name, (paths, label) in files.items()
    ]


def cases_to_predict(
    folder: Path, model: Path, bound: float | None, overview: Overview
) -> list[RawCase]:
    model = model.parent if model.name.startswith("fold_") else model
    dataset, plans = DatasetFiles(model), JsonFile.read(model / "plans.json")
    if (ending := dataset.described.file_ending) is None or plans.error:
        raise ScanUsageError(
            f"{model} has no readable dataset.json and plans.json. --model takes the folder that "
            "holds them and the folds, such as nnUNetTrainer__nnUNetPlans__3d_fullres."
        )
    reader = _reader(plans.get("image_reader_writer"), ending)
    images = _images_in(folder, ending, overview).items()
    return [RawCase(name, paths, None, dataset.described, reader, bound) for name, paths in images]


def _reader(name: Any, ending: str) -> Any:
    if not installed.has_nnunet():
        raise ScanUsageError("raw images are read with nnU-Net's own readers. Install nnunetv2.")
    name = name if isinstance(name, str) and name != "None" else None
    if (reader := installed.reader(name, ending)) is None:
        raise ScanUsageError(f"the installed nnU-Net has no reader for {name or ending}.")
    return reader


def _images_in(folder: Path, ending: str, overview: Overview) -> dict[str, list[Path]]:
    cases, others = defaultdict(list), []
    for name in sorted(os.listdir(folder)):
        if match := re.fullmatch(rf"(.+)_\d{{4}}{re.escape(ending)}", name, re.DOTALL):
            cases[match[1]].append(folder / name)
        else:
            others.append(name)
    if misnamed := [name for name in others if name.endswith(ending)]:
        message = f"these lack a channel's number, as in case_0000{ending}: {listed(misnamed)}"
        overview.add(INVALID, folder, f"{message}. Rename them", misnamed)
    elif not cases:
        overview.add(MISSING, folder, f"it has no file such as case_0000{ending}")
    ignored = set(others) - set(misnamed)
    if images := [name for name in ignored if re.search(r"_\d{4}\.(?!json$)", name)]:
        overview.note(f"nnU-Net ignores these, as they do not end in {ending}: {listed(images)}.")
    return cases


def _listed_files(root: Path, listing: Any, overview: Overview) -> dict[str, Any]:
    try:
        return {
            name: (
                [
                    root / os.path.expandvars(each)
                    for each in (case["images"][0], *case["images"][1:])
                ],
                root / os.path.expandvars(case["label"]),
            )
            for name, case in listing.items()
        }
    except (AttributeError, LookupError, TypeError):
        message = '"dataset" must give "images" and a "label" for each case'
        overview.add(INVALID, root / DESCRIPTION, message)
        return {}


def suspicions(cases: Mapping[str, Facts], declared: set[int], *, are_all: bool) -> Iterator[str]:
    """Yield a note on what is unusual in the good cases, and may be meant."""
    alike = defaultdict(list)
    for name, facts in cases.items():
        alike[facts.digest].append(name)
    for names in alike.values():
        if len(names) > 1:
            yield f"These cases have the same image: {listed(names)}."
    for text, names in {
        "label map has only background": [n for n, f in cases.items() if f.labels == {0}],
        "label map has another origin than the image": [
            n for n, f in cases.items() if f.is_shifted
        ],
        "image has a constant channel": [n for n, f in cases.items() if 0 in f.deviations],
        "intensities are far from those of the other cases": _far_from_the_others(cases),
    }.items():
        if names:
            yield f"The {text} in: {listed(names)}."
    if are_all and any(facts.labels for facts in cases.values()):
        absent = declared.difference(*(facts.labels or () for facts in cases.values()))
        if absent:
            yield f"No case has these labels: {', '.join(map(str, sorted(absent)))}."


def _far_from_the_others(cases: Mapping[str, Facts]) -> list[str]:
    usable = {name: facts for name, facts in cases.items() if 0 not in facts.deviations}
    if len(usable) < _FEWEST_TO_COMPARE or len({len(each.means) for each in usable.values()}) > 1:
        return []
    means = np.array([each.means for each in usable.values()])
    deviations = np.array([each.deviations for each in usable.values()])
    is_far = _is_far(means, np.median(deviations, axis=0)) | _is_far(np.log(deviations), np.log(4))
    return [name for name, channels in zip(usable, is_far, strict=True) if channels.any()]


def _is_far(values: Any, least: Any) -> Any:
    distances = np.abs(values - np.median(values, axis=0))
    return distances > np.maximum(least, _SPREADS * np.median(distances, axis=0))
