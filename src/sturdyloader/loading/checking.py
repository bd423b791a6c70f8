"""Running a loader's checks on a batch, and naming the sample that fails them."""

import copy
import numbers
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from sturdyloader.contract.samples import SampleRef
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.pool.failures import CARRY_ON
from sturdyloader.worker.error_handler import first_line

Check = Callable[[Any], Any]

_ARRAYS = (torch.Tensor, np.ndarray)


def resolve(checks: Iterable[Check] | None) -> tuple[Check, ...]:
    """Return the checks that a loader's `checks=` argument stands for."""
    given = tuple(checks) if isinstance(checks, Iterable) else () if checks is None else (None,)
    if all(callable(check) and not isinstance(check, type) for check in given):
        return given
    raise TypeError(
        f'checks must be a list of checks, such as [checks.Finite("data"), my_function], '
        f"not {checks!r}."
    )


def inspect(batch: Any, checks: Sequence[Check]) -> None:
    """Raise `BadBatch` for the first check that fails."""
    for check in checks:
        try:
            verdict = check(batch)
        except (LoaderError, MemoryError):
            raise
        except Exception as error:
            raise BadBatch(f"{_name(check)} raised {first_line(error)}") from error
        if verdict is not None and (complaint := _complaint(check, verdict)):
            raise BadBatch(complaint)


def attach_sample(error: BadBatch, ref: SampleRef, advice: str = "") -> BadBatch:
    """Put the sample's name into `error`."""
    error.sample = ref.sample
    advice = "" if ref.sample is None else f"\n{advice}{CARRY_ON}"
    error.args = (f"{ref.text} failed a check: {error.problem.rstrip('.')}.{advice}",)
    return error


def snapshot(sample: Any, *, with_arrays: bool = True) -> Any:
    """Copy a sample's containers and the visible part of its arrays. Other objects are shared."""
    if isinstance(sample, _ARRAYS):
        if not with_arrays:
            return sample
        return sample.clone() if isinstance(sample, torch.Tensor) else sample.copy("K")
    if isinstance(sample, tuple):
        parts = [snapshot(part, with_arrays=with_arrays) for part in sample]
        if hasattr(sample, "_make"):
            return sample._make(parts)
        return tuple(parts) if type(sample) is tuple else sample
    if not isinstance(sample, dict | list | UserDict):
        return sample
    clone = copy.copy(sample)
    for key, part in enumerate(sample) if isinstance(sample, list) else sample.items():
        clone[key] = snapshot(part, with_arrays=with_arrays)
    return clone


def first_bad_row(batch: Any, checks: Sequence[Check]) -> tuple[int, BadBatch] | None:
    """For a batch that was never separate samples: check each slice along its first axis."""
    if not isinstance(batch, Mapping):
        return None
    arrays: Iterator[Sized] = (
        part for part in batch.values() if isinstance(part, _ARRAYS) and part.ndim
    )
    count = len(keys_of(batch)) or len(next(arrays, ()))
    for row in range(count):
        try:
            inspect(_row(batch, row, count), checks)
        except BadBatch as error:
            return row, error
    return None


def keys_of(batch: Any) -> list[Any]:
    """Return the names of a batch's samples, which batchgenerators sources put in `keys`."""
    keys: Any = batch.get("keys") if isinstance(batch, Mapping) else None
    is_sequence = isinstance(keys, list | tuple) or (isinstance(keys, _ARRAYS) and keys.ndim > 0)
    return list(keys) if is_sequence else []


def _row(part: Any, row: int, count: int) -> Any:
    def has_rows(each: Any) -> bool:
        return isinstance(each, _ARRAYS) and each.ndim > 0 and len(each) == count

    if isinstance(part, Mapping):
        return {key: _row(inner, row, count) for key, inner in part.items()}
    if isinstance(part, list | tuple):
        if all(map(has_rows, part)):  # one array per scale
            return [each[row : row + 1] for each in part]
        return part[row : row + 1] if len(part) == count else part
    return part[row : row + 1] if has_rows(part) else part


def _complaint(check: Check, verdict: Any) -> str:
    if isinstance(verdict, str):
        return verdict
    if isinstance(verdict, _ARRAYS) and str(verdict.dtype).endswith("bool"):
        verdict = bool(verdict.all())
    if not isinstance(verdict, numbers.Integral | np.bool_):
        raise LoaderError(
            f"{_name(check)} returned a {type(verdict).__name__}. A check returns None or True for "
            "a good batch, and for a bad one returns False or a message, or raises."
        )
    return "" if verdict else f"{_name(check)} returned False"


def _name(check: Check) -> str:
    return f"the check {getattr(check, '__name__', type(check).__name__)}"
