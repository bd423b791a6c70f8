"""torchdata's `StatefulDataLoader`, whose states must be the same with and without us."""

import copy
import gc
import logging
import pickle
import time

import pytest
import torch
from comparison import assert_kills_change_nothing, undisturbed, with_kills
from sources import Accident, Noisy, kill
from support import exact, own_children, take, wait_until
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import sturdyloader


class Plain(IterableDataset):
    """Its workers end at different times. torchdata resumes it by reading up to the place."""

    def __iter__(self):
        worker = get_worker_info().id
        return (torch.rand(1) + 100 * worker + row for row in range(9 + 14 * worker))


class Counting(IterableDataset):
    """Carries its epoch from pass to pass."""

    row = epoch = 0

    def __iter__(self):
        worker = get_worker_info().id
        while self.row < 9 + 14 * worker:
            self.row += 1
            yield torch.tensor([worker, self.epoch, self.row])
        self.row, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"row": self.row, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class WithStatefulIterator(IterableDataset):
    def __iter__(self):
        return Rows()


class Rows:
    row = 0

    def __next__(self):
        if self.row == 15:
            raise StopIteration
        self.row += 1
        return torch.tensor([get_worker_info().id, self.row])

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


def hugging_face_stream():
    import datasets

    return datasets.Dataset.from_dict({"id": range(32)}).to_iterable_dataset(4)


SOURCES = [Noisy, Plain, Counting, WithStatefulIterator, hugging_face_stream]
SETTINGS = {
    "usual": {},
    "persistent": {"persistent_workers": True},
    "rare states": {"snapshot_every_n_steps": 3, "prefetch_factor": 1},
}


def loader_of(source, **settings):
    return StatefulDataLoader(source(), 2, shuffle=source is Noisy, num_workers=2, **settings)


def state_of(loader):
    return copy.deepcopy(loader.state_dict())


def comparable(state, source):
    """For a stream, how far torchdata has counted ahead depends on when a worker's end arrives."""
    state = copy.deepcopy(state)
    if source is not Noisy:
        main = state["_snapshot"]["_main_snapshot"]
        del main["_sampler_iter_yielded"], main["_sampler_iter_state"]
    return in_order(state)


def in_order(value):
    """torchdata's order of keys comes from a set."""
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value)}
    return value


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("source", SOURCES)
def test_batches_and_states_are_the_stock_ones_and_each_side_resumes_from_the_others(
    source, settings
):
    def save():
        loader, batches, states = loader_of(source, **SETTINGS[settings]), [], []
        states.append(state_of(loader))
        for _ in range(2):
            for batch in loader:
                batches.append(batch)
                states.append(state_of(loader))
            states.append(state_of(loader))
        return exact(batches), pickle.dumps(states)  # or the pipe would share their tensors

    def resume(saved):
        def program():
            runs = []
            for state in (states := pickle.loads(saved))[: len(states) // 2 + 2 : 3]:
                loader = loader_of(source, **SETTINGS[settings])
                loader.load_state_dict(state)
                rest = [(batch, comparable(loader.state_dict(), source)) for batch in loader]
                runs.append([rest, list(loader)])
            return exact(runs)

        return program

    (batches, theirs), (our_batches, ours) = undisturbed(save), with_kills(save, (3, 6, 19))
    assert our_batches == batches
    assert [exact(comparable(each, source)) for each in pickle.loads(ours)] == [
        exact(comparable(each, source)) for each in pickle.loads(theirs)
    ]
    assert b"sturdyloader" not in ours
    expected = undisturbed(resume(theirs))
    assert undisturbed(resume(ours)) == expected
    assert with_kills(resume(theirs), (2, 25, 30)) == expected


@pytest.mark.parametrize("source", [Noisy, Counting])
def test_persistent_workers_may_be_left_in_mid_epoch(source):
    def program():
        loader = loader_of(source, persistent_workers=True)
        return take(loader, 4), list(loader), comparable(loader.state_dict(), source)

    assert_kills_change_nothing(program)


def test_unordered_batches_are_complete():
    def program():
        return sorted(
            row.tolist() for batch in loader_of(Counting, in_order=False) for row in batch
        )

    assert_kills_change_nothing(program)


def test_spawned_workers():
    assert_kills_change_nothing(lambda: list(loader_of(Counting, multiprocessing_context="spawn")))


def test_a_kill_while_a_state_is_being_loaded(tmp_path):
    class Fragile(Counting):
        def load_state_dict(self, state):
            accident(0)
            super().load_state_dict(state)

    def program():
        loader = loader_of(Fragile)
        take(loader, 3)
        loader.load_state_dict(loader.state_dict())
        return exact(list(loader))

    accident = Accident(tmp_path, kill, set())
    expected = undisturbed(program)
    accident.places = {0}
    assert with_kills(program, ()) == expected
    assert accident.count == 1


def test_a_stream_that_is_too_long_to_replay_goes_on_from_its_state_with_a_warning(tmp_path):
    class Slow(Counting):
        def __iter__(self):
            for row in super().__iter__():
                time.sleep(0.15)  # the time that loading takes
                yield row

    def program():
        logging.getLogger("sturdyloader").addHandler(logging.FileHandler(tmp_path / "log"))
        return list(loader_of(Slow))

    assert_kills_change_nothing(program, after=(14,), policy=sturdyloader.Policy(replay_timeout=2))
    assert "cannot be replayed" in (tmp_path / "log").read_text()


def test_a_state_that_cannot_be_loaded_raises_and_leaves_no_workers():
    class Refusing(Counting):
        def load_state_dict(self, state):
            raise KeyError("another format")

    def program():
        loader = loader_of(Refusing)
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(KeyError, match="another format"):
            iter(loader)
        del loader
        gc.collect()
        wait_until(lambda: not own_children())

    with_kills(program, ())


def test_on_error_does_not_apply_and_a_warning_says_so(warnings_logged):
    def program():
        batches = iter(
            StatefulDataLoader([0, 1, 2], None, collate_fn=(6).__floordiv__, num_workers=1)
        )
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert list(batches) == [6, 3]
        return warnings_logged()

    (line,) = with_kills(program, (), sturdyloader.Policy(on_error="skip"))
    assert "on_error does not apply" in line


class StatefulList(list):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("dataset", "release", "why"),
    [(StatefulList([7]), "0.11.0", "has a state_dict()"), ([7], "0.12.0", "only torchdata 0.11")],
)
def test_what_cannot_be_exact_is_left_alone(dataset, release, why, warnings_logged, monkeypatch):
    def program():
        assert list(StatefulDataLoader(dataset, None, num_workers=1)) == [7]
        return warnings_logged()

    monkeypatch.setattr("torchdata.__version__", release)
    (line,) = with_kills(program, ())
    assert "StatefulDataLoader alone" in line
    assert why in line
