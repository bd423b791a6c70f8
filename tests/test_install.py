"""`install()`. It cannot be undone, so each test has a process of its own."""

import logging
import pickle

import pytest
import torch
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from sources import Accident, Cases, Filled, Noisy, firsts, kill
from support import exact, in_forked_trainer, needs, run_script, seed_everything
from torch.utils.data import DataLoader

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


@needs("monai", "torchdata")
@pytest.mark.filterwarnings("ignore")  # those of the two libraries
def test_loaders_with_workers_of_their_own_are_left_alone_with_one_line_each(caplog):
    def trainer():
        from monai.data import ThreadDataLoader
        from torchdata.stateful_dataloader import StatefulDataLoader

        sturdyloader.install()
        stateful = StatefulDataLoader(Filled(8, 1), 2, num_workers=1)
        threaded = ThreadDataLoader(
            Filled(8, 1), batch_size=2, num_workers=1, use_thread_workers=True
        )
        for loader in (stateful, stateful, threaded, threaded):
            assert firsts(map(torch.as_tensor, loader)) == list(range(8))
        return [each.getMessage() for each in caplog.records if each.name == "sturdyloader"]

    caplog.set_level(logging.INFO)
    lines = in_forked_trainer(trainer)
    assert [
        ("StatefulDataLoader alone" in line, "ThreadDataLoader alone" in line) for line in lines
    ] == [
        (True, False),
        (False, True),
    ]
