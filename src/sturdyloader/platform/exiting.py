"""How a process ends: its exit hooks, also in a child of multiprocessing, which skips `atexit`."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, cast

from sturdyloader.platform import shared_files
from sturdyloader.platform.handles import on_fork

_util = cast(Any, multiprocessing.util)
_MONITORING_TOOL = 4  # `sys.monitoring` sets no number aside for libraries

_handled: list[BaseException] = []
on_fork(after_in_child=_handled.clear)
_last_calls: list[Callable[[], None]] = []


def call_last(function: Callable[[], None]) -> None:
    """In a process from `become_process`: call `function` after all other clean-up."""
    _last_calls[:] = [function]


def forget_exit_hooks() -> None:
    """Those so far are meant for the trainer, and may remove what it still needs."""
    atexit._clear()
    atexit.register(_util._exit_function)  # which `_bootstrap` calls only before 3.13


def become_process(target: Callable[[], None], name: str, parent_sentinel: int) -> NoReturn:
    """In a new fork: run `target` as multiprocessing would, so that its objects work. Then exit."""
    code = 1
    try:
        process = cast(Any, multiprocessing.Process(target=target, name=name, daemon=False))
        process._parent_pid = os.getppid()
        code = process._bootstrap(parent_sentinel=parent_sentinel)
        atexit._run_exitfuncs()
        flush_output()
        shared_files.close_all()  # the kernel would only after it has freed the memory
        for function in _last_calls:
            function()
    finally:
        os._exit(code)


def wait_for_threads() -> None:
    """As multiprocessing does in a child: run its finalizers, and then join what is no daemon."""
    _util._exit_function()
    cast(Any, threading)._shutdown()


def exit_quickly(*, run_exit_hooks: bool, code: int = 0) -> NoReturn:
    """Clean up, but skip the interpreter's teardown, which is slow once torch is imported."""
    try:
        _util._exit_function()
        if run_exit_hooks:
            atexit._run_exitfuncs()
        flush_output()
    finally:
        os._exit(code)


def flush_output() -> None:
    _util._flush_std_streams()


def call_at_exit(function: Callable[[], None], priority: int = 100) -> Callable[[], None]:
    """Call `function` when this process ends, even as a child of multiprocessing.

    It runs before managers shut down and children are joined, and before calls of lower
    priority. The result cancels the call.
    """
    return cast(Callable[[], None], _util.Finalize(None, function, exitpriority=priority).cancel)


def watch_for_exception() -> None:
    """From 3.13, a child's exit hooks run only after multiprocessing has handled its exception."""
    if sys.version_info >= (3, 13) and multiprocessing.parent_process() is not None:
        monitoring, code = sys.monitoring, cast(Any, multiprocessing.Process)._bootstrap.__code__
        with contextlib.suppress(ValueError):  # the number is taken, perhaps by ourselves
            monitoring.use_tool_id(_MONITORING_TOOL, "sturdyloader")
            monitoring.register_callback(_MONITORING_TOOL, monitoring.events.LINE, _note_exception)
            monitoring.set_local_events(_MONITORING_TOOL, code, monitoring.events.LINE)


def ending_exception() -> BaseException | None:
    """For an exit hook in a child of multiprocessing, such as a rank."""
    return sys.exc_info()[1] or next(iter(_handled), None)


def _note_exception(*_: object) -> None:
    # Not one that the parent was handling when it forked this process.
    error = sys.exc_info()[1]
    if error and error.__traceback__ and error.__traceback__.tb_frame is sys._getframe(1):
        _handled[:] = [error]
