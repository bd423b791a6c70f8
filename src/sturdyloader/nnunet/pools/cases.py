"""Telling from a task's arguments which case it is for, and which files it writes."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sturdyloader.mp_pool.call_job import call_text, function_name
from sturdyloader.nnunet.pools.outputs import Outputs

# The names that nnU-Net gives the parameter which its output files begin with.
_STEMS = "output_filename_truncated", "output_file_truncated", "output_file", "output_fname"
_MOST_FILES_SHOWN = 4


class Case(tuple[Any, ...]):
    """A task's arguments, with what is known of them."""

    name: str | None = None
    text: str = ""
    outputs: Outputs | None = None


def describe(function: Callable[..., Any], args: Iterable[Any]) -> Case:
    case = Case(args)
    try:
        named = dict(inspect.signature(function).bind(*case).arguments)
    except (TypeError, ValueError):  # the call will say so
        named = {}
    stem = next((named[name] for name in _STEMS if isinstance(named.get(name), str)), None)
    files = [path for path in _paths(case) if path != stem][:_MOST_FILES_SHOWN]
    packed = named.get("npz_file")
    if start := packed.removesuffix(".npz") if isinstance(packed, str) else stem:
        start = os.path.abspath(start)
        is_in_place = _is_same_file(named.get("segmentation_file"), start)
        with contextlib.suppress(OSError):  # without a temporary folder, no file is removed
            case.outputs = Outputs(start, start if is_in_place else None)
    if path := stem or next((each for each in case if _is_path(each)), None):
        is_whole_name = path != stem or "output_fname" in named
        case.name = without_ending(path) if is_whole_name else Path(path).name
        case.text = f"{function_name(function)} for {case_text(case.name, files or [path])}"
    else:
        case.text = call_text(function, case, {})
    return case


def case_text(name: str, files: Iterable[str]) -> str:
    return f"case {name!r} ({', '.join(files)})"


def without_ending(path: str) -> str:
    return Path(path.removesuffix(".gz")).stem


def _paths(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        yield from filter(_is_path, value if isinstance(value, list) else [value])


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(os.path.dirname(value))


def _is_same_file(first: Any, second: str) -> bool:
    try:
        return isinstance(first, str) and os.path.samefile(first, second)
    except OSError:
        return False
