"""What `state_dict()` stores. Every key, and the order in every tuple, belongs to the version.

`torch.load(weights_only=True)` accepts a state, so reading one runs no code. Its checksums and
seeds also fix `fingerprint`, `rng.derive` and what `Replacements` draws.
"""

import base64
import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, cast

import numpy as np
import torch

from sturdyloader.dataloader.stateful import lightning, places, upgrades
from sturdyloader.errors import LoaderError

VERSION = 3

_FORMAT = "sturdyloader.StatefulDataLoader"
_TAG = "sturdyloader type"
_ADVICE = "Load all of what state_dict() returned, or begin a new epoch without it."

# The last three map the names of a loader's samplers, such as "batch_sampler.sampler", to values.
SamplersState = TypedDict(
    "SamplersState", {"global": Any, "generators": Any, "epochs": dict[str, int], "own": Any}
)
CursorState = TypedDict(
    "CursorState",
    {"start": SamplersState, "first draw": SamplersState | None, "drawn": int, "checksum": Any},
)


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
    },
)


class WorkersState(TypedDict):
    """Without workers, it has no seeds and the trainer's own place."""

    seeds: tuple[int, int | None] | None
    places: list[dict[str, Any]]  # from `places.export_position`


class State(TypedDict):
    layout: dict[str, Any]  # from `layouts.of`
    samplers: SamplersState
    # The states of the generators in the trainer's dataset, by path. None if they are another's.
    own: dict[str, Any] | None
    workers: WorkersState | None
    epoch: EpochState | None


def to_stored(state: State) -> dict[str, Any]:
    parts = _to_plain(copy.deepcopy(state))
    sizes = {name: _count(part) for name, part in parts.items()}
    return {"format": _FORMAT, "version": VERSION, "sizes": sizes, **parts}


def from_stored(state_dict: Any) -> State:
    if not isinstance(state_dict, Mapping) or state_dict.get("format") != _FORMAT:
        raise LoaderError(
            "this is not the state of a sturdyloader.StatefulDataLoader. Pass what its "
            "state_dict() returned. torchdata's states have another format."
        )
    if state_dict.get("version", VERSION) not in range(1, VERSION + 1):
        raise LoaderError(
            f"this state has format version {state_dict['version']!r}, and this sturdyloader "
            f"reads up to version {VERSION}. Upgrade sturdyloader."
        )
    try:
        parts = {name: part for name, part in state_dict.items() if name != lightning.KEY}
        state = _from_plain(copy.deepcopy(parts))
        for name in State.__annotations__ if state["version"] > 1 else ():
            if _count(state_dict[name]) < state["sizes"][name]:
                raise incomplete(f"a part of {name}")
        for upgrade in (upgrades.from_version_1, upgrades.from_version_2)[state["version"] - 1 :]:
            upgrade(state)
        _require_parts(state)
    except KeyError as error:
        raise incomplete(error.args[0]) from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise LoaderError(f"this state is damaged ({error}). {_ADVICE}") from error
    return cast(State, {name: state[name] for name in State.__annotations__})


def incomplete(lack: str) -> LoaderError:
    return LoaderError(f"this state is incomplete: it lacks {lack}. {_ADVICE}")


def _require_parts(state: Any) -> None:
    def require(part: Any, keys: Iterable[str]) -> None:
        if missing := {*keys} - part.keys():
            raise incomplete(", ".join(sorted(missing)))

    require(state, State.__annotations__)
    samplers = [state["samplers"]]
    if (epoch := state["epoch"]) is not None:
        require(epoch, EpochState.__annotations__)
        require(cursor := epoch["cursor"], CursorState.__annotations__)
        samplers += [each for each in (cursor["start"], cursor["first draw"]) if each is not None]
    for each in samplers:
        require(each, SamplersState.__annotations__)
        require(each["generators"], state["layout"]["generators"])
    if (workers := state["workers"]) is not None:
        require(workers, WorkersState.__annotations__)
        for worker in range(state["layout"]["num_workers"] or 1):
            places.import_position(workers["places"][worker])


def _count(value: Any) -> int:
    """Count the entries at every level. Version 1 has no such counts, and shows fewer losses."""
    if not isinstance(value, dict | list | tuple):
        return 0
    return len(value) + sum(map(_count, value.values() if isinstance(value, dict) else value))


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
