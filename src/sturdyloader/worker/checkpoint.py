"""A worker's place in its work, and that place as data that another run can store and trust.

The fields of these classes, and `fingerprint`, are part of the stored state's format.
"""

import pickle
from dataclasses import asdict, dataclass
from typing import Any

from sturdyloader.contract.messages import Checkpoint
from sturdyloader.transport import codec
from sturdyloader.worker.job import NewPass

_ANCHORS = ("origin", "pass", "state")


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


def export(checkpoint: Checkpoint) -> dict[str, Any]:
    """Unpack every pickle, so that reading the result back runs no code."""
    place = {"generators": _loads(checkpoint.get("generators"))}
    if "progress" not in checkpoint:
        return place
    progress: Progress = pickle.loads(checkpoint["progress"])
    runs = (pickle.loads(checkpoint[f"run {run}"]) for run in range(progress.runs))
    requests = [(_loads(request), count) for request, count in runs]
    return place | {
        "progress": asdict(progress),
        "journal": [({"seed": r.seed} if isinstance(r, NewPass) else r, n) for r, n in requests],
        "anchors": _anchors_out({name: _loads(checkpoint.get(name)) for name in _ANCHORS}),
        "open": _anchors_out(_loads(checkpoint.get("open")) or {}),
    }


def restore(place: dict[str, Any]) -> Checkpoint:
    entries = {"generators": place["generators"]}
    if "progress" in place:
        entries |= _anchors_in(place["anchors"])
        entries |= {"progress": Progress(**place["progress"]), "open": _anchors_in(place["open"])}
        for run, (request, count) in enumerate(place["journal"]):
            request = NewPass(request["seed"]) if isinstance(request, dict) else request
            entries[f"run {run}"] = codec.dumps(request), count
    return {name: codec.dumps(value) for name, value in entries.items() if value is not None}


def _anchors_out(anchors: dict[str, Anchor | None]) -> dict[str, Any]:
    return {
        name: asdict(anchor)
        | {"generators": _loads(anchor.generators), "state": _loads(anchor.state)}
        for name, anchor in anchors.items()
        if anchor is not None
    }


def _anchors_in(anchors: dict[str, Any]) -> dict[str, Anchor]:
    return {
        name: Anchor(
            Progress(**anchor["before"]),
            anchor["generators"] and codec.dumps(anchor["generators"]),
            anchor["state"] and codec.dumps(anchor["state"]),
            anchor["first"] and Progress(**anchor["first"]),
        )
        for name, anchor in anchors.items()
    }


def _loads(data: bytes | None) -> Any:
    return None if data is None else pickle.loads(data)
