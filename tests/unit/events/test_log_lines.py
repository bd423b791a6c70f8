"""Events as log lines."""

import types

import pytest

from sturdyloader.events import log_lines
from sturdyloader.events import types as events
from sturdyloader.text.private_text import PrivateText, formatted

pytestmark = pytest.mark.portable


def test_a_notice_shows_private_text_only_on_the_console(warnings_logged):
    text = formatted("{what} fails", what=PrivateText("{Smith} %s", "a sample"))
    log_lines.TextLog().write(notice := events.Notice(text))
    assert warnings_logged() == ["sturdyloader: {Smith} %s fails"]
    assert notice.without_data().line() == "a sample fails"


def test_a_flood_is_summarised_each_minute_until_it_is_quiet_again(monkeypatch):
    def at(seconds, *happenings):
        clock.monotonic, lines[:] = lambda: 10_000 + seconds, []
        for event in filter(log.wants, happenings):
            log.write(event)
        return lines

    monkeypatch.setattr(log_lines, "time", clock := types.SimpleNamespace())
    log, lines, refused = log_lines.TextLog(), [], events.Notice("Why.", "start refused")
    log.echo = lines.append
    assert len(at(0, *[refused] * 8)) == 5
    assert at(59, refused, events.Heartbeat()) == []
    assert at(61, events.Heartbeat(), events.Heartbeat()) == [
        "4 more warnings about workers: start refused: 4. stats().faults has the latest faults."
    ]
    assert at(62, refused, events.WorkersStopped(at_exit=True)) == []
    assert at(663, refused) == ["Why."]
