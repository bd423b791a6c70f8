"""How much memory the job may use on this node, and how much of that is left."""

import contextlib
import mmap
import operator
import os
import re
import sys
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import psutil

from sturdyloader.platform import procinfo, slurm
from sturdyloader.platform.cgroups import MemoryCgroup

_MACHINE, _CGROUP, _SLURM = "the machine", "its cgroup", "Slurm"  # origins of a limit


_STALE_SECONDS = 1.0
_LISTING_SHARE = 0.02  # of the time, for looking for new processes
_CLOSE_SHARE, _FAR_SHARE = 0.25, 0.002  # of the time for measuring, by the distance to the limit
_SLOWER = 3  # times that a measurement may take, as against the last
_LEAD = 20  # thousandths, for what the trainer may grow by until it is looked at again
_LEAST_DOUBT = 8 << 20


class Room(NamedTuple):
    limit: int
    free: int
    origin: str  # for messages


class Rooms(NamedTuple):
    soft: Room  # the tightest of all limits
    hard: Room | None  # the tightest at which the kernel kills, or that the user has given


class JobMemory:
    """Reads the room that is left under each limit. Page cache does not count as used.

    The kernel keeps the totals of cgroups and of the machine. For any other limit, a rank counts
    itself and what it has started against an even share, and all ranks against the whole.
    """

    def __init__(self, limit: int | None, cgroup: MemoryCgroup) -> None:
        """Without a `limit`, Slurm's applies, unless a cgroup says what the job really has."""
        self._cgroup, self._is_given = cgroup, limit is not None
        self._limit, self._origin = limit, "Policy.memory_limit"
        if limit is None and cgroup.limit() is None:
            self._limit, self._origin = slurm.memory_on_node(), _SLURM
        self._machine = Room(sys.maxsize, sys.maxsize, _MACHINE)
        self._tree = TreeMemory(_whole_tree, is_hard=self._is_given)
        self._node = TreeMemory(_all_ranks, is_hard=True)

    def rooms(
        self, pids: Collection[int], ranks: int, *, precisely: bool = False, filling: float = 0
    ) -> Rooms:
        """`pids` are descendants that may be too new to have been listed.

        `filling` is the bytes a second that workers are allocating.
        """
        with contextlib.suppress(OSError):  # no descriptor is free just now
            machine = psutil.virtual_memory()
            self._machine = Room(machine.total, machine.available, _MACHINE)
        soft, hard = [self._machine], list[Room]()
        for limit, free, is_hard in self._cgroup.rooms():
            (hard if is_hard else soft).append(Room(limit, free, _CGROUP))
        if self._limit is not None:
            share = self._limit // ranks
            origin = self._origin + f", split between {ranks} ranks" * (ranks > 1)
            used = self._tree.size(pids, share, filling, always=precisely)
            soft.append(Room(share, share - used, origin))
            if self._is_given:
                used = used if ranks == 1 else self._node.size(pids, self._limit, filling)
                hard.append(Room(self._limit, self._limit - used, self._origin))
        by_free = operator.attrgetter("free")
        return Rooms(min(hard + soft, key=by_free), min(hard, key=by_free, default=None))


def tightest_limit(machine: int, cgroup: int | None, granted: int | None) -> tuple[int, str]:
    """Return the node's limit and its origin, for a job that sets no `memory_limit` itself."""
    limits = (machine, _MACHINE), ((cgroup, _CGROUP) if cgroup else (granted, _SLURM))
    return min(((size, origin) for size, origin in limits if size), key=lambda each: each[0])


class _Reading(NamedTuple):
    size: int
    mapped: int  # of the size, shared memory
    faults: int
    own: int = 0  # of the size, what no other process had


