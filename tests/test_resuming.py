"""`StatefulDataLoader`: a new loader goes on exactly where a saved one stood."""

import io
import itertools
import os
import pickle
import random
import signal
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from sources import Calling, Noisy, Shards, noise
from support import (
    TESTS,
    each_value,
    exact,
    example,
    kill_worker,
    needs,
    needs_in_order,
    run,
    seed_everything,
    slow,
    take,
    write_script,
)
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from sturdyloader import DataLoader, LoaderError, Policy, StatefulDataLoader


class Counted(IterableDataset):
    """It knows its place, in types that `weights_only` would refuse."""

    def __init__(self):
        self.place, self.loaded = np.zeros(2, int), 0

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.place[1] < 9 - 4 * worker:
            self.place[1] += 1
            self.loaded += 1
            yield {"index": 100 * worker + 10 * self.place[0] + self.place[1], "noise": noise()}
        self.place = np.array([self.place[0] + 1, 0])

    def state_dict(self):
        return {"place": self.place.copy(), "name": b"counted"}

    def load_state_dict(self, state):
        self.place = state["place"].copy()


class Forgetful(Shards):
    def __iter__(self):
        self.passes = 0
        return super().__iter__()


class OwnRandom:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(11).tolist())


def every_fifth_raises(index):
    if index % 5 == 3:
        raise OSError(index)


def kinds():
    data = Noisy(11)
    return {
        "shuffled": {"dataset": data, "shuffle": True},
        "unbatched": {"dataset": data, "sampler": OwnRandom(), "batch_size": None},
        "generator": {"dataset": data, "shuffle": True, "generator": torch.Generator()},
        "weighted": {"dataset": data, "sampler": WeightedRandomSampler(range(1, 12), 9)},
        "distributed": {"dataset": Noisy(22), "sampler": DistributedSampler(range(22), 2, 1)},
        "replacing": {
            "dataset": Noisy(11, every_fifth_raises),
            "shuffle": True,
            "policy": Policy(on_error="replace"),
        },
        "stream": {"dataset": Forgetful((9, 4))},
        "stream with state": {"dataset": Counted()},
    }


def make(kind="shuffled", workers=2, **options):
    return StatefulDataLoader(**{"batch_size": 2, "num_workers": workers} | kinds()[kind] | options)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, epochs, *, draws, states=None):
    """Return what a trainer sees, and note the state after each step and each epoch."""
    seen = []

    def save(next_epoch):
        if states is not None:
            states.append((next_epoch, len(seen), loader.state_dict()))

    for epoch in epochs:
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for batch in loader:
            seen.append((epoch, exact(batch), noise() if draws else None))
            save(epoch)
        save(epoch + 1)
    loader.close()
    return seen


def check_resumes(kind, workers, *, persistent=False, moments=slice(None)):
    def loader():
        return make(kind, workers, persistent_workers=persistent)

    def check_goes_on(resumed, epoch, done, states=None):
        epochs = range(epoch, min(epoch + 2, 3))
        expected = [step for step in whole[done:] if step[0] in epochs]
        assert train(resumed, epochs, draws=draws, states=states) == expected, done

    draws = bool(workers) or kind != "stream"  # without workers, only a state can undo that
    seed_everything(1)
    first = loader()
    states = [(0, 0, first.state_dict())]
    whole = train(first, range(3), draws=draws, states=states)
    steps = (len(states) - 1) // 3
    # Before any batch, then the first, a middle and the last batch and the end of two epochs.
    for number in (0, 1, steps - 1, steps, steps + 1, steps + 3, 2 * steps - 1)[moments]:
        epoch, done, state = states[number]
        seed_everything(99)
        resumed, again = loader(), [] if number == 1 else None
        resumed.load_state_dict(state := stored(state))
        assert exact(resumed.state_dict()) == exact(state)
        check_goes_on(resumed, epoch, done, again)
        if number == 1:  # a resumed loader's own state is as good
            epoch, more, state = again[0]
            (resumed := loader()).load_state_dict(stored(state))
            check_goes_on(resumed, epoch, done + more)


@pytest.mark.parametrize("kind", kinds())
def test_without_workers_the_rest_of_this_epoch_and_the_next_are_the_same(kind):
    check_resumes(kind, 0)


