"""What a map-style dataset remembers from some batches only, such as those with a bad sample.

With batches of two, a kill at index 47 mostly finds the batch of 42 and 43 as the one to check.
"""

import collections
import io
import itertools
import logging
import random
import types
import weakref

import numpy as np
import pytest
from sources import Accident, Calling, kill
from support import exact, slow
from test_dataset_state import NO_TIME, Logged, count_globally, epoch
from torch.utils.data import ConcatDataset
from torch.utils.data import DataLoader as Stock

from sturdyloader import DataLoader, Policy, StatefulDataLoader, WorkerCrashed


class Substituting:
    """Takes the next spare for each bad sample, as loaders of scraped data do."""

    on_class = 0

    def __init__(self, bad, count):
        self.bad, self.count = bad, getattr(self, count)
        self.spares, self.share, self.by_kind, self.tally = 0, 1.0, {}, types.SimpleNamespace(n=0)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return float(100 * self.count(index) if index in self.bad else index)

    def attribute(self, _):
        self.spares += 1
        return self.spares

    def spelt_out(self, _):
        self.share = (self.share * 0.5) % 7
        return self.share

    def class_default(self, _):
        self.on_class += 1
        return self.on_class

    def other_object(self, _):
        self.tally.n += 1
        return self.tally.n

    def in_dict(self, index):
        self.by_kind[index % 2] = self.by_kind.get(index % 2, 0) + 1
        return self.by_kind[index % 2]

    def in_global(self, _):
        return count_globally()


@pytest.mark.parametrize(
    ("count", "bad"),
    [
        ("attribute", {9, 15, 51}),
        ("attribute", {43, 51}),
        ("in_dict", {9, 15, 51}),
        *(
            slow(count, bad)
            for count in ("spelt_out", "class_default", "other_object", "in_global")
            for bad in ({9, 15, 51}, {43, 51})
        ),
        slow("in_dict", {43, 51}),
    ],
)
def test_a_count_that_only_some_batches_move_is_put_back(count, bad, tmp_path):
    dataset = Logged(Substituting(bad, count), tmp_path, Accident(tmp_path, kill, {13, 47, 49}))
    assert epoch(DataLoader, dataset, policy=NO_TIME) == epoch(Stock, Substituting(bad, count))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_puts_such_a_count_back_too(workers, monkeypatch):
    monkeypatch.setattr("sturdyloader.dataloader.stateful.places._MOST_BYTES", 0)  # a long epoch

    def make(kind, **options):
        return kind(Substituting({9, 43, 51}, "attribute"), 2, num_workers=workers, **options)

    got, state = [], None
    for count in (7, 16, 1, 6):
        with make(StatefulDataLoader, policy=NO_TIME) as loader:
            loader.load_state_dict(state or {})
            got += itertools.islice(loader, count)
            state = loader.state_dict()
    assert exact(got) == exact(list(make(Stock)))


def test_without_workers_so_it_does_with_one_from_the_end_of_an_earlier_epoch():
    first, second = (StatefulDataLoader(Substituting({59}, "attribute"), 2) for _ in range(2))
    list(first)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second)[-1].tolist() == [58, 200]


class Cursor:
    def __init__(self):
        self.shard, self.rows = 0, range(45)

    def __getitem__(self, index):
        while index // 45 != self.shard:
            self.shard = (self.shard + 1) % 2
            self.rows = range(45 * self.shard, 99)
        return self.rows[index % 45]


class Reading:
    """Nothing in its own code shows that the reader moves with the count."""

    def __init__(self):
        self.shard, self.reader = 0, Cursor()

    def __getitem__(self, index):
        if index // 45 != self.shard:
            self.shard += 1
            self.reader[index]
        return self.reader.rows[index % 45]


class Failing:
    def __init__(self):
        self.failures = 0

    def __getitem__(self, index):
        if index == 9:
            self.failures += 1
        return index


@pytest.mark.parametrize(
    ("kind", "policy"), [(Cursor, NO_TIME), slow(Cursor, Policy()), (Reading, Policy())]
)
def test_a_cursor_is_not_put_back_without_what_moves_with_it(kind, policy, tmp_path):
    dataset = Logged(Calling(kind().__getitem__, 60), tmp_path, Accident(tmp_path, kill, {47}))
    assert epoch(DataLoader, dataset, policy=policy) == epoch(Stock, range(60))


def test_a_count_that_nothing_reads_costs_no_replay(tmp_path):
    dataset = Logged(Calling(Failing().__getitem__, 60), tmp_path, Accident(tmp_path, kill, {47}))
    assert epoch(DataLoader, dataset) == epoch(Stock, range(60))
    assert len(dataset.log.read_text()) < 60 + 47


