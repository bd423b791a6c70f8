"""Preprocess, train and predict with real nnU-Net on the CPU, and kill a worker in each stage.

The data set is five crops of the T1 MRI that nibabel ships, with bands of intensity as labels.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np
import psutil

DATASET = "Dataset001_Anatomical"
TRAINERS = Path(__file__).with_name("trainers")
TRAIN = ["nnUNetv2_train", "1", "3d_fullres", "0", "-device", "cpu", "-tr", "nnUNetTrainerShort"]
PREPROCESS = ["nnUNetv2_plan_and_preprocess", "-d", "1", "-np", "1", "-npfp", "1"]
PREDICT = [
    "nnUNetv2_predict",
    "-d",
    "1",
    "-c",
    "3d_fullres",
    "-f",
    "0",
    "--disable_tta",
    *TRAIN[4:],
]
MODEL = f"results/{DATASET}/nnUNetTrainerShort__nnUNetPlans__3d_fullres"


def environment(folder: Path) -> dict[str, str]:
    return os.environ | {
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        "PYTHONUNBUFFERED": "1",
        "nnUNet_raw": str(folder / "raw"),
        "nnUNet_preprocessed": str(folder / "preprocessed"),
        "nnUNet_results": str(folder / "results"),
        "nnUNet_extTrainer": str(TRAINERS),
        "nnUNet_n_proc_DA": "2",
        "nnUNet_def_n_proc": "1",
        "nnUNet_compile": "false",
    }


def write_raw_dataset(folder: Path) -> Path:
    scan = nibabel.load(Path(nibabel.__file__).parent / "tests" / "data" / "anatomical.nii")
    volume = np.asarray(scan.dataobj, dtype=np.float32)
    bands = np.digitize(volume, np.quantile(volume, [0.4, 0.75])).astype(np.uint8)
    raw = folder / "raw" / DATASET
    for part in ("imagesTr", "labelsTr"):
        (raw / part).mkdir(parents=True)
    for case in range(5):
        crop = np.s_[case % 2 :, 2 * case :, case // 3 :]
        for array, path in (
            (volume, f"imagesTr/case{case}_0000.nii.gz"),
            (bands, f"labelsTr/case{case}.nii.gz"),
        ):
            nibabel.save(nibabel.Nifti1Image(array[crop][:32, :32, :24], scan.affine), raw / path)
    description = {
        "channel_names": {"0": "T1"},
        "labels": {"background": 0, "middle": 1, "bright": 2},
        "numTraining": 5,
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    return raw


def age_order(process: psutil.Process) -> tuple[float, int]:
    return process.create_time(), process.pid


def kill_a_training_worker(trainer: int) -> int:
    # Workers are the children of launchers, and the training set's launcher starts first.
    launchers = [child for child in psutil.Process(trainer).children() if child.children()]
    worker = min(min(launchers, key=age_order).children(), key=age_order)
    worker.kill()
    return worker.pid


def kill_a_busy_worker(program: int) -> int:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(psutil.Error, OSError):
            for launcher in psutil.Process(program).children():
                for worker in launcher.children():
                    # Of a launcher's forks, only workers have our shared memory.
                    is_busy = worker.status() == psutil.STATUS_RUNNING
                    if is_busy and "memfd:sturdy" in Path(f"/proc/{worker.pid}/maps").read_text():
                        worker.kill()
                        return worker.pid
        time.sleep(0.002)
    raise TimeoutError("no worker became busy")


def run_through_a_kill(
    command: list[str], variables: dict[str, str], cue: str, count: int, kill: Callable[[int], int]
) -> str:
    """Run `command`, call `kill` once it has printed `cue` that often, and return the output."""
    lines = []
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=variables, **output) as program:
        try:
            for line in program.stdout:
                print(line, end="", flush=True)
                lines.append(line)
                if cue in line and (count := count - 1) == 0:
                    print(f">>> demo: kill -9 {kill(program.pid)}", flush=True)
        except BaseException:
            program.kill()
            raise
    if program.returncode != 0:
        raise subprocess.CalledProcessError(program.returncode, command)
    return "".join(lines)


def train_through_a_kill(command: list[str], variables: dict[str, str]) -> str:
    return run_through_a_kill(command, variables, "step done", 3, kill_a_training_worker)


def main() -> None:
    run = ["sturdyloader", "run", "--"]
    with tempfile.TemporaryDirectory(prefix="sturdyloader-demo-") as name:
        folder = Path(name)
        raw, variables = write_raw_dataset(folder), environment(folder)
        preprocess = [*run, *PREPROCESS, "-c", "3d_fullres"]
        predict = [*run, *PREDICT, "-i", str(raw / "imagesTr"), "-o", str(folder / "predicted")]
        outputs = {
            "preprocessing": run_through_a_kill(
                preprocess, variables, "Configuration: 3d", 1, kill_a_busy_worker
            ),
            "training": train_through_a_kill([*run, *TRAIN], variables),
            "prediction": run_through_a_kill(
                predict, variables, "sending off", 1, kill_a_busy_worker
            ),
        }
        summary = json.loads((folder / MODEL / "fold_0/validation/summary.json").read_text())
        predicted = len(list(folder.glob("predicted/*.nii.gz")))
        print(f">>> demo: sturdyloader report {MODEL}/fold_0", flush=True)
        report = ["sturdyloader", "report", f"{MODEL}/fold_0"]
        subprocess.run(report, cwd=folder, env=variables, check=True)
    for stage, output in outputs.items():
        if "died (SIGKILL)" not in output:
            sys.exit(f">>> demo: {stage} finished, but no worker's death was reported.")
    if "fast augmentation is on" not in outputs["training"]:
        sys.exit(">>> demo: training finished, but without fast augmentation.")
    print(
        ">>> demo: nnU-Net lost a worker in preprocessing, training and prediction, and finished "
        f"(validation Dice {summary['foreground_mean']['Dice']:.2f}, {predicted} cases predicted)."
    )


if __name__ == "__main__":
    main()
