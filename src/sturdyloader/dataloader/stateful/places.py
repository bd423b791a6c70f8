"""A worker's checkpoint as it is stored, with every pickle unpacked: part of `state_format`."""

import pickle
from typing import Any

from sturdyloader.protocol.tasks import Checkpoint, NewPass
from sturdyloader.randomness.own_generators import States
from sturdyloader.recovery.checkpoint import ALL_OWN, ANCHORS, OWN, Anchor, Progress, own_states
from sturdyloader.transport import codec

Place = dict[str, Any]

_PROGRESS = ("salt", "steps", "runs", "answers", "checksum", "gaps", "seconds")
_FLAGS = (ALL_OWN, "unrepeatable", "follows others")
_SEEDS = "seeds "


def export_checkpoint(checkpoint: Checkpoint) -> Place:
    place = {
        "generators": _loads(checkpoint.get("generators")),
        "own": export_states(own_states(checkpoint)),
        "flags": [flag for flag in _FLAGS if checkpoint.get(flag)],
    }
    if "progress" not in checkpoint:
        return place
    progress: Progress = pickle.loads(checkpoint["progress"])
    runs = (pickle.loads(checkpoint[f"run {run}"]) for run in range(progress.runs))
    requests = [(_loads(request), count) for request, count in runs]
    return place | {
        "progress": _progress_out(progress),
        "journal": [({"seed": r.seed} if isinstance(r, NewPass) else r, n) for r, n in requests],
        "anchors": _anchors_out({name: _loads(checkpoint.get(name)) for name in ANCHORS}),
        "open": _anchors_out(_loads(checkpoint.get("open")) or {}),
        "entropy": _loads(checkpoint.get("entropy")),
        "parts": _loads(checkpoint.get("parts")),
        "seeds": {n: _loads(seeds) for n, seeds in checkpoint.items() if n.startswith(_SEEDS)},
    }


def import_checkpoint(place: Place) -> Checkpoint:
    entries = {"generators": place["generators"]} | dict.fromkeys(place["flags"], True)
    entries |= {OWN + path: state for path, state in place["own"].items()}
    if _is_of_a_stream(place):
        progress = _progress_in(place["progress"])
        entries |= _anchors_in(place["anchors"]) | place["seeds"]
        entries |= {"progress": progress, "open": _anchors_in(place["open"])}
        entries |= {
            "entropy": place["entropy"],
            "parts": place["parts"],
            "saved at": progress.steps,
        }
        for run in range(progress.runs):
            request, count = place["journal"][run]
            request = NewPass(request["seed"]) if isinstance(request, dict) else request
            entries[f"run {run}"] = codec.dumps(request), count
    return {name: codec.dumps(value) for name, value in entries.items() if value is not None}


def upgrade_from_version_1(place: Place) -> None:
    place |= {"own": {}, "flags": []}
    if _is_of_a_stream(place):
        place |= {"entropy": None, "parts": None, "seeds": {}}
        for anchor in (*place["anchors"].values(), *place["open"].values()):
            anchor |= {"own": {}, "state at first": None, "parts at first": (), "is as new": False}


def export_states(states: States) -> dict[str, Any]:
    return {path: pickle.loads(state) for path, state in states.items()}


def import_states(stored: dict[str, Any]) -> States:
    return {path: pickle.dumps(state, 5) for path, state in stored.items()}


def _is_of_a_stream(place: Place) -> bool:
    return "progress" in place or "journal" in place


def _progress_out(progress: Progress) -> dict[str, Any]:
    return {name: getattr(progress, name) for name in _PROGRESS}


def _progress_in(stored: dict[str, Any]) -> Progress:
    return Progress(**{name: stored[name] for name in _PROGRESS})


def _anchors_out(anchors: dict[str, Anchor | None]) -> dict[str, Any]:
    return {
        name: {
            "before": _progress_out(anchor.before),
            "generators": _loads(anchor.generators),
            "state": _loads(anchor.state),
            "first": anchor.first and _progress_out(anchor.first),
            "own": export_states(anchor.own),
            "state at first": anchor.state_at_first,
            "parts at first": anchor.parts_at_first,
            "is as new": anchor.is_as_new,
        }
        for name, anchor in anchors.items()
        if anchor is not None
    }


def _anchors_in(anchors: dict[str, Any]) -> dict[str, Anchor]:
    return {
        name: Anchor(
            _progress_in(anchor["before"]),
            anchor["generators"] and codec.dumps(anchor["generators"]),
            anchor["state"] and codec.dumps(anchor["state"]),
            anchor["first"] and _progress_in(anchor["first"]),
            import_states(anchor["own"]),
            anchor["state at first"],
            anchor["parts at first"],
            anchor["is as new"],
        )
        for name, anchor in anchors.items()
    }


def _loads(data: bytes | None) -> Any:
    return None if data is None else pickle.loads(data)
