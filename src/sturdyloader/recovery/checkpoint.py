"""What a checkpoint holds besides the global generators. `state_format` says how it is stored."""

from dataclasses import dataclass, field

from sturdyloader.protocol.tasks import Checkpoint
from sturdyloader.randomness.own_generators import OwnGenerators, States

ANCHORS = ("origin", "pass", "state", "edge")

OWN = "own "
"""With a generator's path, the name of its state. That is empty once the generator is gone."""

ALL_OWN = "all own"
"""Not empty if the dataset's generators were all known."""


class OwnRecord:
    """The dataset's own generators in a checkpoint."""

    def __init__(self, own: OwnGenerators, checkpoint: Checkpoint) -> None:
        self._own = own
        self.saved = own_states(checkpoint)
        self.is_complete = bool(checkpoint.get(ALL_OWN))
        self.latest: States = {}

    def update(self) -> Checkpoint:
        if self.is_complete and not self.latest and self._own.are_still_none():
            return {}
        before, self.latest = self.latest, self._own.capture()
        update = {}
        if before != self.latest:
            states = dict.fromkeys(before, b"") | self.latest
            update = {OWN + path: new for path, new in states.items() if new != before.get(path)}
        if self.is_complete == self._own.may_lack_some:
            self.is_complete = not self.is_complete
            update[ALL_OWN] = b"yes" * self.is_complete
        return update


def own_states(checkpoint: Checkpoint) -> States:
    entries = checkpoint.items()
    return {name[len(OWN) :]: state for name, state in entries if state and name.startswith(OWN)}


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
    own: States = field(default_factory=dict)
    state_at_first: int | None = None  # a checksum
    parts_at_first: tuple[int, ...] = ()  # and those of that answer's parts
    is_as_new: bool = False  # the source had not changed since its worker started
