# ruff: noqa: RUF009
"""Every setting, defined once for `Policy`, the environment and the flags of `run`."""

import dataclasses
import datetime
import difflib
import math
import numbers
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sturdyloader.text import log, units

_PREFIX = "STURDYLOADER_"
SWITCH_WORDS = "false", "true", "0", "1", "no", "yes", "off", "on"
DISABLE = _PREFIX + "DISABLE"
_LEAST_LIMIT = 8 << 20
_MOST_THREADS = 1024
_LARGEST_SEED = 2**32 - 1  # that NumPy takes
_NEAR_MISS = 0.7  # difflib's ratio


@dataclasses.dataclass(frozen=True)
class Setting:
    """How one field is read and explained."""

    name: str
    default: Any
    convert: Callable[[Any], Any]
    expected: str
    optional: bool
    help: str

    @property
    def variable(self) -> str:
        return _PREFIX + self.name.upper()

    def parse(self, value: Any, source: str) -> Any:
        """Return `value`, or its text form, as the field's type. Errors name `source`."""
        plain = value.strip().lower() if isinstance(value, str) else value
        if self.optional and (plain is None or plain == "none"):
            return None
        try:
            return self.convert(value if self.convert is _folder and plain != "off" else plain)
        except (TypeError, ValueError, OverflowError):
            expected = self.expected + (", or None" if self.optional else "")
            raise ValueError(f"{source} must be {expected}, not {value!r}.") from None

    def from_environment(self) -> Any:
        text = os.environ.get(self.variable, "")
        if not text.strip():
            return self.default
        return self.parse(text, f"The environment variable {self.variable}")


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    number = float(value)
    if math.isnan(number) or number < 0:
        raise ValueError
    return number


def _count(value: Any) -> int:
    number = _number(value)
    if number != int(number):
        raise ValueError
    return int(number)


def _seconds(value: Any) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    seconds = _number(units.seconds_in(value) if isinstance(value, str) else value)
    if seconds == 0:
        raise ValueError
    return seconds


def _size(value: Any) -> int:
    size = _count(units.bytes_in(value) if isinstance(value, str) else value)
    if size == 0:
        raise ValueError
    return size


def _threads(value: Any) -> int:
    if not 1 <= (count := _count(value)) <= _MOST_THREADS:
        raise ValueError
    return count


def _seed(value: Any) -> int:
    if (seed := _count(value)) > _LARGEST_SEED:
        raise ValueError
    return seed


def _auto_or_size(value: Any) -> int | str:
    if value == "auto":
        return "auto"
    if (size := _size(value)) < _LEAST_LIMIT:  # Slurm would take a bare number for megabytes
        raise ValueError
    return size


def _switch(value: Any) -> bool:
    return SWITCH_WORDS.index(str(value).lower()) % 2 == 1


def _auto_or_switch(value: Any) -> str:
    return "auto" if value == "auto" else "on" if _switch(value) else "off"


def _folder(value: Any) -> str:
    if value is False or value == "off":
        return "off"
    if not (path := os.fsdecode(value)).strip() or "\0" in path:
        raise ValueError
    return os.path.abspath(os.path.expanduser(path))  # as the program may change its folder


def _choice(*options: str) -> tuple[Callable[[Any], str], str]:
    return lambda value: options[options.index(value)], "one of " + ", ".join(map(repr, options))


_COUNT = _count, "a whole number, 0 or more"
_SECONDS = _seconds, "a number of seconds above 0 or a time such as '2m' or '1h30m'"
_SIZE = _size, "a number of bytes above 0 or a size such as '512M' or '4G'"
_SWITCH = _switch, "true or false"

SETTINGS: dict[str, Setting] = {}


class _Field:
    """Turns into a `Setting` and a dataclass field, once it is told its name."""

    def __init__(self, *facts: Any) -> None:
        self._facts = facts

    def __set_name__(self, owner: type, name: str) -> None:
        SETTINGS[name] = setting = Setting(name, *self._facts)
        setattr(owner, name, dataclasses.field(default_factory=setting.from_environment))


def _setting(default: Any, kind: tuple[Any, str], help: str, *, optional: bool = False) -> Any:
    return _Field(default, *kind, optional or default is None, help)


_Read = TypeVar("_Read")
_Given = TypeVar("_Given")


class _Typed(Generic[_Read, _Given]):
    """For type checkers: a field that reads as one type, and may be given as another too."""

    if TYPE_CHECKING:

        def __get__(self, policy: object, owner: object = None) -> _Read: ...

        def __set__(self, policy: object, value: _Read | _Given) -> None: ...


