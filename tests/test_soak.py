"""The short, seeded form of `make soak`."""

import soak


def test_every_batch_is_exact_through_random_kills_and_nothing_grows():
    stats, footprints = soak.soak(batches=4000, kills=60, seed=1)
    assert (stats.batches, stats.restarts) == (4000, 60)
    assert soak.growth(footprints) == []
