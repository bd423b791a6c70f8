"""Calling a function in a process and session of its own, and seeing what it leaves behind."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

_GRACE_SECONDS = 8.0  # torch's workers take five to notice that their trainer has gone
_SHM = Path("/dev/shm")
_PR_SET_PDEATHSIG = 1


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
    context = multiprocessing.get_context("fork")  # a fork need not import torch again
    reader, writer = context.Pipe(duplex=False)
    with reader, tempfile.TemporaryDirectory(prefix="sl") as folder:
        shm_before = set(_shm_names())
        process = context.Process(target=_enter, args=(function, writer, folder, os.getpid()))
        began = time.monotonic()
        process.start()
        assert process.pid is not None
        family = _Family(process.pid)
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
                (_SHM / name).unlink(missing_ok=True)
        if ended:
            leftovers += [f"{len(lost)} in /dev/shm"] if lost else []
            leftovers += [f"{len(files)} in TMPDIR"] if (files := os.listdir(folder)) else []
    code = process.exitcode or 0
    trouble = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    if not ended:
        value, trouble = None, f"hung: it did not finish within {seconds:g} s"
    return Outcome(value, trouble, -code if ended and code < 0 else None, leftovers, elapsed)


def _enter(function: Callable[[], Any], writer: Connection, folder: str, parent: int) -> None:
    os.setsid()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    vars(multiprocessing.current_process())["_config"].pop("tempdir", None)
    silence = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(silence, descriptor)
    writer.send(function())


def _await(reader: Connection, family: "_Family", deadline: float) -> tuple[Any, bool]:
    value = None
    while True:
        family.look()
        ended = family.leader_has_ended()
        if value is None and reader.poll(0 if ended else 0.1):
            with contextlib.suppress(EOFError):
                value = reader.recv()
        if ended or time.monotonic() > deadline:
            return value, ended
        time.sleep(0.01)


def _shm_names() -> list[str]:
    try:
        return os.listdir(_SHM)
    except OSError:
        return []


class _Family:
    """The leader stays unreaped until the end, so its number cannot pass to a stranger."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._pids = {leader}
        self._shm: set[str] = set()
        self._next_look = 0.0

    def leader_has_ended(self) -> bool:
        return os.waitid(os.P_PID, self._leader, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 0.25
        for pid in self._members():
            self._pids.add(pid)
            with contextlib.suppress(OSError):
                paths = map(os.readlink, Path(f"/proc/{pid}/fd").iterdir())
                self._shm.update(Path(path).name for path in paths if path.startswith(f"{_SHM}/"))

    def survivors(self) -> list[str]:
        deadline = time.monotonic() + _GRACE_SECONDS
        while (alive := self._members()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return [f"{len(alive)} running"] if alive else []

    def kill(self) -> None:
        # The leader first, as it may not have made its group yet.
        for send in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                send(self._leader, signal.SIGKILL)

    def claims(self, names: set[str]) -> list[str]:
        """Return the files that are provably ours. The others may belong to a neighbour."""
        torchs = {f"torch_{pid}_" for pid in self._pids}
        return [
            name
            for name in names
            if name in self._shm
            or ((start := re.match(r"torch_\d+_", name)) and start[0] in torchs)
        ]

    def _members(self) -> list[int]:
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self._leader and psutil.Process(pid).status() != "zombie":
                    members.append(pid)
        return members
