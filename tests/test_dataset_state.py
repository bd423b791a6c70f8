"""What a map-style dataset remembers is restored after a death, or the run stops."""

import functools
import os
import sys

import numpy as np
import pytest
import remembering
import torch
from sources import Accident, Calling, kill, no_accident
from support import exact, kill_worker, seed_everything
from torch.utils.data import DataLoader as Stock

from sturdyloader import DataLoader, Policy, WorkerCrashed

NO_TIME = Policy(replay_timeout=1e-6)
REMEMBERING = [
    name
    for name, kind in remembering.IF_REPLAYED.items()
    # These need a replay only if the batch that is checked has made a generator.
    if hasattr(kind, "value") and not issubclass(kind, remembering.LateGenerators)
]


class Logged:
    def __init__(self, dataset, folder, accident=no_accident):
        self.dataset, self.log, self.accident = dataset, folder / "loads", accident

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        with self.log.open("a") as log:
            log.write(".")
        sample = self.dataset[index]
        self.accident(index)
        return sample


def epoch(kind, dataset, **options):
    seed_everything()
    options |= {"num_workers": 1, "worker_init_fn": remembering.seed_native}
    return exact(list(kind(dataset, 2, **options)))


def killed(name, folder, times=1):
    return Logged(remembering.KINDS[name](folder), folder, Accident(folder, kill, {17}, times))


@pytest.mark.parametrize("name", REMEMBERING)
def test_state_is_replayed_and_is_an_error_where_that_is_too_dear(name, tmp_path):
    assert epoch(DataLoader, killed(name, tmp_path)) == epoch(Stock, remembering.KINDS[name](None))
    (tmp_path / "late").mkdir()
    with pytest.raises(WorkerCrashed, match=r"(?s)dataset cannot be restored.*state_dict.*reseed"):
        epoch(DataLoader, killed(name, tmp_path / "late"), policy=NO_TIME)


SEEN = 0


def count_globally():
    global SEEN
    SEEN += 1
    return SEEN


def counters():
    class OnClass:
        seen = 0

    def count():
        nonlocal seen
        seen, OnClass.seen = seen + 1, OnClass.seen + 1
        return seen, OnClass.seen

    seen = 0
    return Calling(lambda index: [each > 20 for each in (*count(), count_globally())], 24)


@pytest.mark.parametrize(
    "name", ["counter", "counter that shows late", "counts for each class", ""]
)
def test_counters_are_put_back_without_a_replay(name, tmp_path):
    make = functools.partial(remembering.KINDS[name], None) if name else counters
    dataset = Logged(make(), tmp_path, Accident(tmp_path, kill, {1, 9, 17}))
    assert epoch(DataLoader, dataset, policy=NO_TIME) == epoch(Stock, make())


def test_a_count_is_not_mistaken_for_the_default_that_it_hides(tmp_path):
    def make():
        class Base(remembering.Pure):
            seen = 0

        class Derived(Base):
            seen = 100

            def value(self, index):
                Derived.seen += 1
                return Derived.seen > 120

        return Derived(None)

    dataset = Logged(make(), tmp_path, Accident(tmp_path, kill, {17}))
    assert epoch(DataLoader, dataset, policy=NO_TIME) == epoch(Stock, make())


def test_the_error_names_a_buffer_that_has_not_shown_yet(tmp_path):
    class Hoarding(remembering.Pure):
        def value(self, index):
            self.earlier.append(index)
            return self.earlier[0] if len(self.earlier) > 1000 else index

    (dataset := Hoarding(None)).earlier = []
    with pytest.raises(WorkerCrashed, match=r"remembers dataset\.dataset\.earlier"):
        epoch(DataLoader, Logged(dataset, tmp_path, Accident(tmp_path, kill, {17})), policy=NO_TIME)


def test_probes_do_not_count_as_samples(tmp_path):
    wanted = epoch(Stock, remembering.Native(None))
    assert epoch(DataLoader, killed("native generator", tmp_path, times=2)) == wanted


def test_a_mapped_file_is_no_excuse_for_another_batch(tmp_path):
    class Relative(remembering.Pure):
        first = None

        def value(self, index):
            self.first = self.rows[index : index + 1] if self.first is None else self.first
            return self.rows[index] - self.first[0]

    np.save(tmp_path / "rows.npy", np.arange(24))
    (dataset := Relative(None)).rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    with pytest.raises(WorkerCrashed, match="cannot be restored"):
        epoch(DataLoader, Logged(dataset, tmp_path, Accident(tmp_path, kill, {17})), policy=NO_TIME)


@pytest.mark.parametrize(("name", "batches"), [("pure", 1), ("global generators", 1), ("cache", 3)])
def test_a_restart_loads_little_again(name, batches, tmp_path, monkeypatch):
    monkeypatch.setattr("sturdyloader.recovery.recorders._SHARE", float("inf"))
    got = epoch(DataLoader, dataset := killed(name, tmp_path), policy=NO_TIME)
    assert got == epoch(Stock, remembering.KINDS[name](None))
    assert len(dataset.log.read_text()) == 24 + 2 + 2 * batches  # 2 died with the worker


def test_a_state_dict_needs_no_replay(tmp_path):
    class Dying(remembering.CountingWithState):
        def value(self, index):
            accident(index)
            return super().value(index)

    accident = Accident(tmp_path, kill, {5, 17})
    assert epoch(DataLoader, Dying(None), policy=NO_TIME) == epoch(
        Stock, remembering.Counting(None)
    )


def test_statistics_leaks_and_a_cache_of_one_shard_are_not_state(tmp_path):
    class Sharded(remembering.Pure):
        def __init__(self):
            self.loads, self.times, self.shard, self.rows = 0, [], -1, None
            self.decode = functools.lru_cache(4)(float)

        def value(self, index):
            self.loads += 1
            self.times.append(index)
            if self.shard != index // 3:
                self.shard, self.rows = index // 3, range(index // 3 * 3, 99)
            return self.decode(self.rows[index % 3])

        def report(self):
            return sum(self.times) / self.loads

    dataset = Logged(Sharded(), tmp_path, Accident(tmp_path, kill, {17}))
    assert epoch(DataLoader, dataset, policy=NO_TIME) == epoch(Stock, Sharded())


def test_a_dataset_that_differs_from_itself_just_goes_on(tmp_path):
    accident = Accident(tmp_path, kill, {7, 17})
    dataset = Logged(Calling(lambda index: [index, os.urandom(8)], 24), tmp_path, accident)
    with DataLoader(
        dataset, None, num_workers=1, policy=Policy(on_replay_failure="raise")
    ) as loader:
        assert [index for index, _ in loader] == list(range(24))
    assert (loader.stats().restarts, loader.stats().inexact) == (2, 0)


def test_an_epoch_in_shared_memory_may_have_moved_on():
    number = torch.zeros(()).share_memory_()
    dataset = Calling(lambda index: index + int(number), 6)
    with DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        assert list(loader) == list(range(6))
        number += 6
        kill_worker(loader, 0)
        assert list(loader) == list(range(6, 12))


def test_a_file_that_is_imported_late_and_has_been_edited_is_an_error(tmp_path, monkeypatch):
    def sample(index):
        import late_module

        Accident(tmp_path, edit, {7})(index)
        return late_module.SCALE * index

    def edit():
        (tmp_path / "late_module.py").write_text("SCALE = 20")
        kill()

    (tmp_path / "late_module.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerCrashed, match="its code, settings or data have changed"):
        list(DataLoader(Calling(sample, 12), None, num_workers=1))
    assert "late_module" not in sys.modules
