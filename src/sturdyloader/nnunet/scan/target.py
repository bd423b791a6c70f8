"""Finding what a scan is to read: raw data, preprocessed data, both, or images to predict."""

import importlib.util
import os
from collections import defaultdict
from pathlib import Path

from sturdyloader.bad_samples.findings import Finding, Overview, ScanUsageError, listed
from sturdyloader.nnunet.dataset_files import FINGERPRINT
from sturdyloader.nnunet.scan import installed, raw, staleness
from sturdyloader.nnunet.scan.cases import Case
from sturdyloader.nnunet.scan.preprocessed import Survey, has_cases
from sturdyloader.nnunet.scan.raw_cases import FACTS, Facts, RawCase

_PREPROCESSED, _RAW = "nnUNet_preprocessed", "nnUNet_raw"


class Cases:
    """A dataset whose samples are lists of findings, which go through `sift` in the caller."""

    def __init__(
        self,
        target: str,
        bound: float | None,
        wanted: tuple[str, ...] = (),
        model: Path | None = None,
    ) -> None:
        self.overview, folder = Overview(), locate(target)
        self._facts: dict[str, Facts] = {}
        self._raw: list[RawCase] = []
        self._samples: list[list[Case | RawCase]] = []
        if model is not None:
            self._raw = raw.cases_to_predict(folder, model, bound, self.overview)
            self.purpose = "prediction"
        elif raw.is_raw(folder) and not has_cases(folder):
            self._raw = raw.training_cases(folder, bound, self.overview)
            self.purpose = "preprocessing"
        else:
            self._add_preprocessed(Survey(folder, bound, wanted, self.overview))
            self.purpose = "training"
        self._samples = self._samples or [[case] for case in self._raw]

    def _add_preprocessed(self, survey: Survey) -> None:
        """A raw case is read together with the first case of its name."""
        cases, by_folder = survey.cases(), defaultdict(list)
        if any(case.files.is_blosc for case in cases) and not importlib.util.find_spec("blosc2"):
            raise ScanUsageError("reading b2nd files needs blosc2. Install it, as nnU-Net does.")
        for case in cases:
            by_folder[case.files.folder].append(case)
        sources = {case.name: case for case in self._sources_of(survey.root)}
        for folder, own in by_folder.items():
            staleness.check_raw_files(folder, own, sources, self.overview)
            if own[0].configuration:
                staleness.check_plans(own[0].configuration, self.overview)
        self._samples = [[case, *filter(None, [sources.pop(case.name, None)])] for case in cases]
        self._samples += [[case] for case in sources.values()]
        if sources:
            self.overview.note(f"These raw cases are not preprocessed: {listed(sources)}.")

    def _sources_of(self, root: Path) -> list[RawCase]:
        """Training does not need them, and clusters often have only their dataset.json."""
        folder = Path(os.environ.get(_RAW, ""), root.name)
        if os.environ.get(_RAW) and raw.is_raw(folder) and installed.has_nnunet():
            try:
                cases = raw.training_cases(folder, None, Overview())
            except (ScanUsageError, OSError) as error:
                self.overview.note(f"The raw files were not checked: {error}")
            else:
                self._raw = [case for case in cases if case.images[0].exists()]
        return self._raw

    def __len__(self) -> int:
        return len(self._samples)

    def name(self, index: int) -> str:
        return self._samples[index][0].name

    def file(self, index: int) -> str:
        if isinstance(case := self._samples[index][0], RawCase):
            return str(case.images[0])
        return str(case.files.folder / case.files.names[0])

    def __getitem__(self, index: int) -> list[Finding]:
        return [finding for part in self._samples[index] for finding in part.examine()]

    def sift(self, findings: list[Finding]) -> list[Finding]:
        """Keep a case's facts, and return its faults."""
        self._facts.update({each.sample: each.value for each in findings if each.kind == FACTS})
        return [each for each in findings if each.kind != FACTS]

    def compare(self) -> None:
        """Once all are sifted, note what is suspect."""
        for case in self._raw[:1]:
            declared = set(case.described.labels) - {0, case.described.ignore}
            are_all = len(self._facts) == len(self._raw)
            for note in raw.suspicions(self._facts, declared, are_all=are_all):
                self.overview.note(note)


def is_nnunets(folder: Path) -> bool:
    return raw.is_raw(folder) or has_cases(folder) or (folder / FINGERPRINT).exists()


def locate(target: str) -> Path:
    """An id or a name means the preprocessed data set, or the raw one as long as there is none."""
    if os.path.isdir(target):
        return Path(target).resolve()
    given = {name: os.environ.get(name) for name in (_PREPROCESSED, _RAW)}
    homes = [Path(home) for home in given.values() if home and os.path.isdir(home)]
    if not homes:
        home = given[_PREPROCESSED]
        state = f"names {home}, which is not a folder" if home else "is not set"
        raise ScanUsageError(
            f"{target!r} is neither a folder nor module:callable, and it cannot be looked up as an "
            f"nnU-Net data set, because {_PREPROCESSED} {state}."
        )
    found = [folder for home in homes for folder in _called(target, home)]
    if not found:
        names = sorted({path.name for home in homes for path in home.iterdir()})
        places, choice = " or ".join(map(str, homes)), ", ".join(names) or "nothing"
        raise ScanUsageError(f"{target!r} is not a data set in {places}. Choose from: {choice}.")
    return found[0] if has_cases(found[0]) else found[-1]


def _called(target: str, home: Path) -> list[Path]:
    if target.isdecimal():
        patterns = (f"{kind}{int(target):03}_*" for kind in ("Dataset", "Task"))
        found = [path for pattern in patterns for path in home.glob(pattern)]
    else:
        found = [home / target] if target else []
    found = sorted(path.resolve() for path in found if path.is_dir())
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ScanUsageError(f"{target!r} fits several data sets in {home}. Choose from: {names}.")
    return found
