"""The exception that ends a child of multiprocessing, such as a rank, for its exit hooks."""

import contextlib
import multiprocessing
import sys
from typing import Any, cast

from sturdyloader.platform.handles import on_fork

_TOOL = 4  # of `sys.monitoring`, which sets none aside for libraries

_handled: list[BaseException] = []
on_fork(after_in_child=_handled.clear)


def watch() -> None:
    """From 3.13, Python runs those hooks only once multiprocessing has handled the exception."""
    if sys.version_info >= (3, 13) and multiprocessing.parent_process() is not None:
        monitoring, code = sys.monitoring, cast(Any, multiprocessing.Process)._bootstrap.__code__
        with contextlib.suppress(ValueError):  # the number is taken, perhaps by ourselves
            monitoring.use_tool_id(_TOOL, "sturdyloader")
            monitoring.register_callback(_TOOL, monitoring.events.LINE, _note)
            monitoring.set_local_events(_TOOL, code, monitoring.events.LINE)


def ending() -> BaseException | None:
    return sys.exc_info()[1] or next(iter(_handled), None)


def _note(*_: object) -> None:
    # Not one that the parent was handling when it forked this process.
    error = sys.exc_info()[1]
    if error and error.__traceback__ and error.__traceback__.tb_frame is sys._getframe(1):
        _handled[:] = [error]
