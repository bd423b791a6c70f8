"""The worker processes: starting, killing and reaping them. What follows is the dispatcher's."""

import itertools
import math
import multiprocessing
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from sturdyloader.engine import failures
from sturdyloader.engine.failures import Death, tidy_stack
from sturdyloader.engine.hangs import Alarm, HangDetector
from sturdyloader.engine.supervisor import Seat
from sturdyloader.events.types import WorkerDied
from sturdyloader.launch.launcher_messages import Exited, LauncherLost, LetGo, Refused
from sturdyloader.launch.spawners import Spawner
from sturdyloader.memory.sizes import Growth, Sizes
from sturdyloader.platform import Channel, StackLog, lifetime, signals, wait
from sturdyloader.platform.cgroups import MemoryCgroup, OomWatch
from sturdyloader.platform.job_memory import Room, outrank_trainer
from sturdyloader.platform.ranks import ProcessRef, this_process
from sturdyloader.policy import Policy
from sturdyloader.protocol.messages import Ending, RetireRequest, TaskMessage, WorkerConfig
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.protocol.status_page import Phase, Status, StatusPage
from sturdyloader.protocol.tasks import JobSpec, NewPass, Task
from sturdyloader.transport.ring import Ring, Slot

EXIT_SECONDS = 1.0  # for a worker that has closed its channel to end
RETIRE_SECONDS = 5.0  # for one that has asked to be replaced, whose own threads may never end
KILL_SECONDS = 5.0  # for SIGKILL to work; longer means that the worker is stuck in the kernel
HANDLER_SECONDS = 30.0  # for a pool's worker that handles SIGTERM to end
_REAP_SECONDS = 0.5
_PARTS_SECONDS = 0.01

_keys = itertools.count()


@dataclass(eq=False)
class WorkerHandle:
    """The trainer's end of one worker process."""

    key: int
    seat: Seat
    process: ProcessRef
    spec: JobSpec
    channel: Channel
    page: StatusPage
    stacks: StackLog
    hangs: HangDetector
    memory: int = 0  # as last seen
    growth: Growth | None = None
    lent: deque[Slot | None] = field(default_factory=deque)  # for each running task
    known_slots: set[int] = field(default_factory=set)
    retirement: RetireRequest | None = None  # if it has asked to be replaced
    hang: tuple[str, Status] | None = None  # the cause and its status, if we are ending it for one
    has_used_up_replay: bool = False  # that is the hang
    has_hung_in_openmp: bool = False
    sizes: Sizes = field(default_factory=Sizes)
    retires_for: Room | None = None  # set if we have asked it to retire for lack of memory
    is_blameless: bool = False  # its task is not why we are ending it
    lacked: Room | None = None  # if we are ending it for memory
    recall_at: float = math.inf  # when the parts that it has not begun are taken back
    kill_at: float | None = None  # when it is killed, unless it has ended
    abandon_at: float | None = None  # when we stop waiting for that kill to work

    def send(self, task: Task, slot: Slot | None, ring: Ring) -> None:
        dropped = [number for number in self.known_slots if number not in ring.slots]
        loan = (slot.number, slot.size, slot.allowance) if slot else None
        options = task.probe, task.has_own_draws, task.excluded, len(task.handles)
        message = TaskMessage(task.request, task.wanted, loan, dropped, *options, task.parts)
        if task.parts is not None:
            self.page.offer_parts(task.parts.start)
            self.recall_at = time.monotonic() + _PARTS_SECONDS
        if slot is None or slot.number in self.known_slots:
            self.channel.send(tuple(message), task.handles)
        else:
            self.channel.send(tuple(message), [*task.handles, slot.segment.handle])
            self.known_slots.add(slot.number)
        self.known_slots.difference_update(dropped)
        self.lent.append(slot)

    def sample(self, position: int | None, suspects: Sequence[int] = ()) -> SampleRef:
        """Name that position in its oldest task."""
        task = self.seat.running[0]
        if task.name is not None:
            return task.name(position if task.parts is None else task.parts.start)
        if isinstance(request := pickle.loads(task.request), NewPass):
            return SampleRef("the start of its stream")
        item = "" if position is None else f"item {position} of "
        in_stream = SampleRef(f"{item}batch {self.seat.step} of its stream")
        return self.spec.recovery.name(request, position, suspects) or in_stream

    def current_sample(self, status: Status) -> SampleRef | None:
        task, position = self.seat.current(status)
        return self.sample(position, self.page.suspects()) if task else None


