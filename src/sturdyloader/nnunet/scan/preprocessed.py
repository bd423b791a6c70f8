"""A preprocessed nnU-Net data set as something to scan."""

import importlib.util

from sturdyloader.nnunet.scan.findings import Finding, Overview, ScanUsageError
from sturdyloader.nnunet.scan.location import locate
from sturdyloader.nnunet.scan.survey import Survey


class Preprocessed:
    """A dataset whose samples are lists of findings."""

    def __init__(self, target: str, bound: float | None, wanted: tuple[str, ...] = ()) -> None:
        self.overview = Overview()
        self._cases = Survey(locate(target), bound, wanted, self.overview).cases()
        has_blosc = any(case.files[0].endswith(".b2nd") for case in self._cases)
        if has_blosc and importlib.util.find_spec("blosc2") is None:
            raise ScanUsageError("reading b2nd files needs blosc2. Install it, as nnU-Net does.")

    def __len__(self) -> int:
        return len(self._cases)

    def name(self, index: int) -> str:
        return self._cases[index].name

    def file(self, index: int) -> str:
        case = self._cases[index]
        return str(case.folder / case.files[0])

    def __getitem__(self, index: int) -> list[Finding]:
        return self._cases[index].examine()
