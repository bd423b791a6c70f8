"""Every setting, defined once for `Policy`, the environment and the flags of `run`."""

import dataclasses
import difflib
import logging
import math
import numbers
import os
import re
from collections.abc import Callable
from typing import Any

_PREFIX = "STURDYLOADER_"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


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
            return self.convert(plain)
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
    seconds = _number(value)
    if seconds == 0:
        raise ValueError
    return seconds


def _size(value: Any) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) *([kmgt]?)(i?b)?", value)):
        value = int(float(match[1]) * _UNITS[match[2]])
    size = _count(value)
    if size == 0:
        raise ValueError
    return size


def _switch(value: Any) -> bool:
    words = ("false", "true", "0", "1", "no", "yes", "off", "on")
    return words.index(str(value).lower()) % 2 == 1


def _choice(*options: str) -> tuple[Callable[[Any], str], str]:
    return lambda value: options[options.index(value)], "one of " + ", ".join(map(repr, options))


_COUNT = _count, "a whole number, 0 or more"
_SECONDS = _seconds, "a number of seconds above 0"
_SIZE = _size, "a number of bytes above 0 or a size such as '512M' or '4G'"
_SWITCH = _switch, "true or false"

SETTINGS: dict[str, Setting] = {}


def _setting(
    name: str,
    default: Any,
    kind: tuple[Callable[[Any], Any], str],
    help: str,
    *,
    optional: bool = False,
) -> Callable[[], Any]:
    SETTINGS[name] = Setting(name, default, *kind, optional or default is None, help)
    return SETTINGS[name].from_environment


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """How a loader starts, watches and replaces its workers.

    A field that is not given comes from `STURDYLOADER_<FIELD>`, else from its default.
    """

    max_restarts: int = dataclasses.field(
        default_factory=_setting(
            "max_restarts", 10, _COUNT, "Restarts allowed per worker within restart_window."
        )
    )
    restart_window: float = dataclasses.field(
        default_factory=_setting(
            "restart_window", 600.0, _SECONDS, "Seconds over which restarts are counted."
        )
    )
    retries: int = dataclasses.field(
        default_factory=_setting(
            "retries", 0, _COUNT, "Times that a worker tries a sample again after an exception."
        )
    )
    retry_delay: float = dataclasses.field(
        default_factory=_setting(
            "retry_delay", 1.0, _SECONDS, "Seconds before the first retry. Each later one doubles."
        )
    )
    on_error: str = dataclasses.field(
        default_factory=_setting(
            "on_error",
            "raise",
            _choice("raise", "skip", "replace"),
            "For a sample that raises, fails a check or kills workers: raise, skip or replace.",
        )
    )
    max_skipped: int | None = dataclasses.field(
        default_factory=_setting(
            "max_skipped",
            100,
            _COUNT,
            "Distinct samples that one loader may skip or replace before it raises.",
            optional=True,
        )
    )
    nnunet_checks: bool = dataclasses.field(
        default_factory=_setting(
            "nnunet_checks",
            True,
            _SWITCH,
            "Check the values, labels and shapes of nnU-Net's cases.",
        )
    )
    hang_timeout: float | None = dataclasses.field(
        default_factory=_setting(
            "hang_timeout",
            None,
            _SECONDS,
            "Seconds that one sample may take before its worker is replaced, busy or not.",
        )
    )
    stall_warning: float | None = dataclasses.field(
        default_factory=_setting(
            "stall_warning",
            60.0,
            _SECONDS,
            "Seconds on one sample after which the worker's stack is logged.",
            optional=True,
        )
    )
    stall_timeout: float | None = dataclasses.field(
        default_factory=_setting(
            "stall_timeout",
            300.0,
            _SECONDS,
            "Seconds without CPU use or I/O after which a worker with work is replaced.",
            optional=True,
        )
    )
    replay_timeout: float = dataclasses.field(
        default_factory=_setting(
            "replay_timeout",
            300.0,
            _SECONDS,
            "Seconds that a replacement may spend replaying an iterable source.",
        )
    )
    on_replay_failure: str = dataclasses.field(
        default_factory=_setting(
            "on_replay_failure",
            "raise",
            _choice("raise", "reseed"),
            "When a source does not replay: raise, or reseed and begin its pass again.",
        )
    )
    ring_memory: int | None = dataclasses.field(
        default_factory=_setting(
            "ring_memory", None, _SIZE, "Most shared memory for one set of workers, such as 4G."
        )
    )
    max_worker_memory: int | None = dataclasses.field(
        default_factory=_setting(
            "max_worker_memory",
            None,
            _SIZE,
            "Private memory, such as 4G, above which a worker is replaced.",
        )
    )
    stats_interval: float | None = dataclasses.field(
        default_factory=_setting(
            "stats_interval",
            None,
            _SECONDS,
            "Seconds between log lines on how each loader keeps up.",
        )
    )
    reuse_memory: bool = dataclasses.field(
        default_factory=_setting(
            "reuse_memory", True, _SWITCH, "Have workers reuse freed memory, which is faster."
        )
    )
    start_method: str = dataclasses.field(
        default_factory=_setting(
            "start_method",
            "auto",
            _choice("auto", "fork", "spawn", "forkserver", "clean"),
            "How workers start: auto, fork, spawn, forkserver or clean.",
        )
    )
    fresh_workers: bool = dataclasses.field(
        default_factory=_setting(
            "fresh_workers",
            False,
            _SWITCH,
            "Give each worker a new interpreter rather than forking it from the launcher.",
        )
    )

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            object.__setattr__(self, name, setting.parse(getattr(self, name), f"Policy.{name}"))
        if self.fresh_workers and self.start_method == "fork":
            raise ValueError(
                "Policy.fresh_workers cannot be combined with start_method='fork', because a "
                "forked worker is not fresh. Use 'auto', 'spawn' or 'clean'."
            )
        _warn_of_unknown_variables()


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


_reported_variables: set[str] = set()


def _warn_of_unknown_variables() -> None:
    known = [setting.variable for setting in SETTINGS.values()]
    for name in list(os.environ):
        if name.startswith(_PREFIX) and name not in known and name not in _reported_variables:
            _reported_variables.add(name)
            logging.getLogger("sturdyloader").warning(
                "sturdyloader: the environment variable %s is not a setting and has no effect. "
                "Did you mean %s?",
                name,
                difflib.get_close_matches(name, known, n=1, cutoff=0)[0],
            )
