"""Stored states hold these checksums and seeds. The values are those of release 0.2.1."""

import numpy as np
import pytest
import torch

from sturdyloader.contract.task import Signal
from sturdyloader.fingerprint import fingerprint
from sturdyloader.rng import derive

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("value", "checksum"),
    [
        ("text", 206919669),
        (b"x", 4239843852),
        (7, 450215437),
        (1.5, 2174179665),
        (None, 515561560),
        ([1, (2, "a")], 1322388384),
        ({"a": {1, 2}}, 1091086768),
        (np.arange(5000, dtype=np.int32), 1580918067),
        (torch.arange(6.0).view(2, 3), 3742952555),
        (torch.ones(3, dtype=torch.bfloat16), 3357773112),
        (Signal.END, 3068166109),
        (Signal.NOTHING, 803810919),
    ],
)
def test_fingerprints(value, checksum):
    assert fingerprint(value, 5) == checksum


def test_derived_seeds():
    seeds = derive(0), derive(1, 2, 3), derive(2**100, 1, 1 << 16)
    assert seeds == (3948308845846928943, 3249313114888634144, 4386327641727498853)
