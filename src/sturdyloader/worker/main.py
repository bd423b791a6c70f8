"""A worker's life: take an order, load the batch into its slot, report."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

from sturdyloader import rng
from sturdyloader.contract.messages import Notice, Order, Report, Welcome
from sturdyloader.errors import LoaderError
from sturdyloader.platform import allocator
from sturdyloader.platform.channel import Channel
from sturdyloader.platform.handles import Handle
from sturdyloader.platform.memory import Segment, explain_exception
from sturdyloader.platform.scheduling import Manners
from sturdyloader.platform.stacks import StackLog
from sturdyloader.processes import children
from sturdyloader.processes.status import Board, Phase, Stopped
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.arena import Arena, SlotWriter
from sturdyloader.transport.exceptions import PackedException
from sturdyloader.units import size_text
from sturdyloader.worker.error_handler import Omission, Triage
from sturdyloader.worker.job import Job, Recovery, Signal
from sturdyloader.worker.memory_limit import MemoryLimit
from sturdyloader.worker.meter import QUICK, Meter
from sturdyloader.worker.recorders import Farewell, GeneratorRecorder, Recorder
from sturdyloader.worker.replay import StreamRecorder

_RECORDERS = {
    Recovery.REISSUE: GeneratorRecorder,
    Recovery.REPLAY: StreamRecorder,
    Recovery.RESEED: Recorder,
}


def main(channel: Channel, open_job: Callable[[], Job]) -> None:
    received = channel.receive()
    if received is None:
        return
    welcome, handles = received
    board = Board.open(handles[: welcome.board_handles])
    stacks = StackLog(handles[welcome.board_handles :])
    del received, handles  # the board's is no longer needed
    stacks.start_recording()
    children.call_last(board.take_leave)
    try:
        _Worker(channel, welcome, board).run(open_job)
    except Stopped:
        pass
    except Farewell as farewell:
        channel.send(farewell.message)
    except BaseException as error:  # sys.exit() in a sample, above all
        stacks.write(traceback.format_exc())
        code = error.code if isinstance(error, SystemExit) else 1
        raise SystemExit(code if code is None or isinstance(code, int) else 1) from None
    finally:
        stacks.stop_recording()


class _Worker:
    def __init__(self, channel: Channel, welcome: Welcome, board: Board) -> None:
        self._channel = channel
        self._welcome = welcome
        self._board = board
        self._slots: dict[int, SlotWriter] = {}
        self._meter = Meter(in_worker=True)
        self._triage = Triage(welcome.policy, board, self._notify)

    def run(self, open_job: Callable[[], Job]) -> None:
        self._board.enter(Phase.START)
        reuse = allocator.Reuse(self._welcome.policy.reuse_memory)
        try:
            self._job = open_job()
            self._job.attach(self._board, self._triage)
            kind = _RECORDERS[self._welcome.recovery]
            self._recorder = kind(self._job, self._welcome, self._board, self._triage)
            self._recorder.start()
        except Exception as error:
            self._answer_everything_with(_pack(error))
            return
        try:
            self._board.enter(Phase.IDLE)
            most = self._welcome.policy.max_worker_memory
            limit = MemoryLimit(most, self._notify) if most else None
            manners = Manners()
            while (received := self._channel.receive()) is not None:
                report = self._fill(Order._make(received[0]), received[1])
                self._board.enter(Phase.IDLE)
                self._channel.send(tuple(report))
                reuse.tick(report.needed)
                # Quick batches are paced by the trainer, so an order must not cost it its CPU.
                manners.defer(self._meter.latest < QUICK)
                if limit is not None and report.outcome is not None:
                    limit.enforce()
        finally:
            self._job.close()

    def _notify(self, kind: str, text: str) -> None:
        self._channel.send(Notice(kind, text, self._board.place().position))

    def _answer_everything_with(self, error: exceptions.PackedException) -> None:
        self._board.enter(Phase.IDLE)
        while self._channel.receive() is not None:
            self._channel.send(tuple(Report(error, None, None, 0, 0, None, {}, during_start=True)))

    def _fill(self, order: Order, handles: list[Handle]) -> Report:
        self._meter.begin()
        self._board.slowest = 0, 0
        for number in order.dropped_slots:
            del self._slots[number]
        slot = None
        if order.slot is not None:
            if handles:
                self._slots[order.slot] = SlotWriter(Segment(handles[0]))
            slot = self._slots[order.slot]
            slot.size = order.slot_size
        arena = Arena(slot, order.allowance)
        self._board.enter(Phase.LOAD)
        outcome: Any = None
        position = None
        among: tuple[int, ...] = ()
        self._triage.begin(order.barred)
        try:
            if order.probe is not None:
                self._probe(order.request, order.probe)
            else:
                batch = self._recorder.load(order.request, arena)
                if order.wanted:
                    outcome = batch if isinstance(batch, Signal) else self._write(batch, arena)
        except Exception as error:
            position, among = self._board.place().position, self._board.cases()
            outcome, arena.used, arena.wanted = _pack(error), 0, 0
        size = slot.size if slot else None
        update = self._recorder.checkpoint_update() if order.probe is None else {}
        omissions = [Omission(subject, _pack(error)) for subject, error in self._triage.omissions]
        usage = arena.used, arena.wanted, arena.shortage
        times = self._meter.end(), self._board.slowest
        return Report(outcome, position, size, *usage, update, *times, omissions, among)

    def _write(self, batch: Any, arena: Arena) -> codec.Encoded:
        self._board.enter(Phase.WRITE, samples=0)
        encoded = codec.encode(batch, arena)
        limit = self._welcome.policy.ring_memory
        if limit is not None and arena.wanted > limit:
            raise LoaderError(
                f"a batch of {size_text(arena.wanted)} does not fit in Policy(ring_memory), which "
                f"is {size_text(limit)}. Raise that limit, remove it, or use smaller batches."
            )
        return encoded

    def _probe(self, request: bytes, position: int) -> None:
        generators = rng.capture()
        try:
            alone = self._job.narrow(pickle.loads(request), position)
            self._write(self._job.load(alone, Arena()), Arena())
        finally:
            rng.restore(generators)


def _pack(error: BaseException | PackedException) -> PackedException:
    """Start the traceback at the user's code, if it has any."""
    if isinstance(error, PackedException):
        return error
    if cause := explain_exception(error):
        exceptions.add_note(error, f"sturdyloader: {cause}")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("sturdyloader."):
        frames = frames.tb_next
    return exceptions.pack(error.with_traceback(frames or error.__traceback__))
