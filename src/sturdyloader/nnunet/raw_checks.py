"""Stopping for raw data and predictions that are certainly wrong, where nnU-Net would go on."""

import contextlib
import gzip
import inspect
import math
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sturdyloader.bad_samples.findings import listed
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.nnunet import wrappers
from sturdyloader.nnunet.case_files import cases_in
from sturdyloader.nnunet.dataset_files import SPLITS, DatasetFiles
from sturdyloader.text.units import counted
from sturdyloader.transport.exceptions import add_note

Function = Callable[..., Any]

_NIFTI_HEADER, _GIPL_HEADER = 348, 256
_GIPL_BYTES = {1: 1, 7: 1, 8: 1, 15: 2, 16: 2, 31: 4, 32: 4, 64: 4, 65: 8}  # by type of voxel


def truncation_of(path: str) -> str | None:
    """Say how much of an image is missing, for the formats that SimpleITK would fill with zeros."""
    name = path.lower()
    is_packed, kind = name.endswith(".gz"), Path(name.removesuffix(".gz")).suffix
    if kind not in (".nii", ".gipl"):
        return None
    try:
        with gzip.open(path) if is_packed else open(path, "rb") as file:
            needed = (_nifti_size if kind == ".nii" else _gipl_size)(file.read(_NIFTI_HEADER))
        found = _unpacked_size(path, needed) if is_packed else os.path.getsize(path)
    except (OSError, EOFError, zlib.error, struct.error):  # the reader has its own error for it
        return None
    if found >= needed:
        return None
    return f"the file is cut short, at about {found / needed:.0%} of its image. Copy it again"


def _nifti_size(header: bytes) -> int:
    for order in "<>":
        if struct.unpack_from(f"{order}i", header) == (_NIFTI_HEADER,):
            axes, *sides = struct.unpack_from(f"{order}8h", header, 40)
            bits, start = struct.unpack_from(f"{order}h34xf", header, 72)
            return int(np.nan_to_num(start) + math.prod(sides[:axes]) * bits // 8)
    return 0


def _gipl_size(header: bytes) -> int:
    *sides, kind = struct.unpack_from(">5H", header)
    return _GIPL_HEADER + int(math.prod(sides)) * _GIPL_BYTES.get(kind, 0)


def _unpacked_size(path: str, expected: int) -> int:
    """gzip ends with the size, so a whole file need not be unpacked."""
    with open(path, "rb") as file:
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") == expected % 2**32:
            return expected
    size = 0
    with gzip.open(path) as packed, contextlib.suppress(EOFError, zlib.error):
        while block := packed.read1(1 << 20):
            size += len(block)
    return size


def _checked_arguments(stock: Function, args: Any, kwargs: Any) -> Mapping[str, Any]:
    """Return nothing if the checks are off, or if the call itself will fail."""
    with contextlib.suppress(TypeError):
        if wrappers.policy().nnunet_checks:
            return inspect.signature(stock).bind(*args, **kwargs).arguments
    return {}


def read_images(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    files = _checked_arguments(stock, args, kwargs).get("image_fnames")
    for file in files if isinstance(files, list | tuple) else ():
        if problem := truncation_of(str(file)):
            raise BadBatch(f"{file}: {problem}.")
    return stock(*args, **kwargs)


def preprocess_case(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """nnU-Net would fail only in the network, where the case is not known any more."""
    given = _checked_arguments(stock, args, kwargs)
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        found, names = len(given["data"]), given["dataset_json"]["channel_names"]
        is_default = type(given["self"]).__module__ == stock.__module__
        planned = len(given["configuration_manager"].normalization_schemes)
        if is_default and found not in (len(names), planned):
            raise BadBatch(
                f"the image has {counted(found, 'channel')}, but dataset.json names {len(names)}. "
                "Each needs a file, numbered from _0000.",
                field="image",
                value=found,
                allowed=len(names),
            )
    return stock(*args, **kwargs)


def extract_fingerprint(stock: Function, extractor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With a channel missing it fails after all cases are read, and names none."""
    try:
        return stock(extractor, *args, **kwargs)
    except Exception as error:
        files = {
            key: len(case["images"]) for key, case in getattr(extractor, "dataset", {}).items()
        }
        most = max(files.values(), default=0)
        if short := [repr(str(key)) for key, count in files.items() if count < most]:
            add_note(error, f"sturdyloader: a channel's file is missing for {listed(short)}.")
        raise


def export(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """nnU-Net would write background where the logits are NaN."""
    given = _checked_arguments(stock, args, kwargs)
    if _has_nan(given.get("predicted_array_or_file")):
        name = os.path.basename(given.get("output_file_truncated", ""))
        raise BadBatch(
            f"the prediction for case {name!r} is NaN, so no mask is written. Either the image has "
            "NaN or huge values, such as a mark for no data, or the network has diverged. "
            "`sturdyloader scan IMAGES --model MODEL` checks the images.",
            sample=name,
        )
    return stock(*args, **kwargs)


def _has_nan(logits: Any) -> bool:
    if isinstance(logits, np.ndarray) and logits.dtype == np.float16 and logits.size:
        # As bits, since NumPy is slow with float16. One class at a time stays in the cache.
        return any(
            each.view(np.int16).max() > 0x7C00 or each.view(np.uint16).max() > 0xFC00
            for each in logits
        )
    is_array = isinstance(logits, np.ndarray | torch.Tensor) and all(logits.shape)
    return is_array and math.isnan(logits.max())


def split(stock: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """nnU-Net would save a split of the cases that happen to be there, for all later folds."""
    folder = Path(getattr(trainer, "preprocessed_dataset_folder", None) or "")
    will_split = getattr(trainer, "fold", None) != "all" and not (folder.parent / SPLITS).exists()
    if will_split and folder.name and folder.is_dir() and wrappers.policy().nnunet_checks:
        require_all_cases(folder)
    return stock(trainer, *args, **kwargs)


def require_all_cases(folder: Path) -> None:
    """Fewer than declared are fine if a split has chosen them."""
    dataset, found = DatasetFiles(folder.parent), set(cases_in(folder))
    declared, chosen = dataset.described.cases, dataset.names_in_splits()
    if declared is not None and len(found) < declared and not (chosen and chosen <= found):
        raise LoaderError(
            f"{folder} has {len(found)} of the {declared} cases that dataset.json declares, so its "
            "preprocessing has not finished. Run that again. If the others are left out on "
            f'purpose, correct "numTraining" in {dataset.description.path}.'
        )
