"""`on_error`: what is delivered, recorded and raised when samples are bad."""

import contextlib
import gc
import itertools
import math
import random

import pytest
import torch
from sources import Accident, Calling, Cases, Noisy, Shards, block, kill, segfault
from support import all_pairs, each_value, exact, kill_worker, seed_everything, slow, take
from torch.utils.data import IterableDataset, Subset

import sturdyloader
from sturdyloader import BadBatch, DataLoader, Policy, WorkerCrashed
from sturdyloader.checks import Finite

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
both_ways = pytest.mark.parametrize("on_error", ["skip", "replace"])


class Spoilt:
    """Sample `i` is the number `i`, unless it raises, is NaN or meets an accident."""

    def __init__(self, length, raising=(), nan=(), accident=None):
        self.length, self.raising, self.nan, self.accident = length, raising, nan, accident

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.accident:
            self.accident(index)
        if index in self.raising:
            raise OSError(f"cannot read {index}")
        return torch.full((20_000,), math.nan if index in self.nan else float(index))


class Together(Spoilt):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def make(dataset, batch_size, workers, options=None, **settings):
    options = {"checks": [Finite()], "policy": Policy(**settings)} | (options or {})
    return DataLoader(dataset, batch_size, num_workers=workers, **options)


def numbers(batches):
    batches = [batch.reshape(-1, 20_000) for batch in batches]
    assert all((batch == batch[:, :1]).all() for batch in batches)
    return [[int(number) for number in batch[:, 0]] for batch in batches]


def left_out(loader):
    stats = loader.stats()
    assert stats.skipped == len(stats.skipped_samples)
    return sorted(each.sample for each in stats.skipped_samples)


KINDS = {
    "plain": Spoilt,
    "together": Together,
    "subset": lambda *args, **kwargs: Subset(Spoilt(*args, **kwargs), range(args[0])),
}


@each_value(workers=[0, 2], kind=KINDS)
def test_skip_leaves_out_just_the_bad_samples_and_says_so_once(workers, kind, warnings_logged):
    dataset = KINDS[kind](12, raising={1, 3, 4}, nan={5, 9})
    loader = make(dataset, 3, workers, on_error="skip", max_skipped=5)
    for _ in range(3):
        assert numbers(loader) == [[0, 2], [6, 7, 8], [10, 11]]
    assert left_out(loader) == [1, 3, 4, 5, 9]
    assert loader.stats().batches == 9
    first, *others = warnings_logged()
    assert "metrics" in first
    assert sorted(int(line.split()[4]) for line in others) == [1, 3, 4, 5, 9]
    assert "OSError: cannot read 1" in others[0]
    assert "BadBatch: sample 9 failed a check" in loader.stats().skipped_samples[-1].cause


@all_pairs(workers=[0, 2], kind=KINDS, batch_size=[3, 1, None])
def test_replace_keeps_size_and_count_and_stays_within_the_sampler(workers, kind, batch_size):
    order, bad = list(range(0, 40, 2)), {0, 2, 4, 6, 20, 38}
    dataset = KINDS[kind](40, raising={0, 4, 20}, nan={2, 6, 38})
    loader = make(dataset, batch_size, workers, {"sampler": order}, on_error="replace")
    batches = numbers(loader)
    assert len(batches) == len(loader)
    for wanted, got in zip(order, itertools.chain(*batches), strict=True):
        assert got in set(order) - bad if wanted in bad else got == wanted
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert left_out(loader) == sorted(bad)


@with_and_without_workers
def test_with_nothing_good_to_put_in_its_place_the_real_error_comes(workers):
    loader = make(Spoilt(4, raising=range(4)), 2, workers, on_error="replace")
    with pytest.raises(OSError, match="cannot read 0") as caught:
        list(loader)
    assert "in place of sample 0 is bad too" in caught.value.__notes__[0]


@with_and_without_workers
@both_ways
def test_past_the_budget_the_real_error_is_raised(workers, on_error):
    loader = make(Spoilt(12, raising={1, 2, 9}), 2, workers, on_error=on_error, max_skipped=2)
    batches = iter(loader)
    take(batches, 4)
    with pytest.raises(OSError, match="cannot read 9") as caught:
        next(batches)
    assert "max_skipped=2" in caught.value.__notes__[-1]
    assert "__getitem__" in [entry.name for entry in caught.traceback]
    assert numbers(batches) == [[10, 11]]
    assert left_out(loader) == [1, 2]


