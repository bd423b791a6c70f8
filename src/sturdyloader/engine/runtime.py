"""What belongs to one loader and outlasts its sets of workers: totals, events and a warm ring."""

import _thread
import contextlib
import errno
import itertools
import os
import shlex
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, TypeVar

from sturdyloader import policy as policies
from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.budget import SkipBudget
from sturdyloader.bad_samples.checking import Check
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.loop import GRACE, SHORT_GRACE, Loop
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.errors import LoaderError
from sturdyloader.events import bus, summary
from sturdyloader.events.bus import EventBus
from sturdyloader.events.log_lines import TextLog
from sturdyloader.events.records import Record
from sturdyloader.events.run_log import RunLog
from sturdyloader.events.totals import Totals
from sturdyloader.events.types import StatsDue
from sturdyloader.launch.spawners import LauncherSpawner
from sturdyloader.launch.start_method import StartHistory, StartMethodChooser
from sturdyloader.objects import members
from sturdyloader.platform import error_number, exiting, explain_shortage
from sturdyloader.platform.handles import on_fork
from sturdyloader.platform.procinfo import resident_memory
from sturdyloader.policy import Policy, spelt
from sturdyloader.protocol.samples import names_of_batch
from sturdyloader.protocol.tasks import JobSpec
from sturdyloader.stats import Stats, WorkerStats
from sturdyloader.transport.ring import Ring

_MOST_IDLE = 4  # loaders that stay warm while unused; a program may have hundreds


_Self = TypeVar("_Self", bound="Supervised")


@dataclass(eq=False)
class _Idle:
    ring: Ring
    launcher: LauncherSpawner | None

    def close(self) -> None:
        self.ring.close()
        if self.launcher is not None:
            self.launcher.close()


# Finalizers and several threads use these, so every change is one atomic dictionary operation.
_runtimes: dict[int, "Runtime"] = {}  # by the id of the loader
_idle: dict["Runtime", _Idle] = {}  # oldest first
_numbers = itertools.count(1)
_exit_hooks: set[int] = set()


def runtime_of(loader: object) -> "Runtime":
    """Kept outside the loader, which thus pickles, copies and prints as it always did."""
    runtime = _runtimes.get(id(loader))
    if runtime is None:
        runtime = _runtimes[id(loader)] = Runtime(f"{type(loader).__name__} {next(_numbers)}")
        if not hasattr(type(loader), "stats"):  # a stock class, under `install()`
            runtime.log.where_to_look = where_to_look_without_stats()
        weakref.finalize(loader, _forget, id(loader)).atexit = False
    return runtime


def stats_of(loader: object) -> Stats:
    """Return the `Stats` of a supervised loader, of its iterator, or of Accelerate's wrapper."""
    own = members.attributes(loader) or {}
    if "base_dataloader" in own:
        return stats_of(own["base_dataloader"])
    runtime = _runtimes.get(id(loader)) or getattr(loader, "_runtime", None)
    if isinstance(runtime, Runtime):
        return runtime.stats()
    if isinstance(loader, Supervised):
        return loader.stats()
    raise LoaderError(
        f"this {type(loader).__name__} has not been supervised. stats_of takes a loader or its "
        "iterator. A stock one needs `sturdyloader run` or install(), and must have been iterated."
    )


def where_to_look_without_stats() -> str:
    return f"With {spelt('log_dir', 'logs')}, `sturdyloader report logs` would list them all."


def _forget(loader_id: int) -> None:
    # A finalizer may run inside any lock. A bare thread can be started without taking one.
    if (runtime := _runtimes.pop(loader_id, None)) is not None:
        runtime.stays_warm = False
        if runtime in _idle:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(runtime.release, ())


def _release_all() -> None:
    for runtime in list(_runtimes.values()):
        runtime.release()
    bus.flush_at_exit()  # a child of multiprocessing runs no atexit hook


def _disown_all() -> None:
    _inherited.append((dict(_runtimes), dict(_idle)))
    _runtimes.clear()
    _idle.clear()


_inherited: list[object] = []  # a forked child must not finalise what belongs to its parent
on_fork(after_in_child=_disown_all)


