"""How each front end names the sample that fails one."""

import math

import pytest
import torch
from sources import Calling, Cases, Noisy
from support import each_value, exact, example, seed_everything, take
from torch.utils.data import IterableDataset, default_collate

import sturdyloader
from sturdyloader import BadBatch, DataLoader, LoaderError
from sturdyloader.checks import Finite, Labels

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


def sample(index):
    target = torch.zeros(4, 4, dtype=torch.int16)
    target[0, :3] = 7 if index in (5, 6) else 2
    return {"data": torch.ones(2, 4, 4), "target": target, "index": index, "name": "text"}


LABELS = Labels("target", range(3))


@with_and_without_workers
@pytest.mark.parametrize("batch_size", [4, 1, None])
def test_the_error_names_sample_field_value_count_and_what_is_allowed(workers, batch_size):
    checks = [Finite("data"), LABELS]
    loader = DataLoader(Calling(sample, 12), batch_size, num_workers=workers, checks=checks)
    batches = iter(loader)
    take(batches, 5 // (batch_size or 1))
    with pytest.raises(BadBatch) as caught:
        next(batches)
    error = caught.value
    assert (error.sample, error.field, error.value, error.count) == (5, "target", 7, 3)
    assert error.allowed == (0, 1, 2)
    assert str(error).startswith(
        "sample 5 failed a check: the field 'target' holds 3 wrong values, such as 7 "
        "(allowed: 0, 1, 2)."
    )
    assert "sample 5 in " in error.__notes__[0]
    if batch_size == 4:
        assert next(batches)["index"].tolist() == [8, 9, 10, 11]


def asserts(batch):
    assert batch["target"].max() < 3, "too high"


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (asserts, "the check asserts raised AssertionError: too high"),
        (lambda batch: batch["target"] < 3, "the check <lambda> returned False"),
        (lambda batch: bool(batch["target"].max() < 3), "returned False"),
        (lambda batch: "my words" if 5 in batch["index"] else None, "my words"),
    ],
)
def test_any_callable_is_a_check(check, text):
    with pytest.raises(BadBatch, match=f"^sample 5 failed a check: .*{text}"):
        list(DataLoader(Calling(sample, 12), 4, num_workers=1, checks=[check]))


@with_and_without_workers
def test_checks_see_the_collated_batch_and_a_value_that_will_not_recur_is_traced(workers):
    seen = set()

    def once(index):
        fresh = index not in seen
        seen.add(index)
        return {"x": math.nan if index == 2 and fresh else 1.0}

    def collate(samples):
        return {"data": torch.tensor([each.pop("x") for each in samples]).repeat_interleave(3)}

    options = {"num_workers": workers, "collate_fn": collate, "checks": [Finite("data")]}
    with pytest.raises(BadBatch, match=r"^sample 2 "):
        list(DataLoader(Calling(once, 8), 4, **options))


def test_a_fault_of_the_whole_batch_blames_no_sample():
    checks = [lambda batch: len(batch["index"]) < 4]
    with pytest.raises(BadBatch, match=r"^the batch of samples \[0, 1, 2, 3\] failed") as caught:
        list(DataLoader(Calling(sample, 8), 4, num_workers=1, checks=checks))
    assert caught.value.sample is None


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (Finite("image"), "field 'image', which the batch does not have. Choose from 'data', 't"),
        (Finite(("data", 0)), "There it is a Tensor"),
        (Labels("name", [0]), "the field 'name' cannot be checked"),
        (lambda batch: batch, "returned a dict"),
    ],
)
def test_a_mistake_in_a_check_is_not_put_down_to_the_samples(check, text):
    policy = sturdyloader.Policy(on_error="skip")
    loader = DataLoader(Calling(sample, 4), 2, num_workers=1, checks=[check], policy=policy)
    with pytest.raises(LoaderError, match=text) as caught:
        list(loader)
    assert not isinstance(caught.value, BadBatch)
    assert loader.stats().skipped == 0


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, range(12))


@pytest.mark.parametrize(("workers", "name"), [(0, "the"), (1, "worker 0's")])
@pytest.mark.parametrize("batch_size", [4, None])
def test_a_streams_bad_item_is_named_by_its_place(workers, name, batch_size):
    with pytest.raises(BadBatch, match=f"^item 5 of {name} stream failed a check") as caught:
        list(DataLoader(Stream(), batch_size, num_workers=workers, checks=[LABELS]))
    assert caught.value.count == 3


class Named(Cases):
    def generate_train_batch(self):
        keys = [int(index) for index in self.get_indices()]
        batch = default_collate([sample(key) for key in keys])
        scales = [batch["target"], batch["target"][:, ::2, ::2]]
        return {"data": batch["data"], "target": scales, "keys": [f"case{key}" for key in keys]}


@pytest.mark.parametrize("cls", ["MultiThreadedAugmenter", "NonDetMultiThreadedAugmenter"])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_augmenter_names_the_sample_by_its_key(cls, workers):
    source = Named(6, 1, shuffle=False, infinite=cls.startswith("NonDet"))
    augmenter = getattr(sturdyloader, cls)(source, None, workers, checks=[LABELS])
    with augmenter, pytest.raises(BadBatch, match=r"^sample 'case5' failed a check") as caught:
        take(augmenter, 1000)
    assert (caught.value.sample, caught.value.field) == ("case5", ("target", 0))


def test_the_manuals_example(capsys):
    exec(example("bad-data.md"), {"__name__": "__main__"})
    assert capsys.readouterr().out == example("bad-data.md", "text")


@each_value(workers=[0, 2], on_error=["raise", "skip", "replace"])
def test_good_data_comes_as_it_does_from_torch(workers, on_error):
    def epochs(cls, **extra):
        seed_everything()
        loader = cls(Noisy(), 3, shuffle=True, num_workers=workers, **extra)
        return [exact(batch) for _ in range(2) for batch in loader]

    policy = sturdyloader.Policy(on_error=on_error)
    ours = epochs(DataLoader, checks=[Finite(), Labels("mask", range(9))], policy=policy)
    assert ours == epochs(torch.utils.data.DataLoader)
