"""Where a loader stands: after the last batch that its caller has got."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sturdyloader.dataloader.iterators import RoundRobin
from sturdyloader.dataloader.stateful.samplers import Cursor, Samplers
from sturdyloader.dataloader.stateful.state_format import EpochState
from sturdyloader.protocol.position import Position
from sturdyloader.randomness.own_generators import OwnGenerators, RandomState
from sturdyloader.recovery.runner import Runner


@dataclass
class Epoch:
    """`undelivered` holds the number of each draw that is under way, and its worker."""

    cursor: Cursor
    replacement_seed: int = 0
    delivered: int = 0
    undelivered: dict[int, tuple[int, int]] = field(default_factory=dict)
    round_robin: RoundRobin | None = None
    answered: set[int] = field(default_factory=set)  # the workers that have answered in this epoch
    pass_seed: int | None = None

    def save(self) -> EpochState:
        return {
            "cursor": self.cursor.save(),
            "spare seed": self.replacement_seed,
            "delivered": self.delivered,
            "undelivered": list(self.undelivered.values()),
            "rota": self.round_robin and (self.round_robin.turn, list(self.round_robin.active)),
            "answered": sorted(self.answered),
            "pass seed": self.pass_seed,
        }


class Snapshot(NamedTuple):
    epoch: EpochState | None
    positions: list[Position]
    random: RandomState | None = None  # the trainer's, if loading draws from it


class ResumePoint:
    """Apart from the iterator, so that the loader can hold it without keeping workers alive."""

    def __init__(self, loader: Any) -> None:
        self.samplers = Samplers(loader)
        self.own = OwnGenerators({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
        self.epoch: Epoch | None = None  # None between epochs
        self.seeds: tuple[int, int | None] | None = None  # that the workers were started with
        self.positions: list[Position] = []  # as of their delivered batches
        self.runner: Runner | None = None  # without workers
        self.before_last_batch: Snapshot | None = None
        # While a batch is being delivered, and for good if an interrupt cuts that short:
        self.before_batch: Snapshot | None = None
        self.is_lost = False  # set in its place where no snapshot is possible

    def snapshot(self, random: RandomState | None = None) -> Snapshot:
        return Snapshot(self.epoch.save() if self.epoch else None, self.positions.copy(), random)
