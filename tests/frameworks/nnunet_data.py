"""The demo's data set, and ways to spoil its cases."""

import json
import multiprocessing
import os
import runpy
import sys

import blosc2
import numpy as np
import SimpleITK
import torch
from nnunetv2.utilities.utils import create_lists_from_splitted_dataset_folder
from support import ROOT, in_forked_trainer

# Their thread pools do not survive a fork.
blosc2.set_nthreads(1)
SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)

demo = runpy.run_path(str(ROOT / "examples/nnunet/demo.py"))


def variables(folder, **extra):
    return demo["environment"](folder) | {"DEMO_ITERATIONS": "6", "OMP_NUM_THREADS": "1"} | extra


def in_nnunet(folder, function, **extra):
    """Return `function()`, run in a fork with nnU-Net's variables. Its pools fork as well.

    A new interpreter would take several seconds to import nnU-Net.
    """

    def main():
        os.environ.update(variables(folder, **extra))
        get_context = multiprocessing.get_context
        multiprocessing.get_context = lambda method=None: get_context("fork")
        create_lists_from_splitted_dataset_folder.__defaults__ = None, 1  # processes, of twelve
        return function()

    return in_forked_trainer(main)


def build(folder):
    def preprocess():
        from nnunetv2.experiment_planning import plan_and_preprocess_entrypoints
        from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
            DatasetFingerprintExtractor as Extractor,
        )

        def __init__(self, *args, stock=Extractor.__init__, **kwargs):
            stock(self, *args, **kwargs)
            self.num_foreground_voxels_for_intensitystats = 10_000  # of a hundred million

        Extractor.__init__ = __init__
        sys.argv = [*demo["PREPROCESS"], "-c", "2d", "3d_fullres"]
        plan_and_preprocess_entrypoints.plan_and_preprocess_entry()

    demo["write_raw_dataset"](folder)
    in_nnunet(folder, preprocess)
    path = dataset_of(folder) / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    for configuration in plans["configurations"].values():  # the network is not under test
        network = configuration["architecture"]["arch_kwargs"]
        network["features_per_stage"] = [4] * network["n_stages"]
    path.write_text(json.dumps(plans))


def trainer_for(fold, configuration="3d_fullres", name="nnUNetTrainer"):
    from nnunetv2.run.run_training import get_trainer_from_args

    return get_trainer_from_args("1", configuration, fold, name, device=torch.device("cpu"))


def dataset_of(folder):
    return folder / "preprocessed" / demo["DATASET"]


def cases_of(folder, configuration="3d_fullres"):
    return dataset_of(folder) / f"nnUNetPlans_{configuration}"


def read(path):
    return blosc2.open(str(path), mode="r")[...]


def rewrite(path, change):
    array = np.ascontiguousarray(change(read(path)))
    blosc2.asarray(array, urlpath=str(path), mode="w", cparams={"nthreads": 1})


def filled(value):
    """Spread over the volume, so that every crop has some."""

    def change(array):
        array[..., ::4, ::4] = value
        return array

    return change


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


SPOILERS = {
    "label": lambda cases, key: rewrite(cases / f"{key}_seg.b2nd", filled(7)),
    "nan": lambda cases, key: rewrite(cases / f"{key}.b2nd", filled(np.nan)),
    "truncated": lambda cases, key: truncate(cases / f"{key}.b2nd"),
    "shape": lambda cases, key: rewrite(cases / f"{key}_seg.b2nd", lambda seg: seg[..., 2:]),
    "channels": lambda cases, key: rewrite(cases / f"{key}.b2nd", lambda data: data.repeat(2, 0)),
    "huge": lambda cases, key: rewrite(cases / f"{key}.b2nd", filled(-3e6)),
}
