"""What a trainer on a GPU gains: nnU-Net's epoch time, and batches a second that reach the device.

nnU-Net plans, preprocesses and trains as it comes, on five synthetic CTs. Its first epoch, which
compiles, is cut short and not counted.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from ct_case import DATASET, Case
from measuring import apart

import sturdyloader

TRAINER = """
import os, time
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Timed(nnUNetTrainer):
    def on_epoch_start(self):
        steps = int(os.environ["STEPS"]) // (1 if self.current_epoch else 10)
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = steps, steps // 5 or 1
        super().on_epoch_start()

    def initialize(self):
        self.num_epochs = 1 + int(os.environ["EPOCHS"])
        super().initialize()

    def perform_actual_validation(self, *_):
        pass

class WithoutLoading(Timed):
    def get_dataloaders(self):
        from itertools import repeat
        return [repeat(next(each)) for each in super().get_dataloaders()]
"""
RUN = [sys.executable, "-m", "sturdyloader", "run", "--"]


def prepare(folder, case):
    """Return the variables that nnU-Net needs."""
    case.write(folder)
    raw = folder / "raw" / DATASET
    shutil.rmtree(folder / "preprocessed")
    for number in range(4):
        for name in "imagesTr/case{}_0000.nii.gz", "labelsTr/case{}.nii.gz":
            shutil.copy(raw / name.format(""), raw / name.format(number))
    (raw / "dataset.json").write_text(json.dumps(case.dataset() | {"numTraining": 5}))
    (folder / "trainers").mkdir()
    (folder / "trainers/timed.py").write_text(TRAINER)
    places = {f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")}
    variables = os.environ | places | {"nnUNet_extTrainer": str(folder / "trainers")}
    variables["PATH"] = os.path.dirname(sys.executable) + os.pathsep + variables["PATH"]
    output_of([*RUN, "nnUNetv2_plan_and_preprocess", "-d", "1", "-c", "3d_fullres"], variables)
    return variables


def output_of(command, variables):
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(done.stderr, file=sys.stderr, end="")
    return done.stdout


def epoch_times(prefix, trainer, workers, variables, device):
    command = [*prefix, "nnUNetv2_train", "1", "3d_fullres", "0", "-tr", trainer, "-device", device]
    output = output_of(command, variables | {"nnUNet_n_proc_DA": str(workers)})
    return ", ".join(re.findall(r"Epoch time: (\S+)", output)[1:])


def epochs(options):
    with tempfile.TemporaryDirectory() as name:
        variables = prepare(Path(name), Case(options.classes, scale=options.scale))
        variables |= {"STEPS": str(options.steps), "EPOCHS": str(options.epochs)}
        plans = json.loads(Path(name, "preprocessed", DATASET, "nnUNetPlans.json").read_text())
        stage = plans["configurations"]["3d_fullres"]
        print(f"Batches of {stage['batch_size']} patches of {stage['patch_size']}.", flush=True)
        alone = epoch_times(RUN, "WithoutLoading", 1, variables, options.device)
        print(f"Seconds an epoch on one batch that is loaded once: {alone}", flush=True)
        for name, prefix, counts in ("Ours", RUN, options.ours), ("Stock", [], options.stock):
            for workers in counts:
                times = epoch_times(prefix, "Timed", workers, variables, options.device)
                print(f"{name}, {workers} workers: {times}", flush=True)


class Images:
    """They cost no more than a copy, so that the way to the device is what is measured."""

    image = torch.rand(3, 224, 224)

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.image.clone(), index


def copy_rate(kind, workers, pins, device, count=150):
    torch.zeros(1, device=device)
    batches = iter(kind(Images(), 64, num_workers=workers, pin_memory=pins))
    for number in range(-4 * workers, count):
        if number == 0:
            began = time.perf_counter()
        total = next(batches)[0].to(device, non_blocking=True).sum()
    total.item()
    return count / (time.perf_counter() - began)


def copies(options):
    print("| Workers | `pin_memory` | Stock | Ours |\n" + "|---" * 4 + "|")
    kinds = torch.utils.data.DataLoader, sturdyloader.DataLoader
    for workers, pins in (2, True), (8, True), (8, False):
        arguments = workers, pins, options.device
        runs = [[apart(copy_rate, kind, *arguments) for kind in kinds] for _ in range(3)]
        stock, ours = map(statistics.median, zip(*runs, strict=True))
        print(f"| {workers} | {pins} | {stock:.0f} | {ours:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["epochs", "copies"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--classes", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1, help="of each side of the CTs")
    parser.add_argument("--steps", type=int, default=250, help="of training in an epoch")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--stock", type=int, nargs="*", default=[12], help="numbers of workers")
    parser.add_argument("--ours", type=int, nargs="*", default=[12, 4], help="numbers of workers")
    options = parser.parse_args()
    {"epochs": epochs, "copies": copies}[options.what](options)


if __name__ == "__main__":
    main()
