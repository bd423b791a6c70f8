"""Finding the log files in a folder and its subfolders."""

import fnmatch
import os
import time
from collections import deque
from pathlib import Path

from sturdyloader.events.records import PATTERN

SEARCH_SECONDS = 2.0
"""For the subfolders, among which may be a data set of millions of files."""

HOW_TO_RECORD = (
    "A run writes one with `sturdyloader run --log-dir FOLDER` or Policy(log_dir=FOLDER). "
    "nnU-Net's is in the results folder of the fold."
)


class NoLogs(Exception):
    """There is nothing to report on."""


def find(target: Path, notes: list[str]) -> list[Path]:
    """Search the nearest folders first. Add to `notes` what could not be searched."""
    try:
        if target.is_file():
            return _with_other_part(target)
        entries = list(os.scandir(target))
    except OSError as error:
        raise NoLogs(
            f"cannot read {target} ({error.strerror}). Give the folder of a run log. "
            + HOW_TO_RECORD
        ) from None
    files: list[Path] = []
    folders: deque[str] = deque()
    seen = {os.path.realpath(target)}

    def visit(entry: os.DirEntry[str]) -> None:
        if fnmatch.fnmatch(entry.name, PATTERN):
            files.append(Path(entry.path))
        elif not entry.name.startswith(".") and not _is_plain_file(entry):
            folders.append(entry.path)

    for entry in entries:
        visit(entry)
    deadline = time.monotonic() + SEARCH_SECONDS
    while folders and time.monotonic() < deadline:
        folder = folders.popleft()
        if (real := os.path.realpath(folder)) in seen or not os.path.isdir(real):
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    if time.monotonic() >= deadline:
                        folders.append(folder)
                        break
                    visit(entry)
        except OSError as error:
            notes.append(f"{folder} cannot be searched ({error.strerror}).")
    if folders:
        notes.append(
            f"{target} is too large to search all of its subfolders. If a run is missing, give "
            "that run's own folder."
        )
    return sorted(files)


def _is_plain_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file(follow_symlinks=False)


def _with_other_part(file: Path) -> list[Path]:
    stem = file.name.removesuffix(".jsonl").removesuffix(".earlier")
    parts = (file.with_name(stem + ending) for ending in (".earlier.jsonl", ".jsonl"))
    return sorted({file, *filter(Path.is_file, parts)})
