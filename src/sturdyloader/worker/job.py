"""What a front end tells the engine about its work."""

import abc
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sturdyloader.contract.samples import Indices, SampleRef
from sturdyloader.processes.status import StatusPage
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.error_handler import ErrorHandler


class Recovery(enum.Enum):
    """How a replacement takes up a dead worker's work."""

    REISSUE = enum.auto()  # any request can be loaded at any time
    REPLAY = enum.auto()  # a stream, which has to be brought back to where it was
    RESEED = enum.auto()  # an endless random stream, which must not repeat itself


class Signal(enum.Enum):
    END = enum.auto()  # a stream's pass is over
    NOTHING = enum.auto()  # every sample of the batch was skipped


class NewPass(NamedTuple):
    """The request that makes a stream start over. It yields no batch."""

    seed: int | None


@dataclass(frozen=True)
class JobSpec:
    """The facts about a job that the trainer's side needs."""

    workers: int
    in_flight: int
    recovery: Recovery
    batched: bool = False  # with REISSUE: a request is a sequence of indices, not one index
    may_wait_for_input: bool = False
    caller_may_help: bool = False  # if it names each task's worker, and an interrupt may end it
    pin: Callable[[Any], Any] | None = None
    checkpoints: Sequence[dict[str, bytes]] = ()  # for the first workers to go on from
    generation: int = 0  # of the first workers
    cases: Sequence[SampleRef] = ()  # of a source that picks its own: a position is a place in here

    def ref(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef | None:
        """Name what was being loaded, unless it is only a place in a stream."""
        if self.recovery is Recovery.REISSUE:
            return SampleRef.of_indices(Indices.of(request), self.batched, position)
        if self.cases and (positions := suspects if position is None else [position]):
            return SampleRef.of_several([self.cases[each] for each in positions])
        return None


class Job(abc.ABC):
    """The work itself. It is made in the trainer, and each worker runs its own copy."""

    def attach(self, page: StatusPage, errors: ErrorHandler) -> None:
        """Called first, where the job is to run. Without workers, `open` is not called."""
        self._page = page
        self._errors = errors

    @abc.abstractmethod
    def open(self, worker: int, salt: int) -> None:
        """Seed and set up this copy. A `salt` other than 0 asks for numbers not drawn before."""

    @abc.abstractmethod
    def load(self, request: Any, arena: Arena) -> Any:
        """Return a batch or a `Signal`. Leaves may be made in `arena` if nothing keeps them."""

    def close(self) -> None:  # noqa: B027
        """Let go of the source, so that its own clean-up runs."""

    def single_sample(self, request: Any, position: int) -> Any:
        """Return a request for just one of the samples in `request`."""
        raise NotImplementedError

    def source_state(self) -> Any:
        """Return a stream's position, or None if it cannot tell."""
        return None

    def resume(self, state: Any) -> None:
        """Continue a stream from what `source_state` returned."""
        raise NotImplementedError
