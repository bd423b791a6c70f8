"""Checks for the `checks=` argument of a loader. Each raises `BadBatch` for a batch that fails."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.objects import batch_fields
from sturdyloader.objects.batch_fields import Field
from sturdyloader.text.units import counted

__all__ = ["Finite", "Labels", "SameShape"]

_LARGEST_SQUARE = 1e38  # that float32 holds


@dataclass(frozen=True)
class Finite:
    """No value in `field` is NaN or infinite, or with a `bound`, larger than that in magnitude."""

    field: Field = None
    bound: float | None = None

    def __post_init__(self) -> None:
        _require_field(self.field)
        bound: Any = self.bound
        if bound is not None and not (isinstance(bound, numbers.Real) and float(bound) > 0):
            raise ValueError(f"Finite's bound must be a number above 0, or None, not {bound!r}.")

    def __call__(self, batch: Any) -> None:
        for field, leaf in _leaves(batch, self.field):
            array = batch_fields.as_array(leaf)
            if array.dtype.kind not in ("fc" if self.bound is None else "fciu"):
                continue
            if not self._is_plainly_fine(array):
                wrong = ~np.isfinite(array)
                allowed = "finite values"
                if self.bound is not None:
                    sizes = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
                    wrong |= np.abs(sizes) > self.bound
                    allowed += f" up to {self.bound:g} in magnitude"
                _refuse_any(array[wrong], field, allowed, allowed)

    def _is_plainly_fine(self, array: npt.NDArray[Any]) -> bool:
        # The sum of squares takes one quick pass, and any wrong value makes it large or NaN.
        if array.dtype.char in "fd" and array.flags.c_contiguous:
            bound = min(self.bound or math.inf, math.sqrt(_LARGEST_SQUARE))
            with np.errstate(all="ignore"):
                if float(np.vdot(array, array)) < 0.99 * bound * bound:
                    return True
        if array.dtype.kind == "c" or array.size == 0:
            return False
        limit = self.bound or math.inf
        return -limit < float(array.min()) and float(array.max()) < limit


@dataclass(frozen=True, init=False)
class Labels:
    """Every value in `field` is one of the whole numbers in `allowed`."""

    field: Field
    allowed: tuple[int, ...]

    def __init__(self, field: Field, allowed: Iterable[Any]) -> None:
        _require_field(field)
        try:
            given = list(allowed)
            labels = sorted({int(label) for label in given})
            valid = labels and all(label == int(label) for label in given)
        except (TypeError, ValueError, OverflowError):
            valid = False
        if not valid:
            raise ValueError(
                f"Labels needs the whole numbers that are allowed, such as range(3) or [0, 255], "
                f"not {allowed!r}."
            )
        object.__setattr__(self, "field", field)
        object.__setattr__(self, "allowed", tuple(labels))

    def __call__(self, batch: Any) -> None:
        low, high = self.allowed[0], self.allowed[-1]
        has_gaps = len(self.allowed) <= high - low
        for field, leaf in _leaves(batch, self.field):
            array = batch_fields.as_array(leaf)
            if array.size == 0:
                continue
            in_range = array.dtype.kind in "biuf" and low <= float(array.min())
            if in_range and float(array.max()) <= high and not has_gaps and _is_whole(array):
                continue
            _refuse_any(array[~np.isin(array, self.allowed)], field, self.allowed, self._text())

    def _text(self) -> str:
        runs: list[list[int]] = []
        for label in self.allowed:
            if runs and runs[-1][-1] == label - 1:
                runs[-1].append(label)
            else:
                runs.append([label])
        return ", ".join(
            f"{run[0]} to {run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in runs
        )


@dataclass(frozen=True)
class SameShape:
    """`field` has the size of `like` in its last `dims` axes.

    By default these are all axes after batch and channel. Of a list, the first array counts.
    """

    like: Field
    field: Field
    dims: int | None = None

    def __post_init__(self) -> None:
        _require_field(self.like)
        _require_field(self.field)
        if self.dims is not None and not (isinstance(self.dims, int) and self.dims > 0):
            raise ValueError(f"SameShape's dims must be 1 or more, or None, not {self.dims!r}.")

    def __call__(self, batch: Any) -> None:
        wanted, found = (
            batch_fields.shape(_leaves(batch, field)) for field in (self.like, self.field)
        )
        dims = self.dims or max(len(wanted), len(found), 2) - 2  # 0 compares every axis
        wanted, found = wanted[-dims:], found[-dims:]
        if found != wanted:
            error = BadBatch(
                f"{batch_fields.name(self.field)} has the shape {found}, but "
                f"{batch_fields.name(self.like)} has {wanted}",
                field=self.field,
                value=found,
                count=1,
                allowed=wanted,
            )
            error.public_message = error.problem
            raise error


def _require_field(field: Any) -> None:
    steps = field if isinstance(field, tuple) else (field,)
    if field is not None and not all(isinstance(step, str | int) for step in steps):
        raise TypeError(
            f"a field must be a key, a position, a tuple of these for a nested one, or None, not "
            f"{field!r}. For several fields, make one check each."
        )


def _leaves(batch: Any, field: Field) -> list[tuple[Field, Any]]:
    part = batch_fields.select(batch, field)
    leaves = list(batch_fields.leaves(part, field))
    is_empty = isinstance(part, list | tuple | dict) and not part
    if not leaves and not is_empty and field is not None:
        raise LoaderError(
            f"{batch_fields.name(field)} cannot be checked: it is a {type(part).__name__} without "
            "numbers, arrays or tensors. Name another field, or write the check as a function."
        )
    return leaves


def _is_whole(array: npt.NDArray[Any]) -> bool:
    return array.dtype.kind != "f" or bool((array == np.floor(array)).all())


def _refuse_any(wrong: npt.NDArray[Any], field: Field, allowed: Any, allowed_text: str) -> None:
    if wrong.size:
        (value,) = wrong[:1].tolist()
        shown = f"{value:g}" if isinstance(value, float) else repr(value)
        problem = f"{batch_fields.name(field)} holds {counted(wrong.size, 'wrong value')}"
        error = BadBatch(
            f"{problem}{', such as' if wrong.size > 1 else ':'} {shown} (allowed: {allowed_text})",
            field=field,
            value=value,
            count=wrong.size,
            allowed=allowed,
        )
        error.public_message = f"{problem} (allowed: {allowed_text})"
        raise error
