"""The nnU-Net trainer that a loader works for."""

import contextlib
import datetime
import inspect
import traceback
from collections.abc import Callable
from typing import Any


def calling_trainer() -> Any:
    """Return the trainer among this thread's callers, or None. Its loaders do not refer to it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if hasattr(type(caller), "print_to_log_file"):
                return caller
    return None


def log_writer(trainer: Any) -> Callable[[str], None] | None:
    """Return a function that adds to the training log. nnU-Net's own is silent except on rank 0."""
    path = getattr(trainer, "log_file", None)

    def write(text: str) -> None:
        with contextlib.suppress(OSError), open(str(path), "a", errors="replace") as log:
            log.write(f"{datetime.datetime.now()}: sturdyloader: {text}\n")

    return write if path else None
