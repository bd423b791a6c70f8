"""Bringing a stored state from each format version to the next, in place."""

from typing import Any

_NOWHERE = (0, 0, 0, 0.0)


def from_version_1(state: dict[str, Any]) -> None:
    """Version 2 added the dataset's own generators, and a stream's seeds."""
    state["own"] = {}
    for place in state["workers"]["places"] if state["workers"] else ():
        place |= {"own": {}, "flags": []}
        if _is_of_a_stream(place):
            place |= {"entropy": None, "seeds": {}}
            for anchor in (*place["anchors"].values(), *place["open"].values()):
                anchor["own"] = {}
    if state["epoch"] and state["epoch"]["stream"]:
        state["epoch"]["stream"]["own"] = {}


def from_version_2(state: dict[str, Any]) -> None:
    """Version 3 has one kind of place for every source, also without workers."""
    dataset, stream = state.pop("dataset"), state["epoch"] and state["epoch"].pop("stream")
    if workers := state["workers"]:
        results = workers.pop("results")
        workers["places"] = [
            _of_stream(place) if _is_of_a_stream(place) else _of_dataset(place, results)
            for place in workers["places"]
        ]
    elif not state["layout"]["num_workers"]:
        place = _without_workers(state, dataset, stream)
        state["workers"] = {"seeds": None, "places": [place]}


def _is_of_a_stream(place: dict[str, Any]) -> bool:
    return "progress" in place or "journal" in place


def _of_dataset(old: dict[str, Any], results: int) -> dict[str, Any]:
    """It has no witness, so it is taken on trust as it was then."""
    if old["generators"] is None:
        return _place(salt=int("follows others" in old["flags"]))
    progress, salt = (1, 0, 0, 0.0), (results << 16) * ("unrepeatable" in old["flags"])
    return _place(progress, salt=salt, latest=_anchor(progress, old["generators"], old["own"]))


def _of_stream(old: dict[str, Any]) -> dict[str, Any]:
    def anchor(name: str) -> Any:
        if (found := anchors.get(name)) is None:
            return None
        first = found["first"] and _progress(found["first"])
        facts = found["generators"], found["own"], found["state"]
        return _anchor(_progress(found["before"]), *facts) | {"first": first}

    goal, anchors, journal, step = old["progress"], old["anchors"], [], 0
    for run in range(goal["runs"]):
        request, count = old["journal"][run]
        is_pass = isinstance(request, dict)
        journal.append((step, ("pass", request["seed"]) if is_pass else ("plain", request), ()))
        step += count
    if not goal["answers"] and "pass" in old["open"]:
        anchors = anchors | {"edge": old["open"]["pass"]}
    elif edge := anchors.get("edge"):
        since = edge["before"]
        if goal["answers"] and goal["steps"] - since["steps"] != goal["gaps"] - since["gaps"]:
            anchors = anchors | {"edge": None}
    place = _place(
        _progress(goal),
        salt=goal["salt"],
        origin=anchor("origin") or _anchor(_NOWHERE),
        edge=anchor("edge"),
        witness=anchor("state"),
        latest=old["generators"] and _anchor(_NOWHERE, old["generators"], old["own"]),
        **{"pass": anchor("pass")},
    )
    names = {name: name.split() for name in old["seeds"]}  # such as "seeds 0 17": a salt and a step
    seeds = [(int(w[2]), old["seeds"][n]) for n, w in names.items() if int(w[1]) == goal["salt"]]
    return place | {"journal": journal, "entropy": old["entropy"], "seeds": seeds}


def _without_workers(state: dict[str, Any], dataset: Any, stream: Any) -> dict[str, Any]:
    own, layout = state["own"] or {}, state["layout"]
    if layout["kind of dataset"] == "map-style":
        return _place(latest=_anchor(_NOWHERE, None, own))
    edge = _anchor(_NOWHERE, None, own, (dataset, (), None) if dataset else None)
    edge["changed"] = ("its state",) * bool(dataset)  # so that this is loaded, as it was then
    if not stream or stream["ended"]:
        return _place(edge=edge)
    drawn = state["epoch"]["cursor"]["drawn"]
    # An exception did not count in its checksum, and does now.
    checksum = stream["checksum"] if drawn == state["epoch"]["delivered"] else None
    # A source with a state was not replayed then, so it counts as too long for that.
    progress = (drawn + 1, drawn, checksum, 1e9 if stream["state"] else 0.0)
    first = (stream["start"], (), None) if stream["start"] and not stream["state"] else None
    latest = _anchor(progress, None, own, stream["state"])
    place = _place(
        progress,
        edge=edge,
        latest=latest,
        **{"pass": _anchor(_NOWHERE, None, stream["own"], first)},
    )
    if stream["state"]:  # it is taken on trust, as it was then
        place["anchors"]["witness"] = latest
    fetch = ("plain", layout["batch_size"] or 1)
    return place | {"journal": [(0, ("pass", None), ()), (1, fetch, ())]}


def _place(progress: Any = _NOWHERE, *, salt: int = 0, **anchors: Any) -> dict[str, Any]:
    return {
        "progress": progress,
        "salt": salt,
        "entropy": None,
        "varies": False,
        "new starts": (),
        "journal": [],
        "seeds": [],
        "anchors": dict.fromkeys(["origin", "pass", "edge", "witness", "latest"]) | anchors,
    }


def _anchor(before: Any, generators: Any = None, own: Any = None, state: Any = None) -> Any:
    facts = {"generators": generators, "own": own or {}, "state": state}
    return {"before": before, "first": None, **facts, "counters": [], "changed": ()}


def _progress(old: dict[str, Any]) -> tuple[Any, ...]:
    return old["steps"], old["answers"], old["checksum"], old["seconds"]