@pytest.mark.parametrize("policy", [slow(Policy()), NO_TIME])
def test_the_key_and_size_of_a_cache_that_only_some_batches_use_are_not_counts(policy, tmp_path):
    class Cached:
        def __init__(self):
            self.size, self.places, self.rows = 1, {0: 0}, [0]

        def __getitem__(self, index):
            if index not in self.places:
                self.places[index] = self.size
                self.rows.append(index)
                self.size += 1
            return self.rows[self.places[index]]

    class Sharded:
        shard, rows = -1, None

        def __getitem__(self, index):
            if self.shard != index // 100:
                self.shard, self.rows = index // 100, range(index // 100, 999)
            return self.rows[index]

    def make():
        parts = Cached(), Sharded()
        return Calling(lambda i: [each[i] for each in parts] if i % 42 == 9 else [i, i], 60)

    dataset = Logged(make(), tmp_path, Accident(tmp_path, kill, {47}))
    assert epoch(DataLoader, dataset, policy=policy) == epoch(Stock, make())


class Scraped:
    """Each method is one way to deal with the bad samples."""

    def __init__(self, way, bad=(9, 15, 46, 51)):
        self.way, self.bad = getattr(self, way), bad
        self.last_good = self.last_bad = self.file = None
        self.spares, self.has_warned = 0, False
        self.candidates, self.failed, self.good = set(range(100)), [], set()
        self.known_bad, self.weights = set(), np.ones(60)
        self.tries, self.cache = dict.fromkeys(range(100), 0), {}

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return float(self.way(index, index in self.bad))

    def last_good_sample(self, index, is_bad):
        if not is_bad:
            self.last_good = np.array(index)
        return self.last_good

    def last_bad_index(self, index, is_bad):
        if is_bad:
            index, self.last_bad = self.last_bad or 0, index
        return index

    def other_candidate(self, index, is_bad):
        if is_bad:
            self.candidates.discard(index)
            return sorted(self.candidates)[random.randrange(60, 90)]
        return index

    def list_of_failures(self, index, is_bad):
        if is_bad:
            self.failed.append(index)
            return sum(self.failed)
        return index

    def earlier_good_sample(self, index, is_bad):
        if not is_bad:
            self.good.add(index)
        return min(self.good) if is_bad else index

    def drawn_from_cache(self, index, is_bad):
        if is_bad:
            return random.choice(list(self.cache.values()))
        self.cache[index] = index
        return index

    def first_in_cache(self, index, is_bad):
        if is_bad:
            return next(iter(self.cache))
        return self.cache.setdefault(index, index)

    def sum_over_cache(self, index, is_bad):
        if not is_bad:
            self.cache[index] = index
        return sum(key for key in self.cache) if is_bad else index

    def drawn_from_list_without_repeats(self, index, is_bad):
        if is_bad:
            return random.choice(self.failed)
        if index not in self.failed:
            self.failed.append(index)
        return index

    def drawn_after_a_miss(self, index, is_bad):
        if index not in self.cache:
            if is_bad:
                return random.choice(list(self.cache.values()))
            self.cache[index] = index
        return self.cache[index]

    def looked_up_in_cache(self, index, is_bad):
        if is_bad:
            return self.cache.get(index - 20, -1)
        self.cache[index] = index
        return index

    def changed_for_good(self, index, is_bad):
        if index == 9:
            self.file = 100
        return index + (self.file or 0) * is_bad

    def count_beside_cache(self, index, is_bad):
        if is_bad:
            self.spares += 1
            if self.file is None:
                self.file = range(1000)
            return self.file[100 * self.spares]
        return index

    def cache_that_evicts(self, index, is_bad):
        if index not in self.cache:
            if len(self.cache) >= 8:
                del self.cache[next(iter(self.cache))]
            self.cache[index] = float(index)
        return self.cache[index]

    def files_opened_together(self, index, is_bad):
        for name in "abc":
            if name not in self.cache:
                self.cache[name] = range(60)
        return sum([rows[index] for rows in self.cache.values()])

    def scratch_attribute(self, index, is_bad):
        if is_bad:
            self.draw()
            return self.last_bad
        return index

    def draw(self):
        self.last_bad = random.random()

    def limit_beside_cache(self, index, is_bad):
        if is_bad:
            self.spares += 1
            if self.spares > 100:
                raise OSError
            if self.file is None:
                self.file = range(1000)
        return self.file[index] if is_bad else index

    def written_by_the_trainer_only(self, index, is_bad):
        sample = types.SimpleNamespace(weights=[0], names={})
        sample.weights[0] = self.weights[index]
        sample.names.update(index=index)
        return index * sample.weights[0]

    def update(self, index, weight):
        self.weights[index] = weight

    def plain_cache(self, index, is_bad):
        if index not in self.cache and len(self.cache) < 100:
            self.cache[index] = index
        return self.cache[index]

    def weights_in_array(self, index, is_bad):
        if is_bad:
            self.weights[index] = 0
        return self.weights.sum() if is_bad else index

    def counts_in_long_dict(self, index, is_bad):
        if is_bad:
            self.tries[99] += 1
        return self.tries[99] if is_bad else index

    def count_beside_flag_and_file(self, index, is_bad):
        if self.file is None:
            self.file = range(1000)
        if is_bad:
            self.spares += 1
            if not self.has_warned:
                self.has_warned = True
        return self.file[100 * self.spares if is_bad else index]

    def list_made_on_first_use(self, index, is_bad):
        if not hasattr(self, "late"):
            self.late = []
        if is_bad:
            self.late.append(index)
            return sum(self.late)
        return index

    def swapped_candidate(self, index, is_bad):
        if is_bad:
            self.candidates.discard(index)
            self.candidates.add(index + 100)
            return sum(self.candidates)
        return index

    def logged_failures(self, index, is_bad):
        if is_bad:
            self.failed.append(index)
            logging.debug("%s", self.failed)
            if len(self.failed) > 100:
                raise OSError(self.failed)
        return index

    def list_filled_when_needed(self, index, is_bad):
        if is_bad and not self.failed:
            self.failed.extend(range(100, 160))
        return self.failed[index] if is_bad else index

    def skipping_known_bad(self, index, is_bad):
        if is_bad and index not in self.known_bad:
            self.known_bad.add(index)
        return index + is_bad


