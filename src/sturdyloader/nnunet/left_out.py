"""The files of a final validation that leaves cases out."""

import contextlib
import datetime
import json
from pathlib import Path
from typing import Any

from sturdyloader.nnunet.trainer import results_folder, warn
from sturdyloader.platform.whole_files import stamp, written_aside

LEFT_OUT = "left_out.json"


class LeftOut:
    """One rank's part. Rank 0 lists the cases of all ranks beside the summary.

    The others tell it through files, as it still computes the Dice scores long after they have
    finished, and a collective would time out. nnU-Net's last barrier comes after they have written.
    """

    def __init__(self, trainer: Any, rank: int, ranks: int) -> None:
        self._trainer, self._rank, self._ranks = trainer, rank, ranks
        self._folder = folder = Path(results_folder(trainer) or "", "validation")
        self._earlier_summary = stamp(folder / "summary.json")
        self._aside = folder / f"left_out_{datetime.datetime.now():%Y%m%d_%H%M%S_%f}"
        self._moved: list[str] = []
        self._causes: dict[str, str] = {}
        with contextlib.suppress(OSError):
            self._part(rank).unlink()  # of a run that was killed

    def add(self, key: str, cause: str) -> None:
        """Also move its files away: a summary counts every prediction in the folder."""
        self._causes.setdefault(key, cause)
        names = (key + end for end in (self._trainer.dataset_json["file_ending"], ".npz", ".pkl"))
        for name in [name for name in names if (self._folder / name).exists()]:
            self._aside.mkdir(exist_ok=True)
            is_second = name in self._moved  # this run's, after the earlier one
            (self._folder / name).rename(self._aside / (f"new_{name}" if is_second else name))
            self._moved.append(name)
            warn(self._trainer, f"{name} is moved to {self._aside}, so that no Dice counts it.")
        if self._rank:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._part(self._rank).write_text(json.dumps(self._causes))

    def list_without_summary(self, causes: dict[str, str]) -> None:
        """List the cases, unless an earlier summary is there, whose own list must stay."""
        self._causes = causes
        if self._earlier_summary is None:
            self._write_list()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is not None and stamp(self._folder / "summary.json") == self._earlier_summary:
            self._move_back()
            self.list_without_summary(self._causes)
        else:
            self._write_list()

    def _move_back(self) -> None:
        with contextlib.suppress(OSError):
            for name in self._moved:
                if not (self._folder / name).exists():
                    (self._aside / name).rename(self._folder / name)
            self._aside.rmdir()

    def _write_list(self) -> None:
        if self._rank:
            return
        for part in map(self._part, range(1, self._ranks)):
            with contextlib.suppress(OSError, ValueError):
                self._causes = self._causes | json.loads(part.read_bytes())
                part.unlink()
        if self._causes:
            self._folder.mkdir(parents=True, exist_ok=True)
            content = {"format": "sturdyloader left out", "version": 1, "cases": self._causes}
            with written_aside(str(self._folder / LEFT_OUT)) as draft:
                Path(draft).write_text(json.dumps(content, indent=2))
        else:
            (self._folder / LEFT_OUT).unlink(missing_ok=True)

    def _part(self, rank: int) -> Path:
        return self._folder / f".left_out_by_rank_{rank}"
