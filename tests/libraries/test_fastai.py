import multiprocessing
import sys
import warnings

import numpy as np
import pytest
import torch
from comparison import assert_kills_change_nothing, two_epochs, undisturbed, with_kills
from PIL import Image
from support import environment, exact, run, write_script

import sturdyloader

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # fastai's own
    from fastai.data.load import DataLoader, SkipItemException
    from fastai.vision import all as fastai


class Numbers:
    def __init__(self, count=60, log=None):
        self.count, self.log = count, log

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.log:
            with self.log.open("a") as file:
                file.write(".")
        if index % 7 == 3:
            raise SkipItemException
        return torch.rand(2) + index


def test_a_learner_ends_with_the_same_weights(tmp_path):
    for number in range(48):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(24, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")

    def program():
        loaders = fastai.ImageDataLoaders.from_folder(
            tmp_path, valid_pct=0.2, bs=2, num_workers=2, item_tfms=fastai.RandomResizedCrop(16)
        )
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2))
        fastai.Learner(loaders, model).fit(2)
        return model.state_dict()

    assert_kills_change_nothing(program, after=(3, 8, 30))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_shuffled_batches_with_skipped_items(start_method):
    def program():
        multiprocessing.set_start_method(start_method, force=True)
        return two_epochs(DataLoader(Numbers(), bs=3, shuffle=True, num_workers=2))

    assert_kills_change_nothing(program, after=(3, 10, 25))


def test_a_dataset_without_indices():
    assert_kills_change_nothing(
        lambda: list(DataLoader(range(60), bs=3, indexed=False, num_workers=2))
    )


def test_a_late_death_does_not_load_the_epoch_again_if_that_takes_too_long(tmp_path, monkeypatch):
    def program(log=None):
        return exact(list(DataLoader(Numbers(200, log), bs=2, shuffle=True, num_workers=1)))

    monkeypatch.setattr("sturdyloader.recovery.recorders._SHARE", float("inf"))
    monkeypatch.setattr("sturdyloader.recovery.recorders._WITNESS_SECONDS", 0)
    policy = sturdyloader.Policy(replay_timeout=1e-6)
    assert with_kills(lambda: program(tmp_path / "log"), (70,), policy) == undisturbed(program)
    assert len((tmp_path / "log").read_text()) < 220


def test_run_reaches_it(tmp_path):
    script = """
    import sys
    from fastai.data.load import DataLoader
    from sources import Accident, Filled, firsts, kill

    if __name__ == "__main__":
        dataset = Filled(40, 1, Accident(sys.argv[1], kill, {21}))
        assert firsts(DataLoader(dataset, bs=4, num_workers=2)) == list(range(40))
    """
    command = [sys.executable, write_script(tmp_path, script), str(tmp_path)]
    done = run([sys.executable, "-m", "sturdyloader", "run", "--", *command], env=environment())
    assert done.stderr.count("died (SIGKILL)") == 1


def test_on_error_cannot_leave_a_sample_out_and_the_error_says_so():
    def program():
        with pytest.raises(ZeroDivisionError) as caught:
            list(DataLoader([1, 0, 2], bs=1, after_item=lambda n: 1 / n, num_workers=1))
        return caught.value.__notes__

    notes = with_kills(program, (), sturdyloader.Policy(on_error="skip"))
    assert any("on_error cannot go on" in note for note in notes)