def killed_late(dataset, folder, **options):
    logged = Logged(dataset, folder, Accident(folder, kill, {47}))
    return epoch(DataLoader, logged, **options), len(logged.log.read_text())


@pytest.mark.parametrize(
    "way",
    [
        "last_bad_index",
        "weights_in_array",
        "drawn_from_cache",
        "drawn_from_list_without_repeats",
        "looked_up_in_cache",
        *map(slow, ["first_in_cache", "sum_over_cache", "drawn_after_a_miss"]),
        *map(slow, ["changed_for_good", "count_beside_cache"]),
        *map(slow, ["other_candidate", "list_of_failures", "earlier_good_sample"]),
        *map(slow, ["counts_in_long_dict", "list_made_on_first_use", "swapped_candidate"]),
    ],
)
def test_it_is_replayed(way, tmp_path):
    assert killed_late(Scraped(way), tmp_path)[0] == epoch(Stock, Scraped(way))


def test_a_cache_that_is_only_looked_up_costs_no_replay(tmp_path):
    got, loads = killed_late(Scraped("plain_cache"), tmp_path)
    assert got == epoch(Stock, Scraped("plain_cache"))
    assert loads < 60 + 47


@pytest.mark.parametrize(
    ("way", "bad"),
    [
        ("last_good_sample", (46,)),
        ("count_beside_flag_and_file", (9, 44, 51)),
        ("logged_failures", (9, 51)),
        ("files_opened_together", ()),
        ("scratch_attribute", (9, 51)),
        ("written_by_the_trainer_only", ()),
        slow("cache_that_evicts", ()),
        slow("limit_beside_cache", (9, 51)),
        slow("skipping_known_bad", (9, 51)),
        slow("list_filled_when_needed", (9, 51)),
        slow("list_of_failures", (45, 51)),
    ],
)
def test_some_need_no_time_for_a_replay(way, bad, tmp_path, monkeypatch):
    monkeypatch.setattr("sturdyloader.recovery.recorders._WITNESS_SECONDS", 1000)
    got, _ = killed_late(Scraped(way, bad), tmp_path, policy=NO_TIME)
    assert got == epoch(Stock, Scraped(way, bad))


@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("other_candidate", "candidates"),
        slow("list_of_failures", "failed"),
        slow("earlier_good_sample", "good"),
        ("last_bad_index", "last_bad"),
        ("drawn_from_cache", "cache"),
        ("weights_in_array", "weights"),
        slow("first_in_cache", "cache"),
        slow("looked_up_in_cache", "cache"),
        slow("sum_over_cache", "cache"),
        slow("drawn_after_a_miss", "cache"),
        slow("drawn_from_list_without_repeats", "failed"),
        slow("counts_in_long_dict", "tries"),
        slow("list_made_on_first_use", "late"),
        slow("changed_for_good", "file"),
        slow("count_beside_cache", "spares"),
    ],
)
def test_what_is_no_cache_and_is_out_of_reach_is_an_error(way, name, tmp_path):
    with pytest.raises(
        WorkerCrashed, match=rf"(?s)remembers dataset\.dataset\.{name} .*state_dict"
    ):
        killed_late(Scraped(way), tmp_path, policy=NO_TIME)


WITH_A_BATCH_TWICE = [*range(46), *range(44, 60)]


