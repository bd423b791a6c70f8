"""Bringing a stream back after a death."""

import os
import random
import time

import numpy as np
import pytest
import torch
from sources import Accident, Shards, block, kill, no_accident, noise
from support import kill_worker, linux_only, seed_everything, slow
from torch.utils.data import IterableDataset

from sturdyloader import (
    DataLoader,
    LoaderError,
    MultiThreadedAugmenter,
    Policy,
    WorkerCrashed,
    WorkerHung,
)

EXACT = {"on_replay_failure": "raise"}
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
    monkeypatch.setattr("sturdyloader.recovery.replay._STATE_SHARE", float("inf"))


def test_a_source_with_a_state_dict_is_restored_and_not_replayed(tmp_path, frequent_states):
    dataset = Stateful(tmp_path, Accident(tmp_path, kill, {8}))
    samples = load(dataset)
    assert dataset.reads() == [*range(9), *range(7, 12)]  # 7 again, to check the state
    assert samples == stock(Stateful(tmp_path))


def test_an_augmenters_source_is_restored_the_same_way(tmp_path, frequent_states):
    source = StatefulSource(tmp_path, Accident(tmp_path, kill, {8}))
    with MultiThreadedAugmenter(source, None, 1) as augmenter:
        assert [batch["sample"][0] for batch in augmenter] == list(range(12))
    assert source.reads() == [*range(9), *range(7, 12)]


@pytest.mark.parametrize("cls", [Stateful, Lagging])
def test_a_state_that_is_old_or_wrong_still_gives_the_exact_stream(cls, tmp_path):
    assert load(cls(tmp_path, Accident(tmp_path, kill, {4, 8}))) == stock(cls(tmp_path))


@pytest.mark.parametrize("affordable", [True, False])
def test_a_restored_state_does_not_shorten_later_passes(
    affordable, tmp_path, frequent_states, monkeypatch, warnings_logged
):
    monkeypatch.setattr(StreamRecorder, "_can_afford_replay", lambda self, goal: affordable)
    epochs = load(Sticky(tmp_path, Accident(tmp_path, kill, {3})), 3)
    assert [[index for index, _ in epoch] for epoch in epochs] == [list(range(SHORT))] * 3
    if affordable:
        assert epochs == stock(Sticky(tmp_path), 3)
    else:
        assert "moves the start of later passes" in warnings_logged()[-1]


@pytest.mark.parametrize("affordable", [True, False])
def test_a_death_between_passes_leaves_the_generators_exact(
    affordable, tmp_path, frequent_states, monkeypatch
):
    monkeypatch.setattr(StreamRecorder, "_can_afford_replay", lambda self, goal: affordable)
    seed_everything()
    epochs = []
    with DataLoader(Shuffling(tmp_path), None, num_workers=1, persistent_workers=True) as loader:
        for _ in range(3):
            epochs.append(list(loader))
            kill_worker(loader, 0)
    assert epochs == stock(Shuffling(tmp_path), 3)


@pytest.mark.parametrize("read", [SHORT + 1, SHORT + 2, SHORT + 3])
def test_an_unchecked_state_never_costs_the_rest_of_a_pass(read, tmp_path, frequent_states):
    dataset = Shuffling(tmp_path, Accident(tmp_path, kill, {read}), entropy)
    try:
        lengths = list(map(len, load(dataset, 3)))
    except WorkerCrashed as error:
        assert read == SHORT + 1  # no state has been taken in this pass yet
        assert "cannot be restored" in str(error)
    else:
        assert lengths == [SHORT] * 3


def test_a_replay_that_blocks_runs_out_of_time_too(tmp_path):
    def wait_for_input():
        if accident.count:
            block()

    accident = Accident(tmp_path, kill, {8})
    with pytest.raises(WorkerHung, match=r"(?s)replay_timeout=0\.5.*in block.*auto"):
        load(Logged(tmp_path, accident, wait_for_input), replay_timeout=0.5, **EXACT)


def test_only_the_current_pass_is_replayed_if_that_is_enough(tmp_path):
    dataset = Logged(tmp_path)
    once = Accident(tmp_path, kill, {28})
    dataset.accident = lambda index: once(len(dataset.reads()))
    samples = load(dataset, epochs=3)
    assert dataset.reads() == [*range(12), *range(12), *range(4), *range(12)]
    assert samples == stock(Logged(tmp_path), epochs=3)


def test_a_stream_that_does_not_repeat_is_an_error_that_names_the_setting(tmp_path):
    dataset = Logged(tmp_path, Accident(tmp_path, kill, {8}), entropy)
    with pytest.raises(WorkerCrashed, match=r'(?s)other batches.*on_replay_failure="auto"') as e:
        load(dataset, **EXACT)
    assert e.value.signal == "SIGKILL"
    assert dataset.reads() == [*range(9), 0]


