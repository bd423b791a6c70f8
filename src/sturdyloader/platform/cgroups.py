"""The kernel's limits on memory, and its record of the processes that it killed for them."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from sturdyloader.platform import IS_LINUX

_ROOT = Path("/" if IS_LINUX else os.devnull)  # elsewhere there is nothing to read
_UNLIMITED = 1 << 60  # cgroup v1 spells "no limit" as a number near 2**63


@dataclass(frozen=True)
class MemoryCgroup:
    """Where kills are counted for this process, and where its memory limits stand."""

    counter: Path
    limits: tuple[Path, ...] = ()

    @classmethod
    def find(cls, root: Path = _ROOT) -> "MemoryCgroup":
        """Prefer this job's cgroup (v1, then v2) to the counter of the whole machine."""
        groups = {}
        for line in _read(root / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(group.lstrip("/"))))
        for controller, counter, limit in (
            ("memory", "memory.oom_control", "memory.limit_in_bytes"),
            ("", "memory.events", "memory.max"),
        ):
            if controller not in groups:
                continue
            # A container often has its own group mounted at the top, so look upwards too.
            mount = root / "sys/fs/cgroup" / controller
            folders = [mount / part for part in (groups[controller], *groups[controller].parents)]
            limits = tuple(each / limit for each in folders)
            for folder in folders:
                if _count(folder / counter) is not None:
                    return cls(folder / counter, limits)
            if any(map(_read, limits)):  # Linux before 4.13 has limits, and counts nothing
                return cls(root / "proc/vmstat", limits)
        return cls(root / "proc/vmstat")

    @property
    def counts_kills(self) -> bool:
        return _count(self.counter) is not None

    def kills(self) -> int:
        return _count(self.counter) or 0

    def limit(self) -> int | None:
        """Return the tightest limit in bytes, or None if only the machine's size applies."""
        values = [int(text) for path in self.limits if (text := _read(path).strip()).isdigit()]
        return min((value for value in values if value < _UNLIMITED), default=None)

    def headroom(self) -> int:
        """Return the bytes that the job can still take before the kernel kills a process."""
        return max(min([psutil.virtual_memory().available, *(f for _, f in self.rooms())]), 0)

    def rooms(self) -> list[tuple[int, int]]:
        """Return each limit, with the bytes that are free under it. Page cache counts as free."""
        rooms = []
        for path in self.limits:
            if (limit := _read(path).strip()).isdigit() and int(limit) < _UNLIMITED:
                stat = dict(
                    line.split()[:2] for line in _read(path.with_name("memory.stat")).splitlines()
                )
                names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
                used = sum(int(stat.get(name, 0)) for name in names)
                rooms.append((int(limit), int(limit) - used))
        return rooms


class OomWatch:
    """Tells whether a kill for memory was counted just now, and credits each count once."""

    def __init__(self, cgroup: MemoryCgroup) -> None:
        self.cgroup = cgroup
        self._accounted = self._latest = cgroup.kills()

    def age(self) -> None:
        """Forget the kills seen at the previous call: they hit some other process."""
        self._accounted = max(self._accounted, self._latest)
        self._latest = self.cgroup.kills()

    def claim_kill(self) -> bool:
        if self.cgroup.kills() <= self._accounted:
            return False
        self._accounted += 1
        return True


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _count(path: Path) -> int | None:
    for line in _read(path).splitlines():
        name, _, value = line.partition(" ")
        if name == "oom_kill" and value.strip().isdigit():
            return int(value)
    return None
