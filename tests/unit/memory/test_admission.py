from sturdyloader.memory.calls import UNKNOWN_NEED, Admission, Running

GIB = 1 << 30


def test_one_call_always_fits():
    admission = Admission()
    admission.learn("f", 99 * GIB)
    assert admission.fits("f", 0, [])


def test_running_calls_keep_what_they_have_yet_to_take():
    admission = Admission()
    admission.learn("f", 4 * GIB)
    assert admission.fits("f", 7 * GIB, [Running("f", GIB, False)])
    assert not admission.fits("f", 7 * GIB - 1, [Running("f", GIB, False)])


def test_an_unknown_need_is_assumed_until_a_call_stops_growing():
    admission, free = Admission(), UNKNOWN_NEED // 2
    assert not admission.fits("f", free, [Running("f", free, False)])
    assert admission.fits("f", free, [Running("f", free, True)])
    assert not admission.fits("g", free, [Running("f", free, True)])


def test_one_large_call_is_forgotten_in_time():
    admission, others = Admission(), [Running("f", 0, False)]
    admission.learn("f", 9 * GIB)
    for _ in range(32):
        assert not admission.fits("f", GIB, others)
        admission.learn("f", GIB // 4)
    assert admission.fits("f", GIB, others)