@each_value(kind=kinds(), persistent=[False, True], third=range(3))
def test_the_rest_of_this_epoch_and_the_next_are_the_same(kind, persistent, third):
    check_resumes(kind, 2, persistent=persistent, moments=slice(third, None, 3))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_it_yields_what_torch_does(kind, workers):
    runs = []
    for cls in (StatefulDataLoader, torch.utils.data.DataLoader):
        seed_everything()
        loader = cls(batch_size=2, num_workers=workers, **kinds()[kind])
        runs.append([exact(batch) for _ in range(2) for batch in loader])
    assert runs[0] == runs[1]
    assert not hasattr(DataLoader, "state_dict")


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def state_after(loader, count):
    with loader:
        return take(loader, count), stored(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_one_skipped_batch_is_loaded_for_each_worker(workers, tmp_path):
    def loader(accident):
        return make(workers=workers, dataset=Noisy(40, accident))

    before, state = state_after(loader(int), 12)
    resumed = loader(lambda index: (tmp_path / str(index)).touch(exist_ok=False))
    resumed.load_state_dict(state)
    rest, loaded = set(indices(resumed)), {int(path.name) for path in tmp_path.iterdir()}
    assert rest == set(range(40)) - set(indices(before))
    assert len(loaded - rest) == 2 * max(workers, 1)


def test_a_stream_with_a_state_is_not_replayed_if_that_is_too_dear():
    _, state = state_after(make("stream with state", 0), 3)
    resumed = make("stream with state", 0, policy=Policy(replay_timeout=1e-6))
    resumed.load_state_dict(state)
    assert len(indices(resumed)) == 3
    assert resumed.dataset.loaded == 3 + 2  # one batch checks the state


class Scheduled(Noisy):
    step = 0

    def __getitem__(self, index):
        self.step += 1
        return super().__getitem__(index) | {"step": self.step}

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


@each_value(workers=[0, 2], done=[1, 7, 11])
def test_a_map_style_datasets_own_state_is_saved(workers, done):
    def loader():
        options = {"persistent_workers": bool(workers), "policy": Policy(replay_timeout=1e-6)}
        return make(workers=workers, dataset=Scheduled(), **options)

    with loader() as first, loader() as resumed:
        take(batches := iter(first), done)
        state, rest = stored(first.state_dict()), exact([*batches, *first])
        resumed.load_state_dict(state)
        assert exact([*resumed, *resumed]) == rest


def test_the_next_epoch_that_the_trainer_sets_is_not_overwritten():
    with (
        make(workers=0, dataset=Scheduled()) as first,
        make(workers=0, dataset=Scheduled()) as second,
    ):
        list(first)
        second.load_state_dict(first.state_dict())
        assert second.dataset.step == 22
        second.dataset.step = 100
        assert next(iter(second))["step"].tolist() == [101, 102]


def test_a_second_iterator_of_a_stream_does_not_end_the_first():
    loader = make("stream", 0)
    assert len(list(zip(loader, loader, strict=True))) == 5


def test_a_state_dict_that_fails_matters_only_to_whoever_saves():
    class Failing(Counted):
        def state_dict(self):
            raise ValueError("the file is closed")

    loader = make("stream", 0, dataset=Failing())
    assert len(list(loader)) == 5
    with pytest.raises(ValueError, match="closed"):
        loader.state_dict()


def test_such_states_are_not_spread_over_another_number_of_workers():
    _, state = state_after(make(dataset=Scheduled()), 3)
    with pytest.raises(LoaderError, match="num_workers was 2 and is 1"):
        make(workers=1, dataset=Scheduled()).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 1])
def test_unseeded_randomness_is_no_obstacle(workers, warnings_logged):
    def loader():
        dataset = Calling(lambda index: {"index": index, "noise": os.urandom(4)}, 12)
        return StatefulDataLoader(dataset, 2, num_workers=workers)

    _, state = state_after(loader(), 3)
    (resumed := loader()).load_state_dict(state)
    assert indices(resumed) == list(range(6, 12))
    assert warnings_logged() == []


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_between_two_runs_is_reported(workers):
    def loader(scale, **options):
        dataset = Calling(lambda index: scale * index, 9)
        return StatefulDataLoader(dataset, None, num_workers=workers, policy=Policy(**options))

    _, state = state_after(loader(1), 6)
    (resumed := loader(2)).load_state_dict(state)
    assert list(resumed) == [12, 14, 16]
    assert "have changed" in resumed.stats().inexact_recoveries[0].cause
    (resumed := loader(2, on_replay_failure="raise")).load_state_dict(state)
    with pytest.raises(LoaderError, match="have changed"):
        list(resumed)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("key", [np.int64, Fraction, lambda index: (index, "a")])
def test_a_state_is_plain_whatever_the_indices_are(key, workers):
    def loader():
        dataset = Calling(lambda index: [str(index), random.random()])
        return StatefulDataLoader(dataset, None, sampler=[*map(key, range(9))], num_workers=workers)

    take(batches := iter(first := loader()), 5)
    state, rest = stored(first.state_dict()), list(batches)
    (resumed := loader()).load_state_dict(state)
    assert list(resumed) == rest


