"""The files behind a sample, for datasets that list them as MONAI's and torchvision's do.

The engine's thread names samples too, so this runs none of the dataset's code except `length`.
"""

import bisect
import contextlib
import itertools
import pathlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from sturdyloader.objects import members
from sturdyloader.shared_list import SharedList
from sturdyloader.text.causes import printable

Length = Callable[[Any], int | None]

_FILE_NAME = re.compile(r"[^\n]{1,1000}\.[A-Za-z][A-Za-z0-9]{0,7}")
_MOST = 4
_LISTS = (list, tuple, SharedList)
_INDICES = (*_LISTS, range, np.ndarray, torch.Tensor)


def files_of(dataset: Any, index: Any, length: Length = len) -> str | None:
    """It loads nothing and touches no storage, as either may be what is broken."""
    try:
        names = _names(dataset, index, length) if type(index) is int else []
    except Exception:  # it has no such list
        return None
    return printable(", ".join(names[:_MOST])) or None


def lengths_now(dataset: Any) -> Length:
    """Call `__len__` in this thread, wherever `files_of` will need it. Return the answers."""
    lengths: dict[int, int] = {}
    waiting = [dataset]
    while waiting:
        part = waiting.pop()
        if type(part) is Subset:
            waiting.append(part.dataset)
        elif type(part) is ConcatDataset:
            lengths |= dict(
                zip(map(id, part.datasets), np.diff([0, *part.cumulative_sizes]), strict=False)
            )
            waiting += [each for each in part.datasets if type(each) in (Subset, ConcatDataset)]
        elif _lists(part):
            with contextlib.suppress(Exception):  # a map-style dataset need not have a length
                lengths[id(part)] = len(part)
    return lambda part: lengths.get(id(part))


def _names(dataset: Any, index: int, length: Length) -> list[str]:
    if type(dataset) is Subset and type(dataset.indices) in _INDICES:
        return _names(dataset.dataset, int(dataset.indices[index]), length)
    if type(dataset) is ConcatDataset:
        part = bisect.bisect_right(ends := dataset.cumulative_sizes, index)
        return _names(dataset.datasets[part], index - (ends[part - 1] if part else 0), length)
    # In a list of another length, the index means something else.
    named = [(len(each), _in_record(each[index])) for each in _lists(dataset) if index < len(each)]
    names = [name for size, names in named if names and size == length(dataset) for name in names]
    return list(dict.fromkeys(names))


def _lists(dataset: Any) -> list[Any]:
    values = (members.attributes(dataset) or {}).copy().values()
    return [each for each in values if type(each) in _LISTS]


def _in_record(record: Any, depth: int = 2) -> list[str]:
    kind = type(record)
    if issubclass(kind, str | pathlib.PurePath):
        name = (str if issubclass(kind, str) else pathlib.PurePath).__str__(record)
        return [name] if _FILE_NAME.fullmatch(name) else []
    if not depth or not members.is_container(record):
        return []
    parts = [read(record, key) for _, read, key in itertools.islice(members.items(record), 32)]
    return [name for part in parts for name in _in_record(part, depth - 1)]
