"""Generators that a dataset owns, through deaths, retirements and resumes."""

import functools
import itertools
import os
import random

import numpy as np
import pytest
import torch
from sources import Accident, kill, no_accident
from support import all_pairs, exact, seed_everything, take
from torch.utils.data import DataLoader as Stock
from torch.utils.data import IterableDataset, get_worker_info

from sturdyloader import DataLoader, Policy, StatefulDataLoader
from sturdyloader.objects import graph
from sturdyloader.randomness import rng
from sturdyloader.randomness.own_generators import OwnGenerators
from sturdyloader.recovery import recorders

KINDS = {
    "python": (random.Random, lambda own: own.gauss(0, 1)),
    "legacy": (np.random.RandomState, lambda own: own.standard_normal()),
    "numpy": (np.random.default_rng, lambda own: own.random()),
    "spawning": (
        np.random.default_rng,
        lambda own: np.random.default_rng(rng.seed_sequence(own).spawn(1)[0]).random(),
    ),
    "bits": (np.random.PCG64, lambda own: np.random.Generator(own).random()),
    "seeds": (np.random.SeedSequence, lambda own: np.random.default_rng(own.spawn(1)[0]).random()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda own: torch.rand((), generator=own).item(),
    ),
}


def seed():
    return info.seed % 2**32 if (info := get_worker_info()) else 5


class Jitter:
    """It makes its generator at once, or at the first index of at least `lazy_from`."""

    def __init__(self, kind="python", lazy_from=None):
        self.kind, self.lazy_from = kind, lazy_from
        self.own = KINDS[kind][0](3) if lazy_from is None else None

    def __call__(self, index):
        if self.own is None and index >= self.lazy_from:
            self.own = KINDS[self.kind][0](seed())
        return 0.0 if self.own is None else KINDS[self.kind][1](self.own)


class Augmented:
    def __init__(self, *transforms, accident=no_accident):
        self.steps, self.accident = {"train": list(transforms)}, accident

    def __len__(self):
        return 24

    def __getitem__(self, index):
        draws = [transform(index) for transform in self.steps["train"]]
        self.accident(index)
        return torch.tensor([index, *draws], dtype=torch.float64)


def every_kind(lazy_from, **options):
    return Augmented(*(Jitter(kind, lazy_from) for kind in KINDS), **options)


def run(kind, dataset, **options):
    seed_everything()
    loader = kind(dataset, 2, num_workers=2, persistent_workers=True, **options)
    return exact([list(loader), list(loader)])


@functools.cache
def stock_epochs(lazy_from):
    return run(Stock, every_kind(lazy_from))


when_made = pytest.mark.parametrize("lazy_from", [None, 0, 10], ids=["eager", "lazy", "late"])


@when_made
def test_kills_change_no_byte(lazy_from, tmp_path):
    accident = Accident(tmp_path, kill, {1, 6, 15, 22})
    dataset, policy = every_kind(lazy_from, accident=accident), Policy(replay_timeout=1e-6)
    assert run(DataLoader, dataset, policy=policy) == stock_epochs(lazy_from)
    assert accident.count == 4


@when_made
def test_a_retirement_changes_no_byte(lazy_from, tmp_path, warnings_logged):
    hoard = []
    accident = Accident(tmp_path, lambda: hoard.append(b"x" * (70 << 20)), {13})
    dataset, policy = every_kind(lazy_from, accident=accident), Policy(max_worker_memory="60M")
    assert run(DataLoader, dataset, policy=policy) == stock_epochs(lazy_from)
    assert any("over max_worker_memory" in line for line in warnings_logged())


@when_made
def test_retries_and_probes_change_no_byte(lazy_from, tmp_path):
    def fail(index):
        Accident(tmp_path, lambda: 1 / 0, {14})(index)
        Accident(tmp_path, kill, {19}, times=2)(index)

    policy = Policy(retries=1, retry_delay=0.001)
    assert run(DataLoader, every_kind(lazy_from, accident=fail), policy=policy) == stock_epochs(
        lazy_from
    )


@all_pairs(lazy_from=[None, 0, 10], workers=[0, 2], done=[3, 8])
def test_a_resume_changes_no_byte(lazy_from, workers, done):
    seed_everything()
    with StatefulDataLoader(every_kind(lazy_from), 2, num_workers=workers) as loader:
        take(batches := iter(loader), done)
        state, rest = loader.state_dict(), exact([*batches, *loader])
    seed_everything(9)
    with StatefulDataLoader(every_kind(lazy_from), 2, num_workers=workers) as loader:
        loader.load_state_dict(state)
        assert exact([*loader, *loader]) == rest


