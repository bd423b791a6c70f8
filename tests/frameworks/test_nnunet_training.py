"""Real nnU-Net, trained on the CPU."""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from nnunet_data import SPOILERS, cases_of, dataset_of, demo, in_nnunet, trainer_for, variables
from support import run, seed_everything, write_script

from sturdyloader import BadBatch, Policy, install

SHORTER = {"nnUNet_extTrainer": str(Path(__file__).with_name("trainers"))}


def use_small_patches(folder):
    plans = json.loads((path := dataset_of(folder) / "nnUNetPlans.json").read_text())
    plans["configurations"]["3d_fullres"]["patch_size"] = [8, 16, 16]
    path.write_text(json.dumps(plans))


def without_sturdyloader(folder, function):
    """As where it is not installed."""

    def main():
        for name in [name for name in sys.modules if name.startswith("sturdyloader")]:
            sys.modules[name] = None
        return function()

    return in_nnunet(folder, main, DEMO_EPOCHS="1", nnUNet_n_proc_DA="0", **SHORTER)


def test_run_resumes_a_stock_training_survives_a_kill_and_leaves_a_stock_model(folder, tmp_path):
    def train():
        trainer = trainer_for(0, name="nnUNetTrainerShort")
        trainer.run_training()
        return trainer.current_epoch

    def predict():
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        predictor = nnUNetPredictor(
            tile_step_size=1, use_mirroring=False, device=torch.device("cpu")
        )
        predictor.initialize_from_trained_model_folder(str(fold.parent), [0])
        image = folder / "raw" / demo["DATASET"] / "imagesTr/case0_0000.nii.gz"
        predictor.predict_from_files_sequential([[str(image)]], str(tmp_path / "out"))

    fold = folder / demo["MODEL"] / "fold_0"
    use_small_patches(folder)
    assert without_sturdyloader(folder, train) == 1

    command = ["sturdyloader", "run", "--", *demo["TRAIN"], "--c"]
    output = demo["train_through_a_kill"](
        command, variables(folder, DEMO_EPOCHS="2", DEMO_ITERATIONS="12", **SHORTER)
    )
    assert output.count("sturdyloader: active") == output.count("died (SIGKILL)") == 1
    assert [f"Epoch {epoch}\n" in output for epoch in range(3)] == [False, True, False]
    assert output.count("step done") == 12
    logs = "".join(path.read_text() for path in fold.glob("training_log_*"))
    assert logs.count("died (SIGKILL)") == 1
    (run_log,) = fold.glob("sturdyloader_*.jsonl")
    kinds = [json.loads(line)["event"] for line in run_log.read_text().splitlines()]
    assert (kinds[0], kinds.count("death"), kinds[-1]) == ("start", 1, "end")
    assert logs.count("fast augmentation is on for reading, Spatial") == 1
    assert len(list(fold.parent.parent.glob("nnUNetTrainerShort*"))) == 1
    checkpoint = torch.load(fold / "checkpoint_final.pth", weights_only=False)
    assert (checkpoint["trainer_name"], checkpoint["current_epoch"]) == ("nnUNetTrainerShort", 2)
    assert (
        "nnUNetDataLoader"
        in json.loads((fold / "debug.json").read_text())["dataloader_train.generator"]
    )

    (tmp_path / "out").mkdir()
    without_sturdyloader(folder, predict)
    assert (tmp_path / "out/case0.nii.gz").exists()


@pytest.mark.slow
def test_a_trainer_that_uses_the_class_directly(folder, tmp_path):
    trainer = """
        from short_trainer import nnUNetTrainerShort
        from sturdy_trainer import nnUNetTrainerSturdy

        class nnUNetTrainerBoth(nnUNetTrainerShort, nnUNetTrainerSturdy):
            def perform_actual_validation(self, *args):
                stats = self.dataloader_train.stats()
                print("restarts", stats.restarts, "workers left", len(stats.workers))
    """
    write_script(tmp_path, trainer, "both.py")
    extra = {"nnUNet_extTrainer": str(tmp_path), "PYTHONPATH": str(demo["TRAINERS"])}
    command = [*demo["TRAIN"][:-1], "nnUNetTrainerBoth"]
    output = demo["train_through_a_kill"](command, variables(folder, **extra))
    assert "restarts 1 workers left 0" in output
    assert output.count("step done") == 12


def named(cases):
    return f"case 'case3' ({cases / 'case3.b2nd'}, case3_seg.b2nd)"


