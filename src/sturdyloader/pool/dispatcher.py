"""Orders going out with their slots, and reports coming back as results."""

import errno
import pickle
from collections.abc import Callable, Sequence

from sturdyloader.contract.messages import ResultMessage, TaskMessage, WorkerWarning
from sturdyloader.contract.samples import Indices, SampleRef
from sturdyloader.errors import LoaderError
from sturdyloader.platform.memory import error_number, explain_shortage
from sturdyloader.pool.failures import Site
from sturdyloader.pool.link import WorkerHandle
from sturdyloader.pool.mailbox import Result
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.supervisor import Seat, Supervisor, Task
from sturdyloader.transport.exceptions import PackedException
from sturdyloader.transport.ring import Ring, Slot
from sturdyloader.units import size_text
from sturdyloader.worker.job import JobSpec, NewPass, Recovery, Signal


class Dispatcher:
    def __init__(
        self,
        spec: JobSpec,
        supervisor: Supervisor,
        ring: Ring,
        metrics: Metrics,
        post: Callable[[Result], None],
    ) -> None:
        self._spec = spec
        self._supervisor = supervisor
        self._ring = ring
        self._metrics = metrics
        self.post = post
        self.site = Site.here()
        self._steps = [0] * spec.workers
        self._warned_of_shortage = False

    def ref(
        self, seat: Seat, task: Task, position: int | None, suspects: Sequence[int] = ()
    ) -> SampleRef:
        request = pickle.loads(task.request)
        if isinstance(request, NewPass):
            return SampleRef("the start of its stream")
        item = "" if position is None else f"item {position} of "
        in_stream = SampleRef(f"{item}batch {self._steps[seat.index]} of its stream")
        return self._spec.ref(request, position, suspects) or in_stream

    def send(self, link: WorkerHandle, task: Task) -> bool:
        """Send `task` unless it had better wait for a slot."""
        ring, worker, slot = self._ring, link.seat.index, None
        if task.wanted:
            idle = not link.seat.running
            # The caller may be waiting for this very task. Then it goes, with or without a slot.
            urgent = idle and (task.seat is None or not ring.awaits(worker))
            slot = ring.lend(worker, idle=idle, urgent=urgent)
            if slot is None and not urgent:
                return False
        try:
            self._order(link, task, slot)
        except OSError as error:
            if slot is None or error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            ring.reclaim(slot)  # no descriptor is left to pass it with
            self._order(link, task, None)
        return True

    def _order(self, link: WorkerHandle, task: Task, slot: Slot | None) -> None:
        dropped = [number for number in link.known_slots if number not in self._ring.slots]
        number, size, allowance = (slot.number, slot.size, slot.allowance) if slot else (None, 0, 0)
        if self._metrics.skips.poison and task.probe is None:
            self._bar_known_poison(task)
        order = tuple(
            TaskMessage(
                task.request,
                task.wanted,
                number,
                size,
                allowance,
                dropped,
                task.probe,
                task.excluded,
            )
        )
        if slot is None or slot.number in link.known_slots:
            link.channel.send(order)
        else:
            link.channel.send(order, [slot.segment.handle])
            link.known_slots.add(slot.number)
        link.known_slots.difference_update(dropped)
        task.slot = slot

    def _bar_known_poison(self, task: Task) -> None:
        poison, spec = self._metrics.skips.poison, self._spec
        refs = spec.cases
        if spec.recovery is Recovery.REISSUE:
            draw = Indices.unpickled(task.request)
            refs = [*map(SampleRef.of_sample, draw.candidates(spec.batched))]
        for position, ref in enumerate(refs):
            if ref.key in poison:
                task.excluded[position] = poison[ref.key]

    def receive(self, link: WorkerHandle, report: ResultMessage) -> None:
        seat, outcome = link.seat, report.outcome
        task = self._supervisor.finish(seat, report.checkpoint)
        if not task.wanted:
            if task.probe is None:
                self._steps[seat.index] = 0
            return
        result = Result(task.task_id, seat.index)
        pace = self._metrics.pace
        if report.load_time:
            pace.note_load_time(seat.index, report.load_time)
        if report.slowest[0] > pace.slow_enough:
            pace.note_slow(report.slowest[0], self.ref(seat, task, report.slowest[1]))
        if self._spec.checkpoints:
            result.checkpoint = dict(seat.checkpoint)
        if isinstance(outcome, tuple):
            result.encoded = outcome
            self._ring.record_need(report.needed)
        elif isinstance(outcome, PackedException):
            result.error, result.note = outcome, self._note(link, task, report)
        else:
            result.batch = outcome
        if report.skips:
            result.skips, result.where = report.skips, self.site.of(seat.index, link.pid)
            in_stream = self._spec.recovery is Recovery.REPLAY
            result.shortens_epoch = in_stream or outcome is Signal.NOTHING
        self._steps[seat.index] = 0 if result.ends_pass else self._steps[seat.index] + 1
        slot, task.slot = task.slot, None
        if slot is not None:
            try:
                result.lease = self._ring.publish(slot, report.slot_size or slot.size, report.used)
            except OSError as error:
                if error.errno is None:  # a signal handler's
                    raise
                result.encoded = None
                result.error = LoaderError(
                    f"the trainer cannot map a batch of {size_text(report.used)}. "
                    + explain_shortage(error_number(error))
                )
        shortage = report.shortage or (report.needed > report.used and self._ring.shortage)
        if shortage and not self._warned_of_shortage:
            self._warned_of_shortage = True
            self._metrics.warn(
                "no room in the ring",
                f"the ring cannot grow to hold a batch of {size_text(report.needed)}, so batches "
                f"take a slower path. {explain_shortage(shortage)}",
            )
        self.post(result)

    def log(self, link: WorkerHandle, notice: WorkerWarning) -> None:
        about = self.site.of(link.seat.index, link.pid)
        if link.seat.running:
            about += f", at {self.ref(link.seat, link.seat.running[0], notice.position).text}"
        self._metrics.warn(notice.kind, f"{about}: {notice.text}.")

    def recall_slots(self, seat: Seat, *, writer_is_dead: bool) -> None:
        for task in seat.running:
            slot, task.slot = task.slot, None
            if slot is not None and writer_is_dead:
                self._ring.reclaim(slot)
            elif slot is not None:
                self._ring.drop(slot)

    def _note(self, link: WorkerHandle, task: Task, report: ResultMessage) -> str:
        where = self.site.of(link.seat.index, link.pid)
        if report.during_start:
            return f"sturdyloader: raised while starting {where}."
        ref = self.ref(link.seat, task, report.position, report.suspects)
        return ref.note(where)
