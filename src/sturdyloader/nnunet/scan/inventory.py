"""Whether the folders hold every case, ground truth and prediction that a training needs."""

import glob
import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from sturdyloader.bad_samples.findings import MISSING, Overview, listed
from sturdyloader.nnunet.case_files import CaseFiles
from sturdyloader.nnunet.dataset_files import SPLITS, Configuration
from sturdyloader.text.units import counted

PREPROCESS = "Run nnUNetv2_preprocess for this configuration"

_FOLDS = 5


def check_files(folder: Path, overview: Overview) -> None:
    """nnU-Net tells the format from the endings of all files, and takes hidden ones for cases."""
    names = files_in(folder)
    blosc, packed = ({name for name in names if name.endswith(end)} for end in (".b2nd", ".npz"))
    used = {name for name in blosc or packed if name[0] != "."}
    if stray := {name for name in names - used if not name.endswith((".pkl", ".npy"))}:
        message = f"nnU-Net 2.6 and later refuse other files beside the cases: {listed(stray)}"
        overview.add("stray file", folder, f"{message}. Move them out of it", stray)
    if not used and any(name.endswith(".npy") for name in names):
        message = "it has only npy files, but nnU-Net finds the cases by their npz or b2nd files"
        overview.add(MISSING, folder, f"{message}. {PREPROCESS}")
    is_packed = not blosc and any(f"{name[:-4]}.npy" not in names for name in used)
    if is_packed and not os.access(folder, os.W_OK):
        overview.note(f"nnU-Net unpacks the cases in {folder}, where you may not write.")


def check_cases(
    folder: Path,
    found: Set[str],
    split: Set[str],
    elsewhere: Set[str],
    declared: int | None,
    overview: Overview,
) -> None:
    """`split` has the names in the splits, and `elsewhere` those in all configurations."""
    if not found:
        overview.add(MISSING, folder, f"it holds no cases. {PREPROCESS}, or delete the folder")
        return
    if absent := split - found:
        message = f"it lacks {counted(len(absent), 'case')} that {SPLITS} names: {listed(absent)}"
        overview.add(MISSING, folder, f"{message}. {PREPROCESS}, or correct {SPLITS}", absent)
        return
    if absent := elsewhere - found:
        message = (
            f"lacks {counted(len(absent), 'case')} that another configuration has: {listed(absent)}"
        )
        fix = PREPROCESS
    elif declared is not None and len(found) < declared:
        message = (
            f'holds {counted(len(found), "case")}, but "numTraining" in dataset.json is {declared}'
        )
        fix = f"{PREPROCESS}, or correct that number"
    else:
        return
    if split:  # so the others were left out on purpose
        overview.note(f"{folder.name} {message}. The splits do not need them.")
    else:
        overview.add(MISSING, folder, f"it {message}. {fix}", absent)


def check_default_split(root: Path, cases: int, overview: Overview) -> None:
    if 0 < cases < _FOLDS:
        message = f"nnU-Net cannot make its {_FOLDS} folds from {counted(cases, 'case')}"
        overview.add(
            MISSING,
            root / SPLITS,
            f"{message}, so only the fold 'all' trains. Write this file",
        )
    elif not os.access(root, os.W_OK):
        overview.note(f"nnU-Net will create {SPLITS} in {root}, where you may not write.")


def check_ground_truth(folder: Path, cases: Set[str], ending: str, overview: Overview) -> Set[str]:
    """Return the cases that have one."""
    names = files_in(folder)
    if absent := {case for case in cases if case + ending not in names}:
        message = (
            f"it has no {ending} file for {listed(absent)}, so the evaluation after the training "
            'fails. Copy them from the raw labelsTr, or correct "file_ending" in dataset.json'
        )
        overview.add(MISSING, folder, message, absent)
    return cases - absent


def files_in(folder: Path) -> set[str]:
    if not folder.is_dir():
        return set()
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if entry.is_file()}


def check_next_stages(
    first: Configuration, others: Sequence[Configuration], overview: Overview
) -> None:
    for other in others:
        if other.file != first.file or other.name not in first.next_stages:
            continue
        check_files(other.folder, overview)
        if not files_in(other.folder):
            message = (
                f"the validation after the training of {first.name} reads this folder, to predict "
                f"for {other.name}. Run nnUNetv2_preprocess -c {other.name}"
            )
            overview.add(MISSING, other.folder, message)


def predictions(
    configuration: Configuration,
    cases: Mapping[str, CaseFiles],
    needed: Set[str],
    overview: Overview,
    *,
    required: bool,
) -> dict[str, list[Path]]:
    """Return each case's files from the previous stage: one for each trainer that has run it."""
    if (previous := configuration.settings.get("previous_stage")) is None:
        return {}
    name, plans = configuration.name, configuration.plans
    home = os.environ.get("nnUNet_results")  # noqa: SIM112
    results = Path(home or "$nnUNet_results", plans["dataset_name"])
    pattern = "*" + glob.escape(f"__{plans['plans_name']}__{previous}/predicted_next_stage/{name}")
    folders = sorted(results.glob(pattern)) if home else []
    if not folders:
        # The plans offer a cascade whether or not anyone means to train it.
        cause = (
            f"{previous} has predicted nothing for it yet" if home else "nnUNet_results is not set"
        )
        if required:
            fix = f"Train all folds of {previous} first" if home else "Set it"
            overview.add(MISSING, results, f"{name} cannot be trained: {cause}. {fix}")
        else:
            overview.note(f"The previous stage of {name} was not checked: {cause}.")
    found: dict[str, list[Path]] = {}
    for folder in folders:
        names, absent = files_in(folder), set()
        for case, files in cases.items():
            endings = (".b2nd",) if files.is_blosc else (".npy", ".npz")
            if file := next((case + end for end in endings if case + end in names), None):
                found.setdefault(case, []).append(folder / file)
            elif case in needed or not needed:
                absent.add(case)
        if absent:
            message = (
                f"{previous} has no prediction for {listed(absent)}, in the format of the cases. "
                f"Train all its folds, or run them with --val. If you will not train {name}, "
                "name the others with --configuration"
            )
            overview.add(MISSING, folder, message, absent)
    return found
