"""The files behind a sample, for datasets that list them, and for wrappers around those.

The engine's thread names samples too, so this runs none of the dataset's code except `length`.
"""

import bisect
import contextlib
import itertools
import pathlib
import re
import sys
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
_MOST, _DEPTH = 4, 3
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
        elif _lists(part) or _inner(part):
            with contextlib.suppress(Exception):  # a map-style dataset need not have a length
                lengths[id(part)] = len(part)
    return lambda part: lengths.get(id(part))


def _names(dataset: Any, index: int, length: Length) -> list[str]:
    if type(dataset) is Subset and type(dataset.indices) in _INDICES:
        return _names(dataset.dataset, int(dataset.indices[index]), length)
    if type(dataset) is ConcatDataset:
        part = bisect.bisect_right(ends := dataset.cumulative_sizes, index)
        return _names(dataset.datasets[part], index - (ends[part - 1] if part else 0), length)
    return _in_lists(dataset, index, length(dataset), _DEPTH)


def _in_lists(owner: Any, index: int, size: int | None, depth: int) -> list[str]:
    """In a list of another length, the index means something else."""
    if type(owner) in (Subset, ConcatDataset):
        is_subset = type(owner) is Subset
        if size != (len(owner.indices) if is_subset else owner.cumulative_sizes[-1]):
            return []
        return _names(owner, index, _size_by_lists)
    records = [_record(each, index) for each in _lists(owner) if len(each) == size]
    if names := [name for record in records for name in _in_record(record)]:
        return list(dict.fromkeys(names))
    # A wrapper with numbers of its own may reorder the samples.
    if not depth or any(isinstance(each, int | np.integer | torch.Tensor) for each in records):
        return []
    found = [names for each in _inner(owner) if (names := _in_lists(each, index, size, depth - 1))]
    return found[0] if len(found) == 1 else []


def _size_by_lists(owner: Any) -> int | None:
    sizes = {len(each) for each in _lists(owner) if len(each) and _in_record(_record(each, 0))}
    return sizes.pop() if len(sizes) == 1 else None


def _lists(owner: Any) -> list[Any]:
    pandas = sys.modules.get("pandas")
    kinds = (*_INDICES, getattr(pandas, "Series", None), getattr(pandas, "DataFrame", None))
    values = (members.attributes(owner) or {}).copy().values()
    return [each for each in values if type(each) in kinds and getattr(each, "ndim", None) != 0]


def _record(records: Any, index: int) -> Any:
    if type(records).__module__.startswith("pandas"):
        record = records.iloc[index]
        return record.tolist() if records.ndim == 2 else record
    is_text = type(records) is np.ndarray and records.dtype.kind in "UO"
    return records[index : index + 1].tolist()[0] if is_text else records[index]


def _inner(owner: Any) -> list[Any]:
    """Return the datasets and readers that it holds."""
    values = itertools.islice((members.attributes(owner) or {}).copy().values(), 64)
    return [
        each for each in values if hasattr(type(each), "__getitem__") and members.attributes(each)
    ]


def _in_record(record: Any, depth: int = 2) -> list[str]:
    kind = type(record)
    if issubclass(kind, str | pathlib.PurePath):
        name = (str if issubclass(kind, str) else pathlib.PurePath).__str__(record)
        return [name] if _FILE_NAME.fullmatch(name) else []
    if not depth or not members.is_container(record):
        return []
    parts = [read(record, key) for _, read, key in itertools.islice(members.items(record), 32)]
    return [name for part in parts for name in _in_record(part, depth - 1)]
