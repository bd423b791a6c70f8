"""The rule for Ctrl-C: it loses no batch, or the iteration ends with `interrupted()`.

Python runs signal handlers in the main thread, between any two bytecodes, and a handler may raise
anything. We install none and block no signal, so the caller's thread can be cut short anywhere:

- Waiting and decoding change nothing that is shared. A result stays in the mailbox until the caller
  has it, so the next call finds it again.
- A step that does change shared state sets a flag first and clears it last. If the flag is found
  set, the state cannot be trusted, and going on might skip a batch. There are two such steps:
  `Handover.take`, and a step of the fast path.
- A handler's exception is never taken for ours. An `OSError` without an error number, for one,
  comes from a handler and is raised as it is.
- Locks are only held through `with`, and threads wait on `platform.threads.Wakeup`.
"""

from collections.abc import Callable
from typing import Any

from sturdyloader.engine.delivery import Result
from sturdyloader.errors import LoaderError


class Handover:
    """Holds a result from the moment it leaves the mailbox until the caller has it."""

    def __init__(self) -> None:
        self.result: Result | None = None
        self._interrupted = False

    @property
    def is_settled(self) -> bool:
        """Whether the caller has got all that the iteration has moved past."""
        return self.result is None and not self._interrupted

    def check(self) -> None:
        if self._interrupted:
            raise interrupted()

    def take(self, result: Result, advance: Callable[[Result], Exception | None]) -> None:
        """`advance` moves the iteration on. It returns its own exception, and raises none."""
        self._interrupted = True
        error = advance(result)
        self.result = None if result.is_empty else result
        self._interrupted = False
        if error is not None:
            try:
                raise error
            finally:
                del error  # its traceback refers to this frame

    def value(self) -> Any:
        """Return the batch, which stays here until `result` is cleared, or raise its error."""
        result = self.result
        assert result is not None
        if result.error is not None:
            self.result = None
        return result.unwrap()


def interrupted() -> LoaderError:
    return LoaderError(
        "an interrupt arrived while the loader was advancing to the next batch, so this "
        "iteration cannot go on exactly. Start a new one, or restart() an augmenter."
    )
