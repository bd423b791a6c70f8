"""One copy of a source: running its steps, taking an anchor, and going to one.

A first run and its replay both go through here, so they compute the same checksums.
"""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from typing import Any

from sturdyloader.errors import LoaderError
from sturdyloader.objects import counters
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.protocol.messages import RetireRequest, WorkerExit
from sturdyloader.protocol.position import Anchor, Attempt, Position, Progress
from sturdyloader.protocol.tasks import NewPass, Signal
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import RandomState
from sturdyloader.recovery import routes
from sturdyloader.recovery.digest import Digest
from sturdyloader.recovery.seeds import SeedLog
from sturdyloader.recovery.source_state import SourceStates
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.job import Job

_LATE = "its dataset goes on making new generators"

Request = Callable[[], Any]
"""Returns the request. A job may change it, so each try needs its own."""


class Runner:
    """Without a `worker`, the copy is the trainer's own and no other can be had."""

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        self.job, self.own, self.worker = job, job.errors.own, worker
        self.states = SourceStates(job, may_fork=worker is not None)
        self.salt = position.salt
        self.steps, self.answers, self.checksum, self.seconds = Progress()

    @property
    def now(self) -> Progress:
        return Progress(self.steps, self.answers, self.checksum, self.seconds)

    def open(self, worker: int) -> None:
        self.job.open(worker, self.salt)

    def capture(self) -> RandomState:
        return RandomState.capture(self.own)

    def anchor(self, *, with_state: bool) -> Anchor:
        state = self.states.pickled() if with_state else None
        return Anchor(self.now, self.capture(), state)

    def go_to(self, anchor: Anchor) -> None:
        if anchor.state is not None:
            self.job.resume(pickle.loads(anchor.state))
        if anchor.random is not None:
            anchor.random.restore(self.own)
        self.steps, self.answers, self.checksum, self.seconds = anchor.before

    def step(self, request: Request, arena: Arena, *, checked: bool) -> Any:
        raise NotImplementedError


class MapRunner(Runner):
    """A checksum covers one batch, and the numbers that it has drawn."""

    def open(self, worker: int) -> None:
        super().open(worker)
        if self.salt:
            self.own.reseed(self.salt, worker)

    def go_to(self, anchor: Anchor) -> None:
        super().go_to(anchor)
        self.own.wait_for(anchor.random.own if anchor.random else {})

    def step(self, request: Request, arena: Arena, *, checked: bool) -> Any:
        began, product = time.monotonic(), None
        try:
            return (product := self._load(request, arena))
        except Exception as error:
            product = type(error).__qualname__
            raise
        finally:
            self.steps += 1
            self.seconds += time.monotonic() - began
            if checked:
                self.checksum = _checksum(product, rng.mark())

    def _load(self, request: Request, arena: Arena) -> Any:
        errors, own = self.job.errors, self.own
        if self.salt and self.steps == 1:  # the first batch may have made more
            own.reseed(self.salt)
        if errors.excluded:  # or the next sample would get the draws on which that one crashed
            RandomState.change(own, len(errors.excluded))

        def load() -> Any:
            return errors.with_retries(lambda: self.job.load(request(), arena), Signal.END)

        if not own.waiting:
            return load()
        # A generator that the dataset makes on first use gets its state only after that batch.
        before = self.capture()
        try:
            batch = load()
            if not own.has_arrivals():
                return batch
        except Exception:
            if not own.has_arrivals():
                raise
        if not own.remove_all_but(before.own):  # those that are new would have drawn twice
            if self.worker is None:
                raise LoaderError(
                    f"the saved state cannot be resumed, as {_LATE}. Make them early."
                )
            raise WorkerExit(RetireRequest(Attempt(tried=routes.WITNESS_TRIES, why=_LATE)))
        before.restore(own)
        own.wait_for(before.own)
        return load()


class StreamRunner(Runner):
    """A checksum covers the pass so far. It also follows what the passes leave in the source."""

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        super().__init__(job, position, worker)
        self.seeds = SeedLog(position)
        self.counters: dict[str, int] = {}
        self.changed: tuple[str, ...] = ()
        self.resumed_at: int | None = None  # a checksum of the state one batch after loading one
        self._has_just_resumed = False
        self._at_start: tuple[dict[str, int], Digest] | None = None  # of the pass under way

    @property
    def is_in_pass(self) -> bool:
        return self._at_start is not None

    def open(self, worker: int) -> None:
        self.seeds.call(-1, functools.partial(super().open, worker))

    def anchor(self, *, with_state: bool) -> Anchor:
        return super().anchor(with_state=with_state)._replace(changed=self.changed)

    def edge(self, *, is_whole: bool) -> Anchor:
        """Return an anchor for the next pass, if the present one were to end here."""
        kept, changed, parts = self.counters, self.changed, self.job.parts()
        if self._at_start is not None:
            before, digest = self._at_start
            kept = {
                path: number
                for path, number in counters.numbers(parts).items()
                if number > before.get(path, 0) or (path in kept and not is_whole)
            }
            changed = tuple(sorted({*changed, *digest.differences(Digest.of(parts))}))
        return self.anchor(with_state=False)._replace(counters=kept, changed=changed)

    def end_pass(self, *, is_whole: bool) -> Anchor:
        if not is_whole:
            self.job.end_pass()  # now, as a generator may count the pass when it is closed
        edge = self.edge(is_whole=is_whole)
        self.counters, self.changed, self._at_start = dict(edge.counters), edge.changed, None
        return edge

    def go_to(self, anchor: Anchor) -> None:
        if anchor.random is None and anchor.before.steps:  # the trainer has begun the pass itself
            return
        self.job.end_pass()
        counters.restore(self.job.parts(), anchor.counters)
        super().go_to(anchor)
        self.counters, self.changed, self._at_start = dict(anchor.counters), anchor.changed, None
        self._has_just_resumed = anchor.state is not None and self.job.is_in_pass
        if self.job.is_in_pass:
            self._note_start()

    def step(self, request: Request, arena: Arena, *, checked: bool = True) -> Any:
        began, decoded = time.monotonic(), request()
        load = functools.partial(self.job.load, decoded, arena)
        if begins_pass := isinstance(decoded, NewPass):
            self._note_start()
        product = None
        try:
            if self._has_just_resumed:  # __iter__ runs again, so the recorded seeds do not fit
                return (product := load())
            return (product := self.seeds.call(self.steps, load, begins_pass=begins_pass))
        except Exception as error:
            product = type(error).__qualname__
            raise
        finally:
            if not begins_pass:
                self.checksum = _checksum(product, (self.answers and self.checksum) or 0)
            self.steps, self.answers = self.steps + 1, 0 if begins_pass else self.answers + 1
            self.seconds += time.monotonic() - began
            if self._has_just_resumed and self.worker is not None:
                self.resumed_at = self.states.checksum()
            self._has_just_resumed = False

    def _note_start(self) -> None:
        parts = self.job.parts()
        self._at_start = counters.numbers(parts), Digest.of(parts)


def _checksum(product: Any, start: int) -> int:
    with contextlib.suppress(Exception):  # a batch that cannot be read is still delivered
        return fingerprint(product, start)
    return start
