"""A worker's life: take a task, load the batch into its slot, reply."""

import functools
import multiprocessing
import os
import pickle
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import threadpoolctl
import torch

from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.errors import LoaderError
from sturdyloader.events.pace import FIRST_RATE, Meter
from sturdyloader.events.types import Event
from sturdyloader.memory.sizes import MemoryLimit
from sturdyloader.platform import (
    Channel,
    Segment,
    StackLog,
    allocator,
    exiting,
    lifetime,
    memory,
    signals,
)
from sturdyloader.platform.handles import Handle
from sturdyloader.platform.procinfo import allocated_memory
from sturdyloader.platform.scheduling import WakePolicy
from sturdyloader.protocol.messages import (
    HUGE,
    QUICK,
    QUICK_PART,
    CannotGoOn,
    ResultMessage,
    RetireRequest,
    TaskMessage,
    WorkerConfig,
    WorkerExit,
    WorkerReady,
    WorkerWarning,
)
from sturdyloader.protocol.position import Update
from sturdyloader.protocol.samples import Skip
from sturdyloader.protocol.status_page import Phase, StatusPage, Stopped
from sturdyloader.protocol.tasks import Reissue, Replay, Rerun, Reseed, Signal
from sturdyloader.randomness.own_generators import RandomState
from sturdyloader.recovery.recorders import MapRecorder, Recorder, StreamRecorder
from sturdyloader.recovery.shared_handles import SharedHandles
from sturdyloader.text.units import size_text
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.arena import Arena, SlotWriter
from sturdyloader.transport.exceptions import PackedException
from sturdyloader.worker import debugging
from sturdyloader.worker.job import Job
from sturdyloader.worker.profiling import Profiler

_RECORDERS = {Reissue: MapRecorder, Replay: StreamRecorder, Reseed: Recorder, Rerun: Recorder}


def main(channel: Channel, open_job: Callable[[], Job]) -> None:
    received = channel.receive()
    if received is None:
        return
    config, handles = received
    page = StatusPage.open(handles[: config.page_handles])
    stacks = StackLog(handles[config.page_handles :])
    del received, handles  # closes the page's handle, which is no longer needed
    stacks.start_recording()
    cast(Any, multiprocessing.current_process())._identity = config.identity
    if config.name:
        multiprocessing.current_process().name = config.name
    if config.runs_calls:
        signals.report_sigterm_handlers(page.note_sigterm_handler)
    if config.avoids_openmp:
        threadpoolctl.threadpool_limits(1, "openmp")
        torch.set_num_threads(1)
    if not config.may_dump_core:
        lifetime.forbid_core_file(os.getpid())
    debugging.let_breakpoints_use_the_terminal()
    exiting.call_last(page.mark_exited)

    def import_job() -> Job:
        job = open_job()
        stacks.resume_recording()
        return job

    try:
        _Worker(channel, config, page).run(import_job)
    except Stopped:
        pass
    except WorkerExit as ending:
        channel.send(ending.message)
    except BaseException as error:  # sys.exit() in a sample, above all
        stacks.write("".join(traceback.format_exception(error.__cause__ or error)))
        code = error.code if isinstance(error, SystemExit) else 1
        raise SystemExit(code if code is None or isinstance(code, int) else 1) from None
    finally:
        stacks.stop_recording()


