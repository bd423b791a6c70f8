"""Whether nnU-Net 2 can train with dataset.json and splits_final.json, which people edit."""

import json
from collections.abc import Iterator
from typing import Any

from sturdyloader.bad_samples.findings import INVALID, Overview, ScanUsageError, listed
from sturdyloader.nnunet.dataset_files import DatasetFiles, JsonFile, is_in_old_order, label_numbers

_EXAMPLE = '{"background": 0, "liver": 1}'
_FIX_SPLITS = (
    'Write it as [{"train": ["a", "b"], "val": ["c"]}], or delete it to get nnU-Net\'s own split'
)


def content_of(file: JsonFile, overview: Overview) -> Any:
    """Return what nnU-Net gets from it. None means that it gets nothing, which is reported."""
    if file.nnunet_error is not None:
        message = f"nnU-Net cannot read it: {_explain(file.nnunet_error)}"
        overview.add("unreadable", file.path, message)
        return None
    if file.content is None:
        overview.add(INVALID, file.path, "it holds only null. Restore the file")
    return file.content


def _explain(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"it is not {error.encoding} text. Save it as UTF-8 without a byte order mark (BOM)"
    if not isinstance(error, json.JSONDecodeError):
        return f"{type(error).__name__}: {error}"
    if error.doc.startswith("\ufeff"):
        return "it starts with a byte order mark (BOM). Save it as UTF-8 without one"
    return (
        f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg}). Correct that "
        "place, and save it as UTF-8. JSON has double quotes, no comments and no trailing commas"
    )


def is_list_of(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(type(each) in types for each in value)


def require_labels(dataset: DatasetFiles) -> None:
    """Raise if dataset.json gives no labels, since no case can be checked without them."""
    file = dataset.description
    if file.error is not None:
        raise ScanUsageError(f"cannot read {file.path}: {_explain(file.error)}.")
    if cause := dataset.described.label_error:
        raise ScanUsageError(
            f'cannot read the "labels" of {file.path} ({cause}). They should look like {_EXAMPLE}.'
        )


def check_description(dataset: DatasetFiles, overview: Overview, *, labels: bool) -> None:
    path, described = dataset.description.path, dataset.described
    if (content := content_of(dataset.description, overview)) is None:
        return
    if described.channels is None:
        overview.add(
            INVALID, path, 'it names no channels. Add "channel_names": {"0": "CT"} or the like'
        )
    if described.file_ending is None:
        overview.add(
            INVALID, path, 'it names no file ending. Add "file_ending": ".nii.gz" or the like'
        )
    if labels:
        for problem in _label_problems(content["labels"], content.get("regions_class_order")):
            overview.add(INVALID, path, problem)


def _label_problems(labels: dict[str, Any], order: Any) -> Iterator[str]:
    if labels and is_in_old_order(labels):
        yield f"the labels map numbers to names, as in nnU-Net 1. Write them as {_EXAMPLE}"
        return
    background = labels.get("background")
    if background is None or isinstance(background, list) or int(background) != 0:
        yield 'the labels lack "background": 0. Add it, spelt just so'
        return
    classes = [value for name, value in labels.items() if name != "ignore"]
    numbers = sorted({number for value in classes for number in label_numbers(value)})
    if numbers == [0]:
        yield f"the labels name only the background. Add the others, as in {_EXAMPLE}"
    ignore, following = labels.get("ignore"), numbers[-1] + 1
    if ignore is not None and not (isinstance(ignore, int) and ignore == following):
        yield (
            f'"ignore" is {json.dumps(ignore)}, but must be the number {following}, which follows '
            "the highest label. Renumber it here and in the raw labels, and preprocess again"
        )
    if any(isinstance(value, list) and len(value) > 1 for value in classes):
        yield from _region_problems(classes, order)
    elif numbers != list(range(len(numbers))):
        yield (
            f"the labels {numbers} are not 0 to {len(numbers) - 1}, which are the outputs of the "
            "network. Renumber them here and in the raw labels, and preprocess again"
        )


def _region_problems(classes: list[Any], order: Any) -> Iterator[str]:
    regions = sum(set(label_numbers(value)) != {0} for value in classes)
    members = [value if isinstance(value, list) else [value] for value in classes]
    if not all(is_list_of(each, int, float) for each in members):
        yield "with regions, the labels must be numbers. Remove the quotes around them"
    if not (is_list_of(order, int, float) and len(order) == regions):
        yield (
            f'the labels define {regions} regions, so "regions_class_order" must be a list of '
            f"{regions} numbers, not {json.dumps(order)}. Give the label to write for each region"
        )


def names_in_splits(file: JsonFile, overview: Overview) -> set[str]:
    if (folds := content_of(file, overview)) is None:
        return set()
    if not is_list_of(folds, dict):
        overview.add(INVALID, file.path, f"it is not a list of folds. {_FIX_SPLITS}")
        return set()
    names: set[str] = set()
    for number, fold in enumerate(folds):
        for part in ("train", "val"):
            if is_list_of(fold.get(part), str) and fold[part]:
                names.update(fold[part])
            else:
                message = f'fold {number} has no "{part}" with one or more names in quotes'
                overview.add(INVALID, file.path, f"{message}. {_FIX_SPLITS}")
        if all(is_list_of(fold.get(part), str) for part in ("train", "val")):
            _check_overlap(set(fold["train"]), set(fold["val"]), f"fold {number}", file, overview)
    return names


def _check_overlap(
    training: set[str], validation: set[str], fold: str, file: JsonFile, overview: Overview
) -> None:
    if training and training == validation:
        overview.note(f"In {file.path.name}, {fold} validates on its training cases.")
    elif both := training & validation:
        message = f'{fold} has {listed(both)} in both "train" and "val", which inflates its Dice'
        overview.add("leak", file.path, f"{message}. Remove them from one", both)