@pytest.mark.parametrize("dataset", [range(300), Shards((3,))], ids=["map", "stream"])
def test_a_state_stops_growing(dataset):
    def size():
        for _ in range(12):
            list(loader)
        return len(pickle.dumps(loader.state_dict()))

    options = {"persistent_workers": True, "policy": Policy(replay_timeout=1e-4)}
    with StatefulDataLoader(dataset, 30, num_workers=1, **options) as loader:
        first = size()
        assert size() < first + 200


@pytest.mark.parametrize("counts", [(2, 3, 1), slow((3, 0, 2)), (0, 2, 0), slow((3, 1, 1))])
def test_other_worker_counts_deliver_exactly_the_remaining_samples(counts, warnings_logged):
    seed_everything()
    whole = indices(make(dataset=Noisy(40)))
    seed_everything()
    batches, state = [], {}
    for workers, count in zip(counts, (5, 1, 99), strict=True):
        (loader := make(workers=workers, dataset=Noisy(40))).load_state_dict(state)
        more, state = state_after(loader, count)
        batches += more
    assert indices(batches) == whole
    assert len({exact(image) for batch in batches for image in batch["image"]}) == 40
    assert "other random augmentations" in warnings_logged()[0]


@needs_in_order
@pytest.mark.parametrize("workers", [2, 3])
def test_out_of_order_each_batch_comes_once(workers, tmp_path):
    def slow_start(index):
        while index == 0 and not (tmp_path / "go").exists():
            signal.sigtimedwait([], 0.01)
        return index

    def loader(workers):
        return StatefulDataLoader(
            Calling(slow_start, 30), None, num_workers=workers, in_order=False
        )

    first = loader(2)
    batches = iter(first)
    before, state = take(batches, 9), stored(first.state_dict())
    (tmp_path / "go").touch()
    (resumed := loader(workers)).load_state_dict(state)
    assert 0 not in before
    assert sorted([*before, *resumed]) == list(range(30))


@pytest.mark.parametrize("kind", ["shuffled", "stream", "stream with state"])
def test_deaths_and_abandoned_epochs_before_the_state_change_nothing(kind):
    seed_everything()
    with make(kind, persistent_workers=True) as loader:
        take(loader, 1)
        batches = iter(loader)
        next(batches)
        kill_worker(loader, 0)
        state, rest = stored(loader.state_dict()), exact([*take(batches, 99), *loader])
    with make(kind, persistent_workers=True) as resumed:
        resumed.load_state_dict(state)
        assert exact([*resumed, *resumed]) == rest


def test_of_two_loaders_only_the_first_moves_the_global_generators():
    def epochs(training, validation):
        return exact([[*training, noise(), *validation, noise()] for _ in range(2)])

    loaders = make(workers=0), make(workers=0)
    batches = iter(loaders[0])
    next(batches)
    states = [stored(loader.state_dict()) for loader in loaders]
    wanted = (
        exact([[*take(batches, 99), noise(), *loaders[1], noise()]])[1] + epochs(*loaders)[1][:1]
    )
    loaders = make(workers=0), make(workers=0)
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state)
    assert epochs(*loaders)[1] == wanted


@needs("torchdata")
def test_torchdatas_own_sampler_resumes():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def loader():
        return make(shuffle=False, sampler=StatefulDistributedSampler(range(11), 1, 0))

    whole = indices(first := loader())
    _, state = state_after(first, 1)
    (resumed := loader()).load_state_dict(state)
    assert indices(resumed) == whole[2:]


@pytest.mark.parametrize(
    ("kind", "changes", "text"),
    [
        ("shuffled", {"batch_size": 3}, "batch_size was 2 and is 3"),
        ("shuffled", {"dataset": Noisy(12)}, r"len\(dataset\) was 11 and is 12"),
        ("shuffled", {"shuffle": False}, "sampler was 'RandomSampler'"),
        ("shuffled", {"drop_last": True}, "drop_last"),
        ("shuffled", {"persistent_workers": True}, "persistent_workers"),
        ("shuffled", {"generator": torch.Generator()}, "generators"),
        ("distributed", {"sampler": DistributedSampler(range(22), 2, 0)}, "rank was 1 and is 0"),
        ("distributed", {"sampler": DistributedSampler(range(22), 3, 1)}, "num_replicas"),
        ("stream", {"num_workers": 1}, "num_workers was 2 and is 1"),
        ("stream", {"dataset": Noisy(11)}, "kind of dataset"),
    ],
)
def test_any_other_mismatch_is_named(kind, changes, text):
    with pytest.raises(LoaderError, match=text):
        make(kind, **changes).load_state_dict(make(kind).state_dict())


