"""The workers' comings and goings: start them, hear of their deaths, act on the verdicts."""

import errno
import itertools
import time

from sturdyloader.contract.messages import (
    ReplayFailed,
    ResultMessage,
    RetireRequest,
    WorkerConfig,
    WorkerWarning,
)
from sturdyloader.errors import LoaderError, WorkerCrashed, WorkerHung
from sturdyloader.platform import channel, signals
from sturdyloader.platform.memory import error_number, explain_shortage
from sturdyloader.platform.oom import MemoryCgroup, OomWatch
from sturdyloader.platform.stacks import StackLog
from sturdyloader.policy import Policy
from sturdyloader.pool import failures
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.failures import Death, MemoryKill
from sturdyloader.pool.hangs import HangDetector
from sturdyloader.pool.link import WorkerHandle
from sturdyloader.pool.mailbox import Result
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.start_method import StartMethodChooser
from sturdyloader.pool.supervisor import Decision, Reason, Seat, Supervisor
from sturdyloader.processes.protocol import Exited, Ready, Refused, Started, Unforkable
from sturdyloader.processes.spawners import LauncherLost, Spawner
from sturdyloader.processes.status import Phase, StatusPage
from sturdyloader.transport import exceptions
from sturdyloader.worker.job import JobSpec, Recovery

EXIT_SECONDS = 1.0  # for a worker that has closed its channel to end
KILL_SECONDS = 5.0  # for SIGKILL to work; longer means that the worker is stuck in the kernel
_RETRY_DELAYS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0)  # after the system refused a new process

_keys = itertools.count()


