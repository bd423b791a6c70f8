"""The short, seeded forms of `make soak`."""

import exactness
import pytest
import remembering
import soak
from support import linux_only, slow

from sturdyloader.recovery import recorders


@linux_only  # elsewhere workers share their position in its file, as with torch
@pytest.mark.parametrize(("batches", "kills"), [(400, 10), slow(4000, 60)])
def test_every_batch_is_exact_through_random_kills_and_nothing_grows(batches, kills):
    stats, killer, footprints = soak.soak(batches, kills, seed=1)
    launchers = kills // soak.LAUNCHER_SHARE
    workers = kills - launchers
    assert (stats.batches, killer.workers, killer.launchers) == (batches, workers, launchers)
    assert (stats.restarts, stats.inexact) == (workers + launchers * soak.WORKERS, 0)
    assert soak.growth(footprints) == []


def check_scenarios(seeds, kinds, folder):
    for seed in seeds:
        scenario = exactness.Scenario.draw(seed, kinds, "fork")
        outcome = exactness.outcome(scenario, folder)
        assert outcome == "exact" or (outcome != "wrong" and not scenario.must_be_exact), scenario


@pytest.mark.parametrize("seeds", [range(12), *(slow(range(n, n + 68)) for n in (12, 80, 148))])
def test_any_source_gives_the_undisturbed_bytes_or_an_error(seeds, tmp_path):
    kinds = [kind for kind in remembering.KINDS if kind not in remembering.LIBRARIES]
    check_scenarios(seeds, kinds, tmp_path)


@pytest.mark.parametrize("kind", ["counts for many keys", "late generators and counts"])
@pytest.mark.parametrize("seeds", [(0, 5, 7, 9, 22, 24), slow(range(25, 65))])
def test_a_dict_of_counts_is_put_back_whole_or_replayed(kind, seeds, tmp_path):
    check_scenarios(seeds, [kind], tmp_path)


@pytest.mark.parametrize("seeds", [range(7), slow(range(7, 75))])
def test_late_generators_are_exact_when_a_busy_worker_takes_fewer_anchors(
    seeds, monkeypatch, tmp_path
):
    def take_anchor(self, *, with_state, stock=recorders._Anchoring._take_anchor):
        is_too_dear = self._affordable_at and self.runner.steps % 3
        return None if is_too_dear else stock(self, with_state=with_state)

    monkeypatch.setattr(recorders._Anchoring, "_take_anchor", take_anchor)
    late = [kind for kind, source in remembering.KINDS.items() if "Late" in source.__name__]
    check_scenarios(seeds, late, tmp_path)
