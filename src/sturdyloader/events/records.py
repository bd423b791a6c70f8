"""The run log's format and files. `docs/report.md` describes them, and `report` reads them."""

import json
import os
from pathlib import Path
from typing import Any

from sturdyloader.text import log

FORMAT = "sturdyloader run log"
VERSION = 1
PATTERN = "sturdyloader_*.jsonl"

Record = dict[str, Any]

_LONGEST_TEXT = 8000

MOST_BYTES = 20 << 20
"""Of a file. A full one becomes the earlier one, in place of the one before."""


def seconds_between_figures(age: float) -> float:
    """They thin out as the process gets older."""
    return min(max(age / 200, 2.0), 300.0)


def shortened(record: Record) -> Record:
    return {
        key: value[:_LONGEST_TEXT] if isinstance(value, str) else value
        for key, value in record.items()
    }


class LogFile:
    """For one thread. It keeps no descriptor, so forks inherit none and a moved file is no loss."""

    def __init__(self, path: Path, header: Record) -> None:
        self.path = path
        self._header = header
        self._parts = 0
        self._is_torn = False

    def write(self, record: Record) -> None:
        """A full or read-only disk costs one warning, and the lines that it refuses."""
        try:
            self._append(record)
        except OSError as error:
            self._is_torn = True
            log.warn_once(
                f"the run log in {self.path.parent} cannot be written ({error.strerror}), so it "
                "will have gaps. Loading is not affected."
            )

    def _append(self, record: Record) -> None:
        if not self._parts:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "ab") as file:
            lines = [record] if file.tell() else [self._header | {"part": self._parts}, record]
            text = "".join(json.dumps(shortened(line)) + "\n" for line in lines)
            file.write(b"\n" * (self._is_torn and file.tell() > 0) + text.encode())
            size = file.tell()
        self._parts += len(lines) - 1
        self._is_torn = False
        if size > MOST_BYTES:
            os.replace(self.path, self.path.with_suffix(".earlier.jsonl"))
