"""What is wrong with a sample, or with the folder around the samples."""

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sturdyloader.checks import Finite, Labels, SameShape
from sturdyloader.errors import BadBatch, WorkerCrashed, WorkerHung
from sturdyloader.transport.exceptions import summary

MALFORMED = "malformed"
MISSING = "missing"
INVALID = "invalid"
SHAPE_MISMATCH = "shape mismatch"

_KINDS = {Finite: "non-finite", Labels: "bad label", SameShape: SHAPE_MISMATCH}


class ScanUsageError(Exception):
    """The scan cannot be made as it was asked for."""


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    file: str | None = None
    value: Any = None
    count: int | None = None
    stack: str = ""
    sample: Any = None

    @classmethod
    def unreadable(cls, error: Exception, file: str | None = None) -> "Finding":
        return cls("unreadable", summary(error), file)

    @classmethod
    def fatal(cls, error: WorkerCrashed | WorkerHung, file: str | None) -> "Finding":
        if isinstance(error, WorkerHung):
            message = "it does not finish loading. If it is only slow, raise --timeout"
            return cls("hanging", message, file, stack=error.stack)
        cause = error.signal or f"exit code {error.exit_code}"
        cause += ", out of memory" if error.out_of_memory else ""
        return cls("crashing", f"it kills the process ({cause})", file, stack=error.stack)

    def as_json(self) -> dict[str, Any]:
        record = asdict(self)
        if isinstance(self.value, complex) or (
            isinstance(self.value, float) and not math.isfinite(self.value)
        ):
            record["value"] = str(self.value)  # JSON has no way to write these
        return record


@dataclass
class Overview:
    """What is known before any sample is read."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, kind: str, file: Path, message: str, names: Collection[str] = ()) -> None:
        finding = Finding(kind, message, str(file), sorted(names) or None, len(names) or None)
        if finding not in self.findings:  # configurations share files
            self.findings.append(finding)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")


def examine(
    sample: Any, checks: Iterable[Finite | Labels | SameShape], file: str | None = None
) -> list[Finding]:
    findings = []
    for check in checks:
        try:
            check(sample)
        except BadBatch as error:
            kind = _KINDS[type(check)]
            if kind == "non-finite" and math.isfinite(abs(error.value)):
                kind = "too large"
            findings.append(Finding(kind, error.problem, file, error.value, error.count))
    return findings