def test_a_replay_that_takes_too_long_is_an_error_too(tmp_path):
    dataset = Logged(tmp_path, Accident(tmp_path, kill, {8}), lambda: time.sleep(0.01))
    with pytest.raises(WorkerCrashed, match=r"(?s)replay_timeout=0\.02.*auto"):
        load(dataset, replay_timeout=0.02, **EXACT)


def test_reseeding_begins_the_pass_again_with_new_numbers(tmp_path, warnings_logged):
    dataset = Logged(tmp_path, Accident(tmp_path, kill, {3, 8}), lambda: [entropy(), *noise()])
    first, second = load(dataset, epochs=2, on_replay_failure="reseed")
    assert [index for index, _ in first] == [*range(3), *range(8), *range(12)]
    assert [index for index, _ in second] == list(range(12))
    assert len({draw for _, draws in first + second for draw in draws}) == 4 * 35
    assert sum("starts over with a new seed" in line for line in warnings_logged()) == 2


def test_a_source_that_knows_its_place_but_uses_entropy_goes_on(tmp_path, warnings_logged):
    (samples,) = load(Stateful(tmp_path, Accident(tmp_path, kill, {8}), entropy))
    assert [index for index, _ in samples] == list(range(12))
    assert "unchecked" in warnings_logged()[-1]


@pytest.mark.parametrize("setting", ["raise", "reseed"])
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


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        lambda: random.Random(time.time_ns() + os.getpid()),
        lambda: np.random.default_rng(),
        lambda: np.random.default_rng(time.time_ns()),
        np.random.RandomState,
    ],
)
def test_the_seeds_of_new_generators_are_handed_back(make, tmp_path):
    first, second = load(Buffered(make, Accident(tmp_path, kill, {25, 50})), 2, **EXACT)
    assert sorted(first) == sorted(second) == list(range(60))
    assert first != second


def inexactly(dataset, **settings):
    with DataLoader(dataset, None, num_workers=1, policy=Policy(**settings)) as loader:
        samples = list(loader)
    (recovery,) = loader.stats().inexact_recoveries
    assert loader.stats().inexact == 1
    return samples, recovery.consequence


def test_by_default_a_stream_in_a_fixed_order_skips_ahead(tmp_path, warnings_logged):
    samples, consequence = inexactly(Logged(tmp_path, Accident(tmp_path, kill, {8}), entropy))
    assert [index for index, _ in samples] == list(range(12))
    assert "may be lost and others repeated" in consequence
    assert consequence in warnings_logged()[-1]


def test_by_default_a_stream_in_no_order_starts_over(tmp_path):
    dataset = Unique(Buffered(random.SystemRandom, Accident(tmp_path, kill, {30})))
    samples, consequence = inexactly(dataset)
    assert sorted(int(sample.split()[0]) for sample in samples[20:]) == list(range(60))
    assert "may be repeated" in consequence


class Unique(IterableDataset):
    """No two samples are alike, even by chance."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return (f"{index} {entropy()}" for index in self.stream)


def test_with_other_ranks_the_number_of_batches_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = Unique(Buffered(random.SystemRandom, Accident(tmp_path, kill, {30})))
    samples, consequence = inexactly(dataset)
    assert len(samples) == 60
    assert "skips as many batches" in consequence


def test_with_other_ranks_a_replay_that_is_too_slow_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = Logged(tmp_path, Accident(tmp_path, kill, {8}), lambda: time.sleep(0.01))
    with pytest.raises(WorkerCrashed, match="would change this rank's number of batches"):
        load(dataset, replay_timeout=0.02)


def test_raise_means_exact_or_nothing(tmp_path):
    with pytest.raises(WorkerCrashed, match="cannot be restored"):
        load(Stateful(tmp_path, Accident(tmp_path, kill, {8}), entropy), **EXACT)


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
        options = {"num_workers": 1, "persistent_workers": True, "policy": Policy(**EXACT)}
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
    samples = load(dataset, **EXACT)
    assert dataset.reads() == [*order[:9], *order[7:]]
    assert samples == stock(Seeded(tmp_path))


def test_a_source_that_changes_out_of_sight_is_not_taken_for_new(tmp_path, monkeypatch):
    class Rotating(IterableDataset):
        def __iter__(self):
            self.order = slice(self.order.stop + 1)  # as opaque as a DataFrame
            return iter([self.order.stop] * 3)

    monkeypatch.setattr(StreamRecorder, "_can_afford_replay", lambda self, goal: False)
    (dataset := Rotating()).order = slice(0)
    with DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        assert [*loader, *loader] == [1, 1, 1, 2, 2, 2]
        kill_worker(loader, 0)
        assert list(loader) == [3, 3, 3]
