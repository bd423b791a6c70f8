"""What every sturdyloader class adds to the stock class that it extends."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, TypeVar

from sturdyloader import policy as policies
from sturdyloader.loading import checking
from sturdyloader.loading.checking import Check
from sturdyloader.policy import Policy
from sturdyloader.pool.loop import GRACE, SHORT_GRACE
from sturdyloader.pool.runtime import runtime_of
from sturdyloader.stats import Stats

_Self = TypeVar("_Self", bound="Supervised")


class Supervised:
    policy: Policy | None = None
    checks: Sequence[Check] = ()

    def stats(self) -> Stats:
        """Return the totals so far, and the workers and ring as they are now."""
        return runtime_of(self).stats()

    def close(self) -> None:
        """End the workers and free the ring. Kept batches stay valid, and iterating starts anew."""
        self._close(GRACE)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        self._close(GRACE if error is None else SHORT_GRACE)

    def _close(self, grace: float) -> None:
        runtime_of(self).close(grace)


def settings_of(loader: Any) -> tuple[Policy, Sequence[Check]]:
    """Return its policy and checks as they are now, since users may assign to them."""
    return policies.resolve(loader.policy), checking.resolve(loader.checks)
