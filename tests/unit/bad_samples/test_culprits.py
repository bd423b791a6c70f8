"""The search for the samples behind a failed batch."""

import numpy as np
import pytest

from sturdyloader import BadBatch, LoaderError
from sturdyloader.bad_samples import culprits
from sturdyloader.checks import Finite
from sturdyloader.protocol.samples import SampleRef

pytestmark = pytest.mark.portable


def test_trials_go_in_order_and_only_as_far_as_they_are_needed():
    def trial(candidate):
        tried.append(candidate)
        if candidate in errors:
            raise errors[candidate]

    tried, errors = [], {1: KeyError(), 2: OSError(), 4: OSError()}
    search = culprits.failing_alone(range(6), trial, OSError)
    assert (next(search), tried) == ((2, errors[2]), [0, 1, 2])
    assert list(search) == [(4, errors[4])]


def test_the_first_bad_row_is_found_and_a_mistaken_check_is_raised():
    batch = {"data": [np.array([[0.0], [np.nan], [np.inf]])], "keys": ["a", "b", "c"]}
    with pytest.raises(BadBatch, match=r"^sample 1 failed a check") as caught:
        culprits.check_rows(batch, [Finite("data")], SampleRef.of_sample)
    assert caught.value.count == 1
    with pytest.raises(LoaderError, match="does not have"):
        culprits.check_rows(batch, [Finite("image")], SampleRef.of_sample)
