"""Starting and ending one child process, through multiprocessing's own machinery.

The children stay out of multiprocessing's own list. So they may be started by a daemonic process,
may start processes themselves, and its exit hook never waits for them.
"""

import atexit
import functools
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import time
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, NoReturn, cast

from sturdyloader.platform import lifetime, shared_files, signals
from sturdyloader.platform.handles import Handle, Passed
from sturdyloader.processes.user_code import MAIN_KEYS

_util = cast(Any, multiprocessing.util)
_NAME = "sturdyloader"


class Child:
    """A started process. What it starts in turn ends with it only if it crashes."""

    def __init__(self, popen: Any) -> None:
        self._popen = popen
        self.pid: int = popen.pid
        self._tree = lifetime.ProcessTree(self.pid)
        self._ended = self._was_stopped = False

    def exit_code(self) -> int | None:
        return cast(int | None, self._popen.poll())

    def has_ended(self) -> bool:
        if not self._ended:
            # No exit code comes if SIGCHLD is ignored, and a false one if the fork server dies.
            code = self.exit_code()
            self._ended = (code is not None and code != 255) or not self._tree.exists()
        return self._ended

    def send_signal(self, number: int) -> None:
        if not self.has_ended():
            self._was_stopped |= number == signals.KILL
            self._tree.send_signal(number)

    def kill_tree(self) -> None:
        if not self.has_ended():
            self._tree.kill_all()

    def wait(self, seconds: float) -> int | None:
        # Polled, because the child's own children inherit multiprocessing's sentinel.
        deadline = time.monotonic() + seconds
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.exit_code()

    def end(self, grace: float) -> int | None:
        """Wait `grace` seconds, then kill. Return the exit code, if the system reports one."""
        self.wait(grace)
        self.send_signal(signals.KILL)
        code = self.wait(1)
        if code is not None:
            self._popen.close()
        self._ended = True
        if code != 0 and not self._was_stopped:
            self._tree.kill_survivors()
        self._tree.close()
        return code


def _enter(main: Callable[..., None], end: Passed, *arguments: Any) -> None:
    main(end.descriptor, *arguments)


def start(context: BaseContext, main: Callable[..., None], end: Handle, *arguments: Any) -> Child:
    """Run `main(descriptor of end, *arguments)` in a child, and close `end` here.

    A child that is not a fork does not import the user's script by itself.
    """
    context = lifetime.prepare_start(context)
    if context.get_start_method() != "fork":
        _keep_script_from_our_children()
    descriptor = end.detach()
    try:
        with signals.group_signals_blocked():
            process = cast(Any, context).Process(
                target=_enter, args=(main, Passed(descriptor), *arguments), name=_NAME, daemon=False
            )
            return Child(process._Popen(process))
    finally:
        Handle(descriptor).close()


@functools.cache
def _keep_script_from_our_children() -> None:
    """multiprocessing has no argument for that. Other processes are described as before."""
    describe_parent = multiprocessing.spawn.get_preparation_data

    @functools.wraps(describe_parent)
    def describe(name: str) -> dict[str, Any]:
        facts = describe_parent(name).items()
        return {key: value for key, value in facts if name != _NAME or key not in MAIN_KEYS}

    multiprocessing.spawn.get_preparation_data = describe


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