class _Worker:
    def __init__(self, channel: Channel, config: WorkerConfig, page: StatusPage) -> None:
        self._channel = channel
        self._config = config
        self._page = page
        self._slots: dict[int, SlotWriter] = {}
        self._meter = Meter(in_worker=True)
        self._errors = ErrorHandler(config.policy, page, self._notify)
        self._before_probes: RandomState | None = None
        self._draws = config.attempt.draws
        self._profiler = Profiler(in_worker=True)
        if config.policy.profile == "on" and not config.runs_calls:
            page.profile_rate = FIRST_RATE

    def run(self, open_job: Callable[[], Job]) -> None:
        self._page.enter(Phase.START)
        reuse = allocator.Reuse(self._config.policy.reuse_memory)
        try:
            self._job = open_job()
            self._job.attach(self._page, self._errors)
            self._errors.own.with_devices = True
            config = self._config
            handles = SharedHandles(self._job, config, self._give_up)
            self._recorder = _RECORDERS[config.recovery](self._job, config.position, config.worker)
            self._recorder.start(config.attempt, handles)
        except Exception as error:
            self._answer_everything_with(_pack(error))
            return
        try:
            self._page.enter(Phase.IDLE)
            most = self._config.policy.max_worker_memory
            limit = MemoryLimit(most, self._notify) if most else None
            wake_policy = WakePolicy()
            self._page.idle_memory = allocated_memory(os.getpid())
            for received in self._messages():
                task = TaskMessage._make(received[0])
                if task.probe is None and self._before_probes and self._config.recovery is Reissue:
                    raise WorkerExit(RetireRequest())  # the dataset may remember the probes
                reply = self._run_task(task, received[1])
                if self._config.runs_calls:
                    self._after_call(task, reply)
                self._page.enter(Phase.IDLE)
                self._channel.send(tuple(reply))
                reuse.tick(reply.needed)
                if reply.load_time is not None:  # at most every few milliseconds, as this is a read
                    self._page.idle_memory = allocated_memory(os.getpid())
                # With quick batches the trainer is the bottleneck, so waking must not preempt it.
                wake_policy.defer(self._meter.latest < QUICK)
                if self._job.is_spent:
                    raise WorkerExit(RetireRequest())
                if limit is not None and reply.outcome is not None:
                    limit.enforce()
        finally:
            self._page.mark_cleaning_up()
            self._job.close()

    def _messages(self) -> Iterator[Any]:
        if self._config.runs_calls:
            self._channel.send(WorkerReady())
        while (received := self._channel.receive()) is not None:
            if self._page.is_asked_to_retire:
                raise WorkerExit(RetireRequest())
            yield received

    def _notify(self, event: Event) -> None:
        self._channel.send(WorkerWarning(event, self._page.read().position))

    def _give_up(self, message: CannotGoOn) -> NoReturn:
        self._channel.send(message)  # at once, as the dataset may swallow any exception
        raise Stopped

    def _answer_everything_with(self, error: PackedException) -> None:
        self._page.enter(Phase.IDLE)
        reply = ResultMessage(error, None, None, 0, 0, None, {}, during_start=True)
        for _ in self._messages():
            self._channel.send(tuple(reply))

    def _run_task(self, task: TaskMessage, handles: list[Handle]) -> ResultMessage:
        self._meter.begin()
        self._page.slowest = 0, 0
        for number in task.dropped_slots:
            self._slots.pop(number, None)
        self._job.begin(handles[: task.handles])
        del handles[: task.handles]
        slot, allowance = None, 0
        if task.slot is not None:
            number, size, allowance = task.slot
            if handles:
                self._slots[number] = SlotWriter(Segment(handles[0]))
            slot = self._slots[number]
            slot.size = size
        arena = Arena(slot, allowance)
        self._page.enter(Phase.LOAD)
        outcome: Any = None
        position = None
        suspects: tuple[int, ...] = ()
        self._errors.begin(task.excluded)
        if rate := self._page.profile_rate:
            self._profiler.begin(rate)
        try:
            if task.probe is not None:
                self._probe(task)
            else:
                batch = self._load(task, arena)
                if task.wanted:
                    outcome = batch if isinstance(batch, Signal) else self._write(batch, arena)
        except Exception as error:
            position, suspects = self._page.read().position, self._page.suspects()
            outcome, arena.used, arena.wanted = _pack(error), 0, 0
        profile = None
        if rate:
            self._profiler.end()
            profile = self._profiler.take()
        update: Update = (
            self._recorder.take_update() if task.probe is None else {"draws": self._draws}
        )
        skips = [
            Skip(ref, None if error is None else _pack(error)) for ref, error in self._errors.skips
        ]
        usage = slot.size if slot else None, arena.used, arena.wanted, arena.shortage
        times = self._meter.end(), self._page.slowest
        return ResultMessage(outcome, position, *usage, update, *times, skips, suspects, profile)

    def _load(self, task: TaskMessage, arena: Arena) -> Any:
        """Of a task with parts, return the last result, and send the others as they come."""
        if task.parts is None:
            return self._recorder.load(functools.partial(pickle.loads, task.request), arena)
        requests, until = pickle.loads(task.request), time.perf_counter() + QUICK_PART
        part = task.parts.start
        while True:
            batch = self._recorder.load(functools.partial(requests.__getitem__, part), arena)
            part += 1
            is_last = part == task.parts.stop or self._job.is_spent or time.perf_counter() > until
            if is_last or not self._page.claim(part):
                return batch
            self._channel.send([self._job.encode(batch, Arena())])
            self._job.begin([])

    def _after_call(self, task: TaskMessage, reply: ResultMessage) -> None:
        """An idle worker must hold neither the arguments nor a large result."""
        self._job.begin([])
        if task.slot is not None and (reply.slot_size or 0) > HUGE:
            del self._slots[task.slot[0]]

    def _write(self, batch: Any, arena: Arena) -> codec.Encoded:
        self._page.enter(Phase.WRITE, samples=0)
        encoded = self._job.encode(batch, arena)
        limit = self._config.policy.ring_memory
        if limit is not None and arena.wanted > limit:
            raise LoaderError(
                f"a batch of {size_text(arena.wanted)} does not fit in Policy(ring_memory), which "
                f"is {size_text(limit)}. Raise that limit, remove it, or use smaller batches."
            )
        return encoded

    def _probe(self, task: TaskMessage) -> None:
        """Probes with their own draws come in the order of the batch, each after the last."""
        assert task.probe is not None
        own = self._errors.own
        start = self._before_probes = self._before_probes or RandomState.capture(own)
        self._errors.begin()
        with RandomState.preserved(own):
            (self._draws if task.has_own_draws and self._draws else start).restore(own)
            if not task.has_own_draws:
                RandomState.change(own, secrets.randbits(32))
            elif task.excluded and not self._draws:  # as their batch does
                RandomState.change(own, len(task.excluded))
            try:
                alone = self._job.single_sample(pickle.loads(task.request), task.probe)
                self._write(self._job.load(alone, Arena()), Arena())
            finally:
                self._draws = RandomState.capture(own) if task.has_own_draws else None


def _pack(error: BaseException | PackedException) -> PackedException:
    """Start the traceback at the user's code, if it has any."""
    if isinstance(error, PackedException):
        return error
    if cause := memory.explain_exception(error):
        exceptions.add_note(error, f"sturdyloader: {cause}")
    debugging.explain(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("sturdyloader."):
        frames = frames.tb_next
    return exceptions.pack(error.with_traceback(frames or error.__traceback__))
