"""Calling a function in a process and session of its own, and seeing what it leaves behind."""

import contextlib
import functools
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from sturdyloader_stress import machine

FORKS = machine.IS_LINUX
"""A fork need not import torch again, but is safe only there."""


SHM = Path("/dev/shm")

_GRACE_SECONDS = 8.0  # torch's workers take five to notice that their trainer has gone


@dataclass(frozen=True)
class Outcome:
    """`trouble` says how the process ended, if it gave no `value`."""

    value: Any
    trouble: str
    signal: int | None
    leftovers: list[str]
    seconds: float


def call(function: Callable[[], Any], seconds: float) -> Outcome:
    """Whatever happens, Ctrl-C included, all that `function` started is gone afterwards."""
    context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
    if not FORKS:
        function = functools.partial(_call_pickled, cloudpickle.dumps(function))
    reader, writer = context.Pipe(duplex=False)
    with reader, tempfile.TemporaryDirectory(prefix="sl") as folder:
        shm_before = set(_shm_names())
        process = context.Process(target=_enter, args=(function, writer, folder, os.getpid()))
        began = time.monotonic()
        process.start()
        family = Family(process.pid)
        try:
            writer.close()
            value, ended = _await(reader, family, began + seconds)
            elapsed = time.monotonic() - began
            leftovers = family.survivors() if ended else []
        finally:
            family.kill()
            process.join(5)
            lost = family.claims(set(_shm_names()) - shm_before)
            for name in lost:
                (SHM / name).unlink(missing_ok=True)
        if ended:
            leftovers += [f"{len(lost)} in /dev/shm"] if lost else []
            leftovers += [f"{len(files)} in TMPDIR"] if (files := os.listdir(folder)) else []
    trouble, number = machine.ending(process.exitcode or 0)
    if not ended:
        value, trouble, number = None, f"hung: it did not finish within {seconds:g} s", None
    return Outcome(value, trouble, number, leftovers, elapsed)


@functools.cache
def start_seconds() -> float:
    """Return how long a new process takes to be ready for work, if it is not a fork."""
    return 0 if FORKS else call(functools.partial(exec, "import torch", {}), 600).seconds


def _call_pickled(function: bytes) -> Any:
    return cloudpickle.loads(function)()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _enter(function: Callable[[], Any], writer: Any, folder: str, parent: int) -> None:
    machine.lead_session()
    if not FORKS:
        threading.Thread(target=_end_with_parent, daemon=True).start()
    elif os.getppid() != parent:
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    vars(multiprocessing.current_process())["_config"].pop("tempdir", None)
    silence = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(silence, descriptor)
    writer.send(function())


def _await(reader: Any, family: "Family", deadline: float) -> tuple[Any, bool]:
    value = None
    while True:
        family.look()
        ended = family.leader_has_ended()
        with contextlib.suppress(EOFError, BrokenPipeError):
            if value is None and reader.poll(0 if ended else 0.1):
                value = reader.recv()
        if ended or time.monotonic() > deadline:
            return value, ended
        time.sleep(0.01)


def _shm_names() -> list[str]:
    try:
        return os.listdir(SHM) if machine.IS_LINUX else []
    except OSError:
        return []


class Family:
    """The leader stays unreaped until the end, so its number cannot pass to a stranger."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._seen = {psutil.Process(leader)}
        self._shm: set[str] = set()
        self._next_look = 0.0

    def leader_has_ended(self) -> bool:
        return not any(_is_alive(each) for each in self._seen if each.pid == self._leader)

    def look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 0.25
        for member in self._members():
            self._seen.add(member)
            with contextlib.suppress(OSError):
                paths = (
                    map(os.readlink, Path(f"/proc/{member.pid}/fd").iterdir())
                    if machine.IS_LINUX
                    else ()
                )
                self._shm.update(Path(path).name for path in paths if path.startswith(f"{SHM}/"))

    def survivors(self) -> list[str]:
        deadline = time.monotonic() + _GRACE_SECONDS
        while (alive := self._members()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return [f"{len(alive)} running"] if alive else []

    def kill(self) -> None:
        if sys.platform == "win32":
            for member in (members := self._members()):
                with contextlib.suppress(psutil.Error):
                    member.kill()
            psutil.wait_procs(members, 5)  # until then their files cannot be removed
        else:
            # The leader first, as it may not have made its group yet. macOS refuses for zombies.
            for send in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    send(self._leader, machine.KILL)

    def claims(self, names: set[str]) -> list[str]:
        """Return the files that are provably ours. The others may belong to a neighbour."""
        torchs = {f"torch_{member.pid}_" for member in self._seen}
        return [
            name
            for name in names
            if name in self._shm
            or ((start := re.match(r"torch_\d+_", name)) and start[0] in torchs)
        ]

    def _members(self) -> list[psutil.Process]:
        members = set()
        if sys.platform == "win32":  # it has no sessions, so orphans count if they were seen before
            for member in filter(_is_alive, self._seen):
                with contextlib.suppress(psutil.Error):
                    members |= {member, *member.children(recursive=True)}
        else:
            for pid in psutil.pids():
                with contextlib.suppress(OSError, psutil.Error):
                    if os.getsid(pid) == self._leader:
                        members.add(psutil.Process(pid))
        return list(filter(_is_alive, members))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
