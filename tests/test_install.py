"""`install()`. It cannot be undone, so each test has a process of its own."""

import logging
import multiprocessing
import pickle
import sys
import threading

import pytest
import torch
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from sources import Accident, Cases, Filled, Noisy, firsts, kill
from support import exact, in_forked_trainer, needs, run_script, seed_everything
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import sturdyloader

SURVIVE = """
    import multiprocessing, sys
    multiprocessing.set_start_method("fork")  # or this script would need a main guard
    from sources import Accident, Cases, Filled, firsts, kill
    from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
    from batchgenerators.dataloading.nondet_multi_threaded_augmenter import (
        NonDetMultiThreadedAugmenter,
    )
    from torch.utils.data import DataLoader

    accident = Accident(sys.argv[1], kill, {0, 7, 15})
    unordered = NonDetMultiThreadedAugmenter(Cases(1, 1, accident, infinite=True), None, 1)
    assert next(unordered)["keys"] == [0, 0]
    ordered = MultiThreadedAugmenter(Cases(8, 2, accident), None, 2)
    assert sorted(key for batch in ordered for key in batch["keys"]) == list(range(8))
    assert firsts(DataLoader(Filled(20, 9, accident), 2, num_workers=2)) == list(range(20))
    assert accident.count == 3
"""


def test_install_before_any_import(tmp_path):
    prelude = """
    import sys, sturdyloader
    sturdyloader.install()
    sturdyloader.install()
    assert not {"torch", "numpy", "batchgenerators"} & set(sys.modules)
    """
    done = run_script(tmp_path, prelude + SURVIVE, str(tmp_path))
    assert done.stderr.count("sturdyloader: active") == 1
    assert done.stderr.count("died (SIGKILL)") == 3
    assert "Traceback" not in done.stderr