@with_and_without_workers
def test_retries_come_first(workers, tmp_path):
    def fail():
        raise OSError("not written yet")

    dataset = Spoilt(6, raising={4}, accident=Accident(tmp_path, fail, {1}, times=2))
    loader = make(dataset, 3, workers, on_error="skip", retries=2, retry_delay=0.001)
    assert numbers(loader) == [[0, 1, 2], [3, 5]]
    assert left_out(loader) == [4]


@with_and_without_workers
def test_a_sample_that_spoils_collation_is_found(workers):
    def sample(index):
        return None if index == 1 else torch.full((3 if index == 6 else 2,), index)

    loader = make(Calling(sample, 8), 4, workers, on_error="skip")
    assert [batch[:, 0].tolist() for batch in loader] == [[0, 2, 3], [4, 5, 7]]
    with pytest.raises(RuntimeError, match=r"size|resize") as caught:
        list(make(Calling(sample, 8), 2, workers, {"sampler": [6, 7]}, on_error="skip"))
    sizes, search = caught.value.__notes__[:2]
    assert "the size [3] in one sample and [2] in another" in sizes
    assert "no sample fails alone" in search


@each_value(on_error=["skip", "replace"], kind=["plain", "together"])
def test_poison_samples_cost_their_deaths_once_and_no_restart_budget(on_error, kind, tmp_path):
    poison = {0, 1, 9, 17}
    dataset = KINDS[kind](20, accident=Accident(tmp_path, segfault, poison, times=None))
    loader = make(dataset, 4, 2, on_error=on_error)
    epochs = []
    for _ in range(2):
        delivered = list(itertools.chain(*numbers(loader)))
        assert set(delivered) == set(range(20)) - poison
        assert len(delivered) == (20 if on_error == "replace" else 16)
        epochs.append(loader.stats().restarts)
    assert epochs[0] == epochs[1] >= 20
    assert left_out(loader) == sorted(poison)
    assert "SIGSEGV" in loader.stats().skipped_samples[0].cause


def test_a_hanging_sample_is_left_out_and_poison_counts_towards_the_budget(tmp_path):
    dataset = Spoilt(4, accident=Accident(tmp_path, block, {2}, times=None))
    loader = make(dataset, None, 1, on_error="skip", hang_timeout=0.3)
    assert numbers(loader) == [[0], [1], [3]]
    dataset = Spoilt(4, accident=Accident(tmp_path, segfault, {2}, times=None))
    with pytest.raises(WorkerCrashed, match=r"^sample 2 crashed 3 workers") as caught:
        list(make(dataset, 1, 1, on_error="skip", max_skipped=0))
    assert caught.value.signal == "SIGSEGV"


def unreadable_every_fifth(index):
    if index % 5 == 3:
        raise OSError(index)


@both_ways
def test_a_death_changes_no_byte_of_a_run_with_bad_samples(on_error, tmp_path):
    def run(places):
        def accident(index):
            unreadable_every_fifth(index)
            Accident(tmp_path, kill, places)(index)

        seed_everything()
        loader = make(Noisy(40, accident), 3, 2, {"shuffle": True}, on_error=on_error)
        return [exact(batch) for batch in loader], left_out(loader), loader.stats().restarts

    *undisturbed, _ = run(())
    assert [*undisturbed, 2] == list(run({11, 29}))


