"""A process that we started, and all that it has started."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import psutil

from sturdyloader_stress import machine

SHM = Path("/dev/shm")

_GRACE_SECONDS = 8.0  # torch's workers take five to notice that their trainer has gone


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
