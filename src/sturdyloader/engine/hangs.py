"""When a process has been idle or slow for too long. Like the supervisor, this only decides."""

import enum
import math
from collections.abc import Callable

from sturdyloader.platform.procinfo import Activity
from sturdyloader.policy import Policy
from sturdyloader.protocol.status_page import Phase, Status

_IDLE_CPU_SHARE = 0.001  # what a sleeping poll loop or a heartbeat thread uses
_LONGEST_STEP = 1.0  # after which a replay that is out of time does not end by itself
_POLLS = 3  # wake-ups of an idle process, beyond which it is checking for something


class Alarm(enum.Enum):
    SLOW = enum.auto()  # worth a line in the log
    OVERDUE = enum.auto()  # past `hang_timeout`
    REPLAY_OVERDUE = enum.auto()  # past `replay_timeout`, and blocked in a stream's step
    STALLED = enum.auto()  # no CPU and no I/O. It may only be waiting, which `stalls` finds out
    STARVED = enum.auto()  # the same, in a stream whose input a dead worker may have taken along
    STOPPED = enum.auto()  # by a signal

    def cause(self, policy: Policy) -> str:
        if self is Alarm.OVERDUE:
            return f"over hang_timeout={policy.hang_timeout:g} s"
        if self is Alarm.REPLAY_OVERDUE:
            return f"over replay_timeout={policy.replay_timeout:g} s"
        return "stopped by a signal" if self is Alarm.STOPPED else "no CPU use or I/O"


def tick_length(policy: Policy) -> float:
    limits = policy.hang_timeout, policy.stall_warning, policy.stall_timeout
    return max(0.01, min([1.0, *(limit for limit in limits if limit)]) / 4)


class HangDetector:
    """Watches one process. Time counts only as it is passed in, so a suspended job loses none."""

    def __init__(
        self,
        policy: Policy,
        may_wait_for_input: bool,
        follows_a_crash: bool = False,
        may_be_long: bool = False,
        replayed_for: float = 0,
    ) -> None:
        self._policy = policy
        self._may_wait_for_input = may_wait_for_input
        self._follows_a_crash = follows_a_crash
        self._may_be_long = may_be_long
        self._replayed_for = replayed_for  # with its predecessors
        self._step: object = None
        self.reset()

    def reset(self) -> None:
        """The process has moved on, or has nothing to do."""
        self.stuck_for = self.idle_for = 0.0
        self._unmeasured = 0.0
        self._baseline: Activity | None = None
        self._warned = self.is_polling = self._was_disturbed = False

    def disturb(self) -> None:
        """We have had it write its stack, which is no sign that it is getting anywhere."""
        self._was_disturbed = True

    @property
    def slow_for(self) -> float:
        """A step that may be long is slow only while it is idle."""
        return self.idle_for if self._may_be_long else self.stuck_for

    def observe(
        self, elapsed: float, status: Status, answered: int, measure: Callable[[], Activity | None]
    ) -> Alarm | None:
        """Account for `elapsed` seconds in which the process had work."""
        self._replayed_for += elapsed * (status.phase is Phase.REPLAY)
        if (status.beat, answered) != self._step:
            self._step = status.beat, answered
            self.reset()
            return None
        self.stuck_for += elapsed
        policy, starting = self._policy, status.phase <= Phase.START
        allowed = (policy.hang_timeout or math.inf) * status.samples
        if self.stuck_for > allowed and not starting:
            return Alarm.OVERDUE
        is_overdue = status.phase is Phase.REPLAY and self._replayed_for > policy.replay_timeout
        if is_overdue and self._may_wait_for_input and self.stuck_for > _LONGEST_STEP:
            return Alarm.REPLAY_OVERDUE
        # Start-up is not a sample, so it may take longer as long as it is active.
        limits = [policy.stall_timeout, policy.hang_timeout if starting else None]
        limit = min(filter(None, limits), default=math.inf)
        first = min(limit, (self._may_be_long and policy.stall_warning) or math.inf)
        alarm = self._check_activity(elapsed, first, measure) if first < math.inf else None
        if alarm is not None and self.idle_for >= limit:
            if alarm is Alarm.STOPPED:
                return alarm
            if starting and self.idle_for >= (policy.hang_timeout or math.inf):
                return Alarm.OVERDUE
            if not (self._may_wait_for_input and status.phase in (Phase.LOAD, Phase.REPLAY)):
                return alarm
            if self._follows_a_crash and answered <= 1:  # the first answer may only start a pass
                return Alarm.STARVED
        if policy.stall_warning and self.slow_for > policy.stall_warning and not self._warned:
            self._warned = True
            return Alarm.SLOW
        return None

    def _check_activity(
        self, elapsed: float, limit: float, measure: Callable[[], Activity | None]
    ) -> Alarm | None:
        self._unmeasured += elapsed
        if self._unmeasured < min(limit / 10, 5):
            return None
        self.idle_for += self._unmeasured
        self._unmeasured = 0.0
        now = measure()
        if self._was_disturbed and self._baseline is not None:
            self._baseline, self._was_disturbed = now, False
        then = self._baseline
        if (
            now is None
            or then is None
            or now.debugged
            or abs(now.cpu_seconds - then.cpu_seconds) > limit * _IDLE_CPU_SHARE
            or now.io_bytes != then.io_bytes
            or now.memory > then.memory
        ):
            self._baseline, self.idle_for, self.is_polling = now, 0.0, False
            return None
        self.is_polling |= now.wakeups - then.wakeups > _POLLS
        if self.idle_for < limit:
            return None
        return Alarm.STOPPED if now.stopped else Alarm.STALLED
