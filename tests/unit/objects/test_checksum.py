"""The checksum of a batch."""

import numpy as np
import pytest
import torch
from support import STRINGS

from sturdyloader.objects.checksum import fingerprint


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full((50, 50), n),
        lambda n: torch.full((5000,), n, dtype=torch.bfloat16),
        lambda n: torch.tensor([n, 0]).to_sparse(),
        lambda n: torch.tensor([1.0 * n], requires_grad=True),
        lambda n: np.array([str(n)], dtype=object),
        lambda n: np.array(["x" * 40 + str(n)], dtype=STRINGS),
        lambda n: {"a": [Box({"x", str(n)})], "b": None},
        lambda n: (np.float32(n), b""),
    ],
    ids=range(8),
)
def test_fingerprints_follow_content_and_not_identity(make):
    assert fingerprint(make(1), 0) == fingerprint(make(1), 0) != fingerprint(make(2), 0)


def test_a_fingerprint_visits_each_part_of_a_cycle_once():
    visits = []

    class Node(Box):
        def __getstate__(self):
            visits.append(self)
            return vars(self)

    parent = Node([])
    parent.content += [Node(parent) for _ in range(50)]
    fingerprint(parent, 0)
    assert len(visits) == 51
