"""Pools of tasks, as nnU-Net uses them to preprocess, export and evaluate."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sturdyloader.text.units import MIB, counted, number_text
from sturdyloader_stress import isolation
from sturdyloader_stress.machine import KILL
from sturdyloader_stress.scenarios.data import Accident
from sturdyloader_stress.scenarios.stage import Failed, Skipped, Stage, scenario

_PATIENCE = 10 if isolation.FORKS else 60  # seconds for one result, of a task that takes none
_LARGE = 32 * MIB


def _die(index: int) -> None:
    os.kill(os.getpid(), KILL)


def _array(stage: Stage, index: int, size: int = 4096) -> Any:
    draws = np.random.default_rng([stage.options.seed, index])
    return draws.integers(1 << 63, size=size // 8, dtype=np.int64)


def _invert(accident: Callable[[int], None], task: tuple[int, Any]) -> Any:
    """In place, so that a second run would go wrong with what the first has left."""
    index, array = task
    np.invert(array, out=array)
    accident(index)
    return array


@contextlib.contextmanager
def _started(stage: Stage) -> Iterator[Any]:
    with stage.pool() as pool:
        pool.apply(abs, [0])  # the start may take long, and must not pass for a hang
        yield pool


def _check(index: int, wait: Callable[[float], Any], sent: Any) -> None:
    try:
        result = wait(_PATIENCE)
    except multiprocessing.TimeoutError:
        raise Failed(f"it hung: task {index} gave no result within {_PATIENCE} s.") from None
    if not np.array_equal(result, ~sent):
        raise Failed(f"the result of task {index} has wrong bytes.")


def _results(stage: Stage, pool: Any, accident: Accident, count: int) -> Any:
    tasks = [(index, _array(stage, index)) for index in range(count)]
    return pool.imap(functools.partial(_invert, accident), tasks)


@scenario()
def pool_kills(stage: Stage) -> str:
    """A pool's workers get SIGKILL. Every result has to arrive, in order."""
    count, kills = stage.scaled(100), stage.restarts(3)
    accident = Accident(_die, stage.random.sample(range(count), kills), stage.scratch)
    with _started(stage) as pool:
        results = _results(stage, pool, accident, count)
        for index in range(count):
            _check(index, results.next, _array(stage, index))
    return f"{count} tasks through {counted(kills, 'kill')}"


@scenario()
def pool_poison_task(stage: Stage) -> str:
    """One task kills every worker that runs it. It has to be named, and the others to finish."""
    count, bad = 40, stage.random.randrange(5, 35)
    with _started(stage) as pool:
        results = _results(stage, pool, Accident(_die, [bad]), count)
        for index in range(count):
            try:
                _check(index, results.next, _array(stage, index))
            except RuntimeError as error:
                if index != bad:
                    raise
                if getattr(error, "sample", None) != bad:
                    raise Failed(f"the error does not name the task: {error}") from None
            else:
                if index == bad:
                    raise Failed("the deaths went unnoticed.")
    return f"task {bad} was named, and the other {count - 1} finished"


@scenario()
def pool_large_arrays(stage: Stage) -> str:
    """Arrays of 32 MiB travel to a pool's workers and back."""
    if stage.options.memory < 16 * _LARGE:
        raise Skipped("it needs 512 MiB of memory to spare.")
    count, arrays = stage.scaled(8), [_array(stage, n, _LARGE) for n in range(2)]
    task = functools.partial(_invert, Accident(_die, []))
    with _started(stage) as pool:
        began = time.perf_counter()
        for first in range(0, count, 2):  # two at a time, which bounds the memory
            calls = [pool.apply_async(task, [each]) for each in enumerate(arrays, first)]
            for n, call in enumerate(calls):
                _check(first + n, call.get, arrays[n])
        rate = count * _LARGE / MIB / (time.perf_counter() - began)
    if not all(np.array_equal(each, _array(stage, n, _LARGE)) for n, each in enumerate(arrays)):
        raise Failed("a task has changed the caller's array.")
    return f"{count} arrays at {number_text(rate)} MiB/s each way"
