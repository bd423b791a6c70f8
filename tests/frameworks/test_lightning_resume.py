"""Lightning saves and loads `StatefulDataLoader` by itself."""

import copy
import functools
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import exact, on_loopback, run, slow, write_script
from torch.utils.data import DistributedSampler, Subset

from sturdyloader import LoaderError, StatefulDataLoader
from sturdyloader.dataloader.stateful.lightning import FitLoop
from sturdyloader_stress import isolation

pytestmark = pytest.mark.xdist_group("lightning")  # to share the undisturbed runs


QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
QUIET["accelerator"] = "cpu"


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
    trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], **QUIET, **limits)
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


class Stream(torch.utils.data.IterableDataset):
    """It has no length, so Lightning reads ahead in it."""

    def __iter__(self):
        return map(Points().__getitem__, torch.randperm(16).tolist())


class WithLoaders(Model):
    def __init__(self, training, validation):
        super().__init__()
        self.training_options, self.validation_options = training, validation

    def training_step(self, batch):
        self.seen.append(exact(batch))
        return self.layers(batch[0]).sum()

    def validation_step(self, batch):
        pass

    def train_dataloader(self):
        options = {"dataset": Subset(Points(), range(16)), "batch_size": 4, "num_workers": 1}
        return StatefulDataLoader(**options | self.training_options)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(Subset(Points(), range(3)), **self.validation_options)


SHUFFLED, PERSISTENT = {"shuffle": True}, {"num_workers": 1, "persistent_workers": True}
RELOAD = "reload_dataloaders_every_n_epochs"
WAYS = {  # the training and validation loaders, the trainer, the steps between saves, the one used
    "reloaded": (SHUFFLED, {}, {RELOAD: 1}, None, 8),
    "reloaded, at the last batch": (SHUFFLED | PERSISTENT, {}, {RELOAD: 1}, 4, 4),
    "reloaded, in mid-epoch": (SHUFFLED, {}, {RELOAD: 1}, 3, 6),
    "reloaded now and then": (SHUFFLED, {}, {RELOAD: 2}, None, 4),
    "validation due": (SHUFFLED, {}, {}, 4, 8),
    "validation due in mid-epoch": (SHUFFLED, {}, {"val_check_interval": 2}, 2, 6),
    "persistent validation": (SHUFFLED, PERSISTENT, {}, 3, 6),
    "persistent and cut short": (SHUFFLED | PERSISTENT, {}, {"limit_train_batches": 1}, None, 2),
    "stream": ({"dataset": Stream()}, {}, {}, 3, 6),
    "stream, at the last batch": ({"dataset": Stream()} | PERSISTENT, {}, {}, 4, 4),
    "stream, after the epoch": ({"dataset": Stream()} | PERSISTENT, {}, {}, None, 4),
}
QUICK = "reloaded", "validation due", "stream"


@patch.dict(os.environ)
@pytest.mark.parametrize("way", [way if way in QUICK else slow(way) for way in WAYS])
def test_it_is_exact_however_lightning_gets_and_uses_its_loaders(way, tmp_path):
    training, validation, options, every, step = WAYS[way]

    def batches(checkpoint):
        lightning.seed_everything(1 if checkpoint else 2)
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=every, save_top_k=-1)
        trainer = lightning.Trainer(max_epochs=4, callbacks=[saving], **QUIET, **options)
        trainer.fit(
            model := WithLoaders(training, validation), ckpt_path=checkpoint, weights_only=True
        )
        return model.seen

    assert batches(None)[step:] == batches(tmp_path / f"step={step}.ckpt")


RANKS = """
import os, sys, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
sys.path.insert(0, sys.argv[1])
from test_lightning_resume import QUIET, SHUFFLED, Stream, WithLoaders

def batches(training, checkpoint=None):
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank + 10 * bool(checkpoint))
    options = {"every_n_train_steps": 3, "save_top_k": -1, "enable_version_counter": False}
    saving = ModelCheckpoint(".", "{step}", **options)
    trainer = lightning.Trainer(max_epochs=3, callbacks=saving, devices=2, strategy="ddp", **QUIET)
    trainer.fit(model := WithLoaders(training, {}), ckpt_path=checkpoint, weights_only=True)
    return model.seen

for training in (SHUFFLED, {"dataset": Stream()}):
    assert batches(training)[3:] == batches(training, "step=3.ckpt")
print("exact")
"""


@pytest.mark.slow
def test_every_rank_is_exact(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command = [*torchrun, write_script(tmp_path, RANKS), str(Path(__file__).parent)]
    assert run(on_loopback(command), cwd=tmp_path).stdout.count("exact") == 2


@pytest.fixture
def as_rank_one(monkeypatch):
    """With a checkpoint that has only the state of rank 0."""
    return lambda: monkeypatch.setattr(FitLoop, "own_state", lambda loop, stored: None)


def test_other_ranks_get_their_remaining_samples_from_the_state_of_rank_zero(tmp_path, as_rank_one):
    def rank(number):
        return {"sampler": DistributedSampler(range(40), 2, number), "num_workers": 1}

    _, seen = fit(tmp_path / "whole", rank(1), 7)
    isolation.call(lambda: fit(tmp_path, rank(0), 7, fatal_step=9), 120)
    as_rank_one()
    assert fit(tmp_path, rank(1), 7, resume=True)[1] == seen[7:]


def test_without_a_distributed_sampler_they_are_refused_in_mid_epoch(tmp_path, as_rank_one):
    isolation.call(lambda: fit(tmp_path, LOADERS["none"], 7, fatal_step=9), 120)
    as_rank_one()
    with pytest.raises(LoaderError, match="no loader state for rank"):
        fit(tmp_path, LOADERS["none"], 7, resume=True)


def test_and_after_an_epoch_do_not_take_on_the_draws_of_rank_zero(
    tmp_path, as_rank_one, undisturbed
):
    _, seen = undisturbed("none")
    isolation.call(lambda: fit(tmp_path, LOADERS["none"], None, fatal_step=16), 120)
    as_rank_one()
    _, resumed = fit(tmp_path, LOADERS["none"], None, resume=True)
    assert len(resumed) == 20
    assert resumed != seen[10:]
