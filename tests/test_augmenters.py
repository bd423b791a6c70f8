"""The augmenters against batchgenerators' own."""

import importlib.metadata
import inspect
import itertools
import os
import random

import numpy as np
import pytest
import torch
from batchgenerators.dataloading import multi_threaded_augmenter, nondet_multi_threaded_augmenter
from sources import Accident, Cases, add_noise, kill, no_accident
from support import exact, is_running, kill_worker, seed_everything

from sturdyloader import LoaderError, MultiThreadedAugmenter, NonDetMultiThreadedAugmenter
from sturdyloader.platform.posix import lifetime

StockOrdered = multi_threaded_augmenter.MultiThreadedAugmenter
StockUnordered = nondet_multi_threaded_augmenter.NonDetMultiThreadedAugmenter
BOTH = [MultiThreadedAugmenter, NonDetMultiThreadedAugmenter]


def numpy_only(**batch):
    # No tensors: the stock augmenters can fail to receive those while they shut down.
    batch = add_noise(**batch)
    return {**batch, "noise": batch["noise"].numpy()}


def finish(augmenter):
    """The stock classes of batchgenerators 0.25 leave their workers as zombies. Ours must not."""
    stock_workers = [] if type(augmenter) in BOTH else augmenter._processes
    augmenter._finish()
    for worker in stock_workers:
        worker.join()


def epochs(augmenter, count=3):
    try:
        return [[exact(batch) for batch in augmenter] for _ in range(count)]
    finally:
        finish(augmenter)


@pytest.mark.parametrize(
    ("cases", "workers", "cached", "incomplete"),
    [(12, 1, 2, False), (12, 3, 1, False), (13, 2, 2, True), (15, 3, 3, False), (9, 4, 2, True)],
)
def test_ordered_epochs_match_also_with_uneven_shards(cases, workers, cached, incomplete, tmp_path):
    def run(cls, accident):
        seed_everything()
        source = Cases(cases, workers, accident, return_incomplete=incomplete)
        augmenter = cls(source, numpy_only, workers, cached, np.arange(workers) + 5)
        return augmenter, epochs(augmenter)

    _, expected = run(StockOrdered, no_accident)
    assert all(expected)
    for accident, restarts in (no_accident, 0), (Accident(tmp_path, kill, {1, 4, 8}), 3):
        ours, actual = run(MultiThreadedAugmenter, accident)
        assert (ours.stats().restarts, actual) == (restarts, expected)


def test_an_ordered_worker_killed_in_a_late_epoch_replays_them_all():
    def run(cls):
        seed_everything()
        augmenter = cls(Cases(13, 2), numpy_only, 2, seeds=[1, 2])
        early = [[exact(batch) for batch in augmenter] for _ in range(4)]
        if cls is MultiThreadedAugmenter:
            kill_worker(augmenter, 1)
        return early + epochs(augmenter)

    assert run(MultiThreadedAugmenter) == run(StockOrdered)


def test_an_unseeded_ordered_worker_replays_with_the_entropy_it_had():
    with MultiThreadedAugmenter(Cases(40, 2, shuffle=False), add_noise, 2) as augmenter:
        keys = [key for _ in range(5) for key in next(augmenter)["keys"]]
        kill_worker(augmenter, 0)
        keys += [key for batch in augmenter for key in batch["keys"]]
    assert keys == list(range(40))


class SeedingTorch(Cases):
    """Does what the unordered augmenter does itself from batchgenerators 0.25.1."""

    def set_thread_id(self, worker):
        torch.manual_seed(11 + worker)
        super().set_thread_id(worker)


def test_each_seeded_unordered_worker_gives_the_stock_stream():
    def streams(cls):
        is_old = cls is StockUnordered and importlib.metadata.version("batchgenerators") == "0.25"
        source = (SeedingTorch if is_old else Cases)(20, 2, infinite=True)
        augmenter = cls(source, numpy_only, 2, 3, [11, 12])
        found = [], []
        while min(map(len, found)) < 5:
            batch = next(augmenter)
            found[batch["thread"]].append(exact(batch))
        finish(augmenter)
        return [stream[:5] for stream in found]

    assert streams(NonDetMultiThreadedAugmenter) == streams(StockUnordered)


class Draws(Cases):
    def generate_train_batch(self):
        return {"draws": (random.random(), np.random.rand(), torch.rand(2).double().sum().item())}


@pytest.mark.parametrize("cls", BOTH)
@pytest.mark.parametrize("seeds", [None, [1, 2]])
def test_endless_streams_never_repeat_across_workers_and_deaths(cls, seeds):
    with cls(Draws(9, 2, infinite=True), None, 2, seeds=seeds) as augmenter:
        batches = []
        for worker in (0, 1, 0):
            batches += itertools.islice(augmenter, 25)
            kill_worker(augmenter, worker)
        batches += itertools.islice(augmenter, 25)
    python, numpy, torchs = zip(*(batch["draws"] for batch in batches), strict=True)
    assert len({*python, *numpy}) == 200
    if seeds is None or cls is NonDetMultiThreadedAugmenter:  # else stock workers share torch's
        assert len(set(torchs)) == 100


@pytest.mark.parametrize("cls", BOTH)
def test_unseeded_ranks_differ_although_their_trainers_are_seeded_alike(cls):
    def first_draws():
        seed_everything()
        with cls(Draws(9, 1, infinite=True), None, 1) as augmenter:
            return set(next(augmenter)["draws"])

    assert not first_draws() & first_draws()


