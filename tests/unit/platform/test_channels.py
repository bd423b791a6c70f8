"""Both ends of a channel in one process, on every system."""

import os
import threading

import numpy as np
import pytest

from sturdyloader.platform import Channel, Mapping, Segment, Waker, wait

pytestmark = pytest.mark.portable


def connected(*, blocking=False):
    near, far = Channel.pair()
    near.meet(os.getpid())
    return near, Channel(far, blocking=blocking)


def test_sending_never_blocks_and_all_arrives_in_order():
    near, far = connected()
    messages = [os.urandom(size) for size in (1, 5_000_000, 65_500, 0, 300_000)]
    for message in messages:
        near.send(message)
    assert near.has_unsent
    arrived = []
    while len(arrived) < len(messages):
        assert wait([near, far], None, 60)
        near.flush()
        arrived += far.take_arrived()
    assert arrived == [(message, []) for message in messages]


def test_handles_arrive_with_their_message():
    near, far = connected(blocking=True)
    segments = [Segment(size=4096) for _ in range(2)]
    for number, segment in enumerate(segments, 1):
        np.asarray(Mapping(segment, 4096))[:] = number
    near.send("before")
    near.send("with", [segment.handle for segment in segments])
    del segments, segment
    assert far.receive() == ("before", [])
    message, handles = far.receive()
    contents = [set(np.asarray(Mapping(Segment(handle), 4096)).tolist()) for handle in handles]
    assert (message, contents) == ("with", [{1}, {2}])


def test_what_was_sent_whole_outlasts_its_sender_and_the_rest_is_dropped():
    near, far = connected()
    near.send("whole")
    near.send(bytes(50_000_000))
    near.close()
    arrived = []
    while not far.ended:
        assert wait([far], None, 60) == [far]
        arrived += far.take_arrived(to_the_end=True)
    assert arrived == [("whole", [])]
    far.send("to nobody")
    assert not far.has_unsent


def test_waiting_on_more_channels_than_windows_takes_at_once():
    pairs = [connected() for _ in range(70)]
    nears = [near for near, _ in pairs]
    assert wait(nears, None, 0.01) == []
    pairs[-1][1].send("last")
    assert wait(nears, Waker(), 60) == nears[-1:]
    assert nears[-1].take_arrived() == [("last", [])]


def test_another_thread_can_end_a_wait():
    waker, (near, _far) = Waker(), connected()
    threading.Thread(target=waker.wake).start()
    assert wait([near], waker, 10_000) == []