def test_a_foreign_or_future_state_is_refused():
    state = make().state_dict()
    for wrong, text in [
        ({"_snapshot": 1}, "not the state of"),
        (None, "not the state of"),
        (state | {"version": 4}, "Upgrade"),
        ({name: value for name, value in state.items() if name != "epoch"}, "lacks epoch"),
    ]:
        with pytest.raises(LoaderError, match=text):
            make().load_state_dict(wrong)


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 50))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "options",
    [{"dataset": Unrepeatable()}, {"dataset": range(1000), "sampler": Unrepeatable()}],
    ids=["stream", "sampler"],
)
def test_what_does_not_repeat_is_an_error_and_never_other_batches(options, workers):
    _, state = state_after(StatefulDataLoader(num_workers=workers, **options), 9)
    (resumed := StatefulDataLoader(num_workers=workers, **options)).load_state_dict(state)
    with pytest.raises(LoaderError, match=r"state_dict\(\) and load_state_dict\(\)"):
        next(iter(resumed))


FIXTURE = TESTS / "fixtures/loader-states-1.pt"
STORED_KINDS = list(itertools.product(["shuffled", "stream", "stream with state"], [0, 2]))


@pytest.mark.parametrize(("kind", "workers"), STORED_KINDS)
def test_a_stored_state_of_version_one_resumes(kind, workers):
    saved = torch.load(FIXTURE, weights_only=True)[f"{kind} {workers}"]
    (loader := make(kind, workers)).load_state_dict(saved["state"])
    assert indices([*loader, *loader]) == saved["rest"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")  # torch 2.1's own `load`
def test_a_killed_training_ends_with_the_weights_of_an_undisturbed_one(tmp_path):
    script = example("long-runs.md")
    fatal = script.replace("optimizer.step()", "optimizer.step(); die(step)")
    fatal = "import os\ndef die(step): step in (27, 100) and os.kill(os.getpid(), 9)\n" + fatal
    weights = []
    for attempts in ([script], [fatal, fatal.replace("27, ", "0.5, "), script]):
        (folder := tmp_path / str(len(attempts))).mkdir()
        for attempt in attempts:
            command = [sys.executable, write_script(folder, attempt)]
            run(command, cwd=folder, expect=0 if attempt is script else -signal.SIGKILL)
        weights.append(exact(torch.load(folder / "weights.pt", weights_only=True)))
    assert weights[0] == weights[1]


@pytest.mark.parametrize(("workers", "stride"), [(0, 5), (2, 13), slow(0, 1), slow(2, 7)])
def test_a_state_after_an_interrupt_anywhere_is_right_or_refused(workers, stride):
    def interrupted(moment):
        """Raise at that call or return of the loader's code, where a signal handler could run."""

        def profile(frame, event, _):
            is_ours = frame.f_globals.get("__name__", "").startswith("sturdyloader.")
            if is_ours and event in ("call", "c_return") and next(moments) == moment:
                raise KeyboardInterrupt

        moments = itertools.count()
        with StatefulDataLoader(range(24), 2, num_workers=workers) as loader:
            seen = take(batches := iter(loader), 3)
            sys.setprofile(profile)
            try:
                seen.append(batches.__next__())
                return None
            except KeyboardInterrupt:
                return seen, loader.state_dict()
            finally:
                sys.setprofile(None)

    count = 0
    while outcome := interrupted(count * stride):
        with StatefulDataLoader(range(24), 2, num_workers=workers) as loader:
            loader.load_state_dict(outcome[1])
            assert torch.cat([*outcome[0], *loader]).tolist() == list(range(24))
        count += 1
    assert count > 5


def test_a_stream_without_workers_refuses_a_state_after_an_interrupt():
    class Interrupted(IterableDataset):
        def __iter__(self):
            yield from range(3)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(loader := StatefulDataLoader(Interrupted(), 2))
    with pytest.raises(LoaderError, match="an interrupt arrived"):
        loader.state_dict()


def without_each_part(value):
    """Yield copies that lack one entry of a dict, or the last item of a list, at any depth."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: lacking} for lacking in without_each_part(part))
    elif isinstance(value, list | tuple) and value:
        yield value[:-1]
        for place, part in enumerate(value[:3]):
            for lacking in without_each_part(part):
                yield type(value)([*value[:place], lacking, *value[place + 1 :]])


@each_value(dataset=[Noisy(), Shards()], workers=[0, 1])
def test_a_state_that_lacks_any_part_is_refused(dataset, workers):
    _, state = state_after(StatefulDataLoader(dataset, 2, num_workers=workers), 3)
    loader = StatefulDataLoader(dataset, 2, num_workers=workers)
    for lacking in without_each_part(state):
        with pytest.raises(LoaderError):
            loader.load_state_dict(lacking)