class Walk(IterableDataset):
    """An iterator that can go on after it has raised."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("on_error", "expected"),
    [("skip", [[2, 3, 5], [6]]), ("replace", [[2, 2, 2], [3, 5, 5], [6, 6, 6]])],
)
def test_a_stream_goes_around_its_bad_items(workers, on_error, expected):
    loader = make(Walk(Spoilt(9, raising={0, 4, 8}, nan={1, 7})), 3, workers, on_error=on_error)
    for _ in range(2):
        assert numbers(loader) == expected
    places = sorted(each.description.split()[1] for each in loader.stats().skipped_samples)
    assert places == ["0", "1", "4", "7", "8"]


@all_pairs(workers=[0, 1], on_error=["skip", "replace"], wrap=[iter, lambda items: map(abs, items)])
def test_a_generators_exception_is_never_skipped(workers, on_error, wrap):
    class Generating(Walk):
        def __iter__(self):
            return wrap(self.samples[index] for index in range(9))

    loader = make(Generating(Spoilt(9, raising={4}, nan={1})), None, workers, on_error=on_error)
    with pytest.raises(OSError, match="cannot read 4") as caught:
        list(loader)
    assert "a generator that has raised is finished" in caught.value.__notes__[0]
    assert loader.stats().skipped == 1


def test_a_stream_that_only_fails_ends_in_its_error_whatever_the_budget():
    class Broken(IterableDataset):
        def __iter__(self):
            return self

        def __next__(self):
            raise OSError("gone")

    with pytest.raises(OSError, match="gone"):
        list(make(Broken(), 2, 0, on_error="replace", max_skipped=None))


@pytest.mark.parametrize("on_error", ["skip", slow("replace")])
def test_a_stream_with_bad_items_is_replayed_exactly(on_error):
    def run(kills, retries):
        seed_everything()
        options = {"checks": [lambda batch: batch["index"] % 5 != 3]}
        settings = {"on_error": on_error, "retries": retries, "retry_delay": 0.001}
        loader, batches = make(Shards((20, 9)), 2, 2, options, **settings), []
        for batch in loader:
            batches.append(exact(batch))
            if len(batches) in kills:
                kill_worker(loader, 0)
        return batches, loader.stats().skipped

    undisturbed = run((), 0)
    assert undisturbed[1] == 6
    assert run({3, 6}, 0) == undisturbed == run((), 1)


@with_and_without_workers
def test_a_skip_that_would_put_ranks_out_of_step_is_refused(workers, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert numbers(make(Spoilt(4, nan={1}), 2, workers, on_error="skip")) == [[0], [2, 3]]
    for dataset in (Spoilt(4, nan={2, 3}), Walk(Spoilt(4, nan={3}))):
        with pytest.raises(BadBatch) as caught:
            list(make(dataset, 2, workers, on_error="skip"))
        assert "fewer batches than the others" in caught.value.__notes__[-1]
        assert numbers(make(dataset, 2, workers, on_error="replace"))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("on_error", "firsts"), [("skip", [0, 4, 6]), ("replace", [0, 0, 4, 6, 6])]
)
def test_an_ordered_augmenter_leaves_out_whole_batches(workers, on_error, firsts):
    source = Cases(10, 1, unreadable_every_fifth, shuffle=False)
    policy = Policy(on_error=on_error)
    with sturdyloader.MultiThreadedAugmenter(source, None, workers, policy=policy) as augmenter:
        for _ in range(2):
            assert [batch["keys"][0] for batch in augmenter] == firsts
    assert augmenter.stats().skipped == 2


@with_and_without_workers
def test_an_endless_augmenter_draws_again(workers):
    options = {"policy": Policy(on_error="replace"), "checks": [lambda b: 2 not in b["keys"]]}
    source = Cases(4, 1, infinite=True)
    with sturdyloader.NonDetMultiThreadedAugmenter(source, None, workers, **options) as augmenter:
        assert {key for batch in take(augmenter, 200) for key in batch["keys"]} == {0, 1, 3}
    assert left_out(augmenter) == [2]


def test_a_skipped_batch_does_not_move_an_augmenters_epochs():
    source, policy = Cases(16, 2, unreadable_every_fifth, shuffle=False), Policy(on_error="skip")
    with sturdyloader.MultiThreadedAugmenter(source, None, 2, policy=policy) as augmenter:
        for _ in range(4):
            assert [batch["keys"][0] for batch in augmenter] == [0, 4, 6, 10, 14]


def test_an_endless_sources_one_bad_sample_counts_once():
    source, policy = Cases(5, 1, unreadable_every_fifth, infinite=True), Policy(on_error="skip")
    augmenter = sturdyloader.NonDetMultiThreadedAugmenter(source, None, 0, policy=policy)
    assert len(take(augmenter, 500)) == 500
    assert augmenter.stats().skipped == 1


@both_ways
@pytest.mark.parametrize("kind", [lambda samples: samples, Walk], ids=["map", "iterable"])
def test_a_collate_fn_that_writes_to_its_samples_does_so_once(on_error, kind):
    def collate(samples):
        return torch.stack([sample.mul_(10) for sample in samples])

    loader = make(
        kind(Spoilt(9, nan={1, 3, 4, 5})), 3, 0, {"collate_fn": collate}, on_error=on_error
    )
    assert set(itertools.chain(*numbers(loader))) == {0, 20, 60, 70, 80}


def test_good_items_are_never_collated_alone():
    def in_pairs(samples):
        assert len(samples) == 2
        return torch.stack(samples)

    loader = make(Walk(Spoilt(4)), 2, 0, {"collate_fn": in_pairs}, on_error="skip")
    assert numbers(loader) == [[0, 1], [2, 3]]


class Rewrapping:
    def __init__(self, items):
        self.items = (item for item in items)

    def __next__(self):
        try:
            return next(self.items)
        except OSError as error:
            raise OSError("cannot read") from error


@pytest.mark.parametrize(
    "wrap",
    [
        lambda items: zip(items, range(9), strict=True),
        lambda items: map(max, items, range(9)),
        lambda items: map(abs, itertools.islice(items, 9)),
        Rewrapping,
    ],
)
def test_an_iterator_that_would_lose_its_place_is_not_carried_on(wrap):
    class Wrapped(Walk):
        def __iter__(self):
            return wrap(super().__iter__())

    with pytest.raises(OSError, match="cannot read"):
        list(make(Wrapped(Spoilt(9, raising={0})), None, 0, on_error="skip"))


@both_ways
def test_getitems_gets_the_samplers_kind_of_index(on_error):
    class Table:
        rows = torch.stack(list(itertools.islice(Spoilt(4, nan={3}), 4)))

        def __getitems__(self, indices):
            assert isinstance(indices, torch.Tensor)
            return self.rows[indices]

    options = {"batch_sampler": torch.arange(4).split(2), "collate_fn": lambda rows: rows}
    first, second = numbers(make(Table(), 1, 1, options, on_error=on_error))
    assert (first, second[0], len(second)) == ([0, 1], 2, 1 + (on_error == "replace"))


@with_and_without_workers
def test_an_endless_sampler_of_bad_samples_ends_in_their_error(workers):
    options = {"sampler": itertools.cycle(range(3))}
    with pytest.raises(OSError, match="cannot read"):
        next(iter(make(Spoilt(3, raising=range(3)), 1, workers, options, on_error="skip")))


@pytest.mark.parametrize("size", [2, 3])
def test_a_replacement_fits_a_batch_that_is_grouped_by_shape(size):
    def sample(index):
        return torch.full((2 if index < size else 5,), math.nan if index < size - 1 else 1.0)

    loader = make(Calling(sample, 4 * size), size, 0, on_error="replace")
    assert [batch.shape for batch in loader] == [(size, 2)] + [(size, 5)] * 3
    assert left_out(loader) == list(range(size - 1))


def test_a_replacement_that_is_poison_is_blamed_itself(tmp_path):
    dataset = Together(3, raising={0}, accident=Accident(tmp_path, segfault, {2}, None))
    loader = make(dataset, 2, 1, on_error="replace", max_skipped=None, start_method="fork")
    assert numbers(loader) == [[1, 1], [1]]
    assert left_out(loader) == [0, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_by_default_at_most_half_of_a_dataset_is_left_out(workers):
    assert numbers(make(Spoilt(4, raising={0, 1}), 1, workers, on_error="skip")) == [[2], [3]]
    with pytest.raises(Exception, match="3 of 4 samples, which is more than half"):
        numbers(make(Spoilt(4, raising={0, 1, 2}), 1, workers, on_error="skip"))


def test_a_sized_stream_is_not_said_to_be_too_long():
    class Sized(Walk):
        def __len__(self):
            return 3

    loader = make(Sized(Spoilt(3)), None, 0)
    assert len(loader) == len(list(loader)) == 3


@pytest.mark.parametrize(
    ("bad", "expected"), [({0, 1, 2}, [[3, 3], [4, 4], [4]]), (range(5), None)]
)
def test_a_stream_that_begins_badly_keeps_its_count(bad, expected):
    loader = make(Walk(Spoilt(5, nan=bad)), 2, 0, on_error="replace")
    with contextlib.nullcontext() if expected else pytest.raises(BadBatch):
        assert numbers(loader) == expected


def test_collecting_the_garbage_of_failed_samples_kills_no_worker():
    def sample(index):
        if index % 7 == 3:
            raise OSError(index)
        return torch.full((200,), index)

    loader = make(Calling(sample, 2800), 4, 2, on_error="skip", max_skipped=None)
    assert sum(map(len, loader)) == 2400
    assert loader.stats().restarts == 0


@each_value(on_error=["skip", "replace"], seed=range(3))
def test_many_bad_samples_under_an_eager_garbage_collector(on_error, seed):
    bad = random.Random(seed).sample(range(300), 100)
    dataset = KINDS[list(KINDS)[seed]](300, raising=bad[:70], nan=bad[70:])
    options = {"worker_init_fn": lambda worker: gc.set_threshold(1, 1, 1)}
    loader = make(dataset, 4, 2, options, on_error=on_error, max_skipped=None)
    assert set(itertools.chain(*numbers(loader))) == set(range(300)) - set(bad)
    assert (left_out(loader), loader.stats().restarts) == (sorted(bad), 0)


@both_ways
@pytest.mark.parametrize("fault", ["raises", "is NaN", "is too long"])
def test_the_work_of_skipping_grows_with_the_batch_and_not_its_square(on_error, fault):
    def work(size):
        calls = itertools.count()

        def sample(index):
            next(calls)
            if index % 4 != 1:
                return torch.zeros(2)
            return {"is NaN": torch.full((2,), math.nan), "is too long": torch.zeros(3)}[fault]

        def collate(samples):
            return torch.stack([sample for sample, _ in zip(samples, calls, strict=False)])

        options = {"collate_fn": collate}
        (batch,) = make(
            Calling(sample, size), size, 0, options, on_error=on_error, max_skipped=None
        )
        assert len(batch) == (size if on_error == "replace" else size * 3 // 4)
        return next(calls)

    assert work(512) < 12 * work(64)


def test_any_number_of_poison_samples_can_be_passed_one_by_one(tmp_path):
    dataset = Spoilt(12, accident=Accident(tmp_path, kill, range(1, 12, 2), times=None))
    batches, outcomes = iter(make(dataset, 1, 1)), []
    for _ in range(12):
        try:
            outcomes += numbers([next(batches)])[0]
        except WorkerCrashed as error:
            outcomes.append(-error.sample)
    assert outcomes == [0, -1, 2, -3, 4, -5, 6, -7, 8, -9, 10, -11]


class Crops:
    """One draw in thirty fails."""

    def __init__(self, fail):
        self.fail = fail

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if random.randrange(30) == 0:
            self.fail()
        return index


@pytest.mark.parametrize("on_error", ["raise", slow("skip")])
def test_a_crash_that_needs_a_rare_draw_is_put_down_to_its_sample(on_error):
    def loader(fail):
        options = {
            "generator": torch.Generator().manual_seed(1),
            "policy": Policy(on_error=on_error),
        }
        return DataLoader(Crops(fail), 8, num_workers=1, **options)

    if on_error == "raise":
        with pytest.raises(WorkerCrashed, match="With other random draws it loads"):
            list(loader(kill))
        return
    with loader(lambda: 1 / 0) as raising, loader(kill) as crashing:
        list(raising)
        seen, out = torch.cat(list(crashing)).tolist(), crashing.stats().skipped_samples
        assert out[0].sample == raising.stats().skipped_samples[0].sample
        assert sorted(seen + [each.sample for each in out]) == list(range(96))
        assert len(out) <= 6
        assert out[0].sample in torch.cat(list(crashing)).tolist()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_sample_that_has_loaded_since_no_longer_counts(is_stream, workers, tmp_path):
    def sample(index):
        return 1 / (index != int((tmp_path / "bad").read_text()))

    class Items(IterableDataset):
        def __iter__(self):
            return map(sample, range(8))

    dataset, policy = (
        Items() if is_stream else Calling(sample, 8),
        Policy(on_error="skip", max_skipped=2),
    )
    with DataLoader(dataset, 2, num_workers=workers, policy=policy) as loader:
        for bad in (1, 2, 3, 4, 5, -1):
            (tmp_path / "bad").write_text(str(bad))
            assert len(torch.cat(list(loader))) == 8 - (bad > 0)
            assert loader.stats().skipped == (bad > 0)


def test_only_auto_also_stops_at_half_of_the_dataset():
    def count(most):
        policy = Policy(on_error="skip", max_skipped=most)
        return len(list(DataLoader(Calling(lambda i: 1 / (i > 6), 10), None, policy=policy)))

    assert count(100) == 3
    with pytest.raises(ZeroDivisionError) as caught:
        count("auto")
    assert 'more than half, and Policy(max_skipped="auto")' in caught.value.__notes__[-1]
