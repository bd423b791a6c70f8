"""Sending orders and reading reports, and which thread does it.

Usually it is the loop's, at the price of two wake-ups and two hand-overs of the GIL for each batch.
A small batch costs less than that. So while the caller takes batches in quick succession, the loop
stands back and the caller does the routine itself.

A signal handler may raise in the caller at any point. If that cuts a step short, the books can no
longer be trusted, and the pool ends.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from sturdyloader.errors import LoaderError, interrupted
from sturdyloader.platform import channel, locks
from sturdyloader.platform.channel import Channel
from sturdyloader.platform.memory import error_number
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.link import WorkerHandle
from sturdyloader.pool.mailbox import Mailbox
from sturdyloader.pool.supervisor import Seat, Supervisor, Task
from sturdyloader.pool.workers import WorkerManager
from sturdyloader.transport.ring import Ring
from sturdyloader.worker.meter import QUICK


class FastPath:
    def __init__(
        self,
        mailbox: Mailbox,
        supervisor: Supervisor,
        staff: WorkerManager,
        traffic: Dispatcher,
        ring: Ring,
        *,
        is_shared: bool,
    ) -> None:
        self._mailbox = mailbox
        self._supervisor = supervisor
        self._staff = staff
        self._traffic = traffic
        self._ring = ring
        self._is_shared = is_shared and Channel.SERVES_ANY_THREAD
        self.lock = locks.Lock()  # on all of the pool's state
        self._lines: dict[Channel, WorkerHandle] = {}
        self._last_submission = 0.0
        self._claimed_until = 0.0
        self._loop_stands_back = False
        self._holder: int | None = None  # the caller's thread, during a step
        self._fault: BaseException | None = None
        self.is_torn = False  # a step of the caller's has not come to its end

    # For whoever has the lock.

    def dispatch(self) -> None:
        mailbox = self._mailbox
        while mailbox.inbox:
            self._supervisor.submit(mailbox.inbox.popleft())
        mailbox.wants_slots = True  # first, so that no slot comes free unnoticed
        self._ring.collect()
        mailbox.wants_slots = self._supervisor.dispatch(self._send)

    def read(self, ready: list[Channel]) -> None:
        staff = self._staff
        for line in ready:
            if (link := self._lines.get(line)) and staff.links.get(link.seat.index) is link:
                staff.read(link)
                if line.ended:
                    self._loop_stands_back = False

    def _send(self, seat: Seat, task: Task) -> bool:
        return self._traffic.send(self._staff.links[seat.index], task)

    # For the loop's thread, with the lock.

    def take_over(self) -> None:
        """Raise what went wrong in the caller's hands."""
        self._loop_stands_back = False
        if self.is_torn:
            raise self._fault or interrupted()

    def divide_work(self) -> None:
        """Stand back if the caller wants that, and no worker is coming or going."""
        staff = self._staff
        self._lines = {link.channel: link for link in staff.links.values()}
        self._loop_stands_back = (
            self._claimed_until > time.monotonic()
            and self._supervisor.has_produced
            and staff.is_settled
            and not staff.awaits_pids
        )

    # For the loop's thread, without the lock.

    def idle(self, until: float) -> list[Channel]:
        """Wait for the loop's next event, and return the channels that are ready."""
        mailbox, control = self._mailbox, self._staff.spawner.control
        lines = [control] if control else []
        if not self._loop_stands_back:
            return channel.wait([*self._lines, *lines], mailbox.waker, until - time.monotonic())
        ready: list[Channel] = []
        while self._loop_stands_back and not ready and not mailbox.woken:
            if (left := min(until, self._claimed_until) - time.monotonic()) <= 0:
                break
            ready = channel.wait(lines, mailbox.waker, left)
        return ready

    # For the caller's thread.

    @property
    def is_held_up_by_this_thread(self) -> bool:
        """Whether a signal handler asks, in the middle of a step. It must not wait for the loop."""
        return self._holder == threading.get_ident()

    def submit(self, task: Task) -> None:
        self._mailbox.inbox.append(task)
        if self._is_shared:
            now = time.monotonic()
            if now - self._last_submission < QUICK:
                self._claimed_until = now + 2 * QUICK
            self._last_submission = now
        if not self._step(self.dispatch):
            self._mailbox.wake_loop()

    def wait(self, seconds: float) -> None:
        """Return when something may have arrived, or after `seconds`."""
        mailbox = self._mailbox
        if self._loop_stands_back:
            left = min(seconds, self._claimed_until - time.monotonic())
            if (
                left > 0
                and (not mailbox.wants_slots or self._step(self.dispatch))
                and self._step(self.read, channel.wait(self._lines, None, left))
            ):
                return
        if self.is_held_up_by_this_thread:
            raise interrupted()
        if self._claimed_until:
            self._claimed_until = 0
            mailbox.wake_loop()
        self.offer_slots()
        mailbox.sleep(seconds)

    def offer_slots(self) -> None:
        """A slot that has come free wakes nobody by itself."""
        if self._mailbox.wants_slots and not self._loop_stands_back:
            self._mailbox.wake_loop()

    def _step(self, work: Callable[..., None], *arguments: Any) -> bool:
        """Do `work` if the loop stands back. Return whether it still does."""
        if not self._loop_stands_back or self.lock.locked():
            return False
        with self.lock:
            if self._loop_stands_back:
                try:
                    self._holder, self.is_torn = threading.get_ident(), True
                    work(*arguments)
                    self.is_torn = False
                except BaseException as error:
                    self._loop_stands_back, self.is_torn = False, True
                    if not isinstance(error, LoaderError) and error_number(error) is None:
                        self._mailbox.fail(interrupted())
                        raise
                    self._fault = error.with_traceback(None)  # the loop reports it as its own
                finally:
                    self._holder = None
            return self._loop_stands_back
