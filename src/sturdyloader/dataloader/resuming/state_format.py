"""What `state_dict()` stores. Every key, and the order in every tuple, belongs to the version.

`torch.load(weights_only=True)` accepts a state, so reading one runs no code. Its checksums and
seeds also fix `fingerprint`, `rng.derive` and what `Replacements` draws.
"""

import base64
import copy
import pickle
from collections.abc import Mapping
from typing import Any, TypedDict, cast

import numpy as np
import torch

from sturdyloader.contract.task import Checkpoint, NewPass
from sturdyloader.errors import LoaderError
from sturdyloader.transport import codec
from sturdyloader.worker.checkpoint import Anchor, Progress

VERSION = 1

_FORMAT = "sturdyloader.StatefulDataLoader"
_TAG = "sturdyloader type"
_PROGRESS = ("salt", "steps", "runs", "answers", "checksum", "gaps", "seconds")
_ANCHORS = ("origin", "pass", "state")

# The last three map the names of a loader's samplers, such as "batch_sampler.sampler", to values.
SamplersState = TypedDict(
    "SamplersState", {"global": Any, "generators": Any, "epochs": dict[str, int], "own": Any}
)
CursorState = TypedDict(
    "CursorState",
    {"start": SamplersState, "first draw": SamplersState | None, "drawn": int, "checksum": Any},
)


class StreamState(TypedDict):
    start: Any
    checksum: int
    ended: bool
    state: Any  # that of the dataset, that of its iterator, and the number of items taken


EpochState = TypedDict(
    "EpochState",
    {
        "cursor": CursorState,
        "spare seed": int,  # for `Replacements`
        "delivered": int,
        "undelivered": list[tuple[int, int]],  # each draw's number and worker
        "rota": Any,  # the round robin's turn and active workers
        "answered": list[int],
        "pass seed": int | None,
        "stream": StreamState | None,  # without workers
    },
)


class WorkersState(TypedDict):
    seeds: tuple[int, int | None]
    results: int
    places: list[dict[str, Any]]  # from `export_checkpoint`


class State(TypedDict):
    layout: dict[str, Any]  # from `layouts.of`
    samplers: SamplersState
    dataset: Any
    workers: WorkersState | None
    epoch: EpochState | None


def to_stored(state: State) -> dict[str, Any]:
    return {"format": _FORMAT, "version": VERSION, **_to_plain(copy.deepcopy(state))}


def from_stored(state_dict: Any) -> State:
    if not isinstance(state_dict, Mapping) or state_dict.get("format") != _FORMAT:
        raise LoaderError(
            "this is not the state of a sturdyloader.StatefulDataLoader. Pass what its "
            "state_dict() returned. torchdata's states have another format."
        )
    if state_dict.get("version") != VERSION:
        raise LoaderError(
            f"this state has format version {state_dict.get('version')!r}, and this sturdyloader "
            f"reads version {VERSION}. Upgrade sturdyloader."
        )
    if missing := State.__required_keys__ - state_dict.keys():
        raise LoaderError(f"this state is incomplete: it lacks {', '.join(sorted(missing))}.")
    parts = {name: copy.deepcopy(state_dict[name]) for name in State.__annotations__}
    return cast(State, _from_plain(parts))


def export_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    """Unpack every pickle in it."""
    place = {"generators": _loads(checkpoint.get("generators"))}
    if "progress" not in checkpoint:
        return place
    progress: Progress = pickle.loads(checkpoint["progress"])
    runs = (pickle.loads(checkpoint[f"run {run}"]) for run in range(progress.runs))
    requests = [(_loads(request), count) for request, count in runs]
    return place | {
        "progress": _progress_out(progress),
        "journal": [({"seed": r.seed} if isinstance(r, NewPass) else r, n) for r, n in requests],
        "anchors": _anchors_out({name: _loads(checkpoint.get(name)) for name in _ANCHORS}),
        "open": _anchors_out(_loads(checkpoint.get("open")) or {}),
    }


def import_checkpoint(place: dict[str, Any]) -> Checkpoint:
    entries = {"generators": place["generators"]}
    if "progress" in place:
        entries |= _anchors_in(place["anchors"])
        entries |= {"progress": _progress_in(place["progress"]), "open": _anchors_in(place["open"])}
        for run, (request, count) in enumerate(place["journal"]):
            request = NewPass(request["seed"]) if isinstance(request, dict) else request
            entries[f"run {run}"] = codec.dumps(request), count
    return {name: codec.dumps(value) for name, value in entries.items() if value is not None}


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
        )
        for name, anchor in anchors.items()
    }


def _loads(data: bytes | None) -> Any:
    return None if data is None else pickle.loads(data)


def _to_plain(value: Any) -> Any:
    """Objects of other types than these stay as they are."""
    if isinstance(value, bytes):
        return {_TAG: "bytes", "data": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        layout = {"dtype": value.dtype.str, "shape": list(value.shape)}
        return _to_plain(value.tobytes()) | layout | {_TAG: kind}
    return _inside(value, _to_plain)


def _from_plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()  # whatever `map_location` it was loaded with
    if not isinstance(value, dict) or _TAG not in value:
        return _inside(value, _from_plain)
    data = base64.b64decode(value["data"])
    if value[_TAG] == "bytes":
        return data
    array = np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
    return array if value[_TAG] == "array" else array[()]


def _inside(value: Any, convert: Any) -> Any:
    if type(value) is dict:
        return {key: convert(part) for key, part in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