def test_generators_that_an_endless_source_owns_do_not_start_over():
    class Owning(Cases):
        def generate_train_batch(self):
            return {"draw": self.rs.rand()}

    with NonDetMultiThreadedAugmenter(Owning(9, 1, infinite=True), None, 1) as augmenter:
        draws = [next(augmenter)["draw"] for _ in range(10)]
        kill_worker(augmenter, 0)
        draws += [next(augmenter)["draw"] for _ in range(20)]
    assert len(set(draws)) == 30


def test_the_loaders_of_nnunet_v1_count_as_endless():
    class DataLoader3D:
        __module__ = "nnunet.training.dataloading.dataset_loading"

        def set_thread_id(self, worker):
            pass

        def __next__(self):
            return {"entropy": os.urandom(8)}  # which no replay could reproduce

    with MultiThreadedAugmenter(DataLoader3D(), None, 1, 1, seeds=np.array([3])) as augmenter:
        augmenter.restart()
        augmenter.next()
        kill_worker(augmenter, 0)
        assert len({augmenter.next()["entropy"] for _ in range(10)}) == 10


@pytest.mark.parametrize(("ours", "stock"), [(cls, cls.__bases__[1]) for cls in BOTH])
def test_same_constructor_attributes_and_methods(ours, stock):
    def parameters(cls):
        return [(p.name, p.default) for p in inspect.signature(cls.__init__).parameters.values()]

    assert parameters(ours) == [*parameters(stock), ("policy", None), ("checks", None)]
    source = Cases(9, 2, infinite=True)
    mine, theirs = ours(source, add_noise, 2), stock(source, add_noise, 2)
    assert isinstance(mine, stock)
    assert set(dir(theirs)) <= set(dir(mine))
    assert (mine.generator, mine.transform, mine.seeds) == (source, add_noise, [None, None])
    with pytest.raises(AssertionError):
        ours(source, None, 2, seeds=[1])


@pytest.mark.parametrize("cls", BOTH)
def test_start_finish_and_restart(cls):
    flag = "was_initialized" if cls is MultiThreadedAugmenter else "initialized"
    augmenter = cls(Cases(9, 2, infinite=True), None, 2)
    augmenter._finish()
    augmenter._start()
    augmenter._start()
    first = [process.pid for process in augmenter._processes]
    assert getattr(augmenter, flag)
    assert all(process.is_alive() for process in augmenter._processes)
    augmenter.restart()
    second = [process.pid for process in augmenter._processes]
    assert [is_running(pid) for pid in first + second] == [False, False, True, True]
    augmenter._finish()
    assert not any(map(is_running, second))
    assert (getattr(augmenter, flag), augmenter._processes) == (False, [])
    assert len(augmenter.next()["keys"]) == 2


@pytest.mark.parametrize("cls", BOTH)
def test_the_real_exception_is_raised_and_the_next_call_starts_anew(cls, tmp_path):
    accident = Accident(tmp_path, lambda: open(tmp_path / "absent.npy"), {0})  # noqa: SIM115
    with cls(Cases(1, 1, accident, infinite=True), None, 1) as augmenter:
        with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
            next(augmenter)
        assert augmenter.stats().workers == ()
        assert next(augmenter)["keys"] == [0, 0]


def test_a_finite_source_under_the_unordered_augmenter_is_explained():
    class Finite(Cases):
        def generate_train_batch(self):
            raise StopIteration

    with pytest.raises(LoaderError, match="needs an endless one"):
        next(NonDetMultiThreadedAugmenter(Finite(9, 1, infinite=True), None, 1))


@pytest.mark.parametrize("cls", BOTH)
def test_with_no_processes_the_caller_loads(cls):
    augmenter = cls(Cases(9, 1, infinite=True), lambda **batch: os.getpid(), 0)
    assert [next(augmenter) for _ in range(3)] == [os.getpid()] * 3
    assert augmenter.stats().batches == 3
    with pytest.raises(ValueError, match="0 or more"):
        next(cls(Cases(9, 1, infinite=True), None, -1))


@pytest.mark.parametrize("cls", BOTH)
def test_kept_and_edited_batches_stay_intact(cls):
    with cls(Cases(9, 2, infinite=True), None, 2) as augmenter:
        kept = []
        for number in range(200):
            kept.append(next(augmenter)["data"][1])
            kept[-1][...] = number
        assert augmenter.stats().ring_slots <= 10
    assert all((data == number).all() for number, data in enumerate(kept))


def test_seeds_hold_when_the_first_workers_never_got_to_load(tmp_path, monkeypatch):
    def first_batch():
        source = Cases(99, 1, infinite=True)
        with MultiThreadedAugmenter(source, None, 1, seeds=[1]) as augmenter:
            return exact(next(augmenter))

    expected = first_batch()
    accident = Accident(tmp_path, kill, {"launcher", "worker"})
    monkeypatch.setattr(lifetime, "become_launcher", lambda: accident("launcher"))
    monkeypatch.setattr(lifetime, "die_with_parent", lambda parent: accident("worker"))
    assert first_batch() == expected
    assert accident.count == 2


def test_an_exception_from_a_signal_handler_does_not_restart_the_epoch(monkeypatch):
    with MultiThreadedAugmenter(Cases(8, 1, shuffle=False), None, 1) as augmenter:
        assert next(augmenter)["keys"] == [0, 1]
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("sturdyloader.engine.worker_group.WorkerGroup._look", lambda *_: 1 / 0)
            next(augmenter)
        assert [batch["keys"] for batch in augmenter] == [[2, 3], [4, 5], [6, 7]]
