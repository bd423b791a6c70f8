"""Real nnU-Net, trained on the CPU."""

import json
import runpy
import shutil

import pytest
import torch
from support import ROOT, run, write_script

demo = runpy.run_path(str(ROOT / "examples/nnunet/demo.py"))

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("nnunet")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nnunet")
    demo["build_dataset"](folder)
    return folder


def variables(folder, **extra):
    return demo["environment"](folder) | {"DEMO_ITERATIONS": "6", "OMP_NUM_THREADS": "1"} | extra


def test_run_resumes_a_stock_training_survives_a_kill_and_leaves_a_stock_model(folder, tmp_path):
    fold = folder / demo["MODEL"] / "fold_0"
    stock = run(demo["TRAIN"], env=variables(folder, DEMO_EPOCHS="1"), seconds=400)
    assert "sturdyloader:" not in stock.stdout + stock.stderr

    command = ["sturdyloader", "run", "--", *demo["TRAIN"], "--c"]
    output = demo["train_through_a_kill"](command, variables(folder, DEMO_EPOCHS="3"))
    assert output.count("sturdyloader: active") == output.count("died (SIGKILL)") == 1
    assert [f"Epoch {epoch}\n" in output for epoch in range(3)] == [False, True, True]
    assert output.count("step done") == 12
    assert len(list(fold.parent.parent.glob("nnUNetTrainerShort*"))) == 1
    checkpoint = torch.load(fold / "checkpoint_final.pth", weights_only=False)
    assert (checkpoint["trainer_name"], checkpoint["current_epoch"]) == ("nnUNetTrainerShort", 3)
    assert (
        "nnUNetDataLoader"
        in json.loads((fold / "debug.json").read_text())["dataloader_train.generator"]
    )

    write_script(tmp_path, "raise ImportError('not installed here')", "sturdyloader.py")
    (tmp_path / "in").mkdir()
    shutil.copy(folder / "raw" / demo["DATASET"] / "imagesTr/case0_0000.nii.gz", tmp_path / "in")
    predict = "nnUNetv2_predict -d 1 -c 3d_fullres -f 0 -tr nnUNetTrainerShort -device cpu"
    predict += " -npp 0 -nps 0 --disable_tta -i in -o out"
    run(predict.split(), env=variables(folder, PYTHONPATH=str(tmp_path)), cwd=tmp_path, seconds=400)
    assert (tmp_path / "out/case0.nii.gz").exists()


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


def test_the_manual_shows_the_trainer_that_is_tested():
    source = (demo["TRAINERS"] / "sturdy_trainer.py").read_text()
    assert source[source.index("import os") :] in (ROOT / "docs/nnunet.md").read_text()
