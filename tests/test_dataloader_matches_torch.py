"""Differential tests: the same arguments and seeds give the same bytes as torch's DataLoader."""

import copy
import inspect
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from sources import Accident, Calling, Filled, Noisy, NoisyTogether, Shards, kill
from support import each_value, exact, kill_worker, needs_in_order, seed_everything
from torch.utils import data
from torch.utils.data import get_worker_info

import sturdyloader

CLASSES = data.DataLoader, sturdyloader.DataLoader


def pad(samples):
    rows = [sample["image"].flatten()[: 9000 + sample["index"]] for sample in samples]
    return torch.nn.utils.rnn.pad_sequence(rows), data.default_collate(samples), random.random()


def draw_in_init(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.random()


def generator():
    return torch.Generator().manual_seed(5)


MAP_ARGUMENTS = {
    "defaults": dict,
    "three workers": lambda: {"num_workers": 3, "batch_size": 4, "shuffle": True},
    "drop_last, prefetch 5": lambda: {"batch_size": 4, "drop_last": True, "prefetch_factor": 5},
    "generator, timeout": lambda: {
        "batch_size": 3,
        "shuffle": True,
        "generator": generator(),
        "timeout": 100,
    },
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "sampler": lambda: {"batch_size": 2, "sampler": [21, 3, 3, 10, 0, 17, 8]},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * 22, 90)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(22), 1, 0)},
    "batch_sampler": lambda: {"batch_sampler": [[3], [10, 11, 12, 13, 14], (17, 0), range(4)]},
    "collate_fn, one worker": lambda: {"batch_size": 4, "collate_fn": pad, "num_workers": 1},
    "worker_init_fn, prefetch 1": lambda: {
        "batch_size": 4,
        "worker_init_fn": draw_in_init,
        "prefetch_factor": 1,
    },
    "persistent, fork": lambda: {
        "batch_size": 4,
        "persistent_workers": True,
        "shuffle": True,
        "multiprocessing_context": "fork",
    },
}
STREAM_ARGUMENTS = {
    "defaults": dict,
    "worker_init_fn": lambda: {"num_workers": 3, "batch_size": 3, "worker_init_fn": draw_in_init},
    "drop_last": lambda: {"num_workers": 3, "batch_size": 3, "drop_last": True},
    "unbatched": lambda: {"num_workers": 3, "batch_size": None, "prefetch_factor": 1},
    "persistent": lambda: {"num_workers": 3, "batch_size": 2, "persistent_workers": True},
}


def record(cls, dataset, arguments, epochs=2):
    """Every batch, and what the trainer's own generator gives between batches."""
    seed_everything()
    loader = cls(dataset, **{"num_workers": 2, **arguments})
    batches = [[(exact(batch), torch.rand(1).item()) for batch in loader] for _ in range(epochs)]
    assert all(batches)
    return loader, batches


@each_value(name=MAP_ARGUMENTS, dataset=[Noisy, NoisyTogether])
def test_map_style_undisturbed_and_killed(name, dataset, tmp_path):
    arguments = MAP_ARGUMENTS[name]
    _, expected = record(data.DataLoader, dataset(), arguments())
    accident = Accident(tmp_path, kill, {0, 3, 10, 17})  # which leaves the second epoch undisturbed
    loader, actual = record(sturdyloader.DataLoader, dataset(22, accident), arguments())
    assert (loader.stats().restarts, actual) == (4, expected)


@pytest.mark.parametrize("name", STREAM_ARGUMENTS)
def test_iterable_undisturbed_and_killed(name, tmp_path):
    arguments = STREAM_ARGUMENTS[name]
    # Other workers begin every epoch with the first pass, so only their first epoch has kills.
    epochs, kills = (4, 7) if name == "persistent" else (2, 4)
    killing = Accident(tmp_path, kill, {0, 7, 12, 103, 1000, 1005, 2101})
    _, expected = record(data.DataLoader, Shards(), arguments(), epochs)
    loader, actual = record(sturdyloader.DataLoader, Shards(accident=killing), arguments(), epochs)
    assert (loader.stats().restarts, actual) == (kills, expected)


