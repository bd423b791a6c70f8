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
from sturdyloader.objects.counters import Numbers, Slot
from sturdyloader.objects.watch import Baseline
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
        self.now = Progress()

    @property
    def now(self) -> Progress:
        return Progress(self.steps, self.answers, self.checksum, self.seconds)

    @now.setter
    def now(self, progress: Progress) -> None:
        self.steps, self.answers, self.checksum, self.seconds = progress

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
        self.now = anchor.before

    def step(self, request: Request, arena: Arena, *, checked: bool) -> Any:
        raise NotImplementedError


class MapRunner(Runner):
    """A checksum covers one batch, and the numbers that it has drawn."""

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        super().__init__(job, position, worker)
        anchors = filter(None, (position.witness, position.latest))
        self.watched = {slot[0] for each in anchors for slot in each.counters}  # numbers' owners
        self._first_numbers: Numbers | None = None
        self.baseline = Baseline([])  # taken with those
        # Threads take their random draws in any order.
        self.varies = position.varies or (
            worker is not None and job.errors.policy.fetch_threads > 1
        )
        self.ended_at = 0.0  # the latest step
        # The numbers that an anchor puts back, as a new copy has them. None is for a missing key.
        self.counts_with: dict[Slot, float | None] = {}

    def anchor(self, *, with_state: bool) -> Anchor:
        anchor = super().anchor(with_state=with_state)
        if self.own.watch.has_changed_number():
            self.watch_what_has_moved()
        return anchor._replace(counters=self.own.numbers(self.watched) if self.watched else {})

    def watch_what_has_moved(self) -> None:
        """Have anchors hold the numbers of each object in which one differs from the first call."""
        now = self.own.numbers()
        if self._first_numbers is None:
            self._first_numbers, self.baseline = now, self.own.watch.baseline()
        first = self._first_numbers
        self.watched |= {slot[0] for slot, number in now.items() if number != first.get(slot)}
        self.own.watch.remember_numbers(but=self.watched)

    def open(self, worker: int) -> None:
        super().open(worker)
        self.watch_what_has_moved()
        if self.salt:
            self.own.reseed(self.salt, worker)

    def go_to(self, anchor: Anchor) -> None:
        dicts = counters.dicts_of(self.counts_with)  # which may count for each key
        recorded = dicts & counters.dicts_of(anchor.counters)
        numbers = {
            slot: anchor.counters.get(slot, new)
            for slot, new in self.counts_with.items()
            if new is not None and slot[0] not in recorded
        } | {slot: number for slot, number in anchor.counters.items() if slot[0] in recorded}
        counters.restore(self.job.parts(), numbers, whole=dicts)
        super().go_to(anchor)
        self.own.wait_for(anchor.random.own if anchor.random else {})

    def undo_draws_since(self, state: RandomState) -> bool:
        """Return False if a generator that was made since cannot be taken away again."""
        if not self.own.remove_all_but(state.own):
            return False
        state.restore(self.own)
        self.own.wait_for(state.own)
        return True

    def step(self, request: Request, arena: Arena, *, checked: bool) -> Any:
        began, product, errors = time.monotonic(), None, self.job.errors
        try:
            if errors.excluded or errors.retries_left or self.own.waiting or self.salt:
                return (product := self._load(request, arena))
            return (product := self.job.load(request(), arena))
        except Exception as error:
            product = type(error).__qualname__
            raise
        finally:
            self.steps += 1
            self.ended_at = now = time.monotonic()
            self.seconds += now - began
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
        # With the right draws, the batch may then ask for yet another.
        random, numbers = self.capture(), own.numbers() if self.counts_with else {}
        before = Anchor(self.now, None, self.states.pickled(), numbers)
        for _ in range(len(own.waiting) + 1):  # no more, as a dataset may drop generators too
            try:
                batch = load()
                if not own.has_arrivals():
                    return batch
            except Exception:
                if not own.has_arrivals():
                    raise
            self.go_to(before)
            has_all = counters.dicts_of(self.counts_with) <= counters.dicts_of(numbers)
            if not (has_all and self.undo_draws_since(random)):
                break
        if self.worker is None:
            raise LoaderError(f"the saved state cannot be resumed, as {_LATE}. Make them early.")
        raise WorkerExit(RetireRequest(Attempt(tried=routes.WITNESS_TRIES, why=_LATE)))


