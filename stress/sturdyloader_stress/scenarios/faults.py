"""Workers, launchers and trainers that die, hang or raise."""

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as distributed

from sturdyloader.text.units import counted
from sturdyloader_stress import machine
from sturdyloader_stress.machine import KILL
from sturdyloader_stress.scenarios.data import Accident, Pattern, RandomPattern, Source, draws_of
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
    return f"{count} batches through {counted(kills, 'kill')}"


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
    batches = _through_accidents(stage, _segfault, count)
    return f"{batches} batches through {counted(count, 'segfault')}"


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


def _killing_launchers(stage: Stage, batches: Iterable[Any], moments: list[int]) -> Iterator[Any]:
    """Kill the parent of a batch's worker at each of these moments, or at the next chance."""
    due, dead = sorted(moments), set[psutil.Process]()
    for count, batch in enumerate(batches):
        if len(dead) < len(due) and count >= due[len(dead)]:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(int(batch["pid"][0])).parent()
                if parent == psutil.Process():
                    raise Skipped("the workers start without a launcher here.")
                if parent and parent not in dead and stage.kill(parent.pid):
                    dead.add(parent)
        yield batch
    if len(dead) < len(due):
        raise Failed(f"only {len(dead)} of {len(due)} launchers were found to kill.")


@scenario()
def killed_launcher(stage: Stage) -> str:
    """The workers' parent gets SIGKILL, and the bytes have to be those of an undisturbed run."""
    if not machine.IS_LINUX:
        raise Skipped("only Linux has a launcher.")
    if not stage.kit.has_policy:
        raise Skipped("the stock loaders have no launcher.")
    kills, seed = stage.scaled(1), stage.options.seed
    count = 60 * (kills + 1)
    moments = [60 * n + stage.random.randrange(10, 40) for n in range(kills)]
    pattern = RandomPattern(4 * count, seed=seed)

    def batches() -> Iterator[Any]:
        return pattern.checked(stage.loader(pattern, 4, generator=stage.generator()), 4)

    if draws_of(batches()) != draws_of(_killing_launchers(stage, batches(), moments)):
        raise Failed("the random draws are not those of an undisturbed run.")
    source = Source(Pattern(1 << 60, seed=seed))
    with stage.augmenter(source) as augmenter:
        endless = source.checked(augmenter)
        sum(1 for _ in _killing_launchers(stage, itertools.islice(endless, count), moments))
    return f"{2 * count} batches of a loader and an augmenter through {2 * kills} kills"


@scenario(120)
def distributed_kills(stage: Stage) -> str:
    """Workers of the last rank are killed, and all ranks have to stay in step."""
    place, steps = stage.options.place, stage.scaled(100)
    if place.size == 1:
        raise Skipped("it needs several ranks, from srun or torchrun.")
    store, patience = place.connect(f"gloo/{stage.kit.name}", 60), timedelta(seconds=60)
    distributed.init_process_group(
        "gloo", store=store, rank=place.rank, world_size=place.size, timeout=patience
    )
    pattern = Pattern(4 * steps, seed=stage.options.seed + place.rank)
    # It outlives the group. If gloo's thread had to free it, torch 2.1 could deadlock on the GIL.
    total = torch.zeros(4, dtype=torch.int64)

    def in_step() -> Iterator[Any]:
        for batch in pattern.checked(stage.loader(pattern, 4), 4):
            distributed.all_reduce(total.copy_(batch["index"]))
            if not total.equal(batch["index"] * place.size):
                raise Failed("the ranks are at different batches.")
            yield batch

    if place.rank == place.size - 1:
        detail = kill_along(stage, in_step(), stage.random.sample(range(steps - 20), 3))
    else:
        detail = f"{sum(1 for _ in in_step())} batches"
    distributed.destroy_process_group()
    return f"{detail}, in step with {place.size} ranks"
