"""The trainer's two ways to get workers: from a launcher, or each in a fresh interpreter."""

import os
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, Protocol

from sturdyloader.platform import signals
from sturdyloader.platform.channel import Channel
from sturdyloader.platform.handles import Handle
from sturdyloader.processes import children, fresh
from sturdyloader.processes.protocol import (
    Entry,
    Exited,
    LoadJob,
    Ready,
    Refused,
    SendSignal,
    Start,
    Started,
    Unforkable,
)


class LauncherLost(NamedTuple):
    pid: int
    code: int | None


SpawnerMessage = Ready | Unforkable | Started | Refused | Exited | LauncherLost


class JobPayload(NamedTuple):
    """A serialised job and the descriptors that travel with it."""

    load: LoadJob
    handles: list[Handle]


class Spawner(Protocol):
    """Workers are known by keys, which the caller chooses and never reuses."""

    @property
    def control(self) -> Channel | None:
        """The channel that announces messages. Without one, they have to be polled for."""

    @property
    def launcher_pid(self) -> int | None: ...

    def start(self, key: int, name: str) -> Channel: ...

    def signal(self, key: int, number: int) -> None: ...

    def messages(self) -> list[SpawnerMessage]: ...

    def close(self, grace: float = 1) -> None:
        """End every process. The launcher gets `grace` seconds to do so in good order."""


class LauncherSpawner:
    """It imports the launcher only when it starts one, as that module needs POSIX."""

    def __init__(self, control: Channel, child: children.Child) -> None:
        self.control = control
        self._child = child
        self._owner = os.getpid()
        self.launcher_pid = child.pid

    @classmethod
    def forked(cls, context: BaseContext, entry: Entry, job: Any) -> "LauncherSpawner":
        from sturdyloader.processes import launcher

        control, end = Channel.pair()
        child = children.start(context, launcher.run_forked, end, entry, job, os.getpid())
        return cls(control, child)

    @classmethod
    def unforked(cls, context: BaseContext | None) -> "LauncherSpawner":
        from sturdyloader.processes import launcher

        control, end = Channel.pair()
        return cls(control, children.start(context, launcher.run_unforked, end))

    @property
    def usable(self) -> bool:
        return not self.control.ended and not self._child.has_ended()

    def load(self, payload: JobPayload) -> None:
        self.control.send(*payload)

    def start(self, key: int, name: str) -> Channel:
        channel, end = Channel.pair()
        self.control.send(Start(key, name), [end])
        channel.let_go_of(end)
        return channel

    def signal(self, key: int, number: int) -> None:
        self.control.send(SendSignal(key, number))

    def messages(self) -> list[SpawnerMessage]:
        self.control.flush()
        ended = self._child.has_ended()  # a simultaneous fork may be holding its channel open
        messages = [message for message, _ in self.control.take_arrived(to_the_end=True)]
        if ended or self.control.ended:
            messages.append(LauncherLost(self.launcher_pid, self._child.wait(1)))
        return messages

    def close(self, grace: float = 1) -> None:
        if os.getpid() == self._owner:
            self.control.hang_up()
            self._child.send_signal(signals.CONTINUE)
            self._child.end(grace)
        self.control.close()


class FreshSpawner:
    """Use it from one thread, which must outlive the workers: they end with that thread."""

    control = None
    launcher_pid = None

    def __init__(self, context: BaseContext | None, payload: JobPayload) -> None:
        self._context = context
        self._payload = payload
        self._children: dict[int, children.Child] = {}
        self._messages: list[SpawnerMessage] = [Ready()]

    def start(self, key: int, name: str) -> Channel:
        channel, end = Channel.pair()
        self._children[key] = child = children.start(self._context, fresh.run_worker, end)
        channel.meet(child.pid)
        self._messages.append(Started(key, child.pid))
        channel.send(*self._payload)
        return channel

    def signal(self, key: int, number: int) -> None:
        if key in self._children:
            self._children[key].send_signal(number)

    def messages(self) -> list[SpawnerMessage]:
        messages, self._messages = self._messages, []
        for key, child in list(self._children.items()):
            if child.has_ended():
                messages.append(Exited(key, self._children.pop(key).end(0)))
        return messages

    def close(self, grace: float = 1) -> None:
        for key in list(self._children):
            self.signal(key, signals.KILL)
        while self._children:
            self._children.popitem()[1].end(0)