def test_the_last_good_sample_is_restored_after_two_equal_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("sturdyloader.recovery.recorders._WITNESS_SECONDS", 1000)
    dataset = Scraped("last_good_sample", (46,))
    got, _ = killed_late(dataset, tmp_path, sampler=WITH_A_BATCH_TWICE, policy=NO_TIME)
    assert got == epoch(Stock, dataset, sampler=WITH_A_BATCH_TWICE)


@pytest.mark.parametrize(("order", "taken"), [(range(60), 23), (WITH_A_BATCH_TWICE, 24)])
def test_a_resume_in_a_long_epoch_has_the_last_good_sample(order, taken, monkeypatch):
    monkeypatch.setattr("sturdyloader.recovery.recorders._WITNESS_SECONDS", 1000)

    def make(kind, **options):
        return kind(Scraped("last_good_sample", (46,)), 2, sampler=order, num_workers=1, **options)

    with make(StatefulDataLoader, policy=NO_TIME) as loader:
        got = list(itertools.islice(loader, taken))
        state = loader.state_dict()
    with make(StatefulDataLoader, policy=NO_TIME) as loader:
        loader.load_state_dict(state)
        assert exact(got + list(loader)) == exact(list(make(Stock)))


def test_a_resume_without_workers_says_what_it_cannot_restore(caplog):
    def make(**options):
        return StatefulDataLoader(Scraped("list_of_failures", (9,)), 2, **options)

    list(first := make())
    next(iter(first))
    (second := make()).load_state_dict(first.state_dict())
    assert len(list(second)) == 29
    assert "remembers dataset.failed" in caplog.text


class Opening:
    def __init__(self):
        self.rows, self.failed = None, []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = range(6)
        if index > 5:
            self.failed.append(index)
            return len(self.failed)
        return self.rows[index]


def test_files_opened_on_first_use_and_failures_that_never_came_cost_no_replay(tmp_path):
    def make():
        return ConcatDataset([Opening() for _ in range(10)])

    got, loads = killed_late(make(), tmp_path)
    assert got == epoch(Stock, make())
    assert loads < 60 + 47


class Video:
    def __init__(self):
        self.frames, self.place = None, 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if self.frames is None:
            self.frames = Frames()
        if index < self.place:
            self.frames, self.place = Frames(), 0
        while self.place <= index:
            frame = self.frames.read()
            self.place += 1
        return frame


class Frames(io.BytesIO):
    def __init__(self):
        super().__init__(bytes(range(20)))

    def read(self):
        return super().read(1)[0]


class Part(Scraped):
    def __len__(self):
        return 20


@pytest.mark.parametrize(
    ("part", "policy"), [(Video, NO_TIME), slow(lambda: Part("last_good_sample", (10,)), Policy())]
)
def test_one_part_of_a_concatenation_does_not_vouch_for_another(part, policy, tmp_path):
    order = [*range(10), *range(20, 30), *range(20, 30), *range(20, 30), *range(40, 48), 10, 11]
    order += range(12, 20)

    def make():
        return ConcatDataset([part() for _ in range(3)])

    got, _ = killed_late(make(), tmp_path, sampler=order, policy=policy)
    assert got == epoch(Stock, make(), sampler=order)


@pytest.mark.parametrize("policy", [Policy(), slow(NO_TIME)])
def test_the_draws_and_counts_of_a_read_that_failed_once_outlast_a_replay(
    policy, tmp_path, monkeypatch
):
    monkeypatch.setattr("sturdyloader.recovery.recorders._WITNESS_SECONDS", 1000)
    monkeypatch.setattr("sturdyloader.recovery.recorders._SHARE", float("inf"))

    def make(folder):
        def sample(index):
            nonlocal failures
            if index in (44, 51) and not (mark := folder / str(index)).exists():
                mark.touch()
                failures += 1
                return 100 * failures + random.random() * random.random()
            return random.random()

        failures = 0
        folder.mkdir()
        return Calling(sample, 60)

    got, _ = killed_late(make(tmp_path / "ours"), tmp_path, policy=policy)
    assert got == epoch(Stock, make(tmp_path / "stock"))


@pytest.mark.parametrize("kind", [list, int])
def test_watching_puts_no_key_back_into_a_defaultdict(kind):
    def make():
        classes = collections.defaultdict(kind, {name: kind() for name in "abc"})

        def sample(index):
            if index == 1:
                del classes["a"]
            return len(classes)

        return Calling(sample, 60)

    assert epoch(DataLoader, make()) == epoch(Stock, make())


def test_watching_keeps_nothing_alive_that_a_cache_has_dropped():
    class Shard:
        def __init__(self):
            self.rows = ["row"]
            alive.add(self)

    def sample(index):
        cache[index % 2] = Shard()
        return len(alive)

    alive = weakref.WeakSet()
    cache = [Shard(), Shard()]
    assert set(StatefulDataLoader(Calling(sample, 20), None)) == {2}
