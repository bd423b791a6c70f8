"""The configurations in a data set's plans, and whether nnU-Net can train them."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sturdyloader.bad_samples.findings import INVALID, Overview
from sturdyloader.nnunet.dataset_files import Configuration, JsonFile
from sturdyloader.nnunet.scan import installed, json_files
from sturdyloader.nnunet.scan.json_files import is_list_of

_FIX = "Correct it, or run nnUNetv2_plan_experiment again"

_Rule = tuple[str, Callable[[Any], bool]]


def _are_sizes(value: Any) -> bool:
    return is_list_of(value, int) and len(value) in (2, 3) and min(value) > 0


_NAME: _Rule = "a name", lambda value: isinstance(value, str) and bool(value)
_AXES: _Rule = "0, 1 and 2 in any order", lambda v: is_list_of(v, int) and sorted(v) == [0, 1, 2]
_OF_PLANS: dict[str, _Rule] = {
    "dataset_name": _NAME,
    "plans_name": _NAME,
    "image_reader_writer": _NAME,
    "transpose_forward": _AXES,
    "transpose_backward": _AXES,
    "configurations": ("an object", lambda value: isinstance(value, dict)),
}
_OF_CONFIGURATION: dict[str, _Rule] = {
    "batch_size": ("a whole number above 0", lambda value: type(value) is int and value > 0),
    "patch_size": ("a list of 2 or 3 whole numbers above 0", _are_sizes),
    "spacing": (
        "a list of 2 or 3 numbers",
        lambda v: is_list_of(v, int, float) and len(v) in (2, 3),
    ),
    "use_mask_for_norm": ("a list", lambda value: value is None or isinstance(value, list)),
    "batch_dice": ("true or false", lambda value: True),
    "resampling_fn_probabilities": _NAME,
    "resampling_fn_probabilities_kwargs": ("an object", lambda value: isinstance(value, dict)),
}
_OF_ARCHITECTURE: dict[str, _Rule] = {
    "network_class_name": _NAME,
    "arch_kwargs": ("an object", lambda value: isinstance(value, dict)),
    "_kw_requires_import": ("a list of names", lambda value: is_list_of(value, str)),
}
_PER_STAGE = (
    "features_per_stage",
    "kernel_sizes",
    "strides",
    "n_conv_per_stage",
    "n_blocks_per_stage",
)


def configurations_in(
    file: JsonFile, wanted: tuple[str, ...], overview: Overview
) -> list[Configuration]:
    """Return those that are sound enough to be checked further, and report the others."""
    if (plans := json_files.content_of(file, overview)) is None:
        return []
    problems = list(_breaches(plans if isinstance(plans, dict) else {}, _OF_PLANS))
    for problem in problems:
        overview.add(INVALID, file.path, f"{problem}. {_FIX}")
    configurations = []
    for name in () if problems else plans["configurations"]:
        try:
            configurations.append(_with_folder(Configuration.of(file, name)))
        except ValueError as error:
            if name in wanted or not wanted:
                overview.add(INVALID, file.path, f"in the configuration {name}, {error}. {_FIX}")
    return configurations


def check(configuration: Configuration, overview: Overview) -> None:
    path, plans = configuration.file, configuration.plans
    root, name = path.parent, plans["dataset_name"]
    if re.match(r"Dataset\d+_", root.name) and not _is_called(root, name):
        message = f'"dataset_name" is "{name}", so nnU-Net looks for the cases in that folder'
        overview.add(INVALID, path, f"{message}. Change it to {root.name}")
    if [plans["transpose_forward"][axis] for axis in plans["transpose_backward"]] != [0, 1, 2]:
        overview.add(
            INVALID, path, f'"transpose_backward" does not undo "transpose_forward". {_FIX}'
        )
    for problem in _problems(configuration):
        overview.add(INVALID, path, f"in the configuration {configuration.name}, {problem}. {_FIX}")


def _with_folder(configuration: Configuration) -> Configuration:
    if problem := next(_breaches(configuration.settings, {"data_identifier": _NAME}), None):
        raise ValueError(problem)
    return configuration


def _breaches(values: dict[str, Any], rules: dict[str, _Rule]) -> Iterator[str]:
    for key, (wording, holds) in rules.items():
        if key not in values:
            yield f'"{key}" is missing'
        elif not holds(values[key]):
            yield f'"{key}" must be {wording}, not {json.dumps(values[key])}'


def _problems(configuration: Configuration) -> Iterator[str]:
    settings = configuration.settings
    if breaches := list(_breaches(settings, _OF_CONFIGURATION)):
        yield from breaches
        return
    for stage in [settings.get("previous_stage"), *configuration.next_stages]:
        if stage is not None and stage not in list(configuration.plans["configurations"]):
            yield f"the stage {json.dumps(stage)} is not a configuration of these plans"
    if installed.lacks_resampling(function := settings["resampling_fn_probabilities"]):
        yield f"the installed nnU-Net has no resampling function {function!r}"
    architecture = settings.get("architecture")
    if architecture is None and "UNet_class_name" in settings:  # up to nnU-Net 2.2
        yield from _stride_problems(settings["patch_size"], settings.get("pool_op_kernel_sizes"))
    elif not isinstance(architecture, dict):
        yield '"architecture" is missing'
    elif breaches := list(_breaches(architecture, _OF_ARCHITECTURE)):
        yield from breaches
    elif architecture["network_class_name"].endswith((".PlainConvUNet", ".ResidualEncoderUNet")):
        arguments = architecture["arch_kwargs"]
        stages = arguments.get("n_stages")
        for key in _PER_STAGE:
            if isinstance(arguments.get(key), list) and len(arguments[key]) != stages:
                yield f'"{key}" has {len(arguments[key])} entries, but "n_stages" is {stages}'
        yield from _stride_problems(settings["patch_size"], arguments.get("strides"))


def _stride_problems(patch: list[int], strides: Any) -> Iterator[str]:
    if not (is_list_of(strides, list) and all(map(_are_sizes, strides))):
        return
    if any(len(stride) != len(patch) for stride in strides):
        yield f'"patch_size" has {len(patch)} axes, but the strides of the network do not'
        return
    factors = [math.prod(axis) for axis in zip(*strides, strict=True)]
    if any(size % factor for size, factor in zip(patch, factors, strict=False)):
        yield f'"patch_size" is {patch}, but the network needs multiples of {factors}'


def _is_called(root: Path, name: str) -> bool:
    """Tell whether nnU-Net comes to `root` by this name, which may be that of a link."""
    homes = root.parent, os.environ.get("nnUNet_preprocessed", root.parent)  # noqa: SIM112
    return any(os.path.realpath(Path(home, name)) == str(root) for home in homes)