class TreeMemory:
    """The memory of some processes, with the pages that they share counted once.

    Measuring that walks all their pages, which is too slow to catch a sample that fills memory. So
    the change in each process's resident size is added to the last measurement. Copying a shared
    page changes no such size, but is a page fault. The faults therefore say when it is worth
    measuring again, and a steady job is hardly measured at all.
    """

    def __init__(self, members: Callable[[], set[int]], *, is_hard: bool) -> None:
        self._members, self._is_hard = members, is_hard
        self._pids: set[int] = set()
        self._listing_due = 0.0
        self._then: dict[int, _Reading] = {}
        self._shared = self._total = 0  # as last measured
        self._measured_at = self._cost = 0.0
        self._copy_share = 0.0  # the share of page faults that were copies, as last measured

    def size(
        self, known: Collection[int], limit: int, filling: float, *, always: bool = False
    ) -> int:
        """`known` may be too new to have been listed. `always` measures far from `limit` too."""
        now = time.monotonic()
        if now > self._listing_due or not self._pids.issuperset(known):
            began, self._pids = time.thread_time(), self._members() | {*known}
            pause = (time.thread_time() - began) / _LISTING_SHARE
            self._listing_due = now + min(pause, _STALE_SECONDS)
        certain, possible, mapped = self._estimate()
        is_close = possible > limit / 2
        is_stale = now > self._measured_at + _STALE_SECONDS
        doubt = possible - certain + mapped + abs(certain - self._total) * is_stale
        least = max((limit - self._total) / 4 if is_close else 0, _LEAST_DOUBT)
        pause = self._cost / (_CLOSE_SHARE if is_close and not always else _FAR_SHARE)
        is_due = (is_close or always) and doubt > least and now > self._measured_at + pause
        is_due = is_due and has_time_to_measure(self._cost, limit - certain, filling)
        if is_due or self._could_mislead(mapped, limit - certain):
            is_whole = self._measure()
            self._measured_at, self._cost = now, time.monotonic() - now
            if is_whole and possible - certain > _LEAST_DOUBT:
                self._copy_share = min(max((self._total - certain) / (possible - certain), 0), 1)
            certain, possible, mapped = self._estimate()
        # What was mapped during the measurement is left for the next one.
        unproven = mapped if self._could_mislead(mapped, limit - certain) else 0
        return certain - unproven + int(self._copy_share * (possible - certain))

    def _could_mislead(self, mapped: int, free: int) -> bool:
        """Whether a worker might be killed for shared memory that is counted twice."""
        return self._is_hard and mapped > max(abs(free) / 4, _LEAST_DOUBT)

    def _estimate(self) -> tuple[int, int, int]:
        """Return the size, what it may be if each page fault has copied a shared page, and the
        part of the size that is newly mapped shared memory, which another process may have had.
        """
        readings = {pid: each for pid in self._pids if (each := _read(pid)).size}
        certain, doubt, mapped = self._shared, 0, 0
        for pid, now in readings.items():
            if pid not in self._then:  # a new fork, which begins by sharing its ancestors' pages
                ancestors = {os.getpid(), procinfo.parent(pid)} - {pid}
                inherited = max((r.size for p, r in readings.items() if p in ancestors), default=0)
                self._then[pid] = _Reading(min(inherited, now.size), 0, 0)
            then = self._then[pid]
            own = min(max(then.own + now.size - then.size, 0), now.size)
            faulted = (now.faults - then.faults) * mmap.PAGESIZE - max(now.size - then.size, 0)
            certain, doubt = certain + own, doubt + min(max(faulted, 0), now.size - own)
            mapped += max(now.mapped - then.mapped, 0)
        self._then = {pid: then for pid, then in self._then.items() if pid in self._pids}
        return certain, certain + doubt, mapped

    def _measure(self) -> bool:
        """Return False if a process started or ended meanwhile, as the parts then do not add up."""
        self._pids, readings, shared, total = self._members(), {}, 0, 0
        for pid in self._pids:
            before, (part, own, allocated) = _read(pid), procinfo.proportional_memory(pid)
            # The size has to be from the same look, as whole samples come and go during one.
            readings[pid] = before._replace(size=allocated + before.mapped, own=own)
            shared, total = shared + part - own, total + part
        if is_whole := self._pids == self._members():
            self._then, self._shared, self._total = readings, shared, total
        return is_whole


def has_time_to_measure(last_cost: float, free: int, filling: float) -> bool:
    """No worker is stopped during a measurement, so the free memory has to last through it."""
    return _SLOWER * last_cost * filling <= max(free, 0)


def _whole_tree() -> set[int]:
    return {os.getpid(), *procinfo.descendants(os.getpid())}


def _all_ranks() -> set[int]:
    """Ranks have one parent and one command, but for its numbers. Any that is missed is safe."""

    def command(pid: int) -> str:
        return re.sub(r"\d+", "", procinfo.read_proc(f"{pid}/cmdline"))

    own, found = command(os.getpid()), _whole_tree()
    for pid in procinfo.children(os.getppid()) if own else ():
        if command(pid) == own:
            found |= {pid, *procinfo.descendants(pid)}
    return found


def _read(pid: int) -> _Reading:
    return _Reading(*procinfo.unevictable_memory(pid), procinfo.page_faults(pid))


def outrank_trainer(pids: Collection[int], limit: int | None) -> None:
    """In the trainer: have the kernel kill these for memory before it, but only just.

    The kernel chooses by size, plus an adjustment in thousandths of the memory that has run out.
    """
    if not (own := procinfo.read_proc("self/oom_score_adj").strip()):
        return
    trainer = procinfo.resident_memory(os.getpid())
    with contextlib.suppress(OSError):
        total = min(limit or sys.maxsize, psutil.virtual_memory().total)
        for pid in pids:
            gap = max(trainer - procinfo.resident_memory(pid), 0)
            adjustment = min(int(own) + 1000 * gap // total + _LEAD, 1000)
            with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", 0) as file:
                file.write(b"%d" % adjustment)