def test_install_reaches_subclasses_and_loaders_that_exist_already(tmp_path):
    class Mine(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Limited(NonDetMultiThreadedAugmenter):  # as in nnU-Net 2.2 to 2.4
        def __init__(self, length, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.length = length

    def trainer():
        seed_everything()
        expected = exact(list(DataLoader(Noisy(), 4, True, num_workers=2)))
        accident = Accident(tmp_path, kill, {0, 9})
        loader = Mine(Noisy(22, accident), 4, True, num_workers=2)
        limited = Limited(3, Cases(1, 1, accident, infinite=True), None, 1)
        attributes = set(vars(loader))
        sturdyloader.install()
        assert limited.next()["keys"] == [0, 0]
        limited._finish()
        seed_everything()
        assert exact(list(loader)) == expected
        assert set(vars(loader)) == attributes
        assert not hasattr(loader, "state_dict")
        plain = DataLoader([1, 2], num_workers=1)
        list(plain)
        assert b"sturdyloader" not in pickle.dumps(plain)
        return accident.count

    assert in_forked_trainer(trainer) == 2


@pytest.mark.parametrize("cls", [MultiThreadedAugmenter, NonDetMultiThreadedAugmenter])
def test_an_augmenter_that_already_runs_keeps_its_workers_until_restarted(cls):
    def trainer():
        augmenter = cls(Cases(9, 1, infinite=True), None, 1)
        next(augmenter)
        (stock,) = augmenter._processes
        sturdyloader.install()
        assert len([next(augmenter) for _ in range(9)]) == 9
        assert augmenter._processes == [stock]
        augmenter.restart()
        assert not stock.is_alive()
        next(augmenter)
        return type(augmenter._processes[0]).__name__

    assert in_forked_trainer(trainer) == "WorkerView"


def test_the_policy_given_to_install_applies(tmp_path):
    def trainer():
        sturdyloader.install(sturdyloader.Policy(max_restarts=0))
        with pytest.raises(sturdyloader.WorkerCrashed, match="max_restarts=0"):
            list(DataLoader(Filled(4, 1, Accident(tmp_path, kill, {1})), num_workers=1))

    in_forked_trainer(trainer)


def test_a_loader_that_builds_torchs_iterator_itself_is_supervised(tmp_path):
    class Building(DataLoader):
        def __iter__(self):
            return _MultiProcessingDataLoaderIter(self)

    def trainer():
        seed_everything()
        expected = exact(list(Building(Noisy(), 4, True, num_workers=2)))
        sturdyloader.install()
        accident = Accident(tmp_path, kill, {0, 9})
        seed_everything()
        assert exact(list(Building(Noisy(22, accident), 4, True, num_workers=2))) == expected
        return accident.count

    assert in_forked_trainer(trainer) == 2


def test_an_unknown_subclass_of_torchs_iterator_is_left_alone_with_one_warning(warnings_logged):
    class Tagging(_MultiProcessingDataLoaderIter):
        def __init__(self, tag, loader):
            super().__init__(loader)
            self.tag = tag

        def __next__(self):
            return self.tag, len(self._index_queues), int(super().__next__())

    def trainer():
        sturdyloader.install()
        loader = DataLoader([5], num_workers=1)
        assert [list(Tagging(tag, loader)) for tag in "ab"] == [[("a", 1, 5)], [("b", 1, 5)]]
        return warnings_logged()

    (line,) = in_forked_trainer(trainer)
    assert "DataLoader alone, as it brings its own workers" in line


def test_workers_that_are_threads_are_left_alone_with_one_warning(warnings_logged):
    class Threads(multiprocessing.context.ForkContext):
        class Process(threading.Thread):
            pid = property(id)

    def trainer():
        sturdyloader.install()
        loader = DataLoader([1, 2], None, num_workers=1, multiprocessing_context=Threads())
        assert [*loader, *loader] == [1, 2, 1, 2]
        return warnings_logged()

    (line,) = in_forked_trainer(trainer)
    assert "DataLoader alone, as its workers are threads" in line


@needs("monai")
@pytest.mark.filterwarnings("ignore")  # MONAI's own
@pytest.mark.slow
def test_monais_thread_workers_are_left_alone_with_one_warning(warnings_logged):
    def trainer():
        from monai.data import ThreadDataLoader

        sturdyloader.install()
        loader = ThreadDataLoader(
            Filled(8, 1), batch_size=2, num_workers=1, use_thread_workers=True
        )
        for _ in range(2):
            assert firsts(map(torch.as_tensor, loader)) == list(range(8))
        return warnings_logged()

    (line,) = in_forked_trainer(trainer)
    assert "ThreadDataLoader alone, as its workers are threads" in line


@needs("torchdata")
@pytest.mark.filterwarnings("ignore")  # torchdata's own
def test_torchdatas_loader_survives_a_kill(tmp_path, warnings_logged):
    def trainer():
        from torchdata.stateful_dataloader import StatefulDataLoader

        sturdyloader.install()
        dataset = Filled(8, 1, Accident(tmp_path, kill, {5}))
        assert firsts(StatefulDataLoader(dataset, 2, num_workers=1)) == list(range(8))
        return warnings_logged()

    (line,) = in_forked_trainer(trainer)
    assert "died (SIGKILL)" in line


@pytest.mark.parametrize(
    ("value", "is_disabled"),
    [("1", True), ("true", True), *((word, False) for word in ("0", "False", "no", "OFF", ""))],
)
def test_a_variable_turns_install_off(value, is_disabled, monkeypatch, caplog):
    def trainer():
        finders = list(sys.meta_path)
        sturdyloader.install()
        sturdyloader.install(sturdyloader.Policy())
        assert (sys.meta_path == finders) == is_disabled
        assert (
            type(iter(DataLoader([1], num_workers=1))) is _MultiProcessingDataLoaderIter
        ) == is_disabled
        return [
            each.getMessage() for each in caplog.records if "DISABLE is set" in each.getMessage()
        ]

    caplog.set_level(logging.INFO)
    monkeypatch.setenv("STURDYLOADER_DISABLE", value)
    assert len(in_forked_trainer(trainer)) == is_disabled
