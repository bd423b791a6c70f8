"""Cutting the items into chunks, sending those as workers need them, and passing outcomes on."""

import contextlib
import errno
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sturdyloader.engine.delivery import Result
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.errors import LoaderError, WorkerCrashed, WorkerHung
from sturdyloader.mp_pool import arguments, bundles, tensor_writes
from sturdyloader.mp_pool.call_job import function_name
from sturdyloader.mp_pool.results import Collector
from sturdyloader.platform import explain_shortage, locks
from sturdyloader.platform.threads import CallQueue, Wakeup
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.transport import codec, exceptions

Namer = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], str]

_SMALL_AHEAD = 64  # small chunks that wait for a worker, at least. Of large ones, one does
_UNREAD = object()  # stands for the items that have not been sent
_PATIENCE = 60.0  # seconds that a caller waits for any task to finish
_POLL_SECONDS = 0.005  # nothing announces that a worker has taken a chunk


@dataclass(eq=False)
class Submission:
    """One call of one of the pool's methods."""

    function: Callable[..., Any]
    keywords: Mapping[str, Any]
    is_spread: bool  # an item is the arguments, not the argument
    collector: Collector
    packs_at_once: bool = False  # it has one item, which the caller may change as soon as it can
    writes_back: bool = True  # to the tensors among the arguments
    unsettled: set[object] = field(default_factory=lambda: {_UNREAD})  # that, and chunks

    def __post_init__(self) -> None:
        self.pace = bundles.Pace(function_name(self.function))


@dataclass(eq=False)
class _Chunk:
    submission: Submission
    start: int
    count: int
    items: Sequence[Any]  # none once a large single one is packed, which `text` then stands for
    text: str = ""
    packed: arguments.Packed | None = None


