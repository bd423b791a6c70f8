from sturdyloader.memory.admission import PATIENCE, UNKNOWN_NEED, Admission, Running
from sturdyloader.memory.decision import reserve
from sturdyloader.platform.job_memory import Room

GIB = 1 << 30


def room(usable):
    return Room(16 * GIB, usable + reserve(Room(16 * GIB, 0, "")), "")


def test_one_call_always_fits():
    admission = Admission()
    admission.learn("f", 99 * GIB)
    assert admission.fits("f", room(0), [])


def test_running_calls_keep_what_they_have_yet_to_take():
    admission = Admission()
    admission.learn("f", 4 * GIB)
    assert admission.fits("f", room(7 * GIB), [Running("f", GIB, False)])
    assert not admission.fits("f", room(7 * GIB - 1), [Running("f", GIB, False)])


def test_an_unknown_need_is_assumed_until_a_call_stops_growing():
    admission, free = Admission(), UNKNOWN_NEED // 2
    assert not admission.fits("f", room(free), [Running("f", free, False)])
    assert admission.fits("f", room(free), [Running("f", free, True)])
    assert not admission.fits("g", room(free), [Running("f", free, True)])


def test_one_large_call_is_forgotten_in_time():
    admission, others = Admission(), [Running("f", 0, False)]
    admission.learn("f", 9 * GIB)
    for _ in range(32):
        assert not admission.fits("f", room(GIB), others)
        admission.learn("f", GIB // 4)
    assert admission.fits("f", room(GIB), others)


def test_a_call_waits_for_memory_that_others_have_taken_but_not_for_ever():
    admission = Admission()
    admission.learn("f", 4 * GIB)
    admission.note_room(room(9 * GIB), 0, now=1, has_all_workers=True)
    assert not admission.must_wait("f", now=1)
    for now, waits in ((2, True), (PATIENCE, True), (PATIENCE + 3, False)):
        admission.note_room(room(GIB), 0, now, has_all_workers=True)
        assert admission.must_wait("f", now) == waits


def test_the_room_of_a_worker_that_is_being_replaced_is_not_waited_for():
    admission = Admission()
    admission.learn("fill", 2 * GIB)
    for free, is_whole in (GIB, True), (3 * GIB, False), (GIB, True):
        admission.note_room(room(free), 0, now=1, has_all_workers=is_whole)
    assert not admission.must_wait("fill", 1)


def test_calls_that_unread_results_have_held_back_go_on_when_the_caller_waits(monkeypatch):
    admission = Admission()
    admission.learn("fill", GIB)
    admission.note_room(room(9 * GIB), 0, now=1, has_all_workers=True)
    admission.note_room(room(GIB), 0, now=2, has_all_workers=True)
    assert admission.must_wait("fill", 2)
    monkeypatch.setattr("sturdyloader.memory.admission.waiting_readers", {"one"})
    assert not admission.must_wait("fill", 2)
