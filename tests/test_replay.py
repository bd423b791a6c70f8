"""Bringing a stream back after a death."""

import itertools
import os
import random
import re
import time

import numpy as np
import pytest
import torch
from sources import Accident, Shards, block, kill, no_accident, noise
from support import kill_worker, linux_only, seed_everything, slow, wait_until, worker_pids
from torch.utils.data import IterableDataset

from sturdyloader import (
    DataLoader,
    LoaderError,
    MultiThreadedAugmenter,
    Policy,
    WorkerCrashed,
    WorkerHung,
)

NO_TIME = {"replay_timeout": 1e-6}
SHORT = 5  # samples in a pass of several, as with `frequent_states` each one costs a fork


class Logged(IterableDataset):
    """Writes down every read, in whichever process."""

    def __init__(self, folder, accident=no_accident, draw=noise):
        self.log, self.accident, self.draw, self.position = folder / "reads", accident, draw, 0

    def read(self, index):
        with self.log.open("a") as log:
            log.write(f"{index}\n")
        sample = index, self.draw()
        self.accident(index)
        return sample

    def reads(self):
        return list(map(int, self.log.read_text().split()))

    def __iter__(self):
        return (self.read(index) for index in range(12))


class Stateful(Logged):
    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield self.read(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Lagging(Stateful):
    """Its state is one sample behind, an easy mistake in a generator."""

    def __iter__(self):
        for index in range(self.position, 12):
            yield self.read(index)
            self.position = index + 1


class Sticky(Stateful):
    """A loaded state applies to every later pass."""

    start = 0

    def __iter__(self):
        for index in range(self.start, SHORT):
            self.position = index + 1
            yield self.read(index)

    def load_state_dict(self, state):
        self.start = state["position"]


class Shuffling(Stateful):
    """Draws at the start of every pass, and forgets its place only when the next one begins."""

    resumed = False

    def __iter__(self):
        order = torch.randperm(SHORT).tolist()
        self.position, self.resumed = self.position if self.resumed else 0, False
        while self.position < SHORT:
            self.position += 1
            self.accident(len(self.reads()) if self.log.exists() else 0)
            yield order[self.position - 1], self.read(-1)

    def load_state_dict(self, state):
        self.position, self.resumed = state["position"], True


class StatefulSource(Stateful):
    def set_thread_id(self, worker):
        self.samples = None

    def __next__(self):
        self.samples = self.samples or iter(self)
        return {"sample": next(self.samples)}


def load(dataset, epochs=1, **settings):
    seed_everything()
    policy = Policy(**settings)
    with DataLoader(dataset, None, num_workers=1, persistent_workers=True, policy=policy) as loader:
        return [list(loader) for _ in range(epochs)]


def stock(dataset, epochs=1):
    seed_everything()
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    return [list(loader) for _ in range(epochs)]


def entropy():
    return os.urandom(8)


@pytest.fixture
def frequent_states(monkeypatch):
    monkeypatch.setattr("sturdyloader.recovery.recorders._SHARE", float("inf"))
    monkeypatch.setattr("sturdyloader.recovery.recorders._WITNESS_SECONDS", 0)


def test_a_replay_is_preferred_to_the_sources_own_state(tmp_path, frequent_states):
    dataset = Stateful(tmp_path, Accident(tmp_path, kill, {8}))
    samples = load(dataset)
    assert dataset.reads() == [*range(9), *range(12)]
    assert samples == stock(Stateful(tmp_path))


def test_the_state_is_used_where_a_replay_is_too_dear(tmp_path, frequent_states):
    dataset = Stateful(tmp_path, Accident(tmp_path, kill, {8}))
    samples = load(dataset, **NO_TIME)
    assert dataset.reads() == [*range(9), *range(7, 12)]  # 7 again, to check the state
    assert samples == stock(Stateful(tmp_path))


def test_an_augmenters_source_is_restored_the_same_way(tmp_path, frequent_states):
    source = StatefulSource(tmp_path, Accident(tmp_path, kill, {8}))
    with MultiThreadedAugmenter(source, None, 1, policy=Policy(**NO_TIME)) as augmenter:
        assert [batch["sample"][0] for batch in augmenter] == list(range(12))
    assert source.reads() == [*range(9), *range(7, 12)]


@pytest.mark.parametrize("cls", [Stateful, Lagging])
def test_a_state_that_is_old_or_wrong_still_gives_the_exact_stream(cls, tmp_path):
    assert load(cls(tmp_path, Accident(tmp_path, kill, {4, 8}))) == stock(cls(tmp_path))


def test_a_wrong_state_is_an_error_where_a_replay_is_too_dear(tmp_path):
    with pytest.raises(WorkerCrashed, match=r"other batches.*replay is out of reach"):
        load(Lagging(tmp_path, Accident(tmp_path, kill, {8})), **NO_TIME)


def test_a_restored_state_does_not_shorten_later_passes(tmp_path, frequent_states):
    epochs = load(Sticky(tmp_path, Accident(tmp_path, kill, {3})), 3, **NO_TIME)
    assert epochs == stock(Sticky(tmp_path), 3)


@pytest.mark.parametrize("settings", [{}, NO_TIME], ids=["replay", "no time"])
def test_a_death_between_passes_leaves_the_generators_exact(settings, tmp_path, frequent_states):
    seed_everything()
    epochs, options = [], {"persistent_workers": True, "policy": Policy(**settings)}
    with DataLoader(Shuffling(tmp_path), None, num_workers=1, **options) as loader:
        for _ in range(3):
            epochs.append(list(loader))
            kill_worker(loader, 0)
    assert epochs == stock(Shuffling(tmp_path), 3)


def test_a_replay_that_blocks_runs_out_of_time_too(tmp_path):
    def wait_for_input():
        if accident.count:
            block()

    accident = Accident(tmp_path, kill, {8})
    with pytest.raises(WorkerHung, match=r"(?s)replay_timeout=0\.5.*in block.*reseed"):
        load(Logged(tmp_path, accident, wait_for_input), replay_timeout=0.5)


@pytest.mark.parametrize("from_origin", [True, False])
def test_all_passes_are_replayed_unless_that_is_too_dear(from_origin, tmp_path, monkeypatch):
    if not from_origin:
        monkeypatch.setattr("sturdyloader.protocol.position.HOPELESS", 0)
    dataset = Logged(tmp_path)
    once = Accident(tmp_path, kill, {28})
    dataset.accident = lambda index: once(len(dataset.reads()))
    samples = load(dataset, epochs=3)
    again = [*range(12)] * (3 if from_origin else 1)
    assert dataset.reads() == [*range(12), *range(12), *range(4), *again]
    assert samples == stock(Logged(tmp_path), epochs=3)


class CountsEpochs(Logged):
    """Its count shows in a pass only through a seed, and only every other time."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        for step, index in enumerate(random.Random(self.epoch // 2).sample(range(12), 12)):
            self.accident(100 * self.epoch + step)
            yield index


@pytest.mark.parametrize("from_origin", [True, False])
def test_a_stream_that_counts_its_epochs_counts_on(from_origin, tmp_path, monkeypatch):
    if not from_origin:
        monkeypatch.setattr("sturdyloader.protocol.position.HOPELESS", 0)
    dataset = CountsEpochs(tmp_path, Accident(tmp_path, kill, {305, 500}))
    assert load(dataset, 7) == stock(CountsEpochs(tmp_path), 7)


def test_a_seed_that_the_stream_computes_is_not_handed_back(tmp_path, monkeypatch):
    class Hidden(Logged):
        def __iter__(self):
            time.sleep(0)  # which is not asking the clock
            for step, index in enumerate(random.Random(epoch := next(count)).sample(range(12), 12)):
                self.accident(100 * epoch + step)
                yield index

    count = itertools.count()
    monkeypatch.setattr("sturdyloader.protocol.position.HOPELESS", 0)
    with pytest.raises(WorkerCrashed, match="other batches"):
        load(Hidden(tmp_path, Accident(tmp_path, kill, {205})), 4)


@pytest.mark.parametrize("cls", [Logged, Stateful])
@pytest.mark.parametrize("setting", ["auto", "raise"])
def test_a_stream_that_does_not_repeat_is_an_error_with_both_remedies(setting, cls, tmp_path):
    dataset = cls(tmp_path, Accident(tmp_path, kill, {8}), entropy)
    text = r'(?s)other batches.*state_dict\(\).*on_replay_failure="reseed"'
    with pytest.raises(WorkerCrashed, match=text) as caught:
        load(dataset, on_replay_failure=setting)
    assert caught.value.signal == "SIGKILL"
    assert dataset.reads()[:10] == [*range(9), 0]
    assert len(dataset.reads()) == 10 + (cls is Stateful)


def test_a_replay_that_takes_too_long_is_an_error_too(tmp_path):
    dataset = Logged(tmp_path, Accident(tmp_path, kill, {8}), lambda: time.sleep(0.01))
    with pytest.raises(WorkerCrashed, match=r"(?s)replay_timeout=0\.02.*reseed"):
        load(dataset, replay_timeout=0.02)


def test_reseeding_begins_the_pass_again_with_new_numbers(tmp_path, warnings_logged):
    dataset = Logged(tmp_path, Accident(tmp_path, kill, {3, 8}), lambda: [entropy(), *noise()])
    first, second = load(dataset, epochs=2, on_replay_failure="reseed")
    assert [index for index, _ in first] == [*range(3), *range(8), *range(12)]
    assert [index for index, _ in second] == list(range(12))
    assert len({draw for _, draws in first + second for draw in draws}) == 4 * 35
    costs = re.findall(r"Up to (\d) batches are repeated", " ".join(warnings_logged()))
    assert costs == ["3", "8"]


@pytest.mark.parametrize("moves", [False, True])
def test_reseeding_does_not_begin_a_pass_again_for_ever(moves, tmp_path):
    dataset = Logged(tmp_path, draw=entropy)
    dataset.accident = lambda index: index == 4 + moves * dataset.reads().count(4) and kill()
    with pytest.raises(WorkerCrashed, match="may never end"):
        load(dataset, on_replay_failure="reseed", max_restarts=3, restart_window=1e-3)


def test_reseeding_trusts_a_source_that_knows_its_place(tmp_path, warnings_logged):
    dataset = Stateful(tmp_path, Accident(tmp_path, kill, {8}), entropy)
    (samples,) = load(dataset, on_replay_failure="reseed")
    assert [index for index, _ in samples] == list(range(12))
    assert "unchecked" in warnings_logged()[-1]


@pytest.mark.parametrize("read", [SHORT + 1, SHORT + 2, SHORT + 3])
def test_an_unchecked_state_never_costs_the_rest_of_a_pass(read, tmp_path, frequent_states):
    dataset = Shuffling(tmp_path, Accident(tmp_path, kill, {read}), entropy)
    repeated = read == SHORT + 1  # no state has been taken in this pass yet
    lengths = list(map(len, load(dataset, 3, on_replay_failure="reseed")))
    assert lengths == [SHORT, SHORT + repeated, SHORT]


@pytest.mark.parametrize("setting", ["auto", "reseed"])
def test_a_retry_that_cannot_replay_shows_the_original_error(setting, tmp_path):
    dataset = Logged(tmp_path, Accident(tmp_path, lambda: 1 / 0, {8}), entropy)
    with pytest.raises(LoaderError, match="cannot retry") as caught:
        load(dataset, retries=1, retry_delay=0.01, on_replay_failure=setting)
    assert type(caught.value.__cause__) is ZeroDivisionError


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
def test_deaths_anywhere_in_several_passes(seed, tmp_path):
    def run(accident):
        epochs = load(Shards((9,), accident), 4, max_restarts=99)
        return [[(sample["index"], sample["noise"]) for sample in epoch] for epoch in epochs]

    everywhere = [1000 * epoch + step for epoch in range(4) for step in range(9)]
    places = set(random.Random(seed).sample(everywhere, 6))
    assert run(Accident(tmp_path, kill, places, times=2)) == run(no_accident)


class Buffered(IterableDataset):
    """It shuffles with a generator that `make` seeds from the clock or the system."""

    def __init__(self, make, accident=no_accident):
        self.make, self.accident = make, accident

    def __iter__(self):
        own, buffer = self.make(), []
        for index in range(60):
            self.accident(index)
            buffer.append(index)
            if len(buffer) > 10:
                yield buffer.pop(int(own.random() * len(buffer)))
        yield from buffer


def now():
    return time.time_ns() % 2**32


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        lambda: random.Random(time.time_ns() + os.getpid()),
        lambda: np.random.default_rng(),
        lambda: np.random.default_rng(time.time_ns()),
        np.random.RandomState,
        lambda: random.seed() or random,
        lambda: np.random.seed(now()) or np.random,
    ],
)
def test_the_seeds_of_new_generators_are_handed_back(make, tmp_path):
    first, second = load(Buffered(make, Accident(tmp_path, kill, {25, 50})), 2)
    assert sorted(first) == sorted(second) == list(range(60))
    assert first != second


@pytest.mark.parametrize("place", [0, 1, 11, "between"])
def test_a_shared_epoch_survives_a_death_at_its_edge(place, tmp_path):
    class ByEpoch(IterableDataset):
        def __iter__(self):
            epoch = int(self.epoch)
            for step, index in enumerate(np.random.default_rng(epoch).permutation(12).tolist()):
                self.accident(100 * epoch + step)
                yield epoch, index, random.random()

    def run(place):
        seed_everything()
        dataset, epochs = ByEpoch(), []
        dataset.epoch = torch.zeros(()).share_memory_()
        dataset.accident = Accident(
            tmp_path, kill, () if place in (None, "between") else {100 + place, 200 + place}
        )
        options = {"num_workers": 1, "persistent_workers": True}
        with DataLoader(dataset, None, **options) as loader:
            for epoch in range(4):
                dataset.epoch.fill_(epoch)
                epochs.append(list(loader))
                if place == "between":
                    kill_worker(loader, 0)
        return epochs

    assert run(place) == run(None)


@linux_only
def test_asking_for_the_state_does_not_change_the_samples(tmp_path, frequent_states):
    class Flushing(Stateful):
        def state_dict(self):
            self.position += 1
            return {"position": self.position, "seed": random.random()}

    assert load(Flushing(tmp_path)) == stock(Flushing(tmp_path))


def test_a_state_dict_that_seeks_does_not_move_the_stream(tmp_path, frequent_states):
    class Lines(Stateful):
        def __iter__(self):
            with open(tmp_path / "lines", "rb") as self.file:
                yield from map(int, iter(self.file.readline, b""))

        def state_dict(self):
            place, size = self.file.tell(), self.file.seek(0, 2)
            return {"place": self.file.seek(place), "size": size}

    (tmp_path / "lines").write_text("".join(f"{number:999}\n" for number in range(12)))
    assert load(Lines(tmp_path)) == [list(range(12))]


def test_a_state_may_hold_the_global_generator_and_be_resumed_by_a_seeded_shuffle(
    tmp_path, frequent_states
):
    class Seeded(Stateful):
        def __iter__(self):
            order = np.random.default_rng(12345).permutation(12).tolist()
            while self.position < 12:
                self.position += 1
                draw = np.random.default_rng(self.position).random()
                yield self.read(order[self.position - 1]), draw

        def state_dict(self):
            return self.position, random.getstate()

        def load_state_dict(self, state):
            self.position = state[0]
            random.setstate(state[1])

    order = np.random.default_rng(12345).permutation(12).tolist()
    dataset = Seeded(tmp_path, Accident(tmp_path, kill, {order[8]}))
    samples = load(dataset, **NO_TIME)
    assert dataset.reads() == [*order[:9], *order[7:]]
    assert samples == stock(Seeded(tmp_path))


class Rotating(IterableDataset):
    order = slice(0)  # as opaque as a DataFrame

    def __iter__(self):
        self.order = slice(self.order.stop + 1)
        return iter([self.order.stop] * 3)


def test_a_source_that_changes_out_of_sight_is_not_taken_for_new():
    options = {"num_workers": 1, "persistent_workers": True}
    wanted = stock(Rotating(), 3)
    with DataLoader(Rotating(), None, **options) as loader:
        assert [list(loader), list(loader)] == wanted[:2]
        kill_worker(loader, 0)
        assert list(loader) == wanted[2]
    with DataLoader(Rotating(), None, policy=Policy(**NO_TIME), **options) as loader:
        assert [list(loader), list(loader)] == wanted[:2]
        os.kill(worker_pids(loader, 1)[0], 9)
        wait_until(lambda: loader.stats().restarts and not loader.stats().workers)
        with pytest.raises(WorkerCrashed, match="each pass depends on the one before"):
            list(loader)


def test_what_changes_only_at_the_end_of_a_pass_is_named():
    class Reversing(IterableDataset):
        def __iter__(self):
            yield from self.order
            self.order.reverse()

    (dataset := Reversing()).order = list(range(9))
    options = {"num_workers": 1, "persistent_workers": True, "policy": Policy(**NO_TIME)}
    with DataLoader(dataset, None, **options) as loader:
        list(loader)
        kill_worker(loader, 0)
        with pytest.raises(WorkerCrashed, match=r"carries dataset\.order\[0\] from one pass"):
            list(loader)