class StreamRunner(Runner):
    """A checksum covers the pass so far. It also follows what the passes leave in the source."""

    def __init__(self, job: Job, position: Position, worker: int | None) -> None:
        super().__init__(job, position, worker)
        self.seeds = SeedLog(position)
        self.counters: Numbers = {}
        self.changed: tuple[str, ...] = ()
        self.resumed_at: object = None  # where the source stood one step after loading a state
        self.at_first_fetch: bytes | None = None  # the global generators, if the trainer has drawn
        self._has_just_resumed = False
        self._at_start: Digest | None = None  # of the pass under way
        self._at_first_answer: Numbers = {}

    @property
    def is_in_pass(self) -> bool:
        return self._at_start is not None

    def open(self, worker: int) -> None:
        self.seeds.call(-1, functools.partial(super().open, worker))

    def anchor(self, *, with_state: bool) -> Anchor:
        return super().anchor(with_state=with_state)._replace(changed=self.changed)

    def edge(self, *, is_whole: bool) -> Anchor:
        """Return an anchor for the next pass, if the present one were to end here."""
        anchor = self.anchor(with_state=False)._replace(counters=self.counters)
        if (start := self._at_start) is None:
            return anchor
        now = Digest.of(self.job.parts(), is_quick=True)

        def counts(slot: Slot, number: float) -> bool:
            """An integer that was set once, such as a length, goes with data that a copy lacks."""
            before = start.numbers.get(slot, 0)
            if number == before:
                return slot in self.counters and (not is_whole or type(number) is float)
            is_once = number != before + 1 and number == self._at_first_answer.get(slot)
            return type(number) is float or (number > before and not is_once)

        kept = {slot: number for slot, number in now.numbers.items() if counts(slot, number)}
        # Without workers, what changes while a pass is left unfinished may be the trainer's doing.
        changes = start.differences(now) if is_whole or self.worker is not None else []
        return anchor._replace(counters=kept, changed=tuple(sorted({*self.changed, *changes})))

    def end_pass(self, *, is_whole: bool) -> Anchor:
        if not is_whole:
            self.job.end_pass()  # now, as a generator may count the pass when it is closed
        edge = self.edge(is_whole=is_whole)
        self.counters, self.changed, self._at_start = edge.counters, edge.changed, None
        return edge

    def go_to(self, anchor: Anchor) -> None:
        self.job.end_pass()
        counters.restore(self.job.parts(), anchor.counters)
        super().go_to(anchor)
        self.counters, self.changed, self._at_start = anchor.counters, anchor.changed, None
        self._has_just_resumed = anchor.state is not None and self.job.is_in_pass
        if self.job.is_in_pass:
            self._at_start = Digest.of(self.job.parts(), is_quick=True)

    def step(self, request: Request, arena: Arena, *, checked: bool = True) -> Any:
        began, decoded = time.monotonic(), request()
        load = functools.partial(self.job.load, decoded, arena)
        if begins_pass := isinstance(decoded, NewPass):
            self._at_start = Digest.of(self.job.parts(), is_quick=True)
        elif self.at_first_fetch and not self.answers:
            rng.restore(self.at_first_fetch)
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
            if self.answers == 1:
                self._at_first_answer = self.own.numbers()
            if self._has_just_resumed and self.answers > 1:
                self.resumed_at = self._place(product)
            self._has_just_resumed = False

    def is_stuck(self, product: Any) -> bool:
        """Whether a new pass has just begun at the place of a state that was loaded earlier."""
        is_first = self.answers == 1 and self.resumed_at is not None
        return is_first and self._place(product) == self.resumed_at

    def _place(self, product: Any) -> object:
        checksum = self.states.checksum()
        return checksum and (checksum, product is Signal.END)


def _checksum(product: Any, start: int) -> int:
    with contextlib.suppress(Exception):  # a batch that cannot be read is still delivered
        return fingerprint(product, start)
    return start
