"""What belongs to one loader and outlasts its sets of workers: totals, and a warm ring."""

import _thread
import contextlib
import errno
import itertools
import os
import weakref
from collections import deque
from dataclasses import dataclass
from multiprocessing.context import BaseContext

from sturdyloader.errors import LoaderError
from sturdyloader.platform import procinfo
from sturdyloader.platform.handles import on_fork
from sturdyloader.platform.memory import error_number, explain_shortage
from sturdyloader.policy import Policy
from sturdyloader.pool.loop import PATIENT, Loop
from sturdyloader.pool.metrics import Ledger
from sturdyloader.pool.pool import Pool
from sturdyloader.pool.start_method import Lessons, Starter
from sturdyloader.processes import children
from sturdyloader.processes.spawners import LauncherCrew
from sturdyloader.stats import Stats, WorkerStats
from sturdyloader.transport.ring import Ring
from sturdyloader.worker.job import Job, Traits

_MOST_IDLE = 4  # loaders that stay warm while unused; a program may have hundreds


@dataclass(eq=False)
class _Idle:
    ring: Ring
    launcher: LauncherCrew | None

    def close(self) -> None:
        self.ring.close()
        if self.launcher is not None:
            self.launcher.close()


# Finalizers and several threads use these, so every change is one atomic dictionary operation.
_engines: dict[int, "Engine"] = {}  # by the id of the loader
_idle: dict["Engine", _Idle] = {}  # oldest first
_numbers = itertools.count(1)
_exit_hooks: set[int] = set()


def engine_of(loader: object) -> "Engine":
    """Kept outside the loader, which thus pickles, copies and prints as it always did."""
    engine = _engines.get(id(loader))
    if engine is None:
        engine = _engines[id(loader)] = Engine(f"{type(loader).__name__} {next(_numbers)}")
        weakref.finalize(loader, _forget, id(loader)).atexit = False
    return engine


def _forget(loader_id: int) -> None:
    # A finalizer may run inside any lock. A bare thread can be started without taking one.
    if (engine := _engines.pop(loader_id, None)) is not None:
        engine.stays_warm = False
        if engine in _idle:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(engine.cool_down, ())


def _cool_down_all() -> None:
    for engine in list(_engines.values()):
        engine.cool_down()


def _disown_all() -> None:
    _inherited.append((dict(_engines), dict(_idle)))
    _engines.clear()
    _idle.clear()


_inherited: list[object] = []  # a forked child must not finalise what belongs to its parent
on_fork(after_in_child=_disown_all)


class Engine:
    def __init__(self, name: str) -> None:
        engine = weakref.proxy(self)
        self.ledger = Ledger(lambda: f"{name}: {engine.stats()}")
        self._lessons = Lessons()
        self._loops: set[Loop] = set()
        self._leaving: deque[weakref.ref[Loop]] = deque(maxlen=4)  # their launchers may still run
        self.stays_warm = True

    def open_pool(
        self, job: Job, traits: Traits, policy: Policy, context: BaseContext | None = None
    ) -> Pool:
        for loop in list(self._loops):
            if loop.mailbox.stop_by is not None:
                # For its ring, and so as not to run two sets of workers.
                loop.join(launcher_too=False)
        if os.getpid() not in _exit_hooks:
            _exit_hooks.add(os.getpid())
            children.call_at_exit(_cool_down_all)
        self.stays_warm = True
        self.ledger.pace.resume()
        try:
            return self._start(job, traits, policy, Starter(job, policy, context, self._lessons))
        except OSError as error:
            raise _cannot_start(error_number(error)) from error
        except RuntimeError as error:
            if "can't start new thread" not in str(error):
                raise
            raise _cannot_start(errno.EAGAIN) from error

    def _start(self, job: Job, traits: Traits, policy: Policy, starter: Starter) -> Pool:
        idle = _idle.pop(self, None) or _Idle(Ring(traits.in_flight), None)
        try:
            idle.ring.configure(traits.in_flight, policy.ring_memory)
            loop = Loop(traits, policy, self.ledger, starter, idle.ring, idle.launcher, self._ended)
        except BaseException:
            idle.close()
            raise
        pool = Pool(job, loop, policy, self.ledger)
        self._loops.add(loop)
        loop.start()
        return pool

    def close(self, grace: float = PATIENT) -> None:
        """End every set of workers, and give back all memory that no kept batch needs."""
        loops = list(self._loops)
        for loop in loops:
            loop.ask_to_stop(grace)
        self.cool_down()
        for loop in (*loops, *filter(None, (each() for each in self._leaving.copy()))):
            loop.join()

    def cool_down(self) -> None:
        self.stays_warm = False
        if (idle := _idle.pop(self, None)) is not None:
            idle.close()

    def stats(self) -> Stats:
        loops, idle, ledger = list(self._loops), _idle.get(self), self.ledger
        rings = {loop.ring for loop in loops} | ({idle.ring} if idle else set())
        links = [link for loop in loops for _, link in sorted(loop.staff.links.copy().items())]
        skipped = tuple(ledger.skips.samples.copy().values())
        pace = ledger.pace
        return Stats(
            verdict=pace.verdict,
            wait_share=pace.wait_share,
            batches_per_second=pace.batches_per_second,
            ring_fill=max((loop.fill for loop in loops), default=0.0),
            slowest_samples=tuple(pace.slowest),
            batches=ledger.batches,
            restarts=ledger.restarts,
            skipped=len(skipped),
            wait_time=ledger.wait_time,
            ring_memory=sum(ring.memory for ring in rings),
            ring_slots=sum(len(ring.slots) for ring in rings),
            workers=tuple(
                WorkerStats(
                    link.seat.index,
                    link.pid,
                    procinfo.resident_memory(link.pid),
                    pace.cpu_share(link.seat.index),
                    ledger.restarts_by_worker[link.seat.index],
                )
                for link in links
                if link.pid is not None
            ),
            faults=tuple(ledger.faults.copy()),
            skipped_samples=skipped,
        )

    def _ended(self, loop: Loop, launcher: LauncherCrew | None) -> None:
        idle = _Idle(loop.ring, launcher)
        if _idle.setdefault(self, idle) is not idle:
            idle.close()
        if not self.stays_warm or loop.mailbox.exiting:  # checked last, against a racing close()
            self.cool_down()
        for engine in list(_idle)[:-_MOST_IDLE]:
            if (evicted := _idle.pop(engine, None)) is not None:
                evicted.close()
        self._leaving.append(weakref.ref(loop))
        self._loops.discard(loop)


def _cannot_start(code: int | None) -> LoaderError:
    return LoaderError(f"the workers cannot be started. {explain_shortage(code)}")
