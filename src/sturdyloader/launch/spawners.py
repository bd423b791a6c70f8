"""The trainer's two ways to get workers: from a launcher, or each in a fresh interpreter."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from typing import Any, Protocol

import torch

from sturdyloader.launch import children, launcher_messages
from sturdyloader.launch.launcher_messages import JobPayload, SpawnerMessage
from sturdyloader.objects import graph
from sturdyloader.platform import Channel, exiting, signals
from sturdyloader.platform.handles import on_fork

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SECONDS = 2.0
_AFTER_WORKERS = 99  # the priority of an exit hook
_this_thread = threading.local()


class Spawner(Protocol):
    """Workers are known by keys, which the caller chooses and never reuses."""

    @property
    def control(self) -> Channel | None:
        """The channel that announces messages. Without one, they have to be polled for."""

    @property
    def launcher_pid(self) -> int | None: ...

    def start(self, key: int, name: str, *, ends_helpers: bool = False) -> Channel:
        """With `ends_helpers`, what the worker has started ends as soon as it crashes."""

    def signal(self, key: int, number: int) -> None: ...

    def kill_tree(self, key: int) -> None: ...

    def let_go(self) -> bool:
        """Have the files that it inherited closed. Return whether a `LetGo` will confirm that."""

    def messages(self) -> list[SpawnerMessage]: ...

    def close(self, grace: float = 1) -> None:
        """End every process. The launcher gets `grace` seconds to do so in good order."""


class LauncherSpawner:
    def __init__(self, context: BaseContext, *inherited: Any) -> None:
        """A fork inherits the arguments of `run_forked`. Any other launcher needs a `load`."""
        from sturdyloader.launch import launcher  # only now, as it needs POSIX

        self.control, end = Channel.pair()
        main = launcher.run_forked if inherited else launcher.run_unforked
        self.start_method = context.get_start_method()
        arguments = inherited or [self.start_method == "forkserver"]
        self._child = child = children.start(context, main, end, *arguments)
        self._owner, self._is_fork = os.getpid(), bool(inherited)
        self.launcher_pid = child.pid
        self.environment: dict[str, str] = {}  # of its latest job
        # Python's own exit waits for the resource tracker, which waits for the launcher. And a
        # thread that was about to close it may never run again.
        self._closing = threading.RLock()
        self._cancel_exit_hook = exiting.call_at_exit(self.close, priority=_AFTER_WORKERS)

    @property
    def usable(self) -> bool:
        return not self.control.ended and not self._child.has_ended()

    def load(self, payload: JobPayload) -> None:
        self.control.send((payload.user_code, payload.load), payload.handles)
        self.environment = payload.load.environment

    def start(self, key: int, name: str, *, ends_helpers: bool = False) -> Channel:
        channel, end = Channel.pair()
        self.control.send(launcher_messages.Start(key, name, ends_helpers), [end])
        channel.let_go_of(end)
        return channel

    def signal(self, key: int, number: int) -> None:
        self.control.send(launcher_messages.SendSignal(key, number))

    def kill_tree(self, key: int) -> None:
        self.control.send(launcher_messages.KillTree(key))

    def let_go(self) -> bool:
        if self._is_fork:
            self.control.send(launcher_messages.LetGo())
        return self._is_fork

    def messages(self) -> list[SpawnerMessage]:
        self.control.flush()
        ended = self._child.has_ended()  # a simultaneous fork may be holding its channel open
        messages = [message for message, _ in self.control.take_arrived(to_the_end=True)]
        if ended or self.control.ended:
            messages.append(launcher_messages.LauncherLost(self.launcher_pid, self._child.wait(1)))
        return messages

    def close(self, grace: float = 1) -> None:
        if os.getpid() == self._owner:
            with self._closing:
                with contextlib.suppress(OSError):  # it has been closed before
                    self.control.send(launcher_messages.Close())
                self.control.hang_up()
                self._child.send_signal(signals.CONTINUE)
                self._child.end(grace)
            self._cancel_exit_hook()
        self.control.close()


class FreshSpawner:
    """Use it from one thread, which must outlive the workers: they end with that thread."""

    control = None
    launcher_pid = None

    def __init__(self, payload: JobPayload) -> None:
        # Never the fork server: a fresh worker must be our own child to end with us.
        self._context = multiprocessing.get_context("spawn")
        self._payload = payload
        self._children: dict[int, children.Child] = {}
        self._messages: list[SpawnerMessage] = [launcher_messages.Ready()]
        self._witness = signals.Witness()

    def start(self, key: int, name: str, *, ends_helpers: bool = False) -> Channel:
        channel, end = Channel.pair()
        self._children[key] = child = children.start(self._context, children.run_fresh_worker, end)
        channel.meet(child.pid)
        self._messages.append(launcher_messages.Started(key, child.pid))
        channel.send((os.getpid(), self._payload.user_code), self._witness.handles)
        channel.send(self._payload.load, self._payload.handles)
        return channel

    def signal(self, key: int, number: int) -> None:
        if key in self._children:
            self._children[key].send_signal(number)

    def kill_tree(self, key: int) -> None:
        if key in self._children:
            self._children[key].kill_tree()

    def let_go(self) -> bool:
        return False

    def messages(self) -> list[SpawnerMessage]:
        messages, self._messages = self._messages, []
        for key, child in list(self._children.items()):
            if child.has_ended():
                messages.append(launcher_messages.Exited(key, self._children.pop(key).end(0)))
        return messages

    def close(self, grace: float = 1) -> None:
        for key in list(self._children):
            self.signal(key, signals.KILL)
        while self._children:
            self._children.popitem()[1].end(0)
        self._witness.close()


class LockIsHeld(Exception):
    """Its argument is the lock's path."""


class TorchModes:
    """Those of the thread that makes this. Each thread has its own, and a fork inherits them."""

    def __init__(self) -> None:
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        is_mixed = torch.__version__ >= "2.4" and torch.is_autocast_enabled("cpu")
        self._autocast = torch.get_autocast_dtype("cpu") if is_mixed else None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            torch.inference_mode(self._inference),
            torch.set_grad_enabled(self._grad),
            torch.autocast("cpu", self._autocast) if self._autocast else contextlib.nullcontext(),
        ):
            yield


@contextlib.contextmanager
def locks_free_in_fork(parts: dict[str, Any]) -> Iterator[None]:
    """For a fork from the engine's thread, in which another's lock would stay taken for ever."""
    _this_thread.locks = held = []
    try:
        for node in graph.find(parts, _is_for_threads):
            if type(node.value) in _LOCKS:
                if not node.value.acquire(timeout=_SECONDS):
                    raise LockIsHeld(node.path)
                held.append(node.value)
        yield
    finally:
        _release_locks()


def _is_for_threads(value: Any) -> bool:
    """Threads and conditions hold locks of their own for as long as they run or wait."""
    return type(value) in _LOCKS or issubclass(type(value), threading.Thread | threading.Condition)


def _release_locks() -> None:
    while held := getattr(_this_thread, "locks", None):
        held.pop().release()


on_fork(after_in_child=_release_locks)