class Runtime:
    def __init__(self, name: str) -> None:
        runtime = weakref.proxy(self)
        self.name = name
        self.is_constructed = self.has_chosen_depth = False  # as far as its constructor was seen
        self.extra_tasks = 0  # that prefetching has found to help
        self.remark = ""  # for the report
        self.epoch: Callable[[], int | None] = lambda: None  # the trainer's own count
        self.default_log_dir: str | None = None
        self.run_log: RunLog | None = None
        self.log = TextLog()
        self.events = EventBus(self.log)
        self.totals = totals = Totals(self.events, lambda: StatsDue(runtime.name, runtime.stats()))
        self.skips = SkipBudget(self.events, lambda: totals.batches)
        self._history = StartHistory()
        self._loops: set[Loop] = set()
        self._ended_loops: deque[weakref.ref[Loop]] = deque(maxlen=4)  # may still be exiting
        self.stays_warm = True

    def start_workers(
        self, job: object, spec: JobSpec, policy: Policy, context: BaseContext | None = None
    ) -> WorkerGroup:
        for loop in list(self._loops):
            if loop.mailbox.stop_by is not None:
                # Wait, in order to reuse its ring and not to run two sets of workers at once.
                loop.join(launcher_too=False)
        if os.getpid() not in _exit_hooks:
            _exit_hooks.add(os.getpid())
            exiting.call_at_exit(_release_all)
        self.stays_warm = True
        self.begin_epoch(policy, spec.workers)
        try:
            return self._start(job, spec, policy, context)
        except OSError as error:
            raise _cannot_start(error_number(error)) from error
        except RuntimeError as error:
            if "can't start new thread" not in str(error):
                raise
            raise _cannot_start(errno.EAGAIN) from error
        finally:
            bus.flush()

    def begin_epoch(self, policy: Policy, workers: int = 0) -> None:
        self.totals.pace.resume()
        self.totals.pace.workers = workers
        summary.include(self.name, self.totals.pace)
        folder = policy.log_dir or self.default_log_dir
        folder = None if folder in (None, "off") else str(folder)
        if folder != (self.run_log and self.run_log.folder):
            stats, extras = weakref.WeakMethod(self.stats), weakref.WeakMethod(self._extras)
            getters = (lambda: (get := stats()) and get()), (lambda: (get := extras()) and get())
            self.run_log = RunLog(folder, policy, self.name, *getters) if folder else None
            self.events.sinks = [self.log, *filter(None, [self.run_log])]
        if folder:
            self.log.where_to_look = f"`sturdyloader report {shlex.quote(folder)}` lists them all."

    def _extras(self) -> Record:
        batches = map(names_of_batch, self.totals.last_batches.copy())
        return {"epoch": self.epoch(), "remark": self.remark, "last_batches": batches}

    def _start(
        self, job: object, spec: JobSpec, policy: Policy, context: BaseContext | None
    ) -> WorkerGroup:
        idle = _idle.pop(self, None) or _Idle(Ring(spec.in_flight), None)
        try:
            idle.ring.configure(spec.in_flight, policy.ring_memory)
            chooser = StartMethodChooser(
                job,
                policy,
                context,
                history=self._history,
                events=self.events,
                kept=idle.launcher,
                one_thread=spec.workload.one_thread,
            )
            log_file = self.run_log.path if self.run_log else None
            dispatcher = Dispatcher(
                spec, policy, self.totals, self.skips, idle.ring, chooser, log_file
            )
            loop = Loop(dispatcher, self._on_end)
        except BaseException:
            idle.close()
            raise
        group = WorkerGroup(job, loop)
        self._loops.add(loop)
        loop.start()
        chooser.remember_job()  # this takes time, so it runs while the workers start
        return group

    def close(self, grace: float = GRACE) -> None:
        """End every set of workers, and give back all memory that no kept batch needs."""
        loops = list(self._loops)
        for loop in loops:
            loop.ask_to_stop(grace)
        self.release()
        for loop in (*loops, *filter(None, (each() for each in self._ended_loops.copy()))):
            loop.join()

    def release(self) -> None:
        self.stays_warm = False
        if (idle := _idle.pop(self, None)) is not None:
            idle.close()

    def stats(self) -> Stats:
        idle, totals = _idle.get(self), self.totals
        groups = [loop.dispatcher for loop in list(self._loops)]
        rings = {group.ring for group in groups} | ({idle.ring} if idle else set())
        pids = [each for group in groups for each in group.workers.pids.items()]
        fills = [min(1.0, len(group.mailbox.results) / group.spec.in_flight) for group in groups]
        skipped = tuple(self.skips.samples.copy().values())
        pace, restarts = totals.pace, totals.restarts.copy()
        recent = pace.recent
        return Stats(
            verdict=(verdict := recent.verdict(pace.workers)),
            remedy=recent.remedy(verdict, pace.workers, pace.setting),
            waits=pace.waits,
            transforms=pace.transforms,
            wait_share=recent.wait_share,
            batches_per_second=recent.per_second(recent.batches),
            ring_fill=max(fills, default=0.0),
            slowest_samples=tuple(pace.slowest),
            batches=totals.batches,
            restarts=restarts.total(),
            skipped=len(skipped),
            wait_time=pace.waited,
            ring_memory=sum(ring.memory for ring in rings),
            ring_slots=sum(len(ring.slots) for ring in rings),
            workers=tuple(
                WorkerStats(
                    seat,
                    pid,
                    resident_memory(pid),
                    recent.per_second(recent.cpu.get(seat, 0)),
                    restarts[seat],
                )
                for seat, pid in pids
            ),
            faults=tuple(totals.faults.copy()),
            skipped_samples=skipped,
            inexact=totals.inexact,
            inexact_recoveries=tuple(totals.inexact_recoveries.copy()),
        )

    def _on_end(self, loop: Loop, launcher: LauncherSpawner | None) -> None:
        idle = _Idle(loop.dispatcher.ring, launcher)
        if _idle.setdefault(self, idle) is not idle:
            idle.close()
        if not self.stays_warm or loop.mailbox.exiting:  # last, in case close() is running
            self.release()
        for runtime in list(_idle)[:-_MOST_IDLE]:
            if (evicted := _idle.pop(runtime, None)) is not None:
                evicted.close()
        self._ended_loops.append(weakref.ref(loop))
        self._loops.discard(loop)


def _cannot_start(code: int | None) -> LoaderError:
    return LoaderError(f"the workers cannot be started. {explain_shortage(code)}")


class Supervised:
    """What every sturdyloader class adds to the stock class that it extends."""

    policy: Policy | None = None
    checks: Sequence[Check] = ()

    def stats(self) -> Stats:
        """Return the totals so far, and the workers and ring as they are now."""
        return runtime_of(self).stats()

    def close(self) -> None:
        """End the workers and free the ring. Kept batches stay valid, and iterating starts anew."""
        self._close(GRACE)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        self._close(GRACE if error is None else SHORT_GRACE)

    def _close(self, grace: float) -> None:
        runtime_of(self).close(grace)


def settings_of(loader: Any) -> tuple[Policy, Sequence[Check]]:
    """Return its policy and checks as they are now, since users may assign to them."""
    return policies.resolve(loader.policy), checking.resolve(loader.checks)
