"""Whether nnU-Net 2 can train with dataset.json and splits_final.json, which people edit."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgenerators.utilities.file_and_folder_operations import load_json

from sturdyloader.bad_samples.findings import INVALID, Overview, ScanUsageError

_EXAMPLE = '{"background": 0, "liver": 1}'


FILE = "splits_final.json"

_FIX = 'Write it as [{"train": ["a", "b"], "val": ["c"]}], or delete it to get nnU-Net\'s own split'


def load(path: Path, overview: Overview) -> Any:
    """Read it with the function that nnU-Net uses. None means that this has failed."""
    try:
        content = load_json(str(path))
    except (OSError, ValueError, RecursionError) as error:
        overview.add("unreadable", path, f"nnU-Net cannot read it: {explain(error)}")
        return None
    if content is None:
        overview.add(INVALID, path, "it holds only null. Restore the file")
    return content


def explain(error: Exception) -> str:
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


@dataclass(frozen=True)
class Description:
    labels: tuple[int, ...] = ()
    ignore: int | None = None
    channels: int | None = None
    file_ending: str | None = None
    cases: int | None = None


def read(path: Path) -> Description:
    """Return what it declares, even where nnU-Net would refuse it, so that cases can be checked."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ScanUsageError(f"cannot read {path}: {explain(error)}.") from None
    try:
        labels = content["labels"]
        # v1 maps numbers to names. v2 maps names to a number, or for a region to several.
        values = labels.keys() if _is_in_old_order(labels) else labels.values()
        numbers = {0, *(number for value in values for number in _numbers(value))}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ScanUsageError(
            f'cannot read the "labels" of {path} ({type(error).__name__}: {error}). They should '
            f"look like {_EXAMPLE}."
        ) from None
    channels = content.get("modality", content.get("channel_names"))
    ignore, ending, cases = (
        labels.get("ignore"),
        content.get("file_ending"),
        content.get("numTraining"),
    )
    return Description(
        labels=tuple(sorted(numbers)),
        ignore=ignore if isinstance(ignore, int) else None,
        channels=len(channels) or None if isinstance(channels, dict | list) else None,
        file_ending=ending or None if isinstance(ending, str) else None,
        cases=int(cases) if str(cases).isdecimal() else None,
    )


def check(path: Path, described: Description, overview: Overview, *, labels: bool) -> None:
    if (content := load(path, overview)) is None:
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
    if labels and _is_in_old_order(labels):
        yield f"the labels map numbers to names, as in nnU-Net 1. Write them as {_EXAMPLE}"
        return
    background = labels.get("background")
    if background is None or isinstance(background, list) or int(background) != 0:
        yield 'the labels lack "background": 0. Add it, spelt just so'
        return
    classes = [value for name, value in labels.items() if name != "ignore"]
    numbers = sorted({number for value in classes for number in _numbers(value)})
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
    regions = sum(set(_numbers(value)) != {0} for value in classes)
    members = [value if isinstance(value, list) else [value] for value in classes]
    if not all(is_list_of(each, int, float) for each in members):
        yield "with regions, the labels must be numbers. Remove the quotes around them"
    if not (is_list_of(order, int, float) and len(order) == regions):
        yield (
            f'the labels define {regions} regions, so "regions_class_order" must be a list of '
            f"{regions} numbers, not {json.dumps(order)}. Give the label to write for each region"
        )


def _is_in_old_order(labels: dict[str, Any]) -> bool:
    return all(key.isdecimal() for key in labels)


def _numbers(value: Any) -> list[int]:
    return [int(each) for each in (value if isinstance(value, list) else [value])]


def names_in(path: Path, overview: Overview) -> set[str]:
    if (folds := load(path, overview)) is None:
        return set()
    if not is_list_of(folds, dict):
        overview.add(INVALID, path, f"it is not a list of folds. {_FIX}")
        return set()
    names: set[str] = set()
    for number, fold in enumerate(folds):
        for part in ("train", "val"):
            if is_list_of(fold.get(part), str) and fold[part]:
                names.update(fold[part])
            else:
                message = f'fold {number} has no "{part}" with one or more names in quotes'
                overview.add(INVALID, path, f"{message}. {_FIX}")
    return names
