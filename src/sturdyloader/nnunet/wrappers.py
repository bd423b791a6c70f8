"""The functions of nnU-Net that ours are wrapped around, in whichever process calls them.

Ours is imported at the first call. It gets the stock function, and then the call's arguments.
"""

import functools
import importlib
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from sturdyloader.nnunet.substitution import Library, rebind

if TYPE_CHECKING:
    from sturdyloader.policy import Policy

EXPORTS = "nnunetv2.inference.export_prediction", "totalsegmentator.nnunet_runtime_patches"
"""The second has its own copy of the first's functions."""

_WRITES, _READS = "writing.whole_files", "raw_checks.read_images"
_EXPORTING = {
    "convert_predicted_logits_to_segmentation_with_correct_shape": "resampling.export.export",
    "resample_and_save": f"resampling.export.export {_WRITES}",
    "export_prediction_from_logits": f"{_WRITES} raw_checks.export",
}

# By module and function: ours, from the innermost to the outermost.
WRAPPERS: dict[str, dict[str, str]] = {
    **dict.fromkeys(EXPORTS, _EXPORTING),
    "batchgenerators.utilities.file_and_folder_operations": dict.fromkeys(
        ["save_json", "write_pickle"], "writing.save_object"
    ),
    "nnunetv2.ensembling.ensemble": {"merge_files": _WRITES},
    "nnunetv2.evaluation.accumulate_cv_results": {"accumulate_cv_results": _WRITES},
    "nnunetv2.evaluation.evaluate_predictions": {
        "compute_metrics": "runs_of_labels.compute_metrics"
    },
    "nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor": {
        "DatasetFingerprintExtractor.run": "raw_checks.extract_fingerprint progress.fingerprint"
    },
    "nnunetv2.experiment_planning.plan_and_preprocess_api": {
        "preprocess": "progress.command",
        "preprocess_dataset": "writing.whole_ground_truth progress.command",
    },
    "nnunetv2.imageio.natural_image_reader_writer": {"NaturalImage2DIO.write_seg": _WRITES},
    "nnunetv2.imageio.nibabel_reader_writer": {
        "NibabelIO.write_seg": _WRITES,
        "NibabelIOWithReorient.write_seg": _WRITES,
    },
    "nnunetv2.imageio.simpleitk_reader_writer": {
        "SimpleITKIO.read_images": _READS,
        "SimpleITKIO.write_seg": _WRITES,
        "SimpleITKIOWithReorient.read_images": _READS,
        "SimpleITKIOWithReorient.write_seg": _WRITES,
    },
    "nnunetv2.imageio.tif_reader_writer": {"Tiff3DIO.write_seg": _WRITES},
    "nnunetv2.inference.predict_from_raw_data": {
        "nnUNetPredictor.predict_from_files": "pools.case_pool.logged_prediction"
    },
    "nnunetv2.postprocessing.remove_connected_components": {"determine_postprocessing": _WRITES},
    "nnunetv2.preprocessing.cropping.cropping": {
        "create_nonzero_mask": "runs_of_labels.nonzero_mask"
    },
    "nnunetv2.preprocessing.preprocessors.default_preprocessor": {
        "DefaultPreprocessor.run": "progress.preprocess",
        "DefaultPreprocessor.run_case_npy": "raw_checks.preprocess_case",
        "DefaultPreprocessor.run_case_save": _WRITES,
        "DefaultPreprocessor._sample_foreground_locations": "runs_of_labels.sample_locations",
    },
    "nnunetv2.preprocessing.resampling.default_resampling": {
        "resample_data_or_seg": "resampling.volumes.resample"
    },
    "nnunetv2.training.dataloading.nnunet_dataset": {
        f"nnUNetDataset{kind}.{name}": _WRITES
        for kind in ("Blosc2", "Numpy")
        for name in ("save_case", "save_seg")
    },
    "nnunetv2.training.dataloading.utils": {"_convert_to_npy": _WRITES},
    "nnunetv2.training.nnUNetTrainer.nnUNetTrainer": {
        "nnUNetTrainer.do_split": "raw_checks.split",
        "nnUNetTrainer.save_checkpoint": _WRITES,
    },
}


def _from_environment() -> "Policy":
    from sturdyloader.policy import Policy

    return Policy()


policy: "Callable[[], Policy]" = _from_environment
"""Returns that of this process."""


def patch_for(name: str, get_policy: "Callable[[], Policy]") -> Callable[[ModuleType], None] | None:
    global policy
    policy = get_policy
    return patch if name in WRAPPERS else None


def patch(module: ModuleType) -> None:
    """Wrap the functions of one of the `WRAPPERS`' modules, unless that has been done."""
    for name, ours in WRAPPERS[module.__name__].items():
        cls, _, name = name.rpartition(".")
        owner = vars(module).get(cls) if cls else module
        found = getattr(owner, "__dict__", {}).get(name)
        stock = found.__func__ if isinstance(found, staticmethod) else found
        # What another package has put here, as TotalSegmentator does, is pickled by its name there.
        is_own = isinstance(stock, FunctionType) and stock.__module__ == module.__name__
        if stock is not None and is_own and not hasattr(stock, "runs_on_sturdyloader"):
            wrapper = _wrap(stock, ours.split())
            if cls:
                setattr(owner, name, wrapper if found is stock else staticmethod(wrapper))
            else:
                is_new = getattr(module.__spec__, "_initializing", False)  # nobody has imported it
                rebind(stock, wrapper, [module] if is_new else None)


def _wrap(stock: Callable[..., Any], ours: list[str]) -> Callable[..., Any]:
    inner = _wrap(stock, ours[:-1]) if ours[:-1] else stock
    home, _, name = f"{__package__}.{ours[-1]}".rpartition(".")

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(home), name)(inner, *args, **kwargs)

    vars(wrapper)["runs_on_sturdyloader"] = True
    return wrapper


def unwrapped(live: Any) -> Any:
    """Return nnU-Net's own if `live` is our wrapper or stand-in, and not a user's around that."""
    if type(live) is Library:
        return vars(live)["_inner"]
    is_ours = isinstance(live, FunctionType) and live.__globals__ is globals()
    return vars(live)["__wrapped__"] if is_ours else live
