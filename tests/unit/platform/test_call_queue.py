"""Calls made in order, in a thread that holds nobody up."""

import functools
import sys
import threading

import pytest

from sturdyloader.platform.threads import CallQueue

pytestmark = pytest.mark.portable


@pytest.fixture
def queue():
    return CallQueue("sturdyloader-test")


def test_each_threads_calls_are_made_once_and_in_order(queue):
    def produce(number):
        for count in range(300):
            queue.put(functools.partial(made[number].append, count))
            if count % 7 == 0:
                queue.flush()
                complete.append(len(made[number]) == count + 1)

    made, complete, interval = [[] for _ in range(4)], [], sys.getswitchinterval()
    threads = [threading.Thread(target=produce, args=(number,)) for number in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    queue.flush()
    assert made == [list(range(300))] * 4
    assert set(complete) == {True}


def test_a_call_that_blocks_is_waited_for_once_and_loses_no_later_one(queue):
    release, made = threading.Event(), []
    queue.put(release.wait)
    queue.flush(0.2)
    queue.put(lambda: made.append(1))
    for _ in range(10_000):  # which would outlast the test's timeout
        queue.flush(0.2)
    assert made == []
    queue.put((done := threading.Event()).set)
    release.set()
    assert done.wait(60)
    assert made == [1]


def test_a_call_may_raise_exit_or_flush_and_the_rest_are_made(queue, capsys):
    made = []
    queue.put(lambda: 1 / 0)
    queue.put(sys.exit)
    queue.put(lambda: queue.flush(1000))
    queue.put(lambda: made.append(1))
    queue.flush()
    assert (made, "ZeroDivisionError" in capsys.readouterr().err) == ([1], True)


def test_without_a_thread_the_calls_wait_for_whoever_flushes(queue, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    made = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    queue.put(lambda: made.append(threading.current_thread()))
    queue.wait(1000)
    assert made == []
    queue.flush()
    assert made == [threading.current_thread()]


def test_a_signal_handlers_error_is_not_taken_for_a_refused_thread(queue, monkeypatch):
    def interrupted(thread):
        raise RuntimeError("out of time")

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(RuntimeError, match="out of time"):
        queue.put(int)
