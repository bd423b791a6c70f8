"""The memory and CPU time of nnU-Net's export, as it is and class by class.

Each measurement has a process of its own, and includes our self-check.
"""

import argparse
import ctypes
import hashlib
import importlib
import re
import statistics
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from measuring import apart
from nnunetv2.inference import export_prediction
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from sturdyloader.nnunet.resampling import patch

COLUMNS = (
    *("Export", "Stock, MiB", "Ours, MiB", "Ours ÷ stock"),
    *("Stock, CPU s", "Ours, CPU s", "Ours ÷ stock", "Equal"),
)
TARGET = 96, 128, 128


@dataclass
class Export:
    classes: int
    shape: tuple = (68, 92, 92)
    thick_slices: bool = False
    regions: bool = False
    probabilities: bool = False


EXPORTS = {
    "10 classes": Export(10),
    "40 classes": Export(40),
    "117 classes": Export(117),
    "40 classes, thick slices": Export(40, (20, 92, 92), thick_slices=True),
    "40 classes, not resampled": Export(40, TARGET),
    "40 regions": Export(40, regions=True),
    "40 classes, with probabilities": Export(40, probabilities=True),
}


def arguments_of(export):
    """Smooth float16 logits, and nnU-Net's default resampling."""
    torch.manual_seed(0)
    logits = torch.empty(export.classes, *export.shape, dtype=torch.float16)
    for each in logits:
        coarse = 5 * torch.randn(1, 1, 8, 8, 8)
        each[:] = torch.nn.functional.interpolate(coarse, export.shape, mode="trilinear")[0, 0]
    axes = [0, 1, 2]
    plans = PlansManager(
        {"transpose_forward": axes, "transpose_backward": axes, "label_manager": "LabelManager"}
    )
    options = {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}
    configuration = ConfigurationManager(
        {
            "architecture": {},
            "spacing": [5.0 if export.thick_slices else 1.4, 1.4, 1.4],
            "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
            "resampling_fn_probabilities_kwargs": options,
        }
    )
    dataset = {"labels": {"background": 0} | {str(n): n for n in range(1, export.classes)}}
    if export.regions:
        dataset["labels"]["last"] = [1, export.classes]
        dataset["regions_class_order"] = list(range(1, export.classes + 1))
    properties = {
        "spacing": [1.0, 1.0, 1.0],
        "shape_after_cropping_and_before_resampling": TARGET,
        "shape_before_cropping": TARGET,
        "bbox_used_for_cropping": [[0, size] for size in TARGET],
    }
    return logits, plans, configuration, plans.get_label_manager(dataset), properties


def mebibytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(export, patched):
    """The MiB added at the peak, the CPU seconds, and a digest of the result."""
    arguments = arguments_of(export)
    if patched:
        patch(export_prediction)
    ctypes.CDLL(None).malloc_trim(0)  # or the export would reuse what making the logits has freed
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, began = mebibytes("VmRSS") - mebibytes("RssFile"), time.process_time()
    result = export_prediction.convert_predicted_logits_to_segmentation_with_correct_shape(
        *arguments, return_probabilities=export.probabilities, num_threads_torch=1
    )
    seconds = time.process_time() - began
    added = mebibytes("VmHWM") - mebibytes("RssFile") - before  # a fork maps its libraries anew
    arrays = result if export.probabilities else [result]
    return added, seconds, tuple(hashlib.sha256(np.ascontiguousarray(a)).digest() for a in arrays)


def compare(name, rounds):
    runs = [apart(measure, EXPORTS[name], ours) for _ in range(rounds) for ours in (False, True)]
    cells = [name]
    for figure, form in (0, ",.0f"), (1, ".2f"):
        stock, ours = (statistics.median(run[figure] for run in runs[i::2]) for i in (0, 1))
        cells += f"{stock:{form}}", f"{ours:{form}}", f"{ours / stock:.2f}"
    equal = len({run[2] for run in runs}) == 1
    print("|", " | ".join([*cells, "yes" if equal else "NO"]), "|", flush=True)
    return equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="*", help=f"default: {'; '.join(EXPORTS)}")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive the forks that keep runs apart
    # nnU-Net imports this at its first export. That is no part of what is compared.
    importlib.import_module("nnunetv2.preprocessing.resampling.default_resampling")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    equal = [compare(name, options.rounds) for name in options.exports or EXPORTS]
    if not all(equal):
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
