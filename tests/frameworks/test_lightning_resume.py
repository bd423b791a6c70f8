"""Lightning saves and loads `StatefulDataLoader` by itself."""

import copy
import functools
import os
import signal
from types import SimpleNamespace
from unittest.mock import patch

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import exact
from torch.utils.data import DistributedSampler

from sturdyloader import StatefulDataLoader
from sturdyloader_stress import isolation

pytestmark = pytest.mark.xdist_group("lightning")  # to share the undisturbed runs


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(8) + index % 2, index % 2, index


class Model(lightning.LightningModule):
    def __init__(self, fatal_step=None):
        super().__init__()
        self.fatal_step, self.seen = fatal_step, []
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(8, 2))

    def training_step(self, batch):
        if self.global_step == self.fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        self.seen.append(batch[2].tolist())
        return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@patch.dict(os.environ)  # Lightning keeps its seed there
def fit(folder, options, every, fatal_step=None, resume=False, **limits):
    lightning.seed_everything(1 + resume)
    saving = ModelCheckpoint(
        folder, "latest", every_n_train_steps=every, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=[saving], **quiet, **limits
    )
    model = Model(fatal_step)
    checkpoint = {"ckpt_path": folder / "latest.ckpt", "weights_only": True} if resume else {}
    loader = StatefulDataLoader(Points(), 4, **copy.deepcopy(options))  # a sampler keeps its epoch
    trainer.fit(model, loader, **checkpoint)
    return exact(model.state_dict()), model.seen


LOADERS = {
    "workers": {"shuffle": True, "num_workers": 2},
    "none": {"shuffle": True},
    "persistent": {"shuffle": True, "num_workers": 2, "persistent_workers": True},
    "set_epoch": {"sampler": DistributedSampler(range(40), 1, 0), "num_workers": 1},
}


SAVES = {  # every so many steps, and the steps that are done at the last save before the kill
    "first": (11, 11),
    "middle": (7, 14),
    "last": (10, 10),
    "after the epoch": (None, 10),
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Returns the weights and batches of a whole run with the loader of that name."""

    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp("whole")
        return fit(folder, LOADERS[name], None)

    return run


@pytest.mark.parametrize(
    ("name", "save"),
    [
        *(("none", save) for save in SAVES),
        ("workers", "middle"),
        ("workers", "last"),
        ("persistent", "first"),
        ("persistent", "after the epoch"),
        ("set_epoch", "last"),
    ],
)
def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(
    tmp_path, undisturbed, name, save
):
    (weights, seen), (every, done) = undisturbed(name), SAVES[save]
    killed = isolation.call(lambda: fit(tmp_path, LOADERS[name], every, fatal_step=16), 120)
    assert killed.signal == signal.SIGKILL
    resumed = fit(tmp_path, LOADERS[name], every, resume=True)
    assert resumed == (weights, seen[done:])


def test_other_ranks_get_their_own_remaining_samples_from_the_state_of_rank_zero(tmp_path):
    def rank(number):
        return {"sampler": DistributedSampler(range(40), 2, number), "num_workers": 1}

    _, seen = fit(tmp_path / "whole", rank(1), 7)
    isolation.call(lambda: fit(tmp_path, rank(0), 7, fatal_step=9), 120)
    assert fit(tmp_path, rank(1), 7, resume=True)[1] == seen[7:]


def test_an_epoch_that_was_cut_short_is_not_taken_up_again(tmp_path):
    def run(folder, **options):
        return fit(
            folder, {"shuffle": True, "num_workers": 1}, None, limit_train_batches=3, **options
        )

    weights, seen = run(tmp_path / "whole")
    isolation.call(lambda: run(tmp_path, fatal_step=4), 120)
    assert run(tmp_path, resume=True) == (weights, seen[3:])


def test_settings_may_change_after_an_epoch(tmp_path):
    isolation.call(lambda: fit(tmp_path, LOADERS["none"], None, fatal_step=16), 120)
    _, seen = fit(tmp_path, {"shuffle": False}, None, resume=True)
    assert seen == torch.arange(40).reshape(10, 4).tolist() * 2


def test_a_rank_without_a_distributed_sampler_does_not_take_on_the_draws_of_rank_zero(
    tmp_path, monkeypatch, undisturbed
):
    _, seen = undisturbed("none")
    isolation.call(lambda: fit(tmp_path, LOADERS["none"], None, fatal_step=16), 120)
    other = SimpleNamespace(rank=1)
    monkeypatch.setattr(
        "sturdyloader.dataloader.stateful.stateful_loader.this_process", lambda: other
    )
    _, resumed = fit(tmp_path, LOADERS["none"], None, resume=True)
    assert len(resumed) == 20
    assert resumed != seen[10:]
