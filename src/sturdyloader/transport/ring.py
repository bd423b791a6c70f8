"""The trainer's side of the ring: which slot belongs to whom.

A slot is free, lent to one worker, or published. A published slot is covered by a `Lease`, which
every array and tensor made from it refers to. The slot is free again when its lease is collected,
so no kind of view can outlive its bytes.

Where segments cannot grow, a slot is made to fit the recent batches and replaced when they outgrow
it. A batch that is larger than its slot travels in the message, like any that finds no room.

`Lease.hand_out` may be called from any thread. Everything else needs the dispatcher's lock.
"""

import contextlib
import itertools
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from sturdyloader.platform import Mapping, Segment, error_number
from sturdyloader.platform.handles import fork_lock, on_fork

HELD_LIMIT = 4
"""Slots that the trainer may hold. While it holds this many, batches are copied out."""

_SMALL = 1 << 20
_HISTORY = 64  # batches that must all be small before a large slot is given back
_UNLIMITED = 1 << 62
_numbers = itertools.count()


@dataclass(eq=False)
class Slot:
    number: int
    segment: Segment
    home: int  # the worker that wrote it last, and so has it mapped
    size: int = 0
    allowance: int = 0  # what its writer may grow it to; 0 unless lent
    mapping: Mapping | None = None
    lease: "weakref.ref[Lease] | None" = None
    awaited: bool = False  # being written, or published and not yet decoded
    detached: bool = False  # its memory belongs to the lease's holders for good


class Lease:
    """Keeps one published slot from being reused. NumPy sees it as an array of bytes."""

    def __init__(self, slot: Slot, mapping: Mapping, held: "list[weakref.ref[Lease]]") -> None:
        self._slot = slot
        self._mapping = mapping
        self._held = held
        self.must_copy = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._mapping.__array_interface__

    def hand_out(self) -> bool:
        """Ask to give the trainer views of the slot. If refused, copy the bytes."""
        if self.must_copy:
            return False
        with fork_lock:
            self._held[:] = [held for held in self._held if held() not in (None, self)]
            if len(self._held) >= HELD_LIMIT or self._slot.detached:
                return False
            self._held.append(weakref.ref(self))
            return True

    def mark_decoded(self) -> None:
        self._slot.awaited = False

    def detach(self) -> None:
        """Turn the slot into ordinary private memory of whoever holds views of it."""
        with fork_lock:
            if not self._slot.detached:
                self._slot.detached = True
                # Even if this fails the slot is never reused, so the batch stays intact.
                with contextlib.suppress(OSError):
                    self._mapping.make_private(self._slot.segment)


