"""The limits that the kernel's cgroups put on this process, and its count of kills for memory."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from sturdyloader.platform import IS_LINUX

ROOT = Path("/" if IS_LINUX else os.devnull)  # elsewhere there is nothing to read

_V2 = ""  # it has one tree for all controllers, which /proc/self/cgroup lists without a name
_INHERITED = "hierarchical_memory_limit"
_UNLIMITED = 1 << 60  # cgroup v1 spells "no limit" as a number near 2**63


class Cgroups:
    """The groups of this process. The limits of the groups above them apply too."""

    def __init__(self, root: Path = ROOT) -> None:
        self._mount = root / "sys/fs/cgroup"
        self._paths: dict[str, PurePosixPath] = {}  # by controller
        for line in read_text(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in controllers.split(","):
                self._paths[controller] = PurePosixPath(path.lstrip("/"))

    def version(self) -> int | None:
        """Return the version that limits memory."""
        return 1 if "memory" in self._paths else 2 if _V2 in self._paths else None

    def cpu_quota(self) -> float | None:
        """Return the tightest quota, in cores."""
        pairs = [read_text(folder / "cpu.max").split() for folder in self.folders(_V2)]
        for folder in self.folders("cpu"):
            files = folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
            pairs.append([read_text(file).strip() for file in files])
        valid = [pair for pair in pairs if len(pair) == 2 and all(map(str.isdecimal, pair))]
        quotas = [int(quota) / int(period) for quota, period in valid if int(period)]
        return min(quotas, default=None)

    def most_processes(self) -> int | None:
        return min(self._numbers("pids", "pids.max") + self._numbers(_V2, "pids.max"), default=None)

    def kills_whole_group(self) -> bool:
        """Whether a kill for memory takes every process of the job."""
        return 1 in self._numbers(_V2, "memory.oom.group")

    def folders(self, controller: str) -> list[Path]:
        """Return the folder of its group and those above. A container's is often the top one."""
        path = self._paths.get(controller)
        parts = () if path is None else (path, *path.parents)
        return [self._mount / controller / part for part in parts]

    def _numbers(self, controller: str, name: str) -> list[int]:
        values = (read_number(folder / name) for folder in self.folders(controller))
        return [value for value in values if value is not None]


@dataclass(frozen=True)
class MemoryCgroup:
    """The file that counts this process's kills, and the files that hold its memory limits."""

    counter: Path
    limits: tuple[Path, ...] = ()

    @classmethod
    def find(cls, root: Path = ROOT) -> "MemoryCgroup":
        """Prefer this job's cgroup (v1, then v2) to the counter of the whole machine."""
        groups = Cgroups(root)
        for controller, counter, limit in (
            ("memory", "memory.oom_control", "memory.limit_in_bytes"),
            (_V2, "memory.events", "memory.max"),
        ):
            folders = groups.folders(controller)
            limits = tuple(folder / limit for folder in folders)
            for folder in folders:
                if _kills_in(folder / counter) is not None:
                    return cls(folder / counter, limits)
            if any(map(read_text, limits)):  # Linux before 4.13 has limits, but counts no kills
                return cls(root / "proc/vmstat", limits)
        return cls(root / "proc/vmstat")

    @property
    def counts_kills(self) -> bool:
        return _kills_in(self.counter) is not None

    def kills(self) -> int:
        return _kills_in(self.counter) or 0

    def limit(self) -> int | None:
        """Return the tightest limit in bytes, or None if only the machine's size applies."""
        return min(self._set_limits().values(), default=None)

    def headroom(self) -> int:
        """Return the bytes that the job can still take before it has to swap or is killed."""
        free = (each.free for each in self.rooms())
        return max(min([psutil.virtual_memory().available, *free]), 0)

    def rooms(self) -> list["CgroupRoom"]:
        """Return what is free under each limit. Page cache counts as free."""
        rooms = []
        limits = self._set_limits()
        for path in self.limits:
            high = read_number(path.with_name("memory.high"))
            if path not in limits and high is None:
                continue
            stat = _stat(path)
            names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            used = sum(stat.get(name, 0) for name in names)
            if high is not None:  # past it the kernel only slows the job down
                rooms.append(CgroupRoom(high, high - used, is_hard=False))
            if (limit := limits.get(path)) is not None:
                allowed, swapped = self._swap(path, limit, stat)
                rooms.append(CgroupRoom(limit, limit - used, is_hard=not allowed))
                if allowed:
                    rooms.append(CgroupRoom(limit + allowed, limit + allowed - used - swapped))
        return rooms

    def _swap(self, path: Path, limit: int, stat: dict[str, int]) -> tuple[int, int]:
        """Return how much the group may have in swap, and how much it has."""
        if "total_rss" in stat:  # v1 limits the sum, and never swaps a group without swappiness
            swapped, most = stat.get("total_swap", 0), stat.get("hierarchical_memsw_limit")
            may_swap = read_number(path.with_name("memory.swappiness")) != 0
            limits = [0] if not may_swap else [] if most is None else [most - limit]
        else:
            swapped = read_number(path.with_name("memory.swap.current")) or 0
            found = (read_number(each.with_name("memory.swap.max")) for each in self.limits)
            limits = [each for each in found if each is not None]
        if 0 in limits:
            return 0, swapped
        return max(min([*limits, swapped + _free_swap()]), 0), swapped

    def _set_limits(self) -> dict[Path, int]:
        found = {path: read_number(path) for path in self.limits}
        # In v1 a container sees its own group as the top one, and a limit above it only here.
        for path in self.limits[-1:]:
            if found[path] is not None and path.name == "memory.limit_in_bytes":
                found[path] = min(found[path] or 0, _stat(path).get(_INHERITED, _UNLIMITED))
        return {
            path: size for path, size in found.items() if size is not None and size < _UNLIMITED
        }


class CgroupRoom(NamedTuple):
    limit: int
    free: int
    is_hard: bool = True  # the kernel kills there


def _stat(beside: Path) -> dict[str, int]:
    pairs = (line.split() for line in read_text(beside.with_name("memory.stat")).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def _free_swap() -> int:
    found = re.search(r"^SwapFree:\s+(\d+)", read_text(ROOT / "proc/meminfo"), re.MULTILINE)
    return int(found[1]) << 10 if found else 0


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


def read_number(path: Path) -> int | None:
    text = read_text(path).strip()
    return int(text) if text.isdecimal() else None


def read_text(path: Path) -> str:
    """Return "" for a file that cannot be read. Which ones exist differs between systems."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _kills_in(path: Path) -> int | None:
    for line in read_text(path).splitlines():
        name, _, value = line.partition(" ")
        if name == "oom_kill" and value.strip().isdigit():
            return int(value)
    return None