class WorkerManager:
    """It needs the dispatcher's lock. Any thread may read `channels` and `pids`, which are never
    changed but only replaced."""

    def __init__(
        self, make_spawner: Callable[[], Spawner], spec: JobSpec, policy: Policy, ring: Ring
    ) -> None:
        # Taken before the launcher's, so that workers have stock's numbers. Programs choose their
        # GPU by those.
        self._identities = [
            cast(Any, multiprocessing.Process())._identity for _ in range(spec.workers)
        ]
        self.spawner = make_spawner()
        self._spec = spec
        self._policy = policy
        self._ring = ring
        self._trainer = this_process()
        self._trial: WorkerHandle | None = None
        self.spawner_is_ready = self._holds_files = self.avoids_openmp = False
        self.oom = OomWatch(MemoryCgroup.find())
        self.running: dict[int, WorkerHandle] = {}  # by seat
        self._take_snapshot()

    @property
    def launcher(self) -> ProcessRef:
        pid = self.spawner.launcher_pid
        return self._trainer._replace(name="the launcher of the workers", pid=pid)

    @property
    def awaits_pids(self) -> bool:
        return len(self.pids) < len(self.running)

    def name_of(self, seat: int) -> str:
        """Return nothing unless the job has a name for its workers."""
        return self._spec.name and f"{self._spec.name}-{':'.join(map(str, self._identities[seat]))}"

    def find(self, key: int) -> WorkerHandle | None:
        return next((worker for worker in self.running.values() if worker.key == key), None)

    def start(self, seat: Seat, *, may_dump_core: bool) -> None:
        self.running[seat.index] = self._start(seat, may_dump_core=may_dump_core)
        self._take_snapshot()

    def start_trial(self, task: Task) -> WorkerHandle:
        """Start a process beside the workers. As after a crash, it reads no shared pipe."""
        seat = Seat(len(self._identities), generation=1, ending=Ending.DIED_BUSY)
        self._trial = trial = self._start(seat, may_dump_core=False)
        trial.send(task, None, self._ring)
        return trial

    def end_trial(self, trial: WorkerHandle) -> None:
        trial.channel.close()
        trial.stacks.close()
        self.spawner.kill_tree(trial.key)
        self._trial = None

    def _start(self, seat: Seat, *, may_dump_core: bool) -> WorkerHandle:
        key, stacks, (page, handles) = next(_keys), StackLog(), StatusPage.create()
        spec, policy, name = self._spec, self._policy, f"sturdyloader-worker-{seat.index}"
        line = self.spawner.start(key, name, ends_helpers=spec.workload.is_pool)
        config = WorkerConfig(
            worker=seat.index,
            workers=len(self._identities),
            recovery=type(spec.recovery),
            runs_calls=spec.workload.memory_is_per_task,
            position=seat.position(),
            attempt=seat.attempt,
            policy=policy,
            page_handles=len(handles),
            earlier_ending=seat.ending,
            may_dump_core=may_dump_core,
            identity=self._identities[seat.index % len(self._identities)],
            name=self.name_of(seat.index),
            avoids_openmp=self.avoids_openmp,
        )
        line.send(config, [*handles, *stacks.handles])
        process = self._trainer._replace(name=seat.index, pid=None)
        hangs = HangDetector(
            policy,
            may_wait_for_input=spec.recovery.may_wait_for_input,
            follows_a_crash=seat.ending is Ending.DIED_BUSY,
            may_be_long=spec.workload.may_be_long,
            replayed_for=seat.attempt.seconds,
        )
        return WorkerHandle(key, seat, process, spec, line, page, stacks, hangs)

    def set_pid(self, worker: WorkerHandle, pid: int) -> None:
        worker.process = worker.process._replace(pid=pid)
        if worker.seat.generation:  # the monitor's first check finds the first workers
            outrank_trainer([pid], self.oom.cgroup.limit())
        self._take_snapshot()

    def forbid_core_files(self) -> None:
        for pid in self.pids.values():
            lifetime.forbid_core_file(pid)

    def mark_hung(self, worker: WorkerHandle, alarm: Alarm, status: Status) -> None:
        worker.hang = alarm.cause(self._policy), status
        worker.has_used_up_replay = alarm is Alarm.REPLAY_OVERDUE

    def kill(self, worker: WorkerHandle, *, for_a_rerun: bool = False) -> None:
        """With `for_a_rerun`, also kill what its task has started, as that will start it again."""
        if worker.abandon_at is None:
            worker.abandon_at = time.monotonic() + KILL_SECONDS
            if for_a_rerun:
                self.spawner.kill_tree(worker.key)
            else:
                self.spawner.signal(worker.key, signals.KILL)

    def retire(self, seat: int, room: Room | None) -> None:
        """Have it end after its present task, rather than after all that it has been sent."""
        worker = self.running[seat]
        worker.retires_for = room
        worker.page.ask_to_retire()
        worker.channel.send(None)  # wakes it if it is idle

    def kill_for_memory(self, seat: int, room: Room) -> None:
        worker = self.running[seat]
        worker.lacked = room
        self.kill(worker, for_a_rerun=True)

    def enforce_deadlines(self) -> WorkerHandle | None:
        """Kill workers that are done and have not ended. Return one that SIGKILL has not ended."""
        now = time.monotonic()
        for worker in [each for each in self.running.values() if each.process.pid]:
            if worker.abandon_at is not None and now > worker.abandon_at:
                return worker
            # As the standard pool's, such a worker may finish its threads and finalizers.
            is_patient = (
                self._spec.workload.is_pool and worker.retirement and not worker.retires_for
            )
            if (worker.channel.ended or worker.retirement is not None) and not is_patient:
                patience = EXIT_SECONDS if worker.retirement is None else RETIRE_SECONDS
                worker.kill_at = worker.kill_at or now + patience
                if now > worker.kill_at:
                    self.kill(worker)
        return None

    def handle_exit(self, worker: WorkerHandle, code: int | None, *, is_dead: bool) -> Death:
        """Remove a worker that has crashed or hung, and gather what is known about that."""
        status, stack, hang = worker.page.read(), tidy_stack(worker.stacks.read()), worker.hang
        if hang and status.beat != hang[1].beat:  # it woke up just then, so no task is to blame
            status = status._replace(phase=min(status.phase, Phase.IDLE))
        elif not hang and self._fetches_in_threads(worker):
            status = status._replace(position=None)  # any of its threads may have crashed
        self.remove(worker, is_dead=is_dead)
        sample = worker.current_sample(status)
        if worker.lacked is not None and not hang and code in (None, signals.KILLED):
            for_memory = failures.prevention_advice(
                worker.lacked, worker.memory, self._spec.workload
            )
        else:
            for_memory = "" if hang else self.explain_memory_kill(code, worker.memory)
        known = {
            "starting": status.phase <= Phase.START,
            "kills_are_counted": self.oom.cgroup.counts_kills,
        }
        hint = "" if hang else signals.explain_ending(code, **known)
        cause = hang[0] if hang else failures.exit_text(code) + (for_memory and ", out of memory")
        event = WorkerDied(
            cause=cause,
            activity=failures.activity(status.phase, sample, self._spec.workload),
            stack=stack,
            explanation=for_memory or hint,
            hung=bool(hang),
            out_of_memory=bool(for_memory),
            process=worker.process,
        )
        return Death(event, code, status, sample)

    def _fetches_in_threads(self, worker: WorkerHandle) -> bool:
        tasks = worker.seat.running
        return self._policy.fetch_threads > 1 and bool(tasks) and tasks[0].samples > 1

    def explain_memory_kill(self, code: int | None, size: int) -> str:
        """Return nothing unless the kernel has just counted a kill for memory."""
        is_counted = code == -signals.KILL and self.oom.claim_kill()
        if not is_counted:
            return ""
        return failures.memory_advice(self.oom.cgroup.limit(), size, self._spec.workload)

    def remove(self, worker: WorkerHandle, *, is_dead: bool) -> None:
        for slot in filter(None, worker.lent):  # a live worker might still write to its slots
            (self._ring.reclaim if is_dead else self._ring.drop)(slot)
        del self.running[worker.seat.index]
        self._take_snapshot()
        worker.channel.close()
        worker.stacks.close()

    def close(self, grace: float) -> None:
        """End the spawner, and every process with it."""
        self.spawner.close(grace)
        self.spawner_is_ready = False
        self._remove_all()

    def run_sigterm_handlers(self) -> None:
        """End the workers that have none at once, and give the others time for theirs."""
        if not any(worker.page.handles_sigterm for worker in self.running.values()):
            return
        for worker in self.running.values():
            if worker.page.handles_sigterm:
                self.spawner.signal(worker.key, signals.TERMINATE)
                worker.channel.hang_up()
            else:
                self.kill(worker)
        deadline = time.monotonic() + HANDLER_SECONDS
        while self.running and time.monotonic() < deadline:
            self._reap(0.002)

    def stop_all(
        self, deadline: Callable[[], float], cleaning_deadline: Callable[[], float]
    ) -> None:
        """Workers may finish their sample, and then clean up, until deadlines that may move."""
        for worker in self.running.values():
            worker.page.ask_to_stop()
            worker.channel.hang_up()
            if worker.page.read().phase is Phase.BOOT:
                self.kill(worker)
        if self._trial is not None:
            self.end_trial(self._trial)
        self._holds_files = self.spawner.let_go()
        while self.running and (left := deadline() - time.monotonic()) > 0:
            self._reap(min(left, 0.002))  # in short steps, to read the pages and the deadline
        for worker in self.running.values():
            if worker.page.read().phase is not Phase.IDLE and not worker.page.is_cleaning_up:
                self.kill(worker)
        while time.monotonic() < cleaning_deadline() and any(
            worker.abandon_at is None for worker in self.running.values()
        ):
            self._reap(0.002)
        for worker in self.running.values():
            self.kill(worker)
        until = time.monotonic() + _REAP_SECONDS
        while (self.running or self._holds_files) and (left := until - time.monotonic()) > 0:
            self._reap(left)

    def _reap(self, seconds: float) -> None:
        control = self.spawner.control
        wait([control] if control else [], None, min(seconds, 1 if control else 0.002))
        for message in self.spawner.messages():
            if isinstance(message, LauncherLost):
                self._remove_all()
                self._holds_files = False
            elif isinstance(message, LetGo):
                self._holds_files = False
            elif isinstance(message, Exited | Refused) and (worker := self.find(message.key)):
                self.remove(worker, is_dead=True)
        for worker in [each for each in self.running.values() if each.page.has_exited]:
            self.remove(worker, is_dead=True)

    def _remove_all(self) -> None:
        for worker in list(self.running.values()):
            self.remove(worker, is_dead=False)

    def _take_snapshot(self) -> None:
        workers = sorted(self.running.items())
        self.channels = {worker.channel: worker for _, worker in workers}
        self.pids = {seat: pid for seat, worker in workers if (pid := worker.process.pid)}
