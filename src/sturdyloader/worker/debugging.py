"""`breakpoint()` in a worker, whose standard input multiprocessing has closed."""

import bdb
import contextlib
import os
import sys
from typing import Any

from sturdyloader.platform import terminal
from sturdyloader.transport.exceptions import add_note


def let_breakpoints_use_the_terminal() -> None:
    """A debugger that the user has chosen stays."""
    if sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _breakpoint


def _breakpoint(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return None
    with contextlib.suppress(OSError):
        sys.stdin = terminal.keyboard()
    if os.environ.get("PYTHONBREAKPOINT"):
        return sys.__breakpointhook__(*args, **kwargs)
    import pdb

    class OneAtATime(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            with terminal.taking_turns():
                super().interaction(*args)

    return OneAtATime(nosigint=True).set_trace(sys._getframe(1))


def explain(error: BaseException) -> None:
    if isinstance(error, bdb.BdbQuit) and not (sys.stdin and sys.stdin.isatty()):
        note = "a worker's debugger needs breakpoint() and a terminal. Otherwise use num_workers=0."
        add_note(error, f"sturdyloader: {note}")
