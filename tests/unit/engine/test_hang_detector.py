"""When a worker counts as hung, with no processes and no waiting."""

import pytest

from sturdyloader import Policy
from sturdyloader.engine.hangs import Alarm, HangDetector
from sturdyloader.platform.procinfo import Activity
from sturdyloader.protocol.status_page import Phase, Status

pytestmark = pytest.mark.portable


def alarms(phase, activity, seconds, waits_for_input=False):
    """What the default policy makes of a worker that stays on one step."""
    detector, status, raised = HangDetector(Policy(), waits_for_input), Status(phase, 0, 1, 1), {}
    for tick in range(4 * seconds):
        alarm = detector.observe(0.25, status, 0, lambda tick=tick: activity(tick / 4))
        raised.setdefault(alarm, tick / 4)
    return {alarm: round(second) for alarm, second in raised.items() if alarm}


def test_the_default_timeline():
    def idle(second):
        return Activity(7 + second / 50_000, 100, 10**9, False, False)

    assert alarms(Phase.LOAD, idle, 600) == {Alarm.SLOW: 60, Alarm.STALLED: 305}
    assert alarms(Phase.LOAD, idle, 6000, waits_for_input=True) == {Alarm.SLOW: 60}
    for alive in (
        lambda second: idle(0)._replace(cpu_seconds=second / 100),
        lambda second: idle(0)._replace(io_bytes=int(second // 200)),
        lambda second: idle(0)._replace(debugged=True),
        lambda second: None,
    ):
        assert alarms(Phase.LOAD, alive, 6000) == {Alarm.SLOW: 60}
