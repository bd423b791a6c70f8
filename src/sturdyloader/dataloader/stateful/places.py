"""A worker's position as it is stored, with every pickle unpacked: part of `state_format`."""

import pickle
from typing import Any

import numpy as np
import torch

from sturdyloader.objects import graph
from sturdyloader.protocol.position import Anchor, Journal, Position, Progress, Run
from sturdyloader.protocol.samples import Indices
from sturdyloader.protocol.tasks import NewPass
from sturdyloader.randomness.own_generators import RandomState, States
from sturdyloader.transport import codec

Place = dict[str, Any]

_ANCHORS = {
    "origin": "origin",
    "pass": "pass_start",
    "edge": "edge",
    "witness": "witness",
    "latest": "latest",
}
_MOST_BYTES = 16 << 10  # of a map-style dataset's indices, as every state would carry them


def export_position(position: Position, *, is_stream: bool) -> Place:
    position = position if is_stream else _without_dear_replay(position)
    journal = position.journal.part(0, position.progress.steps)
    runs = journal.runs
    if runs and runs[-1][0] < journal.end - 1 and not is_stream:  # the last entry marks the end
        runs = [*runs, (journal.end - 1, *runs[-1][1:])]
    anchors = {name: getattr(position, field) for name, field in _ANCHORS.items()}
    return {
        "progress": tuple(position.progress),
        "salt": position.salt,
        "entropy": position.entropy,
        "varies": position.varies,
        "new starts": position.new_starts,
        "journal": [(step, _request_out(request), out) for step, request, out in runs],
        "seeds": journal.seeds,
        "anchors": {name: anchor and _anchor_out(anchor) for name, anchor in anchors.items()},
    }


def import_position(place: Place) -> Position:
    runs = [(step, _request_in(request), out) for step, request, out in place["journal"]]
    stored = {field: place["anchors"][name] for name, field in _ANCHORS.items()}
    return Position(
        Journal(runs, list(place["seeds"]), runs[-1][0] + 1 if runs else 0),
        Progress(*place["progress"]),
        salt=place["salt"],
        entropy=place["entropy"],
        varies=place["varies"],
        new_starts=place["new starts"],
        **{field: anchor and _anchor_in(anchor) for field, anchor in stored.items()},
    )


def export_states(states: States) -> dict[str, Any]:
    return {path: pickle.loads(state) for path, state in states.items()}


def import_states(stored: dict[str, Any]) -> States:
    return {path: pickle.dumps(state, 5) for path, state in stored.items()}


def _without_dear_replay(position: Position) -> Position:
    """Keep only the indices that a resume needs, unless all of them are few and plain."""
    journal, witness, end = position.journal, position.witness, position.progress.steps
    runs = journal.part(0, end).runs if position.origin else []
    if runs and _are_cheap(runs):
        return position
    if witness is not None:
        step = witness.before.steps
        journal = journal.part(step, end)
        # The later batches restore what the dataset has assigned, if it assigns anything.
        if position.latest and not (witness.changed and _are_cheap(journal.runs)):
            journal = journal.part(step, step + 1)
        if _are_plain(journal.runs) or not position.latest:
            return position._replace(journal=journal, origin=None)
    if not position.latest:
        return position
    return position._replace(journal=Journal(), origin=None, witness=None)


def _are_cheap(runs: list[Run]) -> bool:
    return sum(len(request) for _, request, _ in runs) <= _MOST_BYTES and _are_plain(runs)


def _are_plain(runs: list[Run]) -> bool:
    """Whether `torch.load(weights_only=True)` will accept their requests."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple, dict):
            return all(map(is_plain, value.items() if type(value) is dict else value))
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype.kind not in "OV"
        return type(value) in graph.SCALARS - {complex, range} or type(value) is torch.Tensor

    return all(is_plain(_request_out(request)) for _, request, _ in runs)


def _request_out(data: bytes) -> tuple[Any, ...]:
    request = pickle.loads(data)
    kind = {NewPass: "pass", Indices: "indices"}.get(type(request))
    return (kind, *request) if kind else ("plain", request)


def _request_in(stored: tuple[Any, ...]) -> bytes:
    kinds: dict[str, Any] = {"pass": NewPass, "indices": Indices, "plain": lambda each: each}
    return codec.dumps(kinds[stored[0]](*stored[1:]))


def _anchor_out(anchor: Anchor) -> dict[str, Any]:
    generators, own = anchor.random or (None, {})
    return {
        "before": tuple(anchor.before),
        "first": anchor.first and tuple(anchor.first),
        "generators": generators and pickle.loads(generators),
        "own": export_states(own),
        "state": anchor.state and pickle.loads(anchor.state),
        "counters": list(anchor.counters.items()),
        "changed": anchor.changed,
    }


def _anchor_in(stored: dict[str, Any]) -> Anchor:
    generators, state = stored["generators"], stored["state"]
    return Anchor(
        Progress(*stored["before"]),
        RandomState(generators and codec.dumps(generators), import_states(stored["own"])),
        None if state is None else codec.dumps(state),
        dict(stored["counters"]),
        stored["changed"],
        stored["first"] and Progress(*stored["first"]),
    )
