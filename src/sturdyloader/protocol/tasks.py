"""A task, the description of a job, and how a replacement takes up each kind of job."""

import enum
import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from sturdyloader.platform.handles import Handle
from sturdyloader.protocol.position import Attempt, Position
from sturdyloader.protocol.sample_files import Length
from sturdyloader.protocol.samples import Indices, SampleRef, key_of


class Recovery:
    """`worker/main` has a recorder for each subclass."""

    fails_alone = False  # a task that keeps killing fails, and the others go on
    probes_at_once = False  # no batch comes twice, so a sample is probed after a single death
    skip_shortens_epoch = False
    may_wait_for_input = False  # so that a worker which uses no CPU is not hung
    may_load_twice = False  # another process can load a batch again, and takes it from nobody
    retry_needs_replay = False
    keeps_position = False  # or else a replacement only needs new seeds

    def name(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef | None:
        """Name what was being loaded, unless it is only a place in a stream."""
        return None

    def candidates(self, request: bytes) -> Sequence[SampleRef]:
        """Return the sample at each position that this request may load."""
        return ()

    def keys(self, request: Any) -> Sequence[Hashable]:
        """Return the `SampleRef.key` of each sample that this request asks for."""
        return ()

    def size(self) -> int | None:
        """Return how many different samples there are, if that is known. In the caller's thread."""
        return None

    def remedy(self, poison: SampleRef) -> str:
        return "`sturdyloader.reproduce(loader, error)` loads its batch again, for a debugger."


@dataclass(frozen=True)
class Reissue(Recovery):
    """Any request can be loaded at any time. A position counts through its indices."""

    batched: bool = False  # a request is a sequence of indices, not one index
    dataset: Callable[[], Any] = lambda: None  # a weak reference, to name a sample's files
    length: Length = lambda _: None  # of its parts, as the caller's thread found them
    fails_alone = may_load_twice = keeps_position = True

    def name(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef:
        ref = SampleRef.of_indices(Indices.of(request), self.batched, position)
        return ref.with_files(self.dataset(), self.length)

    def candidates(self, request: bytes) -> Sequence[SampleRef]:
        indices = Indices.of(pickle.loads(request)).candidates(self.batched)
        return [SampleRef.of_sample(index) for index in indices]

    def keys(self, request: Any) -> Sequence[Hashable]:
        return [key_of(index) for index in Indices.of(request).plain_indices(self.batched)]

    def size(self) -> int | None:
        try:
            return len(self.dataset())
        except Exception:  # a map-style dataset need not have a length
            return None


class Replay(Recovery):
    """A stream, which has to be brought back to where it was."""

    skip_shortens_epoch = may_wait_for_input = retry_needs_replay = keeps_position = True


class Reseed(Recovery):
    """An endless random stream, which must not repeat itself.

    If it tells which samples it draws, a position is a place in their `catalog`.
    """

    def __init__(self, catalog: Sequence[SampleRef] = (), remedy: str = "") -> None:
        self._catalog, self._remedy = catalog, remedy
        self.probes_at_once = self.may_load_twice = bool(catalog)

    def name(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef | None:
        positions = suspects if position is None else [position]
        if not (self._catalog and positions):
            return None
        return SampleRef.of_several([self._catalog[each] for each in positions])

    def candidates(self, request: bytes) -> Sequence[SampleRef]:
        return self._catalog

    def size(self) -> int | None:
        return len(self._catalog) or None

    def remedy(self, poison: SampleRef) -> str:
        return self._remedy


class Rerun(Recovery):
    """Calls of the user's functions, which are safe to repeat. A position counts through them."""

    fails_alone = True


class Signal(enum.Enum):
    """Stored checksums depend on this class's name and on the order of its members."""

    END = enum.auto()  # a stream's pass is over
    NOTHING = enum.auto()  # every sample of the batch was skipped


class NewPass(NamedTuple):
    """The request that makes a stream start over. It yields no batch."""

    seed: int | None


@dataclass(eq=False)
class Task:
    """It waits, runs, and settles once, with a result or an error.

    One with `parts` answers for each in turn, and may settle before the last. Whoever submitted it
    then submits the rest again.
    """

    id: int
    request: bytes
    seat: int | None  # None lets the first idle worker take it
    samples: int = 0  # how many of its samples can be probed alone
    wanted: bool = True  # an unwanted task still runs, as it may draw random numbers
    name: Callable[[int | None], SampleRef] | None = None  # names a position, if the job cannot
    handles: Sequence[Handle] = ()  # descriptors that the request refers to
    kind: str = ""  # tasks of one kind need about the same memory
    runs_alone: bool = False  # set once it has been killed for memory
    callback: Callable[[Any], None] | None = None
    parts: range | None = None  # those left to run, if the request is a list of requests
    probe: int | None = None  # load only this position of the `parent` task
    has_own_draws: bool = False  # the probe draws what that sample draws in its batch
    parent: "Task | None" = None
    deaths: list[int | None] = field(default_factory=list)  # the position at each death
    killed_in: list[int] = field(default_factory=list)  # the seat of each death, with its probes'
    excluded: dict[int, Any] = field(default_factory=dict)  # by position: the reason


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What differs between loading batches and calling the user's functions."""

    memory_is_per_task: bool  # and not per worker, so a task that was killed for it can run alone
    items_fail_alone: bool  # so deaths are counted for each item of a task, and need no probes
    may_be_long: bool  # so a task is slow only while it is idle
    one_thread: bool  # in each library's thread pool
    is_pool: bool  # so workers start and end as those of multiprocessing's do
    runs_unasked: bool  # tasks must go on while no caller waits for them
    # Words for errors:
    tasks: str
    writing: str
    start_up: str
    memory_advice: str


BATCHES = Workload(
    memory_is_per_task=False,
    items_fail_alone=False,
    may_be_long=False,
    one_thread=True,
    is_pool=False,
    runs_unasked=False,
    tasks="batches",
    writing="writing",
    start_up="worker_init_fn, and at what the dataset does when it is imported or unpickled",
    memory_advice=" Ask for more memory, or use fewer workers or smaller batches.",
)
CALLS = Workload(
    memory_is_per_task=True,
    items_fail_alone=True,
    may_be_long=True,
    one_thread=False,
    is_pool=True,
    runs_unasked=True,
    tasks="tasks",
    writing="returning the result of",
    start_up="the initializer",
    memory_advice="",
)


@dataclass(frozen=True)
class JobSpec:
    workers: int
    in_flight: int
    recovery: Recovery
    _: KW_ONLY
    workload: Workload = BATCHES
    caller_may_help: bool = False  # allows the fast path. Each task must then name its worker
    name: str = ""  # of the workers' processes, before their numbers
    pin: Callable[[Any], Any] | None = None
    has_device: Callable[[], bool] = lambda: True  # without one, nothing is pinned
    positions: Sequence[Position] = ()  # for the first workers. Each result then has its own
    attempt: Attempt = field(default_factory=Attempt)
