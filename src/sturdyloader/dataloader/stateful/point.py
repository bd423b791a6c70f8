"""Where a loader stands: after the last batch that its caller has got."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sturdyloader.dataloader.iterable_job import IterableJob
from sturdyloader.dataloader.iterators import RoundRobin
from sturdyloader.dataloader.stateful import places
from sturdyloader.dataloader.stateful.samplers import Cursor, Samplers
from sturdyloader.dataloader.stateful.state_format import EpochState, StreamState, WorkersState
from sturdyloader.protocol.tasks import Checkpoint
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import OwnGenerators, States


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
    job: IterableJob | None = None  # for a stream without workers
    dataset_at_start: Any = ()
    own_at_start: States = field(default_factory=dict)
    checksum: int = 0

    def save(self) -> EpochState:
        stream: StreamState | None = None
        if job := self.job:
            start, ended, state = self.dataset_at_start, job.has_ended, job.source_state()
            stream = {
                "start": start,
                "checksum": self.checksum,
                "ended": ended,
                "own": places.export_states(self.own_at_start),
                "state": state,
            }
        return {
            "cursor": self.cursor.save(),
            "spare seed": self.replacement_seed,
            "delivered": self.delivered,
            "undelivered": list(self.undelivered.values()),
            "rota": self.round_robin and (self.round_robin.turn, list(self.round_robin.active)),
            "answered": sorted(self.answered),
            "pass seed": self.pass_seed,
            "stream": stream,
        }


class Snapshot(NamedTuple):
    epoch: EpochState | None
    checkpoints: list[Checkpoint]
    results: int
    generators: tuple[Any, States] | None = None  # the trainer's, if loading draws from them


class ResumePoint:
    """Apart from the iterator, so that the loader can hold it without keeping workers alive."""

    def __init__(self, loader: Any) -> None:
        self.samplers = Samplers(loader)
        self.own = OwnGenerators({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
        self.epoch: Epoch | None = None  # None between epochs
        self.seeds: tuple[int, int | None] | None = (
            None  # the seeds that the workers were started with
        )
        self.checkpoints: list[Checkpoint] = []  # as of their delivered batches
        self.results = 0  # from these workers and those whose work they continue
        # While a batch is being delivered, and for good if an interrupt cuts that short:
        self.before_batch: Snapshot | None = None
        self.is_lost = False  # set in its place where no snapshot is possible

    def snapshot(self, *, with_generators: bool = False) -> Snapshot:
        generators = (rng.get_global_state(), self.own.capture()) if with_generators else None
        epoch = self.epoch.save() if self.epoch else None
        return Snapshot(epoch, self.checkpoints.copy(), self.results, generators)

    def save_workers(self, snapshot: Snapshot) -> WorkersState | None:
        stored = [places.export_checkpoint(checkpoint) for checkpoint in snapshot.checkpoints]
        return self.seeds and {"seeds": self.seeds, "results": snapshot.results, "places": stored}
