"""What a position names under each way of recovery."""

import pickle

import pytest

from sturdyloader.protocol.samples import Indices, SampleRef
from sturdyloader.protocol.tasks import Reissue, Replay, Reseed

pytestmark = pytest.mark.portable

CATALOG = [SampleRef(f"file {name}", name) for name in "abc"]


@pytest.mark.parametrize(
    ("recovery", "position", "suspects", "text"),
    [
        (Reissue(batched=True), 1, (), "sample 8"),
        (Reissue(batched=True), 2, (), "sample 30"),
        (Reissue(batched=True), None, (), "the batch of samples [7, 8]"),
        (Reissue(), None, (), "sample [7, 8]"),
        (Reseed(CATALOG), 1, (0, 2), "file b"),
        (Reseed(CATALOG), None, (0, 2), "the batch with file a and file c"),
        (Reseed(CATALOG), None, (), None),
        (Reseed(), 1, (), None),
        (Replay(), 1, (), None),
    ],
)
def test_names(recovery, position, suspects, text):
    request = Indices([7, 8], replacements=[30])
    ref = recovery.name(request, position, suspects)
    assert (ref and ref.text) == text
    if ref and position is not None:  # so that known poison is recognised in a later task
        assert recovery.candidates(pickle.dumps(request))[position].key == ref.key
