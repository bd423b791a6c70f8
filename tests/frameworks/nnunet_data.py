"""The demo's data set, and ways to spoil its cases."""

import json
import os
import runpy

import blosc2
import numpy as np
from support import ROOT

blosc2.set_nthreads(1)  # its thread pool does not survive a fork

demo = runpy.run_path(str(ROOT / "examples/nnunet/demo.py"))


def variables(folder, **extra):
    return demo["environment"](folder) | {"DEMO_ITERATIONS": "6", "OMP_NUM_THREADS": "1"} | extra


def build(folder):
    demo["build_dataset"](folder, ["2d", "3d_fullres"])
    path = dataset_of(folder) / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    for configuration in plans["configurations"].values():  # the network is not under test
        network = configuration["architecture"]["arch_kwargs"]
        network["features_per_stage"] = [4] * network["n_stages"]
    path.write_text(json.dumps(plans))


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
