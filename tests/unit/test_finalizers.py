"""Ctrl-C may cut a constructor short. No second traceback must follow it."""

import pytest

from sturdyloader import MultiThreadedAugmenter, NonDetMultiThreadedAugmenter, Pool
from sturdyloader.dataloader.iterators import WorkerIterator
from sturdyloader.platform import Channel, Mapping
from sturdyloader.platform.handles import Handle

pytestmark = pytest.mark.portable

AUGMENTERS = MultiThreadedAugmenter, NonDetMultiThreadedAugmenter


@pytest.mark.parametrize("cls", [Handle, Channel, Mapping, WorkerIterator, Pool, *AUGMENTERS])
def test_an_object_whose_constructor_never_ran_is_dropped_quietly(cls, monkeypatch):
    errors = []
    monkeypatch.setattr("sys.unraisablehook", lambda raised: errors.append(raised.exc_value))
    cls.__new__(cls)
    assert errors == []