class Feeder:
    """Its own thread reads and pickles the items. Outcomes come in the engine's callback thread.

    The caller may be interrupted anywhere, so each change to what they share is one atomic step.
    """

    def __init__(self, workers: WorkerGroup, processes: int, name_call: Namer) -> None:
        self._workers, self._processes, self._name_call = workers, processes, name_call
        self._most_sent = processes + max(_SMALL_AHEAD, 16 * processes)
        self._thread = CallQueue("sturdyloader-feeder", linger=0.1)
        self._room, self._done = Wakeup(), Wakeup()
        self._collecting = locks.RLock()  # a callback may end the pool
        self._open: set[Submission] = set()
        self._sent: set[_Chunk] = set()
        self._large: dict[_Chunk, int] = {}  # the sizes of those that are packed, sent or not
        self._large_sent: set[_Chunk] = set()
        self._bundler = bundles.Bundler(workers, processes)
        self._when_done: Callable[[], None] | None = None
        self._calls_back, self._is_stalled = True, False
        self.failure: BaseException | None = None

    def submit(self, submission: Submission, items: Iterable[Any], chunksize: int) -> None:
        chunks = self._chunks(submission, items, chunksize)
        if submission.packs_at_once:
            chunk = _Chunk(submission, 0, 1, list(items))
            self._wait_for_room_to_copy()
            with contextlib.suppress(Exception):  # `_send` will say why
                self._pack(chunk)
            chunks = iter([chunk])
        try:
            self._open.add(submission)
            if self.failure is not None:  # checked last, against a racing `abandon`
                raise self.failure
            if not self._thread.put(functools.partial(self._feed, submission, chunks)):
                raise LoaderError(f"the task cannot be sent. {explain_shortage(errno.EAGAIN)}")
        except BaseException:
            self._open.discard(submission)
            raise

    def _wait_for_room_to_copy(self) -> None:
        """Copies of waiting calls' arguments must not fill the memory.

        It waits only while tasks finish, as they may be waiting for the caller.
        """

        def has_room() -> bool:
            if len(self._large) <= self._processes + 1 or self.failure is not None:
                return True
            return sum(self._large.copy().values()) < (self._workers.free_memory or 1 << 32) / 4

        is_callback = threading.current_thread().name.startswith("sturdyloader")
        if not (
            is_callback or self._is_stalled or self._done.wait_until(has_room, _PATIENCE, 0.01)
        ):
            self._is_stalled = True

    def when_done(self, action: Callable[[], None]) -> None:
        """Have `action` called once all that was submitted has settled."""
        self._when_done = action
        if not self._open:
            action()

    def wait(self) -> None:
        self._done.wait_until(lambda: not self._open)

    def stop(self, error: BaseException) -> None:
        """Send nothing more, and call no callback for what `abandon` will fail."""
        self._calls_back, self.failure = False, self.failure or error

    def abandon(self, error: BaseException) -> None:
        """Fail all that has not settled, with the first such error."""
        self.failure = self.failure or error
        self._room.notify()
        self._bundler.forget()
        with self._collecting:
            for submission in self._open.copy():
                submission.collector.abandon(self.failure, calls_back=self._calls_back)
                self._open.discard(submission)
        self._done.notify()

    # The feeding thread.

    def _feed(self, submission: Submission, chunks: Iterator[_Chunk]) -> None:
        try:
            while submission in self._open:
                if not self._has_room():
                    step = _POLL_SECONDS if self._large_sent else 0.5
                    self._room.wait_until(self._has_room, step=step)
                if self.failure is not None or (chunk := next(chunks, None)) is None:
                    break
                self._send(chunk)
                del chunk
            if self.failure is None:
                self._settle(submission, _UNREAD)
        except BaseException as error:  # such as a sys.exit() in the iterable
            self.abandon(error)

    def _has_room(self) -> bool:
        if self._large_sent and len(self._large_sent) > self._workers.busy_workers:
            return self.failure is not None
        return self.failure is not None or len(self._sent) < self._most_sent

    def _chunks(self, submission: Submission, items: Iterable[Any], size: int) -> Iterator[_Chunk]:
        start = 0
        try:
            reader = iter(items)
            del items  # so that each is let go of once it has been sent
            while taken := list(itertools.islice(reader, size)):
                chunk = _Chunk(submission, start, len(taken), taken)
                start += len(taken)
                del taken
                yield chunk
        except Exception as error:
            self._collect(submission, submission.collector.fail, start, 1, error)
            start += 1
        submission.collector.set_length(start)

    # Any thread.

    def _pack(self, chunk: _Chunk) -> arguments.Packed:
        submission = chunk.submission
        call = submission.function, submission.keywords, chunk.items, submission.is_spread
        chunk.packed = packed = arguments.pack_plain(call) or arguments.pack(
            call,
            in_message=len(self._large) > self._processes + _SMALL_AHEAD,
            writes_back=submission.writes_back,
        )
        if packed.is_large:
            self._large[chunk] = packed.size
            if chunk.count == 1:
                chunk.text, chunk.items = self._name(chunk, 0).text, ()
        return packed

    def _send(self, chunk: _Chunk) -> None:
        submission = chunk.submission
        try:
            packed = chunk.packed or self._pack(chunk)
        except Exception as error:
            exceptions.add_note(error, f"sturdyloader: {_unsendable(chunk, error)}")
            self._collect(submission, submission.collector.fail, chunk.start, chunk.count, error)
            return
        submission.unsettled.add(chunk)
        self._sent.add(chunk)
        if packed.is_large:
            self._large_sent.add(chunk)
        receive, name = (
            functools.partial(self._receive, chunk),
            functools.partial(self._name, chunk),
        )
        if submission.pace.bundle_size > 1 and chunk.count == 1 and not packed.is_large:
            self._bundler.add(bundles.Call(packed.request, receive, name, submission.pace))
            return
        self._bundler.send(everything=True)
        kind = submission.pace.kind
        self._workers.submit(
            packed.request, None, receive, name=name, handles=packed.handles, kind=kind
        )

    def _name(self, chunk: _Chunk, position: int | None) -> SampleRef:
        """`sample` is the place of the item in its iterable."""
        submission = chunk.submission
        if position is None and chunk.count > 1:
            items = f"items {chunk.start} to {chunk.start + chunk.count - 1}"
            return SampleRef(f"{function_name(submission.function)} for {items}", verb="running")
        text, position = chunk.text, position or 0
        if not text:
            item = chunk.items[position]
            args = item if submission.is_spread and isinstance(item, tuple | list) else (item,)
            text = self._name_call(submission.function, args, submission.keywords)
        return SampleRef(text, chunk.start + position, verb="running")

    def _collect(self, submission: Submission, method: Callable[..., None], *args: Any) -> None:
        with self._collecting:
            if submission in self._open:
                method(*args)

    def _settle(self, submission: Submission, part: object) -> None:
        submission.unsettled.discard(part)
        if not submission.unsettled:
            self._open.discard(submission)
        if not self._open:
            self._done.notify()
            if self._when_done is not None:
                self._when_done()

    # The callback thread.

    def _receive(self, chunk: _Chunk, result: Result) -> None:
        submission, error = chunk.submission, result.error
        collector, packed, chunk.packed = submission.collector, chunk.packed, None
        self._is_stalled = False
        submission.pace.note(was_quick=result.was_quick)
        self._sent.discard(chunk)
        if packed and packed.is_large:
            for handle in packed.handles:
                handle.close()
            self._large.pop(chunk, None)
            self._large_sent.discard(chunk)
            self._room.notify()
        elif len(self._sent) <= self._most_sent - _SMALL_AHEAD // 2:
            self._room.notify()
        if isinstance(result.batch, tensor_writes.WithWrites) and packed:
            result.batch, writes = result.batch
            try:
                tensor_writes.apply(writes, packed.tensors)
            except Exception as refusal:
                error = refusal
        del packed
        if error is None:
            self._collect(submission, collector.add, chunk.start, result.batch)
        elif result.worker < 0:  # the whole pool has failed
            assert isinstance(error, LoaderError)
            self.abandon(error)
        elif result.has_killed and chunk.count > 1:
            assert isinstance(error, WorkerCrashed | WorkerHung)
            self._go_around(chunk, error)
        else:
            self._collect(submission, collector.fail, chunk.start, chunk.count, error)
        self._settle(submission, chunk)

    def _go_around(self, chunk: _Chunk, error: WorkerCrashed | WorkerHung) -> None:
        """Only the item that kills fails. If none is known, halve the chunk until one is."""
        submission = chunk.submission
        if error.sample is None:
            end = resume = chunk.count // 2
        else:
            end = error.sample - chunk.start
            resume = end + 1
            self._collect(submission, submission.collector.fail, error.sample, 1, error)
        for first, items in ((0, chunk.items[:end]), (resume, chunk.items[resume:])):
            if items:
                self._send(_Chunk(submission, chunk.start + first, len(items), items))


def _unsendable(chunk: _Chunk, error: Exception) -> str:
    submission = chunk.submission
    parts = {"the function": submission.function, "kwds": submission.keywords}
    for place, item in enumerate(chunk.items, chunk.start):
        parts["args" if chunk.count == 1 and submission.is_spread else f"item {place}"] = item
    for name, part in parts.items():
        try:
            arguments.pack(part)
        except Exception:
            return str(codec.unsendable(part, name, error))
    return "the task cannot be sent to a worker."
