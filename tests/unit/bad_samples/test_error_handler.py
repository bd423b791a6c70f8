"""Whether a failed sample is retried, left out or raised."""

import random

import pytest

from sturdyloader import BadBatch, LoaderError, Policy
from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.protocol.status_page import StatusPage

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("error", "settings", "is_skipped"),
    [
        (OSError(), {"on_error": "skip"}, True),
        (BadBatch("bad"), {"on_error": "replace"}, True),
        (LoaderError("ours"), {"on_error": "skip"}, False),
        (OSError(), {"on_error": "skip", "retries": 1}, False),
        (OSError(), {}, False),
    ],
)
def test_only_faults_of_the_data_are_skipped_and_only_after_retries(error, settings, is_skipped):
    handler = ErrorHandler(Policy(**settings), StatusPage(), pytest.fail)
    assert handler.try_skip(error, SampleRef("sample 1", 1)) == is_skipped == bool(handler.skips)


def test_retries_draw_the_same_numbers_and_pause_twice_as_long_each_time():
    def load():
        draws.append(random.random())
        raise OSError("not yet")

    draws, events = [], []
    handler = ErrorHandler(Policy(retries=3, retry_delay=0.001), StatusPage(), events.append)
    with pytest.raises(OSError, match="not yet"):
        handler.with_retries(load, None)
    assert draws == draws[:1] * 4
    assert [each.text.rpartition("Retry ")[2] for each in events] == [
        f"{retry} of 3 in {pause} s" for retry, pause in [(1, 0.001), (2, 0.002), (3, 0.004)]
    ]
