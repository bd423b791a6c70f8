"""What every sturdyloader class adds to the stock class that it extends."""

from collections.abc import Sequence
from types import TracebackType
from typing import TypeVar

from sturdyloader.loading.checking import Check
from sturdyloader.policy import Policy
from sturdyloader.pool.loop import HASTY, PATIENT
from sturdyloader.pool.runtime import engine_of
from sturdyloader.stats import Stats

_Self = TypeVar("_Self", bound="Supervised")


class Supervised:
    policy: Policy | None = None
    checks: Sequence[Check] = ()

    def stats(self) -> Stats:
        """Return the totals so far, and the workers and ring as they are now."""
        return engine_of(self).stats()

    def close(self) -> None:
        """End the workers and free the ring. Kept batches stay valid, and iterating starts anew."""
        self._close(PATIENT)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        self._close(PATIENT if error is None else HASTY)

    def _close(self, grace: float) -> None:
        engine_of(self).close(grace)
