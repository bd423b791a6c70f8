"""Starting and ending one child process, through multiprocessing's own machinery.

The children stay out of multiprocessing's own list. So they may be started by a daemonic process,
may start processes themselves, and its exit hook never waits for them.
"""

import functools
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import time
import traceback
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, cast

from sturdyloader.launch.user_code import MAIN_KEYS
from sturdyloader.platform import Channel, lifetime, signals
from sturdyloader.platform.exiting import (
    exit_quickly,
    wait_for_threads,
)
from sturdyloader.platform.handles import Handle, Passed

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


def run_fresh_worker(descriptor: int) -> None:
    """The main function of a worker that has no launcher."""
    channel = Channel(Handle.inherited(descriptor), blocking=True)
    with channel.first_message() as received:
        if received is not None:
            (trainer, user_code), witness = received
            signals.set_up_worker(witness)
            lifetime.die_with_parent(trainer)
            lifetime.mark_descendants()
            try:
                user_code.import_main()
            except Exception:
                traceback.print_exc()
                exit_quickly(run_exit_hooks=True, code=1)
    if (received := channel.receive()) is not None:
        load, handles = received
        load.apply_environment()
        descriptors = [handle.detach() for handle in handles]
        load.entry(channel, functools.partial(load.open_job, descriptors))
        wait_for_threads()
    exit_quickly(run_exit_hooks=True)
