"""A whole nnU-Net job: wrong raw data, kills of all its processes, and one model for one seed."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from nnunet_data import cases_of, dataset_of, demo, trainer_for, truncate
from support import slow
from test_nnunet_pools import contents, failure_of, initialized, predictor_for

from sturdyloader import BadBatch
from sturdyloader.cli.reporting import document, sections
from sturdyloader.nnunet.progress import RECORD
from sturdyloader.platform.whole_files import UNFINISHED


def raw_of(folder):
    return folder / "raw" / demo["DATASET"]


def preprocess():
    from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess

    preprocess([1], configurations=["2d", "3d_fullres"], num_processes=[1, 1])


def train(epochs=3):
    from nnunetv2.run.run_training import maybe_load_checkpoint

    trainer = trainer_for(0, name="nnUNetTrainerShort")
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.save_every = epochs, 3, 1
    trainer.initialize()
    trainer.network.encoder.stages[0].append(torch.nn.Dropout(0.2))
    trainer.plot_network_architecture = lambda: None
    maybe_load_checkpoint(trainer, True, False)
    trainer.run_training()
    return [each.numpy().tobytes() for each in trainer.network.state_dict().values()]


def predict(folder, images=None):
    predictor = predictor_for(initialized(0))
    images = str(images or raw_of(folder) / "imagesTr")
    predictor.predict_from_files(images, str(folder / "out"), True, False, 1, 1)


@pytest.fixture(autouse=True)
def _short_trainer(monkeypatch):
    monkeypatch.setitem(
        demo["environment"].__globals__, "TRAINERS", Path(__file__).with_name("trainers")
    )


def killed_in_write(number, job, share):
    """Kill all processes of `job` at its n-th rename, when only a share of that file is written."""

    def main():
        counter = Path(os.environ["nnUNet_raw"], "renames")  # noqa: SIM112
        counter.write_bytes(b"")

        def replace(draft, final, stock=os.replace):
            with counter.open("ab", 0) as file:
                file.write(b".")
                is_due = file.tell() == number
            if is_due:
                os.truncate(draft, int(os.path.getsize(draft) * share))
                os.killpg(group, signal.SIGKILL)
                signal.pause()
            stock(draft, final)

        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            group, os.replace = os.getpid(), replace
            try:
                job()
            finally:
                os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    return main


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("stage", "writes"), [("preprocessing", 37), slow("prediction", 18)])
def test_a_killed_job_run_again_leaves_the_files_of_an_undisturbed_one(
    folder, nnunet, stage, writes, seed
):
    job, results = {
        "preprocessing": (preprocess, dataset_of(folder)),
        "prediction": (lambda: predict(folder), folder / "out"),
    }[stage]

    def files():
        found = contents(results)
        return {
            name: np.load(results / name)["probabilities"].tobytes()
            if name.endswith(".npz")
            else data
            for name, data in found.items()
            if "_args" not in name and UNFINISHED not in name
        }

    nnunet(job, seed=1)
    undisturbed, draws = files(), random.Random(seed)
    shutil.rmtree(results if stage == "prediction" else results / "gt_segmentations")
    killing = killed_in_write(draws.randint(1, writes), job, draws.random())
    assert nnunet(killing, seed=1) == -signal.SIGKILL
    assert files().items() <= undisturbed.items()
    times = {path: path.stat().st_mtime_ns for path in results.glob("*2d/*.pkl")}
    nnunet(job, seed=1)
    assert files() == undisturbed
    assert not list(results.rglob(UNFINISHED))
    assert times == {path: path.stat().st_mtime_ns for path in times}


@pytest.mark.slow
def test_a_preprocessing_starts_anew_if_it_had_finished_or_anything_has_changed(folder, nnunet):
    def made():
        return (cases_of(folder, "2d") / "case0.pkl").stat().st_mtime_ns

    def replan():
        plans = json.loads((path := dataset_of(folder) / "nnUNetPlans.json").read_text())
        plans["configurations"]["2d"]["spacing"][0] += 0.5
        path.write_text(json.dumps(plans))

    for change in (raw_of(folder) / "labelsTr/case0.nii.gz").touch, replan:
        before = made()
        assert nnunet(killed_in_write(8, preprocess, 0.5)) == -signal.SIGKILL
        assert before < made()
        before = made()
        change()
        nnunet(preprocess)
        assert before < made()
    record = json.loads((cases_of(folder) / RECORD).read_text())
    assert (record["version"], record["finished"]) == (1, True)
    (run,) = document.build(dataset_of(folder), 0)["runs"]
    assert run["how"] != "failed"


@pytest.mark.slow
def test_one_seed_gives_one_model(folder, nnunet):
    def trained(workers, seed=7, job=train):
        def main():
            os.environ["nnUNet_n_proc_DA"] = str(workers)  # noqa: SIM112
            return job()

        return nnunet(main, seed=seed)

    def with_a_death():
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

        def on_train_epoch_end(self, *args, stock=nnUNetTrainer.on_train_epoch_end):
            os.kill(self.dataloader_train._processes[0].pid, signal.SIGKILL)
            stock(self, *args)

        nnUNetTrainer.on_train_epoch_end = on_train_epoch_end
        return train()

    def fresh(*args, **options):
        shutil.rmtree(folder / "results", ignore_errors=True)
        return trained(*args, **options)

    weights = fresh(0)
    assert fresh(3, job=with_a_death) == weights
    (run,) = document.build(folder / "results", 0)["runs"]
    text = str(sections.overview(run, 9) + sections.incidents(run, 9))
    for words in (
        "training: ",
        "validation: ",
        "fast augmentation is on",
        "It reached epoch",
        ", epoch ",
    ):
        assert words in text
    assert fresh(1, job=killed_in_write(7, train, 0.5)) == -signal.SIGKILL
    assert list(folder.rglob("fold_0/checkpoint_latest.pth"))
    assert trained(2) == weights
    assert not list(folder.rglob(UNFINISHED))
    assert fresh(0, seed=8) != weights


def test_all_wrong_raw_cases_are_listed_by_the_fingerprint(folder, nnunet):
    def main():
        from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset

        return failure_of(
            extract_fingerprint_dataset, 1, num_processes=1, clean=True, verbose=False
        )

    truncate(raw_of(folder) / "imagesTr/case1_0000.nii.gz")
    truncate(raw_of(folder) / "labelsTr/case3.nii.gz")
    kind, text = nnunet(main)
    assert kind is BadBatch and "case1_0000.nii.gz: the file is cut short" in text
    assert "2 cases could not be done: 'case1', 'case3'. The others are finished." in text


def test_a_prediction_names_each_wrong_case_and_writes_the_others(folder, nnunet):
    images = raw_of(folder) / "imagesTr"
    shutil.copy(images / "case1_0000.nii.gz", images / "case1_0001.nii.gz")
    scan = nibabel.load(path := images / "case3_0000.nii.gz")
    values = scan.get_fdata(dtype="f4")
    values[:2, :2, :2] = np.finfo("f4").min
    nibabel.save(nibabel.Nifti1Image(values, scan.affine), path)
    _, text = nnunet(lambda: failure_of(predict, folder))
    assert "has 2 channels, but dataset.json names 1" in text
    assert "could not be done: 'case1'" in text and "could not be done: 'case3'" in text
    assert sorted(path.name[:5] for path in folder.glob("out/*.gz")) == ["case0", "case2", "case4"]
    (run,) = document.build(folder / "out", 0)["runs"]
    assert len(run["failed_tasks"]) == 2
    (images / "case1_0001.nii.gz").unlink()
    nnunet(lambda: predict(folder), nnunet_checks=False)
    assert len(list(folder.glob("out/*.gz"))) == 5