_Time = _Typed[float, str | datetime.timedelta]
_OptionalTime = _Typed[float | None, str | datetime.timedelta]
_OptionalSize = _Typed[int | None, str | float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """How a loader starts, watches and replaces its workers.

    A field that is not given comes from `STURDYLOADER_<FIELD>`, else from its default.
    """

    max_restarts: int = _setting(10, _COUNT, "Restarts allowed per worker within restart_window.")
    restart_window: _Time = _setting(600.0, _SECONDS, "Seconds over which restarts are counted.")
    retries: int = _setting(
        0, _COUNT, "Times that a worker tries a sample again after an exception."
    )
    retry_delay: _Time = _setting(
        1.0, _SECONDS, "Seconds before the first retry. Each later one doubles."
    )
    on_error: str = _setting(
        "raise",
        _choice("raise", "skip", "replace"),
        "For a sample that raises, fails a check or kills workers: raise, skip or replace.",
    )
    max_skipped: int | str | None = _setting(
        "auto",
        (lambda value: value if value == "auto" else _count(value), f"'auto' or {_COUNT[1]}"),
        "Samples that one loader may have left out at a time. With auto, 100 or half of the "
        "dataset, whichever is less.",
        optional=True,
    )
    nnunet_checks: bool = _setting(
        True, _SWITCH, "Check the values, labels and shapes of nnU-Net's cases."
    )
    fast_augmentation: _Typed[str, bool] = _setting(
        "auto",
        (_auto_or_switch, "one of 'auto', 'on', 'off'"),
        "Compute nnU-Net's augmentation with faster kernels: on, off, or auto, which is on for "
        "unseeded augmenters with workers.",
    )
    seed: int | None = _setting(
        None,
        (_seed, f"a whole number from 0 to {_LARGEST_SEED}"),
        "Seed the program's global generators, and make nnU-Net's batches depend on nothing else.",
    )
    fetch_threads: int = _setting(
        1,
        (_threads, f"a whole number from 1 to {_MOST_THREADS}"),
        "Samples of one batch that a worker fetches at once, to hide slow storage. The dataset "
        "must be thread-safe.",
    )
    num_workers: int | None = _setting(
        None, _COUNT, "Workers for each loader, in place of the program's own number."
    )
    profile: _Typed[str, bool] = _setting(
        "auto",
        (_auto_or_switch, "one of 'auto', 'on', 'off'"),
        "Measure the workers' time by transform: on, off, or auto, for while the trainer waits.",
    )
    hang_timeout: _OptionalTime = _setting(
        None,
        _SECONDS,
        "Seconds that one sample may take before its worker is replaced, busy or not.",
    )
    stall_warning: _OptionalTime = _setting(
        60.0,
        _SECONDS,
        "Seconds on one sample after which the worker's stack is logged.",
        optional=True,
    )
    stall_timeout: _OptionalTime = _setting(
        300.0,
        _SECONDS,
        "Seconds without CPU use or I/O after which a worker with work is examined. It is "
        "replaced only if it proves to be stuck, and not waiting.",
        optional=True,
    )
    replay_timeout: _Time = _setting(
        300.0, _SECONDS, "Seconds that one recovery may spend on loading earlier batches again."
    )
    on_replay_failure: str = _setting(
        "auto",
        _choice("auto", "raise", "reseed"),
        "When a source cannot be restored exactly: auto stops unless the difference is known to be "
        "harmless, raise always stops, and reseed goes on regardless.",
    )
    ring_memory: _OptionalSize = _setting(
        None, _SIZE, "Most shared memory for one set of workers, such as 4G."
    )
    max_worker_memory: _OptionalSize = _setting(
        None, _SIZE, "Private memory, such as 4G, above which a worker is replaced."
    )
    memory_limit: _Typed[int | str | None, float] = _setting(
        "auto",
        (_auto_or_size, "'auto' or a size of at least 8M, with its unit, such as '64G'"),
        "Memory that the whole job may use on this node, such as 64G. With auto, that of the "
        "container, the Slurm job or the machine.",
        optional=True,
    )
    stats_interval: _OptionalTime = _setting(
        None, _SECONDS, "Seconds between log lines on how each loader keeps up."
    )
    log_dir: _Typed[str | None, os.PathLike[str] | bool] = _setting(
        None,
        (_folder, "a folder, or 'off'"),
        "Folder for the run log, which `sturdyloader report` reads. Under nnU-Net it is that of "
        "each step's results, unless this is off.",
    )
    reuse_memory: bool = _setting(
        True, _SWITCH, "Have workers reuse freed memory, which is faster."
    )
    start_method: str = _setting(
        "auto",
        _choice("auto", "fork", "spawn", "forkserver", "clean"),
        "How workers start: auto, fork, spawn, forkserver or clean.",
    )
    fresh_workers: bool = _setting(
        False,
        _SWITCH,
        "Give each worker a new interpreter rather than forking it from the launcher.",
    )

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            object.__setattr__(self, name, setting.parse(getattr(self, name), f"Policy.{name}"))
        if self.fresh_workers and self.start_method == "fork":
            raise ValueError(
                "Policy.fresh_workers cannot be combined with start_method='fork', because a "
                "forked worker is not fresh. Use 'auto', 'spawn' or 'clean'."
            )
        _check_variable_names()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update({name: setting.default for name, setting in SETTINGS.items()} | state)


UNDER_RUN = "_STURDYLOADER_UNDER_RUN"
"""The variable by which `run` tells its processes that the user has only flags."""


def spelt(name: str, value: Any) -> str:
    """Return a setting as this user would give it."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if os.environ.get(UNDER_RUN):
        return f"`run --{name.replace('_', '-')} {str(value).lower()}`"
    return f'Policy({name}="{value}")' if isinstance(value, str) else f"Policy({name}={value})"


def resolve(policy: Policy | None) -> Policy:
    """Return the policy that a loader's `policy=` argument stands for."""
    if policy is None:
        return Policy()
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be a sturdyloader.Policy, such as Policy(hang_timeout=120), "
            f"not {policy!r}."
        )
    return policy


def _check_variable_names() -> None:
    """A mistyped setting is an error. Other names may be a site's, or a Kubernetes service's."""
    known = [DISABLE.removeprefix(_PREFIX), *map(str.upper, SETTINGS)]
    for name in [name for name in os.environ if name.upper().startswith(_PREFIX)]:
        if name.removeprefix(_PREFIX) in known or not os.environ.get(name, "").strip():
            continue
        problem = f"environment variable {name} is not a setting"
        given = name.upper().removeprefix(_PREFIX)
        if closest := difflib.get_close_matches(given, known, n=1, cutoff=_NEAR_MISS):
            raise ValueError(f"The {problem}. Rename it to {_PREFIX}{closest[0]}, or unset it.")
        log.warn_once(f"the {problem} and has no effect. `sturdyloader run --help` lists them.")
