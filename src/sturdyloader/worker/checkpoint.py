"""What a checkpoint holds about a stream. `state_format` says how that is stored."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    salt: int = 0
    steps: int = 0
    runs: int = 0  # of equal requests, in the journal
    answers: int = 0  # in the current pass
    checksum: int = 0  # of the latest pass that has answers
    gaps: int = 0  # answers that were an exception or the end
    seconds: float = 0


@dataclass(frozen=True)
class Anchor:
    before: Progress
    generators: bytes | None = None
    state: bytes | None = None
    first: Progress | None = None  # one answer later, to give up early on a different stream
