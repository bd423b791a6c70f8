"""What one stage of a cascade needs of the other."""

import glob
import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from sturdyloader.nnunet.scan import inventory
from sturdyloader.nnunet.scan.findings import MISSING, Overview, listed
from sturdyloader.nnunet.scan.plans import Configuration


def check_next_stages(
    first: Configuration, others: Sequence[Configuration], overview: Overview
) -> None:
    for other in others:
        if other.file != first.file or other.name not in first.next_stages:
            continue
        inventory.check_files(other.folder, overview)
        if not inventory.files_in(other.folder):
            message = (
                f"the validation after the training of {first.name} reads this folder, to predict "
                f"for {other.name}. Run nnUNetv2_preprocess -c {other.name}"
            )
            overview.add(MISSING, other.folder, message)


def predictions(
    configuration: Configuration,
    cases: Mapping[str, Sequence[str]],
    needed: Set[str],
    overview: Overview,
    *,
    required: bool,
) -> dict[str, list[str]]:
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
    found: dict[str, list[str]] = {}
    for folder in folders:
        names, absent = inventory.files_in(folder), set()
        for case, files in cases.items():
            endings = (".b2nd",) if files[0].endswith(".b2nd") else (".npy", ".npz")
            if file := next((case + end for end in endings if case + end in names), None):
                found.setdefault(case, []).append(str(folder / file))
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