class Ring:
    def __init__(self, in_flight: int, memory_limit: int | None = None) -> None:
        self.slots: dict[int, Slot] = {}
        self._free: list[Slot] = []
        self._published: dict[int, Slot] = {}  # by the id of the weak reference to its lease
        self._returned: deque[weakref.ref[Lease]] = deque()
        self._held: list[weakref.ref[Lease]] = []
        self._recent: deque[int] = deque(maxlen=_HISTORY)
        self._peak = 0
        self.shortage: int | None = None  # the error number, once the system has refused a slot
        self.configure(in_flight, memory_limit)
        with fork_lock:
            _rings.add(self)

    def configure(self, in_flight: int, memory_limit: int | None) -> None:
        """Get ready for a new set of workers. No slot may be lent."""
        self._in_flight = in_flight
        self._most_batches = _UNLIMITED  # until memory runs short
        self._memory_limit = memory_limit or _UNLIMITED
        self.collect()
        for slot in list(self.slots.values()):
            if slot.awaited:  # earlier workers wrote it, and the caller may never take it
                self._let_go(slot)

    def set_in_flight(self, tasks: int) -> None:
        self._in_flight = tasks

    @property
    def budget(self) -> int:
        """How many batches the limits on memory allow."""
        return min(self._most_batches, self._memory_limit // max(self._peak, 1))

    @property
    def capacity(self) -> int:
        return max(1, min(self._in_flight + HELD_LIMIT, self.budget))

    @property
    def memory(self) -> int:
        return sum(slot.size for slot in list(self.slots.values()))

    @property
    def largest_batch(self) -> int:
        return self._peak

    def keep_fewer(self, slots: int, least: int, pinned: int = 0) -> int:
        """Keep at most `slots` batches from now on, if that frees `least` bytes. Return those."""
        sizes = sorted([*(slot.size for slot in self.slots.values()), *[self._peak] * pinned])
        spare = sum(sizes[: max(len(sizes) - slots, 0)])
        if slots >= self._most_batches or spare < least:
            return 0
        self._most_batches = slots
        self.collect()
        return spare

    def lend(self, worker: int, *, idle: bool, urgent: bool) -> Slot | None:
        """Return a slot for `worker` to write, or None if it had better wait for one of its own.

        Slots stay with one worker where possible, which spares every worker mapping all of them.
        A large slot is added only for an `idle` worker, and moved only for an `urgent` task.
        """
        slot = None
        for free in self._free:
            if free.home == worker:
                slot = free  # the one freed last, which is likeliest to be in the cache
        are_small = bool(self._recent) and self._peak < _SMALL
        if slot is None and (are_small or (idle and self._would_use_another())):
            slot = self._add(worker)
        if slot is None and urgent:
            slot = self._free[-1] if self._free else self._add(worker)
        if slot is not None:
            self._free.remove(slot)
            slot.home, slot.awaited, slot.allowance = worker, True, self._allowance(slot)
        return slot

    def awaits(self, worker: int) -> bool:
        """Whether a batch from `worker` is on its way to the trainer through the ring."""
        return any(slot.awaited and slot.home == worker for slot in self.slots.values())

    def publish(self, slot: Slot, size: int, used: int) -> Lease | None:
        """The writer is done: the slot is `size` bytes long, of which a batch fills `used`."""
        slot.size, slot.allowance = size, 0
        if used == 0:
            self._release(slot)
            return None
        if slot.mapping is None or slot.mapping.size < used:
            slot.mapping = None
            try:
                slot.mapping = Mapping(slot.segment, size)
            except OSError:
                self.drop(slot)
                raise
        lease = Lease(slot, slot.mapping, self._held)
        # A C callback: it only enqueues, and a KeyboardInterrupt cannot land in it.
        slot.lease = weakref.ref(lease, self._returned.append)
        self._published[id(slot.lease)] = slot
        return lease

    def give_away(self, slot: Slot, lease: Lease | None) -> None:
        """Take a slot that was just published out of the ring. It is the lease's for good."""
        if lease is None:
            self._free.remove(slot)
        self._let_go(slot)

    def record_need(self, size: int) -> None:
        """Note how many bytes a batch took, or would have taken in a large enough slot."""
        self._recent.append(size)
        if size != self._peak:
            self._peak = max(self._recent)

    def reclaim(self, slot: Slot) -> None:
        """The writer is known to be dead."""
        slot.size, slot.allowance = slot.segment.size, 0
        self._release(slot)

    def drop(self, slot: Slot) -> None:
        """Never use `slot` again, for instance because its writer may still be alive."""
        with fork_lock:
            del self.slots[slot.number]
            slot.mapping = None
            if slot.detached:
                slot.segment.handle.close()
            else:
                slot.segment.discard()

    def collect(self) -> None:
        """Free the slots whose leases have ended, and give back memory that is no longer needed."""
        while self._returned:
            slot = self._published.pop(id(self._returned.popleft()), None)
            if slot is None:
                continue
            slot.lease = None
            if slot.detached:
                self.drop(slot)
            else:
                self._release(slot)
        if not self._free:
            return
        capacity = self.capacity
        largest = self._memory_limit // capacity
        if len(self._recent) == _HISTORY:
            largest = min(largest, 2 * self._peak + _SMALL)
        smallest = 0 if Segment.GROWS else min(self._peak, largest)
        for slot in list(self._free):
            if not smallest <= slot.size <= largest or len(self.slots) > capacity:
                self._free.remove(slot)
                self.drop(slot)

    def close(self) -> None:
        """Free all memory, except what batches still in use need."""
        with fork_lock:
            for slot in list(self.slots.values()):
                self._let_go(slot)
            self._free.clear()

    def _let_go(self, slot: Slot) -> None:
        if slot.lease is not None:
            self._published.pop(id(slot.lease), None)
            if (lease := slot.lease()) is not None:
                lease.detach()
        self.drop(slot)

    def _would_use_another(self) -> bool:
        """Beyond one for each task, a slot only pays if a slow trainer has let all fill up."""
        slots = self.slots.values()
        return len(slots) < self._in_flight or all(slot.lease is not None for slot in slots)

    def _add(self, worker: int) -> Slot | None:
        if len(self.slots) >= self.capacity:
            return None
        size = 0
        if not Segment.GROWS:
            size = min(max(self._peak * 9 // 8, _SMALL), self._room_beside(None))
            if size <= 0:
                return None
        try:
            slot = Slot(next(_numbers), Segment(size=size), worker, size)
        except OSError as error:  # make do with the slots there are
            if error.errno is None:  # raised by a signal handler
                raise
            self.shortage = error_number(error)
            return None
        self.slots[slot.number] = slot
        self._free.append(slot)
        return slot

    def _release(self, slot: Slot) -> None:
        slot.awaited = False
        self._free.append(slot)

    def _allowance(self, slot: Slot) -> int:
        return max(slot.size, self._room_beside(slot)) if Segment.GROWS else slot.size

    def _room_beside(self, slot: Slot | None) -> int:
        """Return the bytes that this slot, or a new one, may have."""
        if self._memory_limit == _UNLIMITED:
            return _UNLIMITED
        others = [other for other in self.slots.values() if other is not slot]
        room = self._memory_limit - sum(max(other.size, other.allowance) for other in others)
        return min(room, self._memory_limit // self.capacity)

    def _detach_held(self) -> None:
        for held in self._held:
            if (lease := held()) is not None:
                lease.detach()

    def _forget_slots(self) -> None:
        for slot in self.slots.values():
            slot.mapping = None
        self.slots.clear()


_rings: "weakref.WeakSet[Ring]" = weakref.WeakSet()


def _before_fork() -> None:
    # The child's copy of a lease cannot hold the parent's slot, so held slots leave the ring.
    fork_lock.acquire()
    for ring in list(_rings):
        ring._detach_held()


def _after_fork_in_child() -> None:
    for ring in list(_rings):
        ring._forget_slots()
    fork_lock.release()


on_fork(before=_before_fork, after_in_parent=fork_lock.release, after_in_child=_after_fork_in_child)