def test_a_generator_is_not_mistaken_for_the_default_that_it_hides(tmp_path):
    def make(accident=no_accident):
        class Base:
            own = random.Random(1)

            def __call__(self, index):
                return self.own.random() * (index > 17)  # so the checked batch shows nothing

        class Derived(Base):
            own = random.Random(2)

        (seeded := Derived()).own = random.Random(3)
        return Augmented(seeded, Derived(), Base(), accident=accident)

    dataset, policy = make(Accident(tmp_path, kill, {15})), Policy(replay_timeout=1e-6)
    assert run(DataLoader, dataset, policy=policy) == run(Stock, make())


def test_a_default_keeps_the_path_that_stored_states_have_for_it():
    class Transform:
        own = random.Random(1)

    found = OwnGenerators({"transform": (transform := Transform())})
    assert found.find() == {"transform.own": Transform.own}
    transform.own = random.Random(2)
    assert found.find() == {"transform.own": Transform.own, "transform.own (2)": transform.own}


MODULE_GENERATOR = random.Random(1)


def from_a_global(index):
    return MODULE_GENERATOR.random()


class OnTheClass:
    own = np.random.default_rng(1)

    def __call__(self, index):
        return self.own.random()


class InASlot:
    __slots__ = ("own",)

    def __init__(self):
        self.own = random.Random(1)

    def __call__(self, index):
        return self.own.random()


def in_a_closure():
    own = random.Random(1)
    return lambda index: own.random()


def test_they_are_found_wherever_code_keeps_them(tmp_path):
    def both(kind, accident):
        bound = functools.partial(random.Random(1).uniform, 0)
        places = from_a_global, OnTheClass(), InASlot(), in_a_closure(), bound
        mix = Jitter("numpy")
        dataset = Augmented(*places, accident=accident)
        return run(kind, dataset, collate_fn=lambda samples: torch.stack(samples) * mix(0))

    assert both(DataLoader, Accident(tmp_path, kill, {9, 18})) == both(Stock, no_accident)


def test_a_stream_keeps_them_too(tmp_path):
    class Stream(IterableDataset):
        def __init__(self, samples):
            self.samples = samples

        def __iter__(self):
            return map(self.samples.__getitem__, range(get_worker_info().id, 24, 2))

    dataset = every_kind(0, accident=Accident(tmp_path, kill, {9, 18}))
    assert run(DataLoader, Stream(dataset)) == run(Stock, Stream(every_kind(0)))


class Hidden:
    """Its randomness is no generator or counter, like that of a library written in C."""

    def __init__(self, source):
        self.source, self.state = source, None

    def __call__(self, index):
        self.state = np.int64(int(self.state or self.source()) * 48271 % (2**31 - 1))
        return int(self.state)


@pytest.mark.parametrize("source", [seed, torch.initial_seed], ids=["info", "initial_seed"])
def test_draws_that_cannot_be_restored_do_not_repeat(source, tmp_path, warnings_logged):
    dataset = Augmented(Hidden(source), accident=Accident(tmp_path, kill, {7, 15}))
    policy = Policy(replay_timeout=1e-6, on_replay_failure="reseed")
    with DataLoader(dataset, None, num_workers=1, policy=policy) as loader:
        indices, draws = torch.stack(list(loader)).T.tolist()
    assert indices == list(range(24))
    assert len(set(draws)) == 24
    assert "new seeds" in loader.stats().inexact_recoveries[0].consequence
    assert any("No sample is lost or repeated" in line for line in warnings_logged())


def test_nor_do_they_after_resumes():
    draws, state = [], {}
    for _ in range(3):
        with StatefulDataLoader(Augmented(Hidden(seed)), None, num_workers=1) as loader:
            loader.load_state_dict(state)
            draws += [sample[1].item() for sample in take(loader, 4)]
            state = loader.state_dict()
    assert len(set(draws)) == 12


def test_other_workers_do_not_repeat_the_draws_before_a_resume():
    with StatefulDataLoader(Augmented(Jitter()), None, num_workers=1) as loader:
        before, state = take(loader, 8), loader.state_dict()
    with StatefulDataLoader(Augmented(Jitter()), None, num_workers=2) as loader:
        loader.load_state_dict(state)
        assert len({sample[1].item() for sample in (*before, *loader)}) == 24