@pytest.mark.parametrize("dataset", [Noisy(), Shards()], ids=["map", "iterable"])
def test_no_workers(dataset):
    arguments = {"num_workers": 0, "batch_size": 4}
    _, expected = record(data.DataLoader, copy.copy(dataset), arguments)
    loader, actual = record(sturdyloader.DataLoader, copy.copy(dataset), arguments)
    assert actual == expected
    assert loader.stats().batches == sum(map(len, expected))


@pytest.mark.parametrize("dataset", [Noisy(60), Shards((30, 30))], ids=["map", "iterable"])
def test_persistent_workers_after_abandoned_epochs_and_kills_from_outside(dataset):
    def epochs(cls):
        seed_everything()
        loader = cls(dataset, batch_size=2, num_workers=2, persistent_workers=True)
        batches = []
        for epoch, length in enumerate([3, 0, 1, 100, 5]):
            batches += map(exact, itertools.islice(iter(loader), length))
            if cls is sturdyloader.DataLoader:
                kill_worker(loader, epoch % 2)
        return batches

    assert epochs(sturdyloader.DataLoader) == epochs(data.DataLoader)


def test_several_live_iterators():
    def interleaved(cls):
        seed_everything()
        loader = cls(Noisy(), batch_size=4, num_workers=2, shuffle=True)
        return [exact(three) for three in zip(loader, loader, loader, strict=True)]

    assert interleaved(sturdyloader.DataLoader) == interleaved(data.DataLoader)


def test_the_sampler_advances_at_the_same_moments():
    def events(cls):
        log = []

        class Sampler:
            def __iter__(self):
                log.append("iter")
                return (log.append(index) or index for index in range(11))

        for batch in cls(Filled(11, 1), batch_size=2, num_workers=2, sampler=Sampler()):
            log.append(batch.tolist())
        return log

    assert events(sturdyloader.DataLoader) == events(data.DataLoader)


def test_worker_info():
    def describe(index):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed, len(info.dataset), torch.get_num_threads()

    expected, actual = (record(cls, Calling(describe, 7), {"num_workers": 3})[1] for cls in CLASSES)
    assert actual == expected


@needs_in_order
@pytest.mark.parametrize("dataset", [Filled(50, 1), Shards()], ids=["map", "iterable"])
def test_out_of_order_delivers_each_batch_once(dataset):
    def indices(cls):
        batches = cls(dataset, batch_size=3, num_workers=3, in_order=False)
        return sorted((b["index"] if isinstance(b, dict) else b).tolist() for b in batches)

    assert indices(sturdyloader.DataLoader) == indices(data.DataLoader)


