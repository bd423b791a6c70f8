"""Finding the samples that made a batch fail, by trying each alone.

Trials draw random numbers, so their order and number are part of a run's bytes. Samples that kill
a worker are found by the supervisor's probes instead, as that search spans deaths.
"""

from bdb import BdbQuit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.checking import Check
from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.objects.walking import ARRAYS
from sturdyloader.protocol.samples import SampleRef

_T = TypeVar("_T")


def is_searchable(error: Exception, carries_on: bool) -> bool:
    """A failed check's sample is always named. Any other matters only if it can be left out."""
    return isinstance(error, BadBatch) or (
        carries_on and not isinstance(error, LoaderError | BdbQuit)
    )


def failure_of(trial: Callable[..., object], *arguments: Any) -> Exception | None:
    try:
        trial(*arguments)
    except Exception as error:
        return error
    return None


def failing_alone(
    candidates: Iterable[_T], trial: Callable[[_T], object], kind: type[Exception]
) -> Iterator[tuple[_T, Exception]]:
    """Yield each candidate whose trial raises a `kind`, before the next one is tried."""
    for candidate in candidates:
        if isinstance(fault := failure_of(trial, candidate), kind):
            yield candidate, fault


def behind(
    error: Exception, candidates: Sequence[_T], trial: Callable[[_T], object], *, carries_on: bool
) -> Iterator[tuple[_T, Exception]]:
    """Yield the candidates that fail alone as their batch has failed, each with its own error."""
    if not is_searchable(error, carries_on):
        return iter(())
    if len(candidates) == 1:
        return iter([(candidates[0], error)])
    return failing_alone(candidates, trial, type(error))


def check_rows(
    batch: Any,
    checks: Sequence[Check],
    name: Callable[[int | None], SampleRef],
    *,
    needs_keys: bool = False,
) -> None:
    """Check a batch that was never separate samples. `name` gets its first bad row, if any."""
    try:
        checking.inspect(batch, checks)
    except BadBatch as whole:
        parts = batch.values() if isinstance(batch, Mapping) and not needs_keys else ()
        lengths = (len(part) for part in parts if isinstance(part, ARRAYS) and part.ndim)
        count = len(keys_of(batch)) or next(lengths, 0)
        search = failing_alone(
            range(count), lambda row: checking.inspect(_row(batch, row, count), checks), Exception
        )
        row, error = next(search, (None, whole))
        if isinstance(error, BadBatch):  # or else the check itself is mistaken
            checking.attach_sample(error, name(row))
        raise error from error.__cause__


def keys_of(batch: Any) -> list[Any]:
    """Return the names of a batch's samples, which batchgenerators sources put in `keys`."""
    keys: Any = batch.get("keys") if isinstance(batch, Mapping) else None
    is_sequence = isinstance(keys, list | tuple) or (isinstance(keys, ARRAYS) and keys.ndim > 0)
    return list(keys) if is_sequence else []


def _row(part: Any, row: int, count: int) -> Any:
    def has_rows(each: Any) -> bool:
        return isinstance(each, ARRAYS) and each.ndim > 0 and len(each) == count

    if isinstance(part, Mapping):
        return {key: _row(inner, row, count) for key, inner in part.items()}
    if isinstance(part, list | tuple):
        if all(map(has_rows, part)):  # one array per scale
            return [each[row : row + 1] for each in part]
        return part[row : row + 1] if len(part) == count else part
    return part[row : row + 1] if has_rows(part) else part