@pytest.mark.parametrize("is_busy", [False, True])
def test_one_warning_when_all_workers_draw_the_same(is_busy, warnings_logged, monkeypatch):
    def take_anchor(self, *, with_state, stock=recorders._Anchoring._take_anchor):
        is_too_dear = is_busy and self._worker == 1 and self.runner.steps == 1
        return None if is_too_dear else stock(self, with_state=with_state)

    monkeypatch.setattr(recorders._Anchoring, "_take_anchor", take_anchor)
    run(DataLoader, Augmented(Jitter()))
    (line,) = warnings_logged()
    assert "the same random numbers from dataset.steps['train'][0].own" in line


def test_no_warning_when_they_are_seeded_or_unused(warnings_logged):
    def reseed(worker):
        get_worker_info().dataset.steps["train"][0].own.seed(os.getpid())

    dataset = Augmented(Jitter(), Jitter(lazy_from=0))
    dataset.unused = random.Random(1)
    run(DataLoader, dataset, worker_init_fn=reseed)
    assert warnings_logged() == []


@pytest.mark.parametrize("container", [list, lambda records: dict(enumerate(records))])
def test_the_search_does_not_grow_with_the_records(container):
    def visited(count):
        dataset = Augmented(Jitter())
        dataset.records = container({"path": str(n), "box": [n, n]} for n in range(count))
        assert list(OwnGenerators({"it": dataset}).find()) == ["it.steps['train'][0].own"]
        return sum(1 for _ in graph.Walk({"it": dataset}, lambda value: False))

    assert visited(100) == visited(100_000)


def test_a_long_list_of_parts_is_searched_to_its_end():
    parts = torch.utils.data.ConcatDataset(Augmented(Jitter()) for _ in range(300))
    assert len(OwnGenerators({"dataset": parts}).find()) == 300


def test_the_search_runs_none_of_the_datasets_code():
    class Touchy(dict):
        def __getattr__(self, name):
            raise AssertionError(name)

        __iter__ = __len__ = __eq__ = __bool__ = keys = items = __getattr__

    inner = Touchy(own=random.Random(1), again=itertools.count())
    assert list(OwnGenerators({"it": [inner, inner]}).find()) == ["it[0]['own']"]


def test_nested_records_do_not_hide_a_transform():
    steps = [*(functools.partial(print) for _ in range(7)), abs, min, Jitter()]
    dataset = Augmented(Augmented(*steps))
    dataset.index = [[dict.fromkeys("abcdef") for _ in range(60)] for _ in range(60)]
    assert len(OwnGenerators({"dataset": dataset}).find()) == 1


def test_one_part_of_many_may_have_the_only_generator():
    parts = [torch.utils.data.Subset(Augmented(), [0]) for _ in range(99)]
    parts[70].dataset = Augmented(Jitter())
    assert len(OwnGenerators({"dataset": torch.utils.data.ConcatDataset(parts)}).find()) == 1


def test_starting_runs_none_of_the_datasets_code():
    class Lazy(list):
        def __iter__(self):
            calls.append(self)
            return super().__iter__()

    calls = []
    assert list(DataLoader(Lazy(range(99)), None, num_workers=1)) == list(range(99))
    assert calls == []


def test_reseeding_keeps_a_pair_of_generators_in_step():
    image, mask = random.Random(1), random.Random(1)
    OwnGenerators({"image": image, "mask": mask}).reseed(7)
    assert image.random() == mask.random() != random.Random(1).random()


def test_thousands_of_generators_are_not_read_for_every_batch(tmp_path, monkeypatch):
    def parts(accident):
        steps = ([Jitter("legacy") for _ in range(5)] for _ in range(100))
        return torch.utils.data.ConcatDataset(Augmented(*each, accident=accident) for each in steps)

    def epoch(kind, accident):
        seed_everything()
        return exact(take(kind(parts(accident), 2, True, num_workers=1), 200))

    capture = OwnGenerators.capture
    note = functools.partial(os.write, os.open(tmp_path / "reads", os.O_WRONLY | os.O_CREAT), b".")
    monkeypatch.setattr(OwnGenerators, "capture", lambda own: note() and capture(own))
    assert epoch(DataLoader, Accident(tmp_path, kill, {3, 17})) == epoch(Stock, no_accident)
    os.close(note.args[0])
    assert len((tmp_path / "reads").read_bytes()) < 100