class WorkerManager:
    """A fault that ends the pool is raised, as a `LoaderError`."""

    def __init__(
        self,
        spec: JobSpec,
        policy: Policy,
        supervisor: Supervisor,
        traffic: Dispatcher,
        metrics: Metrics,
        starter: StartMethodChooser,
        spawner: Spawner,
    ) -> None:
        self._spec = spec
        self._policy = policy
        self._supervisor = supervisor
        self._traffic = traffic
        self._metrics = metrics
        self._starter = starter
        self.spawner = spawner
        self.crew_is_ready = False
        self.links: dict[int, WorkerHandle] = {}  # by seat
        self.hung_replays: set[int] = set()  # seats
        self.oom = OomWatch(MemoryCgroup.find())
        self._refusals: dict[int, tuple[int, float]] = {}  # by seat: how many, when to try again
        self._last_deaths: dict[int, Death] = {}

    @property
    def is_settled(self) -> bool:
        """Whether nothing is under way that only the passing of time will show."""
        return not self._refusals and not [
            each for each in self.links.values() if each.channel.ended
        ]

    @property
    def awaits_pids(self) -> bool:
        return bool([link for link in self.links.values() if not link.pid])

    def fill_seats(self) -> None:
        if len(self.links) == self._spec.workers:
            return
        for seat in self._supervisor.seats:
            if not seat.occupied and self._refusals.get(seat.index, (0, 0))[1] <= time.monotonic():
                try:
                    self._start(seat)
                except OSError as error:
                    self._refused(seat, error_number(error))

    def read(self, link: WorkerHandle, *, to_the_end: bool = False) -> None:
        if link.channel.has_unsent:
            link.channel.flush()
        for message, _ in link.channel.take_arrived(to_the_end=to_the_end):
            if type(message) is tuple:
                self._traffic.receive(link, ResultMessage._make(message))
            elif isinstance(message, RetireRequest):
                link.resigned = True
                link.seat.checkpoint.update(message.checkpoint)
                if message.reason:
                    self._last_deaths.pop(link.seat.index, None)
                    self._metrics.count_restart(link.seat.index)
                    where = self._traffic.site.of(link.seat.index, link.pid)
                    text = f"{where}, {message.reason}. It is being replaced."
                    self._metrics.warn("over max_worker_memory", text)
            elif isinstance(message, WorkerWarning):
                self._traffic.log(link, message)
            elif isinstance(message, ReplayFailed):
                raise failures.replay_error(message, self._last_deaths.get(link.seat.index))
        if link.channel.ended and link.kill_at is None:
            link.kill_at = time.monotonic() + EXIT_SECONDS

    def hear_crew(self) -> None:
        spawner = self.spawner
        for event in spawner.messages():
            if self.spawner is not spawner:
                return
            if isinstance(event, Ready):
                self.crew_is_ready = True
            elif isinstance(event, Unforkable):
                self._dismiss_crew()
                self.spawner = self._starter.after_unforkable(event.reason)
            elif isinstance(event, LauncherLost):
                self.launcher_lost(event.code)
            elif link := self._link_for(event.key):
                self._hear_of(link, event)

    def _hear_of(self, link: WorkerHandle, event: Started | Refused | Exited) -> None:
        if isinstance(event, Started):
            link.pid = event.pid
            self._refusals.pop(link.seat.index, None)
        elif isinstance(event, Refused):
            self._part_with(link, is_dead=True)
            self._supervisor.requeue(link.seat)
            self._refused(link.seat, event.error_number)
        else:
            link.memory = max(link.memory, event.peak_memory)
            self._bury(link, event.code, is_dead=True)

    def kill(self, link: WorkerHandle) -> None:
        if link.abandon_at is None:
            link.abandon_at = time.monotonic() + KILL_SECONDS
            self.spawner.signal(link.key, signals.KILL)

    def enforce_deadlines(self) -> None:
        now = time.monotonic()
        for link in list(self.links.values()):
            if link.pid is None or self.links.get(link.seat.index) is not link:
                continue
            if link.abandon_at is not None and now > link.abandon_at:
                self._bury(link, None, is_dead=False)
            elif link.kill_at is not None and now > link.kill_at:
                self.kill(link)

    def launcher_lost(self, code: int | None, *, hung: bool = False) -> None:
        pid, site = self.spawner.launcher_pid, self._traffic.site
        memory_kill = self._memory_kill(code, 0)
        for link in list(self.links.values()):
            self.read(link, to_the_end=True)
        self.spawner.close(grace=0)
        self._dismiss_crew()
        cause = "no CPU use or I/O" if hung else failures.exit_text(code)
        what = f"{site.of('the launcher of the workers', pid)}, {'hung' if hung else 'died'}"
        if not self._supervisor.has_produced and (
            spawner := self._starter.after_lost_launcher(code)
        ):
            self._metrics.warn("launcher lost", f"{what} ({cause}). Starting it again.")
            self.spawner = spawner
            return
        advice = "Iterate again to start new workers."
        if not hung and signals.signal_name(code) is None:
            advice = f"Its own error is printed above. {failures.MAIN_GUARD}"
        lines = f"{what} ({cause}).", memory_kill, self._starter.obstacle, advice
        raise (WorkerHung if hung else WorkerCrashed)(
            "\n".join(str(line) for line in lines if line),
            pid=pid,
            host=site.host,
            rank=site.rank,
            signal=signals.signal_name(code),
            exit_code=code if code is not None and code >= 0 else None,
            out_of_memory=memory_kill is not None,
        )

    def ask_all_to_leave(self) -> None:
        """Workers end after their current sample. One that has not begun is simply killed."""
        for link in self.links.values():
            link.page.ask_to_stop()
            link.channel.hang_up()
            if link.page.read().phase is Phase.BOOT:
                self.kill(link)

    def see_off(self, seconds: float) -> None:
        """Wait up to `seconds` for news of departures. Nobody is replaced."""
        control = self.spawner.control
        channel.wait([control] if control else [], None, min(seconds, 1 if control else 0.002))
        for event in self.spawner.messages():
            if isinstance(event, LauncherLost):
                self.part_with_all()
            elif isinstance(event, Exited | Refused) and (link := self._link_for(event.key)):
                self._part_with(link, is_dead=True)
        for link in [link for link in self.links.values() if link.page.has_exited]:
            self._part_with(link, is_dead=True)

    def part_with_all(self) -> None:
        for link in list(self.links.values()):
            self._part_with(link, is_dead=False)

    def _start(self, seat: Seat) -> None:
        key, stacks, (page, handles) = next(_keys), StackLog(), StatusPage.create()
        line = self.spawner.start(key, f"sturdyloader-worker-{seat.index}")
        hung = seat.index in self.hung_replays
        self.hung_replays.discard(seat.index)
        recovery, policy = self._spec.recovery, self._policy
        config = WorkerConfig(
            seat.index, seat.generation, recovery, seat.checkpoint, policy, len(handles), hung
        )
        line.send(config, [*handles, *stacks.handles])
        self._supervisor.on_start(seat)
        vigil = HangDetector(self._policy, self._spec.may_wait_for_input)
        self.links[seat.index] = WorkerHandle(key, seat, line, page, stacks, vigil)

    def _refused(self, seat: Seat, code: int | None) -> None:
        count = self._refusals.get(seat.index, (0, 0))[0]
        delay = _RETRY_DELAYS[min(count, len(_RETRY_DELAYS) - 1)]
        self._refusals[seat.index] = count + 1, time.monotonic() + delay
        text = f"worker {seat.index} of {self._spec.workers} cannot be started. "
        text += explain_shortage(code or errno.EAGAIN)
        if count >= len(_RETRY_DELAYS) and (seat.waiting or not self.links):
            raise LoaderError(text)
        if count == len(_RETRY_DELAYS):
            self._metrics.warn("start refused", f"{text} The others carry on meanwhile.")

    def _link_for(self, key: int) -> WorkerHandle | None:
        return next((link for link in self.links.values() if link.key == key), None)

    def _part_with(self, link: WorkerHandle, *, is_dead: bool) -> None:
        self._traffic.recall_slots(link.seat, writer_is_dead=is_dead)
        del self.links[link.seat.index]
        link.close()

    def _dismiss_crew(self) -> None:
        self.spawner.close()
        self.crew_is_ready = False
        self.part_with_all()
        self._supervisor.reset_deaths()

    def _memory_kill(self, code: int | None, size: int) -> MemoryKill | None:
        if code == -signals.KILL and self.oom.claim_kill():
            return MemoryKill(self.oom.cgroup.limit(), size)
        return None

    def _bury(self, link: WorkerHandle, code: int | None, *, is_dead: bool) -> None:
        self.read(link, to_the_end=True)  # what it finished counts
        seat, place = link.seat, link.page.read()
        hang, stack = None, failures.tidy_stack(link.stacks.read())
        if link.hang is not None:
            hang, hung_at = link.hang
            if place.beat != hung_at.beat:  # it woke up just then, so no task is to blame
                place = place._replace(phase=min(place.phase, Phase.IDLE))
        self._part_with(link, is_dead=is_dead)
        if link.resigned:
            self._supervisor.on_retire(seat)
            return
        memory_kill = None if hang else self._memory_kill(code, link.memory)
        from_outside = code == -signals.KILL and not hang and not memory_kill
        verdict = self._supervisor.on_death(
            seat, place, time.monotonic(), from_outside=from_outside
        )
        task = verdict.task
        suspects = link.page.suspects()
        ref = self._traffic.ref(seat, task, verdict.position, suspects) if task else None
        site = self._traffic.site
        death = Death(site, seat.index, link.pid, code, place.phase, ref, stack, hang, memory_kill)
        self._last_deaths[seat.index] = death
        self._metrics.record(death)
        self._act(seat, verdict, death)
        self._metrics.count_restart(seat.index)

    def _act(self, seat: Seat, verdict: Decision, death: Death) -> None:
        if verdict.reason is Reason.REPLACE:
            where = death.site.of(death.worker, death.pid)
            text = f"{where}, {death.summary}. It is being replaced.{death.details()}"
            self._metrics.warn(death.cause, text)
            return
        never_worked = not self._supervisor.has_produced and self._policy.max_restarts > 0
        if never_worked and not death.memory_kill and self._starter.fall_back_to_clean():
            self._dismiss_crew()
            self.spawner = self._starter.new_spawner()
            return
        error = failures.verdict_error(verdict, death, self._policy, is_case=bool(self._spec.cases))
        probe, ref = verdict.task, death.ref
        carries_on = verdict.reason is Reason.BAD_SAMPLE and self._policy.on_error != "raise"
        if carries_on and probe and ref:
            packed = self._metrics.skips.poison[ref.key] = exceptions.pack(error)
            self._supervisor.exclude(seat, probe, packed)
        elif verdict.task and verdict.convicts and self._spec.recovery is Recovery.REISSUE:
            task = self._supervisor.fail_task(seat, verdict.task.task_id)
            self._traffic.post(Result(task.task_id, seat.index, error=error))
        else:
            raise error
