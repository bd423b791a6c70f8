"""The ways back to a position, best first. Like the supervisor, this only decides."""

import enum
import math
from typing import NamedTuple

from sturdyloader.protocol.position import HOPELESS, Anchor, Position

WITNESS_TRIES = 2
"""A second copy tells whether a batch differs from itself."""

_LEAST = 10.0  # seconds for the few batches that check a state or an edge, whatever the setting


class Way(enum.Enum):
    REPLAY = enum.auto()  # run every request since the anchor
    WITNESS = enum.auto()  # load the batch after the anchor, and skip ahead if the position allows
    EDGE = enum.auto()  # show that a pass leaves nothing for the next, and begin that
    UNCHECKED = enum.auto()  # take the anchor on trust, for "reseed" or if there is no checksum


class Route(NamedTuple):
    way: Way
    anchor: Anchor
    until: float = math.inf  # the seconds that the recovery may have taken when this one ends


def for_dataset(position: Position, timeout: float, *, has_copies: bool) -> list[Route]:
    witness, origin = position.witness, position.origin
    routes = [Route(Way.WITNESS, witness)] * (WITNESS_TRIES if has_copies else 1) if witness else []
    if origin and position.progress.seconds <= HOPELESS * timeout:
        # Only the last try may put a difference down to something outside the dataset.
        routes += [Route(Way.REPLAY, origin, timeout), *routes[:1]]
    # A stored state has no witness if its format is older, or its indices are not plain data.
    return routes or [Route(Way.UNCHECKED, each) for each in [position.latest] if each]


def for_stream(
    position: Position, timeout: float, *, has_copies: bool, uses_state: bool, reseeds: bool
) -> list[Route]:
    """The earliest anchor comes first, if that leaves time for the later ones.

    Only the origin restores everything, and a `state_dict()` may omit what the source holds back.
    """
    origin, start, edge = position.origin, position.pass_start, position.edge
    witness = position.witness if uses_state else None
    start = None if origin and start and not start.before.steps else start
    candidates = [
        (Way.REPLAY, origin),
        *((Way.REPLAY, each) for each in _stateless_first(start)),
        (Way.WITNESS, witness),
        *((Way.EDGE, each) for each in _stateless_first(edge)),
    ]
    routes: list[Route] = []
    left = timeout
    for way, anchor in reversed(candidates):
        if anchor is None:
            continue
        seconds = position.progress.seconds - anchor.before.seconds
        until = left if way is Way.REPLAY else max(left, _LEAST)
        if not has_copies and not (witness and way is Way.REPLAY):  # a trainer can only wait
            until = math.inf
        if seconds > until * (1 if routes else HOPELESS):
            continue
        routes.insert(0, Route(way, anchor, until))
        left -= seconds
    if reseeds and witness and not edge:
        routes.append(Route(Way.UNCHECKED, witness))
    return routes


def _stateless_first(anchor: Anchor | None) -> list[Anchor | None]:
    """Only the trainer's have a state. One from the end of a pass may make the next one empty."""
    return [anchor._replace(state=None), anchor] if anchor and anchor.state else [anchor]
