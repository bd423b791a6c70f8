"""nnU-Net from raw data to evaluation, in the current folder.

With `kill`, sturdyloader is installed, and the first task of each kind dies with its file half
written. With `stock` nothing happens to it, and the model in `../trained` stands for the training.
"""

import argparse
import contextlib
import functools
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import sturdyloader

KILLS = sys.argv[1] == "kill"


def sabotage():
    from sturdyloader.mp_pool.call_job import CallJob

    call = CallJob.call

    def die(draft=None, _=None):
        if draft:
            os.truncate(draft, os.path.getsize(draft) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    def call_and_die(self, function, args, keywords):
        with contextlib.suppress(FileExistsError):
            stage = os.environ["STAGE"]
            Path(f"../killed/{stage} {function.__name__}").touch(exist_ok=False)
            os.replace = die
            call(self, function, args, keywords)
            die()
        return call(self, function, args, keywords)

    CallJob.call = call_and_die


def run(stage, entry, arguments):
    os.environ["STAGE"] = stage
    # Threads cannot be set twice, and the workers need this script's own arguments.
    parse = functools.partialmethod(argparse.ArgumentParser.parse_args, arguments.split())
    with patch("argparse.ArgumentParser.parse_args", parse), patch("torch.set_num_interop_threads"):
        entry()


def main():
    from nnunetv2.ensembling.ensemble import entry_point_ensemble_folders
    from nnunetv2.evaluation.evaluate_predictions import evaluate_simple_entry_point
    from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import (
        plan_and_preprocess_entry,
    )
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point
    from nnunetv2.postprocessing import remove_connected_components as postprocessing
    from nnunetv2.run.run_training import run_training_entry

    if KILLS:
        sturdyloader.install()
    (raw,) = Path("raw").iterdir()
    run(
        "plan",
        plan_and_preprocess_entry,
        "-d 1 -c 3d_fullres -np 1 -npfp 1 --verify_dataset_integrity",
    )
    model = "-tr nnUNetTrainerShort -device cpu"
    if not KILLS:
        shutil.copytree("../trained", "results")
    run("train", run_training_entry, f"1 3d_fullres 0 {model}" + " --val" * (not KILLS))
    if KILLS:
        shutil.copytree("results", "../trained", ignore=shutil.ignore_patterns("validation"))
    options = "-npp 1 -nps 1 --disable_tta --save_probabilities"
    run(
        "predict",
        predict_entry_point,
        f"-d 1 -c 3d_fullres -f 0 {model} {options} -i {raw}/imagesTr -o out",
    )
    run("ensemble", entry_point_ensemble_folders, "-i out out -o merged -np 1 --save_npz")
    files = "-plans_json out/plans.json -dataset_json out/dataset.json -np 1"
    entry = postprocessing.entry_point_determine_postprocessing_folder
    run("determine", entry, f"-i ./merged -ref {raw}/labelsTr {files}")
    entry = postprocessing.entry_point_apply_postprocessing
    run("in-place", entry, f"-i out -o out -pp_pkl_file merged/postprocessing.pkl {files}")
    run("evaluate", evaluate_simple_entry_point, f"{raw}/labelsTr out -l 1 2 -np 1")


if KILLS:
    sabotage()
if __name__ == "__main__":
    main()
