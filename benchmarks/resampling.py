"""nnU-Net's export, preprocessing and evaluation of one case, with and without sturdyloader.

Each step has a process of its own, and includes reading, writing and our self-checks.
"""

import argparse
import ctypes
import dataclasses
import functools
import gc
import os
import pickle
import re
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import blosc2
import numpy as np
import SimpleITK
import torch
from ct_case import DATASET, Case
from measuring import apart
from nnunetv2.evaluation import evaluate_predictions
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference import export_prediction
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

import sturdyloader
from sturdyloader.nnunet import trials, writing

COLUMNS = (
    *("Step", "Classes", "Stock, s", "Ours, s", "Stock ÷ ours", "The limit, s"),
    *("Stock, MiB", "Ours, MiB", "Equal"),
)
IMAGE, LABELS = f"raw/{DATASET}/imagesTr/case_0000.nii.gz", f"raw/{DATASET}/labelsTr/case.nii.gz"


class Export:
    """Each step has `run`, and `limit`, which only reads its input and writes what `run` wrote."""

    def __init__(self, case, probabilities=False):
        self.case, self.probabilities, self.logits = case, probabilities, case.logits()
        self.properties = SimpleITKIO().read_seg(LABELS)[1] | {
            "shape_after_cropping_and_before_resampling": case.shape,
            "shape_before_cropping": case.shape,
            "bbox_used_for_cropping": [[0, size] for size in case.shape],
        }

    def run(self, stem):
        managers = self.case.managers()[::-1]
        export_prediction.export_prediction_from_logits(
            self.logits,
            self.properties,
            *managers,
            self.case.dataset(),
            stem,
            self.probabilities,
            1,
        )

    def limit(self, stem):
        labels = SimpleITKIO().read_seg(f"{stem}.nii.gz")[0][0].astype(np.uint8)
        arrays = dict(np.load(f"{stem}.npz")) if self.probabilities else None
        yield
        self.logits.view(torch.int16).max()
        SimpleITKIO().write_seg(labels, "limit.nii.gz", self.properties)
        if arrays:
            writing.savez_compressed("limit.npz", **arrays)


@dataclasses.dataclass
class Preprocessing:
    case: Case

    def run(self, stem):
        arguments = stem, [IMAGE], LABELS, *self.case.managers(), self.case.dataset()
        DefaultPreprocessor(verbose=False).run_case_save(*arguments)

    def limit(self, stem):
        image, labels = (blosc2.open(stem + end, "r")[...] for end in (".b2nd", "_seg.b2nd"))
        properties = pickle.loads(Path(f"{stem}.pkl").read_bytes())
        patch = self.case.managers()[1].patch_size
        layout = [comp_blosc2_params(each.shape, patch, each.itemsize) for each in (image, labels)]
        yield
        SimpleITKIO().read_images([IMAGE]), SimpleITKIO().read_seg(LABELS)
        nnUNetDatasetBlosc2.save_case(
            image, labels, properties, "limit", *layout[0][::-1], *layout[1][::-1]
        )


@dataclasses.dataclass
class Evaluation:
    case: Case

    def run(self, stem):
        arguments = LABELS, "other.nii.gz", SimpleITKIO(), list(range(1, self.case.classes))
        Path(f"{stem}.txt").write_text(repr(evaluate_predictions.compute_metrics(*arguments)))

    def limit(self, stem):
        yield
        SimpleITKIO().read_seg(LABELS), SimpleITKIO().read_seg("other.nii.gz")


STEPS = {
    "Export": (Export, {}),
    "Export, thick slices": (Export, {"is_thick": True}),
    "Preprocessing": (Preprocessing, {}),
    "Preprocessing, thick slices": (Preprocessing, {"is_thick": True}),
    "Evaluation": (Evaluation, {}),
    "Export with regions": (Export, {"has_regions": True}),
    "Export with probabilities": (functools.partial(Export, probabilities=True), {}),
}
COMMANDS = {  # and the folder of their results
    "nnUNetv2_preprocess": (
        "-d 1 -c 3d_fullres -np 1",
        f"preprocessed/{DATASET}/nnUNetPlans_3d_fullres",
    ),
    "nnUNetv2_predict_from_modelfolder": (
        f"-m model -f 0 -i raw/{DATASET}/imagesTr -o out -device cpu --disable_tta -step_size 1",
        "out",
    ),
}


def mebibytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(step, folder):
    """The CPU seconds, and the MiB added at the peak."""
    os.mkdir(folder)
    if folder == "ours":
        sturdyloader.install()
    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse what making its input has freed
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, began = mebibytes("VmRSS") - mebibytes("RssFile"), time.process_time()
    step.run(f"{folder}/case")
    return time.process_time() - began, mebibytes("VmHWM") - mebibytes("RssFile") - before


def limit_of(step):
    next(parts := step.limit("ours/case"))
    began = time.process_time()
    next(parts, None)
    return time.process_time() - began


def equality(stock, ours):
    """Images and probabilities may differ in their last bit, and all else must be the same."""
    verdicts, is_close = set(), functools.partial(np.allclose, rtol=2.4e-7, atol=1e-12)
    for path in Path(stock).glob("case*"):
        first, second = content(path), content(Path(ours, path.name))
        if path.name in ("case.b2nd", "case.npz") and not np.array_equal(first, second):
            verdicts.add("last bit" if all(map(is_close, first, second)) else "NO")
        else:
            verdicts.add("yes" if trials.are_equal(first, second) else "NO")
    return min(verdicts, default="NO")


def content(path):
    if path.suffix == ".b2nd":
        return blosc2.open(str(path), "r")[...]
    if path.suffix == ".npz":
        return np.load(path)["probabilities"]
    return pickle.loads(path.read_bytes()) if path.suffix == ".pkl" else path.read_bytes()


def compare_step(kind, case):
    step = kind(case)
    (stock, stock_memory), (ours, memory) = (apart(measure, step, f) for f in ("stock", "ours"))
    return stock, ours, f"{apart(limit_of, step):.2f}", f"{stock_memory:,.0f}", f"{memory:,.0f}"


def compare_command(name):
    """Wall seconds."""
    (arguments, results), seconds = COMMANDS[name], []
    variables = {f"nnUNet_{each}": each for each in ("raw", "preprocessed", "results")}
    paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([name, "--help"], env=variables, check=True, stdout=subprocess.DEVNULL)  # warm
    for folder, prefix in ("stock", []), ("ours", ["sturdyloader", "run", "--"]):
        began = time.perf_counter()
        command = [*prefix, name, *arguments.split()]
        subprocess.run(command, env=variables, check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
        shutil.move(results, folder)
    return *seconds, "", "", ""


def compare(name, classes, scale):
    kind, options = STEPS.get(name, (None, {}))
    case = Case(classes, scale=scale, **options)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        case.write(folder)
        stock, ours, *rest = compare_step(kind, case) if kind else compare_command(name)
        equal = apart(equality, "stock", "ours")
    cells = name, str(classes), f"{stock:.2f}", f"{ours:.2f}", f"{stock / ours:.1f}", *rest, equal
    print("|", " | ".join(cells), "|", flush=True)
    return equal != "NO"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=[*STEPS, *COMMANDS])
    parser.add_argument("--classes", nargs="+", type=int, default=[60, 3])
    parser.add_argument("--scale", type=float, default=1, help="of each side of the case")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # threads do not survive the forks that keep runs apart
    blosc2.set_nthreads(1)
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    trials.resizing_kernels()  # as nnU-Net's own imports, this is paid once for a command
    gc.freeze()  # or a full collection in a fork would copy all of its pages
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    rows = [(name, classes) for classes in options.classes for name in options.steps]
    if not all([apart(compare, *row, options.scale) for row in rows]):  # noqa: C419
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
