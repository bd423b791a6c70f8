"""The work that a front end gives its workers."""

import abc
from collections.abc import Sequence
from typing import Any

from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.platform.handles import Handle
from sturdyloader.protocol.status_page import StatusPage
from sturdyloader.randomness.own_generators import OwnGenerators
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena


class Job(abc.ABC):
    """The work itself. It is made in the trainer, and each worker runs its own copy."""

    modules: Sequence[str] = ()  # what its tasks import. A launcher preloads the safe ones
    functions: dict[str, Any] | None = None  # those of its tasks, if they bring their own
    is_spent = False  # whether the worker is to be replaced after this request

    @property
    def is_in_pass(self) -> bool:
        """Whether a stream has begun a pass that it has not finished."""
        return False

    @property
    def may_forget(self) -> bool:
        """Whether all that the source remembers is known to be as good as a random draw."""
        return False

    def attach(self, page: StatusPage, errors: ErrorHandler) -> None:
        """Called first, where the job is to run. Without workers, `open` is not called."""
        self.page = page
        self.errors = errors
        errors.own = OwnGenerators(self.parts())

    def parts(self) -> dict[str, Any]:
        """Return the user's objects, under the names that the user knows them by."""
        return {}

    @abc.abstractmethod
    def open(self, worker: int, salt: int) -> None:
        """Seed and set up this copy. A `salt` other than 0 asks for numbers not drawn before."""

    def begin(self, handles: list[Handle]) -> None:  # noqa: B027
        """Called in a worker before each task, with what its request refers to."""

    @abc.abstractmethod
    def load(self, request: Any, arena: Arena) -> Any:
        """Return a batch or a `Signal`. Leaves may be made in `arena` if nothing keeps them."""

    def encode(self, batch: Any, arena: Arena) -> codec.Encoded:
        return codec.encode(batch, arena)

    def close(self) -> None:  # noqa: B027
        """Let go of the source, so that its own clean-up runs."""

    def single_sample(self, request: Any, position: int) -> Any:
        """Return a request for just one of the samples in `request`."""
        raise NotImplementedError

    def end_pass(self) -> None:  # noqa: B027
        """Let go of a stream's iterator."""

    def has_source_state(self) -> bool:
        """Whether `source_state` is worth calling."""
        return False

    def source_state(self, *, of_pass: bool = True) -> Any:
        """Return the source's own state, or None if it cannot tell."""
        return None

    def resume(self, state: Any) -> None:
        """Go on from what `source_state` returned."""
        raise NotImplementedError
