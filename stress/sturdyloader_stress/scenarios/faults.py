"""Workers and trainers that die, hang or raise."""

import ctypes
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Any

from sturdyloader_stress.machine import KILL
from sturdyloader_stress.scenarios.data import Accident, Pattern, Source
from sturdyloader_stress.scenarios.stage import Failed, Skipped, Stage, scenario


def _segfault(index: int) -> None:
    bytes(ctypes.c_char.from_address(8))  # Windows would turn a bad call into an exception


def _block(index: int) -> None:
    threading.Event().wait()


def _raise(index: int) -> None:
    raise ArithmeticError(f"sample {index} is unreadable")


def kill_along(stage: Stage, batches: Iterable[Any], moments: Iterable[int]) -> str:
    """Kill the worker behind a batch at each of these moments, or at the next chance."""
    due, kills, count, dead = sorted(moments), 0, 0, set()
    for count, batch in enumerate(batches, 1):
        pid = int(batch["pid"][0])
        if kills < len(due) and count >= due[kills] and pid not in dead and stage.kill(pid):
            kills += 1
            dead.add(pid)
    if not kills:
        raise Failed("no worker was found to kill.")
    return f"{count} batches through {kills} kills"


def _through_kills(stage: Stage, batches: int, kills: int) -> str:
    pattern = Pattern(4 * batches, seed=stage.options.seed)
    moments = stage.random.sample(range(batches - 20), kills)
    return kill_along(stage, pattern.checked(stage.loader(pattern, 4), 4), moments)


def _through_accidents(stage: Stage, action: Any, count: int, **policy: Any) -> int:
    accident = Accident(action, stage.random.sample(range(40, 400), count), stage.scratch)
    pattern = Pattern(400, seed=stage.options.seed, accident=accident)
    return pattern.check_all(stage.loader(pattern, 4, policy), 4)


@scenario()
def kills(stage: Stage) -> str:
    """Workers get SIGKILL, as from the kernel when memory runs out."""
    return _through_kills(stage, stage.scaled(200), stage.restarts(3))


@scenario()
def augmenter_kills(stage: Stage) -> str:
    """The same for the augmenter that nnU-Net trains with."""
    source, count = Source(Pattern(1 << 60, seed=stage.options.seed)), stage.scaled(200)
    with stage.augmenter(source) as augmenter:
        moments = stage.random.sample(range(count - 50), stage.restarts(3))
        return kill_along(stage, itertools.islice(source.checked(augmenter), count), moments)


@scenario()
def kill_storm(stage: Stage) -> str:
    """A worker is killed every ten batches, or every hundred where workers start slowly."""
    return _through_kills(stage, stage.scaled(500), stage.restarts(50))


@scenario()
def segfaults(stage: Stage) -> str:
    """Native code crashes now and then."""
    count = stage.restarts(3)
    return f"{_through_accidents(stage, _segfault, count)} batches through {count} segfaults"


@scenario(20)
def hangs(stage: Stage) -> str:
    """A worker blocks for ever, as on storage that has gone away."""
    return f"{_through_accidents(stage, _block, 1, hang_timeout=1)} batches through a hang"


@scenario()
def exceptions(stage: Stage) -> str:
    """A sample raises. Its exception has to arrive in its turn, and the rest after it."""
    bad = stage.random.randrange(10, 90)
    pattern = Pattern(100, seed=stage.options.seed, accident=Accident(_raise, [bad]))
    batches = iter(stage.loader(pattern, 1))
    for _ in itertools.islice(pattern.checked(batches, 1), bad):
        pass
    try:
        next(batches)
    except ArithmeticError:
        return f"the exception, then {len(list(pattern.checked(batches, 1, bad + 1)))} more batches"
    raise Failed(f"the exception of sample {bad} never arrived.")


@scenario()
def augmenter_exceptions(stage: Stage) -> str:
    """The augmenter's source raises, and the trainer has to learn why."""
    source = Source(Pattern(9, seed=stage.options.seed, accident=_raise))
    try:
        with stage.augmenter(source) as augmenter:
            next(augmenter)
    except ArithmeticError:
        return "the source's own exception"
    raise Failed("the exception never arrived.")


@scenario()
def poison_sample(stage: Stage) -> str:
    """One sample crashes every worker that loads it. The error has to name it."""
    bad = stage.random.randrange(40, 100)
    pattern = Pattern(100, seed=stage.options.seed, accident=Accident(_segfault, [bad]))
    try:
        pattern.check_all(stage.loader(pattern, 4), 4)
    except RuntimeError as error:
        if f"sample {bad} " not in str(error):
            raise Failed(f"the error does not name the sample: {error}") from None
        return f"sample {bad} was named"
    raise Failed("the crash went unnoticed.")


@scenario(ends_by=KILL)
def killed_trainer(stage: Stage) -> str:
    """The trainer gets SIGKILL. No process or file may remain."""
    pattern = Pattern(4000, seed=stage.options.seed)
    for count, _ in enumerate(pattern.checked(stage.loader(pattern, 4), 4)):
        if count == 50:
            os.kill(os.getpid(), KILL)
    raise Failed("the trainer outlived SIGKILL.")


@scenario()
def preemption(stage: Stage) -> str:
    """A scheduler signals the whole job, and the trainer goes on to reach its checkpoint."""
    if sys.platform == "win32":
        raise Skipped("Windows has no such signals.")
    received = []
    warnings = {30: signal.SIGUSR1, 60: signal.SIGTERM}
    for number in warnings.values():
        signal.signal(number, lambda number, _: received.append(number))
    pattern = Pattern(stage.scaled(800), seed=stage.options.seed)
    for count, _ in enumerate(pattern.checked(stage.loader(pattern, 4), 4)):
        if count in warnings:
            os.killpg(os.getpid(), warnings[count])  # the group that this process leads
    if received != list(warnings.values()):
        raise Failed("the trainer did not get each signal once.")
    return f"{count + 1} batches through SIGUSR1 and SIGTERM"
