"""The ways back to a stream's place, best first. Like the supervisor, this only decides.

A route begins at an anchor, and runs the journal from there.
"""

import enum
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from sturdyloader.events.types import Inexact
from sturdyloader.recovery.checkpoint import Anchor, Progress


class Proof(enum.Enum):
    """What has to come out as it did before."""

    ALL = enum.auto()  # the checksum of the pass
    PLACE = enum.auto()  # a part of the next batch and the state after it, so no buffer was lost
    A_FIELD = enum.auto()  # a part of the first two batches, so that the order is likely the same
    LENGTH = enum.auto()  # that the pass has not ended
    NOTHING = enum.auto()


class Route(NamedTuple):
    anchor: Anchor
    proof: Proof
    way: Inexact | None = None  # None if it is exact


def routes(
    anchors: Mapping[str, Anchor | None],
    goal: Progress,
    *,
    setting: str,
    has_other_ranks: bool,
    avoids_state: bool,
    is_replay_quick: bool,
) -> list[Route]:
    """`setting` is `on_replay_failure`. Starting over is not a route, but what may follow them."""
    state, latest_pass, edge = anchors["state"], anchors["pass"], anchors["edge"]
    origin = anchors["origin"] or Anchor(Progress(goal.salt))
    replays = [origin]
    if latest_pass and latest_pass.before.steps:
        # Earlier passes may differ for good reason, such as set_epoch().
        replays = [latest_pass, replace(origin, first=latest_pass.first)]
    states = [state] if state else []
    exact = [
        Route(each, Proof.ALL) for each in (replays + states if avoids_state else states + replays)
    ]

    if edge and is_between_passes(edge, goal):
        if edge.is_as_new:
            as_new = [Route(edge, Proof.NOTHING)]
            return exact + as_new if is_replay_quick else as_new + exact
        starts = [] if setting == "raise" else [origin, edge] if is_replay_quick else [edge]
        return exact + [Route(each, Proof.NOTHING, Inexact.NEW_PASS) for each in starts]
    if setting == "raise":
        return exact

    inexact = [Route(each, Proof.PLACE, Inexact.STATE) for each in states]
    if setting == "auto":
        inexact += [Route(each, Proof.A_FIELD, Inexact.SKIPPED_AHEAD) for each in replays]
        if has_other_ranks:  # which would wait for ever if the number of batches changed
            return [*exact, *inexact, Route(replays[0], Proof.LENGTH, Inexact.SKIPPED_AHEAD)]
    inexact += [Route(each, Proof.NOTHING, Inexact.STATE_WITHOUT_BUFFER) for each in states]
    return exact + inexact


def is_between_passes(edge: Anchor, goal: Progress) -> bool:
    """Whether the stream has yielded nothing since it came to `edge`."""
    since = edge.before
    return goal.answers == 0 or goal.steps - since.steps == goal.gaps - since.gaps
