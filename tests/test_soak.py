"""The short, seeded forms of `make soak`."""

import exactness
import pytest
import remembering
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


@pytest.mark.parametrize("seeds", [range(21), *(slow(range(n, n + 63)) for n in (21, 84, 147))])
def test_any_source_gives_the_undisturbed_bytes_or_an_error(seeds, tmp_path):
    kinds = [kind for kind in remembering.KINDS if kind not in remembering.LIBRARIES]
    for seed in seeds:
        scenario = exactness.Scenario.draw(seed, kinds, "fork")
        outcome = exactness.outcome(scenario, tmp_path)
        assert outcome == "exact" or (outcome != "wrong" and not scenario.must_be_exact), scenario
