"""The JSON files of a preprocessed data set, which people edit by hand."""

import json
from pathlib import Path
from typing import Any

from batchgenerators.utilities.file_and_folder_operations import load_json

from sturdyloader.nnunet.scan.findings import INVALID, Overview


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
