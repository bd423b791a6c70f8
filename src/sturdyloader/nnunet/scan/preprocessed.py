"""Checking all of a preprocessed data set but its arrays, and listing its cases."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sturdyloader.bad_samples.findings import INVALID, MISSING, Overview, ScanUsageError
from sturdyloader.nnunet.case_files import CaseFiles, cases_in
from sturdyloader.nnunet.dataset_files import (
    DESCRIPTION,
    FINGERPRINT,
    GROUND_TRUTH,
    SPLITS,
    Configuration,
    DatasetFiles,
)
from sturdyloader.nnunet.scan import installed, inventory, json_files, plans
from sturdyloader.nnunet.scan.cases import Case, is_version_one


class Survey:
    def __init__(
        self, target: Path, bound: float | None, wanted: tuple[str, ...], overview: Overview
    ) -> None:
        self.bound, self.wanted, self.overview = bound, wanted, overview
        own = _cases_in(target)
        self.root = root = target.parent if own else target
        self.dataset, path = DatasetFiles(root), root / DESCRIPTION
        # Without that file, the parent of a folder of cases may be anything.
        beside = (
            [target] if own and not path.exists() else sorted(filter(Path.is_dir, root.iterdir()))
        )
        self.contents = {each: own if each == target else _cases_in(each) for each in beside}
        self.folders = [target] if own else beside
        if not any(self.contents[folder] for folder in self.folders):
            raise ScanUsageError(
                f"{target} holds no preprocessed cases (b2nd, npz or npy). Run nnUNetv2_preprocess "
                "first. For images to predict, add --model. For any other dataset, give a "
                "function that returns it, as module:callable."
            )
        self.described = self.dataset.described
        if path.exists():
            json_files.require_labels(self.dataset)
        else:
            overview.note("Labels were not checked: there is no dataset.json.")
        # With neither, the cases were probably copied out, so what is absent is only noted.
        self.is_whole = bool(self.dataset.plans) or (root / FINGERPRINT).exists()
        self.configurations = [
            each
            for file in self.dataset.plans
            for each in plans.configurations_in(file, wanted, overview)
        ]

    def cases(self) -> list[Case]:
        if not self.wanted and all(
            is_version_one(each) for each in self.folders if self.contents[each]
        ):
            self.overview.note(
                "This is nnU-Net 1: its plans, splits and ground truth were not checked."
            )
            self.described = replace(self.described, channels=None)
            return [case for folder in self.folders for case in self._plain_cases(folder)]
        chosen = self._choose()
        self._check_files_of_the_data_set(chosen)
        path = self.root / SPLITS
        split = (
            json_files.names_in_splits(self.dataset.splits, self.overview)
            if path.exists()
            else set()
        )
        anywhere = {
            name
            for each, found in self.contents.items()
            if self._is_planned(each)
            for name in found
        }
        cases = []
        for folder, configurations in chosen.items():
            found = self.contents.get(folder, {}).keys()
            inventory.check_files(folder, self.overview)
            if self._is_planned(folder):
                inventory.check_cases(
                    folder, found, split, anywhere, self.described.cases, self.overview
                )
            elif self.configurations:
                self.overview.note(f"No plans name {folder.name}, so only its cases were checked.")
            if configurations and not path.exists():
                inventory.check_default_split(self.root, len(anywhere), self.overview)
            cases += self._planned_cases(folder, configurations, split)
        return self._with_ground_truth(cases)

    def _choose(self) -> dict[Path, list[Configuration]]:
        """Return the folders to check, each with the configurations that train on it."""
        known = [each.name for each in self.configurations]
        if (unknown := set(self.wanted) - set(known)) and not self.overview.findings:
            raise ScanUsageError(
                f"no plans in {self.root} have the configuration {min(unknown)}. Choose from: "
                f"{', '.join(dict.fromkeys(known)) or 'nothing'}."
            )
        chosen: dict[Path, list[Configuration]] = {
            folder: []
            for folder in self.folders
            if not self.wanted and (self.contents[folder] or self._is_planned(folder))
        }
        for each in self.configurations:
            if each.folder in self.folders and (each.name in self.wanted or not self.wanted):
                chosen.setdefault(each.folder, []).append(each)
        ready = {each.name for group in chosen.values() for each in group}
        for each in self.configurations:
            if each.name in self.wanted and each.name not in ready:
                self.overview.add(
                    MISSING, each.folder, f"{each.name} is not preprocessed. {inventory.PREPROCESS}"
                )
            elif not self.wanted and not each.folder.is_dir():
                self.overview.note(f"{each.name} of {each.file.name} is not preprocessed.")
        return chosen

    def _is_planned(self, folder: Path) -> bool:
        if self.configurations:
            return any(each.folder == folder for each in self.configurations)
        return re.search(r"_(2d|3d_\w+)$", folder.name) is not None

    def _check_files_of_the_data_set(self, chosen: dict[Path, list[Configuration]]) -> None:
        root, overview = self.root, self.overview
        if (root / DESCRIPTION).exists():
            managers = [
                each.plans.get("label_manager") for group in chosen.values() for each in group
            ]
            is_usual = not managers or any(each in (None, "LabelManager") for each in managers)
            json_files.check_description(self.dataset, overview, labels=is_usual)
            if not is_usual:
                overview.note(
                    "The rules for labels were not checked: the plans name another manager."
                )
        if not self.is_whole:
            overview.note("There are no plans and no fingerprint to check. Training needs both.")
            return
        for name, fix in (
            (DESCRIPTION, "Copy it from the raw data set"),
            (FINGERPRINT, "Run nnUNetv2_extract_fingerprint"),
        ):
            if not (root / name).is_file():
                overview.add(MISSING, root / name, f"training needs this file. {fix}")
        if not self.dataset.plans:
            overview.add(
                MISSING,
                root,
                "it holds no plans. Restore them, or run nnUNetv2_plan_and_preprocess",
            )

    def _plain_cases(self, folder: Path) -> list[Case]:
        bound = self.bound or self.dataset.bound_for(folder)
        return [Case(files, bound, self.described) for files in self.contents[folder].values()]

    def _planned_cases(
        self, folder: Path, configurations: list[Configuration], split: set[str]
    ) -> list[Case]:
        contents, overview = self.contents[folder], self.overview
        is_blosc = any(files.is_blosc for files in contents.values())
        if contents and not is_blosc and self.described.ignore is not None:
            overview.note(
                f"With an ignore label, the npz cases in {folder.name} train only with the release "
                "that wrote them. For nnU-Net 2.6 and later, preprocess again."
            )
        previous: dict[str, list[Path]] = {name: [] for name in contents}
        for each in configurations:
            plans.check(each, overview)
            if is_blosc:  # earlier releases only log that the next stage is absent
                inventory.check_next_stages(each, self.configurations, overview)
            found = inventory.predictions(
                each, contents, split, overview, required=bool(self.wanted)
            )
            for name, files in found.items():
                previous[name] += [file for file in files if file not in previous[name]]
        first = configurations[0] if configurations else None
        return [
            replace(case, configuration=first, previous_stages=previous[case.name])
            for case in self._plain_cases(folder)
        ]

    def _with_ground_truth(self, cases: list[Case]) -> list[Case]:
        folder, ending = self.root / GROUND_TRUTH, self.described.file_ending
        if ending is None or not (self.is_whole or folder.is_dir()):
            cause = "there is no gt_segmentations" if ending else "its file ending is not known"
            self.overview.note(f"The ground truth was not checked: {cause}.")
            return cases
        needed = {case.name for case in cases if case.configuration or not self.configurations}
        present = inventory.check_ground_truth(folder, needed, ending, self.overview)
        if not installed.has_nnunet():
            self.overview.note("The ground truth was not read: nnunetv2 is not installed.")
            return cases
        unread = set(present)  # configurations share it
        for place, case in enumerate(cases):
            if case.name in unread and (case.configuration or not self.configurations):
                unread.remove(case.name)
                cases[place] = replace(case, reader=self._reader(case, ending))
        return cases

    def _reader(self, case: Case, ending: str) -> Any:
        name = case.configuration.plans["image_reader_writer"] if case.configuration else None
        reader = installed.reader(name, ending)
        if reader is None and case.configuration:
            message = f"the installed nnU-Net has no reader {name!r}. Install it, or correct this"
            self.overview.add(INVALID, case.configuration.file, message)
        elif reader is None:
            self.overview.note(
                f"The ground truth was not read: nnU-Net has no reader for {ending}."
            )
        return reader


def _cases_in(folder: Path) -> dict[str, CaseFiles]:
    """A folder that has only pkl files holds something else."""
    cases = cases_in(folder)
    names = (name for files in cases.values() for name in files.names)
    return {} if all(name.endswith(".pkl") for name in names) else cases


def has_cases(folder: Path) -> bool:
    return any(map(_cases_in, [folder, *filter(Path.is_dir, folder.iterdir())]))
