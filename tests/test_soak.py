"""The short, seeded forms of `make soak`."""

import pytest
import soak
from support import linux_only, slow


@linux_only  # elsewhere workers share their position in its file, as with torch
@pytest.mark.parametrize(("batches", "kills"), [(400, 10), slow(4000, 60)])
def test_every_batch_is_exact_through_random_kills_and_nothing_grows(batches, kills):
    stats, killer, footprints = soak.soak(batches, kills, seed=1)
    launchers = kills // soak.LAUNCHER_SHARE
    workers = kills - launchers
    assert (stats.batches, killer.workers, killer.launchers) == (batches, workers, launchers)
    assert (stats.restarts, stats.inexact) == (workers + launchers * soak.WORKERS, 0)
    assert soak.growth(footprints) == []
