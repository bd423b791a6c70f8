"""Running a loader's checks on a batch, and naming in the error the sample that fails them."""

import numbers
from bdb import BdbQuit
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.objects.walking import ARRAYS
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.text.private_text import public
from sturdyloader.transport.exceptions import summary

Check = Callable[[Any], Any]


CARRY_ON = 'To train without it, use Policy(on_error="replace") or `run --on-error replace`.'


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
            outcome = check(batch)
        except (LoaderError, MemoryError, BdbQuit):
            raise
        except Exception as error:
            raise BadBatch(f"{_name(check)} raised {summary(error)}") from error
        if outcome is not None and (complaint := _complaint(check, outcome)):
            raise BadBatch(complaint)


def attach_sample(error: BadBatch, ref: SampleRef, advice: str = "") -> BadBatch:
    """Put the sample's name into `error`."""
    error.sample = ref.sample
    advice = "" if ref.sample is None else f"\n{advice}{CARRY_ON}"
    error.args = (f"{ref.text} failed a check: {error.problem.rstrip('.')}.{advice}",)
    error.public_message = f"{public(ref.text)} failed a check" + (
        error.public_message and f": {error.public_message}"
    )
    return error


def _complaint(check: Check, outcome: Any) -> str:
    if isinstance(outcome, str):
        return outcome
    if isinstance(outcome, ARRAYS) and str(outcome.dtype).endswith("bool"):
        outcome = bool(outcome.all())
    if not isinstance(outcome, numbers.Integral | np.bool_):
        raise LoaderError(
            f"{_name(check)} returned a {type(outcome).__name__}. A check returns None or True for "
            "a good batch, and for a bad one returns False or a message, or raises."
        )
    return "" if outcome else f"{_name(check)} returned False"


def _name(check: Check) -> str:
    return f"the check {getattr(check, '__name__', type(check).__name__)}"
