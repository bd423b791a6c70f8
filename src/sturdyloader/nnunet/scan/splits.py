"""The cases that splits_final.json names."""

from pathlib import Path

from sturdyloader.nnunet.scan import json_files
from sturdyloader.nnunet.scan.findings import INVALID, Overview

FILE = "splits_final.json"

_FIX = 'Write it as [{"train": ["a", "b"], "val": ["c"]}], or delete it to get nnU-Net\'s own split'


def names_in(path: Path, overview: Overview) -> set[str]:
    if (folds := json_files.load(path, overview)) is None:
        return set()
    if not json_files.is_list_of(folds, dict):
        overview.add(INVALID, path, f"it is not a list of folds. {_FIX}")
        return set()
    names: set[str] = set()
    for number, fold in enumerate(folds):
        for part in ("train", "val"):
            if json_files.is_list_of(fold.get(part), str) and fold[part]:
                names.update(fold[part])
            else:
                message = f'fold {number} has no "{part}" with one or more names in quotes'
                overview.add(INVALID, path, f"{message}. {_FIX}")
    return names