@pytest.mark.parametrize(
    ("spoiler", "configuration", "workers", "text"),
    [
        ("label", "3d_fullres", "2", "such as 7 (allowed: -1, 0, 1, 2)"),
        ("nan", "2d", "0", "such as nan"),
    ],
)
def test_a_bad_case_stops_training_with_its_name(folder, spoiler, configuration, workers, text):
    def train():
        install()
        with pytest.raises(BadBatch) as caught:
            trainer_for("all", configuration).run_training()
        return "".join(traceback.format_exception(caught.value))

    SPOILERS[spoiler](cases := cases_of(folder, configuration), "case3")
    errors = in_nnunet(folder, train, nnUNet_n_proc_DA=workers)
    assert text in errors
    assert named(cases) in errors.splitlines()[-1]


@pytest.mark.slow
def test_an_unreadable_case_ends_the_command_with_its_name(folder):
    SPOILERS["truncated"](cases_of(folder), "case3")
    command = "sturdyloader run -- nnUNetv2_train 1 3d_fullres all -device cpu -tr nnUNetTrainerDA5"
    errors = run(command.split(), env=variables(folder, nnUNet_n_proc_DA="1"), expect=1).stderr
    assert "raised while loading" in errors
    assert named(cases_of(folder)) in errors.splitlines()[-1]


@pytest.mark.slow
def test_scan_names_all_four_bad_cases_and_replace_finishes_the_training(folder, tmp_path):
    spoilt = {"case0": "label", "case1": "nan", "case2": "truncated", "case3": "shape"}
    for key, spoiler in spoilt.items():
        SPOILERS[spoiler](cases_of(folder), key)
    report = tmp_path / "report.json"
    run(["sturdyloader", "scan", "1", "--json", report], env=variables(folder), expect=1)
    assert [
        (each["sample"], each["kind"]) for each in json.loads(report.read_text())["findings"]
    ] == [
        ("case0", "bad label"),
        ("case1", "non-finite"),
        ("case2", "unreadable"),
        ("case3", "shape mismatch"),
    ]

    split = {"train": [*spoilt, "case4"], "val": ["case1", "case2", "case4"]}
    (dataset_of(folder) / "splits_final.json").write_text(json.dumps([split]))
    command = ["sturdyloader", "run", "--on-error", "replace", "--max-skipped", "none"]
    command += ["--", *demo["TRAIN"]]
    output = run(command, env=variables(folder), seconds=400).stdout
    assert output.count("step done") == 12
    assert "loss nan" not in output
    fold = folder / demo["MODEL"] / "fold_0"
    (log,) = (path.read_text() for path in fold.glob("training_log_*"))
    assert "leaving out case 'case" in log
    assert log.count("the final validation and its Dice leave out") == 2
    summary = json.loads((fold / "validation/summary.json").read_text())
    assert [case["prediction_file"][-12:] for case in summary["metric_per_case"]] == [
        "case4.nii.gz"
    ]


@pytest.mark.slow
def test_ranks_started_by_spawn_are_supervised_checked_and_logged(folder, tmp_path):
    script = """
        import sys
        import torch
        from nnunetv2.run.run_training import get_trainer_from_args

        def main(rank, store):
            torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            trainer = get_trainer_from_args("1", "3d_fullres", 0, device=torch.device("cpu"))
            trainer._set_batch_size_and_oversample()
            training, _ = trainer.get_dataloaders()
            if rank == 1:
                import os
                os.kill(training._processes[0].pid, 9)
            for _ in range(60):
                assert "case3" not in next(training)["keys"]
                torch.distributed.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
    """
    SPOILERS["label"](cases_of(folder), "case3")
    split = {"train": ["case2", "case3"], "val": ["case4"]}
    (dataset_of(folder) / "splits_final.json").write_text(json.dumps([split]))
    command = ["sturdyloader", "run", "--on-error", "replace", "--", sys.executable]
    command += [write_script(tmp_path, script), tmp_path / "store"]
    run(command, env=variables(folder, nnUNet_n_proc_DA="1"), seconds=400)
    lines = [line for log in folder.rglob("training_log_*") for line in log.read_text().split("\n")]
    assert sum("rank 1" in line and "died (SIGKILL)" in line for line in lines) == 1
    assert sum("leaving out case 'case3'" in line for line in lines) == 2


def test_the_loss_curve_is_the_same_with_fast_augmentation(folder):
    def losses(setting):
        install(Policy(fast_augmentation=setting))
        seed_everything()
        trainer = trainer_for(0)
        trainer.on_train_start()
        trainer.on_train_epoch_start()
        curve = [
            float(trainer.train_step(next(trainer.dataloader_train))["loss"]) for _ in range(30)
        ]
        return curve, "fast augmentation is on" in Path(trainer.log_file).read_text()

    use_small_patches(folder)
    (stock, was_on), (fast, is_on) = (
        in_nnunet(folder, partial(losses, each), nnUNet_n_proc_DA="0") for each in ("off", "on")
    )
    assert (was_on, is_on) == (False, True)
    assert sum(stock[-5:]) < sum(stock[:5])
    assert fast == pytest.approx(stock, abs=0.01)