@needs_in_order
def test_out_of_order_passes_a_slow_batch():
    release = torch.multiprocessing.Event()
    dataset = Calling(lambda index: (index or release.wait(), index)[1], 9)
    batches = iter(sturdyloader.DataLoader(dataset, None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(7)]
    release.set()
    assert early == [1, 3, 4, 5, 6, 7, 8]
    assert list(batches) == [0, 2]


def outcomes(loader):
    batches, results = iter(loader), []
    while True:
        try:
            results.append(exact(next(batches)))
        except StopIteration:
            return results
        except KeyError:
            results.append(KeyError)


@pytest.mark.parametrize("dataset", [Noisy, Shards])
def test_iteration_goes_on_after_an_exception(dataset, tmp_path):
    def results(cls):
        seed_everything()
        accident = Accident(tmp_path, lambda: {}["missing"], {2, 9, 101}, times=None)
        return outcomes(cls(dataset(accident=accident), batch_size=2, num_workers=2))

    expected = results(data.DataLoader)
    assert expected.count(KeyError) == 2
    assert results(sturdyloader.DataLoader) == expected


LAYOUTS = [
    [torch.ones(200, 200), torch.full((200, 200), 2, dtype=torch.int16)],
    [torch.rand(2, 3, 99, 99).to(memory_format=torch.channels_last)] * 2,
    [torch.rand(300, 200).t()] * 2,
    [torch.rand(400, 400)[::2, 1::3]] * 2,
    [torch.rand(200, 200).bfloat16()] * 2,
    [torch.tensor(1.5), torch.tensor(2.5)],
    [torch.empty(0, 3)] * 2,
    [np.arange(30_000).reshape(100, 300).T] * 2,
    [b"a", b"bc"],
    [True, False],
]


@pytest.mark.parametrize("batched", [True, False])
def test_dtypes_and_strides_are_those_of_stock_workers(batched):
    samples = [sample for pair in LAYOUTS for sample in pair]
    expected, actual = (
        list(cls(samples, 2 if batched else None, num_workers=1)) for cls in CLASSES
    )
    for place, sample in enumerate(samples):
        if not batched and isinstance(sample, torch.Tensor) and sample.storage_offset():
            expected[place] = expected[place].contiguous()  # only visible elements travel
    assert exact(actual) == exact(expected)


def test_data_pipes_shard_and_shuffle_alike():
    def pipe():
        return data.datapipes.iter.IterableWrapper(range(40)).shuffle().sharding_filter()

    arguments = {"batch_size": 3, "shuffle": True, "persistent_workers": True}
    expected, actual = (record(cls, pipe(), arguments, 3)[1] for cls in CLASSES)
    assert actual == expected


def test_subsets_and_tensor_indices():
    subset = data.Subset(data.Subset(Noisy(), range(2, 20)), [5, 1, 7, 9, 11])
    for dataset, arguments in [
        (subset, {"batch_size": 2}),
        (data.TensorDataset(torch.arange(30)), {"batch_size": 4, "sampler": torch.randperm(30)}),
    ]:
        expected, actual = (record(cls, dataset, arguments)[1] for cls in CLASSES)
        assert actual == expected


def test_workers_see_the_dataset_as_it_is_at_each_iter():
    samples = [1, 2]
    loader = sturdyloader.DataLoader(samples, None, num_workers=1, prefetch_factor=1)
    batches = iter(loader)
    samples[:] = [3, 4]
    kill_worker(loader, 0)
    assert list(batches) == [1, 2]
    assert list(loader) == [3, 4]


@pytest.mark.parametrize(
    ("dataset", "arguments"),
    [
        (Noisy(), {"num_workers": -1}),
        (Noisy(), {"timeout": -1}),
        (Noisy(), {"timeout": 1}),
        (Noisy(), {"prefetch_factor": 2}),
        (Noisy(), {"num_workers": 1, "prefetch_factor": 0}),
        (Noisy(), {"persistent_workers": True}),
        (Noisy(), {"shuffle": True, "sampler": [0]}),
        (Noisy(), {"batch_size": 2, "batch_sampler": [[0]]}),
        (Noisy(), {"batch_size": None, "drop_last": True}),
        (Noisy(), {"batch_size": 0}),
        (Noisy(), {"num_workers": 1, "multiprocessing_context": "teleport"}),
        (Noisy(), {"multiprocessing_context": "fork"}),
        (Noisy(), {"bach_size": 2}),
        (Shards(), {"shuffle": True}),
        (Shards(), {"sampler": [0]}),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's __del__
def test_the_same_argument_errors(dataset, arguments):
    errors = []
    for cls in CLASSES:
        with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
            iter(cls(dataset, **arguments))
        errors.append((caught.type, str(caught.value)[:38]))
    del caught
    stock, ours = errors
    assert ours == stock or (ours[0], "") == stock  # older torch has a bare assert


def test_it_has_the_signature_of_torch_plus_its_own_arguments():
    stock, ours = (list(inspect.signature(cls.__init__).parameters) for cls in CLASSES)
    assert ours == [*stock, "policy", "checks"]
    assert issubclass(sturdyloader.DataLoader, data.DataLoader)
    assert sturdyloader.DataLoader[int]([1]).dataset == [1]


def test_a_used_loader_pickles_and_copies():
    loader = sturdyloader.DataLoader(Filled(6), 2, num_workers=1)
    expected = exact(list(loader))
    for clone in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert exact(list(clone)) == expected
        assert clone.stats().batches == 3


def test_an_empty_dataset():
    assert list(sturdyloader.DataLoader([], num_workers=2)) == []
    assert list(sturdyloader.DataLoader(Shards((0, 0)), num_workers=2)) == []
