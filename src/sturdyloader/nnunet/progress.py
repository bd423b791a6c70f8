"""Going on with a preprocessing that was interrupted, and noting what a folder was made from.

The record lies in a hidden subfolder of the cases, so stock nnU-Net removes it with them. A case is
done if it has its pkl file, which is written last.
"""

import contextlib
import contextvars
import copy
import hashlib
import importlib.metadata
import inspect
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sturdyloader.nnunet.dataset_files import Configuration, DatasetFiles, JsonFile
from sturdyloader.nnunet.pools.case_pool import logged_in
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.nnunet.substitution import Library, substituted
from sturdyloader.platform.whole_files import remove_leftovers, written_aside
from sturdyloader.text import log

Function = Callable[..., Any]

RECORD = Path(".sturdyloader", "preprocessing.json")
_HEADER = {"format": "sturdyloader preprocessing", "version": 1}
_LISTING = "get_filenames_of_train_images_and_targets"
_OF_PLANS = "transpose_forward image_reader_writer foreground_intensity_properties_per_channel"
_OF_CONFIGURATION = """preprocessor_name spacing normalization_schemes use_mask_for_norm
    resampling_fn_data resampling_fn_data_kwargs resampling_fn_seg resampling_fn_seg_kwargs"""
_LIBRARIES = "sturdyloader numpy scipy scikit-image SimpleITK nibabel batchgenerators blosc2 torch"

_done: contextvars.ContextVar[list[Path] | None] = contextvars.ContextVar("done", default=None)


def settings_of(configuration: Configuration) -> dict[str, Any]:
    """Return those that the voxels depend on."""
    of_plans = {name: configuration.plans.get(name) for name in _OF_PLANS.split()}
    return of_plans | {name: configuration.settings.get(name) for name in _OF_CONFIGURATION.split()}


def record_in(folder: Path) -> dict[str, Any]:
    """Return nothing if there is none that this release understands."""
    content = JsonFile.read(folder / RECORD).content
    return content if isinstance(content, dict) and content | _HEADER == content else {}


def size_and_time(path: str) -> list[int] | None:
    with contextlib.suppress(OSError):
        return [(found := os.stat(path)).st_size, found.st_mtime_ns]
    return None


def command(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Its folders count as finished only once all are, so an interrupted command repeats none."""
    if _done.get() is not None:
        return stock(*args, **kwargs)
    folders: list[Path] = []
    token = _done.set(folders)
    try:
        result = stock(*args, **kwargs)
    finally:
        _done.reset(token)
    for folder in folders:
        if record := record_in(folder):
            _save(folder, record | {"finished": True})
    return result


def fingerprint(stock: Function, extractor: Any, /, *args: Any, **kwargs: Any) -> Any:
    with logged_in(_root_of(sys.modules[stock.__module__], extractor.dataset_name)):
        return stock(extractor, *args, **kwargs)


def _root_of(module: Any, dataset: Any) -> str:
    name = module.maybe_convert_to_dataset_name(dataset)
    return str(Path(module.nnUNet_preprocessed, name).absolute())


def preprocess(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`DefaultPreprocessor.run`"""
    module = sys.modules[stock.__module__]
    try:
        preprocessor, dataset, name, plans, *_ = inspect.signature(stock).bind(*args, **kwargs).args
        root = Path(_root_of(module, dataset))
        configuration = Configuration.of(JsonFile.read(root / f"{plans}.json"), name)
        folder, description = configuration.folder, DatasetFiles(root).description.content
        raw = os.path.join(module.nnUNet_raw, root.name)
        cases = getattr(module, _LISTING)(raw, copy.deepcopy(description))
        record = _new_record(configuration, description, cases, module)
    except Exception:  # nnU-Net has its own error for it, or works in another way
        return stock(*args, **kwargs)

    def run() -> Any:
        # A preprocessor of your own may keep something between cases, or write in another order.
        if edit_in(preprocessor, "run", "run_case_save", imports=False):
            return stock(*args, **kwargs)
        left = _cases_left(folder, record, cases)
        with (
            substituted(module, "shutil", Library(shutil, rmtree=lambda *_: None)),
            substituted(module, _LISTING, lambda *_: left),
        ):
            result = stock(*args, **kwargs)
        remove_leftovers(folder)
        if (done := _done.get()) is not None:
            done.append(folder)
        return result

    with logged_in(str(root)):
        return command(run)


def _cases_left(folder: Path, record: dict[str, Any], cases: Mapping[str, Any]) -> Any:
    if json.dumps(record_in(folder)) == json.dumps(record):
        left = {key: case for key, case in cases.items() if not (folder / f"{key}.pkl").exists()}
        done = len(cases) - len(left)
        log.say(f"going on with the preprocessing of {folder}: {done} of {len(cases)} are done.")
        return left
    (folder / RECORD).unlink(missing_ok=True)
    if folder.is_dir():
        shutil.rmtree(folder)
    _save(folder, record)
    return cases


def _new_record(
    configuration: Configuration, description: Any, cases: Mapping[str, Any], module: Any
) -> dict[str, Any]:
    digest = hashlib.sha256(json.dumps([configuration.plans, description]).encode())
    for file in sorted(Path(module.nnunetv2.__path__[0]).rglob("*.py")):
        digest.update(file.read_bytes())
    for library in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(library).encode())
    return _HEADER | {
        "finished": False,
        "settings": settings_of(configuration),
        "plans_and_code": digest.hexdigest(),
        "raw": {
            str(key): [size_and_time(file) for file in (*case["images"], case["label"])]
            for key, case in cases.items()
        },
    }


def _save(folder: Path, record: dict[str, Any]) -> None:
    (folder / RECORD).parent.mkdir(parents=True, exist_ok=True)
    with written_aside(str(folder / RECORD)) as draft:
        Path(draft).write_text(json.dumps(record))
