"""Running a stream's requests, and keeping the record from which they can be run again."""

import functools
import hashlib
import itertools
import os
import pickle
import random
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sturdyloader.objects.checksum import fingerprint, fingerprints_of_parts
from sturdyloader.protocol.tasks import Checkpoint, NewPass, Signal
from sturdyloader.recovery.checkpoint import Progress
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.job import Job

_COMPARED = 2  # batches of each pass, part by part


Seeds = dict[str, Any]
"""The seeds of one step, by the function that gave each and a count."""

_MOST = 256  # in a pass. More than that are one for each sample, and do not come from the clock


class Journal:
    """`read` gives what the predecessors wrote, and `update` holds what has yet to be sent."""

    def __init__(self, job: Job, checkpoint: Checkpoint) -> None:
        self._job, self._checkpoint = job, checkpoint
        self.update: Checkpoint = {}
        self.goal: Progress = self.read("progress") or Progress()
        self.now = Progress(self.goal.salt)
        self.parts: list[list[int]] = []  # checksums, of the present pass's first batches
        self.latest_parts: list[int] = []  # of the latest of those, or of a step `with_parts`
        self.has_just_resumed = False
        self._last_run: tuple[bytes, int] = b"", 0
        if (entropy := self.read("entropy")) is None:
            self.write("entropy", entropy := secrets.randbits(62))
        self._seeds = SeedLog(entropy)

    def read(self, name: str) -> Any:
        saved = self._checkpoint.get(name)
        return None if saved is None else pickle.loads(saved)

    def write(self, name: str, value: Any) -> None:
        self.update[name] = pickle.dumps(value, 5)

    def open_job(self, worker: int) -> None:
        self._with_seeds(-1, False, self._job.open, worker, self.goal.salt)

    def step(self, request: Any, arena: Arena, *, with_parts: bool = False) -> Any:
        now, began = self.now, time.monotonic()
        if isinstance(request, NewPass):
            self._with_seeds(now.steps, True, self._job.load, request, arena)
            seconds = now.seconds + time.monotonic() - began
            self.now = replace(now, steps=now.steps + 1, answers=0, seconds=seconds)
            return None
        product, gap = None, True
        try:
            product = self._with_seeds(now.steps, False, self._job.load, request, arena)
            gap = product is Signal.END
        except Exception as error:
            product = type(error).__qualname__
            raise
        finally:
            self.now = Progress(
                now.salt,
                now.steps + 1,
                now.runs,
                now.answers + 1,
                fingerprint(product, now.checksum if now.answers else 0),
                now.gaps + gap,
                now.seconds + time.monotonic() - began,
            )
            if with_parts or now.answers < _COMPARED:
                self.latest_parts = fingerprints_of_parts(product)
            if now.answers < _COMPARED:
                self.parts[now.answers :] = [self.latest_parts]
        return product

    def record(self, request: bytes) -> None:
        """The step for `request` counts."""
        if request == self._last_run[0]:
            self._last_run = request, self._last_run[1] + 1
        else:
            self._last_run = request, 1
            self.now = replace(self.now, runs=self.now.runs + 1)
        self.write(f"run {self.now.runs - 1}", self._last_run)
        self.write("progress", self.now)
        if 0 < self.now.answers <= _COMPARED:
            self.write("parts", self.parts)

    def arrive(self) -> None:
        """The stream is back at the `goal`."""
        self.now, self.parts = self.goal, self.read("parts") or []
        self._last_run = self.read(f"run {self.goal.runs - 1}")

    def requests(self, first: int) -> Iterator[Any]:
        runs = (itertools.repeat(*self.read(f"run {run}")) for run in range(self.goal.runs))
        return map(pickle.loads, itertools.islice(itertools.chain.from_iterable(runs), first, None))

    def shares_no_field(self) -> bool:
        """Whether the first batches are just over, and no part that varies came out as before."""
        then: list[list[int]] = self.read("parts") or [[]]
        if self.now.answers != len(then):
            return False
        fields = zip(zip(*then, strict=False), zip(*self.parts, strict=False), strict=False)
        return not any(old == new and len({*old}) == len(old) for old, new in fields)

    def repeats_a_field(self, parts: Sequence[int]) -> bool:
        """Whether `latest_parts` agrees with `parts` in one that varies from batch to batch."""
        first = (self.read("parts") or [[]])[0]
        fields = zip(first, parts, self.latest_parts, strict=False)
        return any(at_first != old == new for at_first, old, new in fields)

    def from_scratch(self, salt: int) -> dict[str, Any]:
        """Return the entries with which a successor begins the present pass anew."""
        runs = (
            self.read(f"run {run}") for run in reversed(range(max(self.now.runs, self.goal.runs)))
        )
        requests = itertools.chain([self._last_run[0]], (run[0] for run in runs if run))
        new_pass = next((r for r in requests if r and isinstance(pickle.loads(r), NewPass)), None)
        steps = int(new_pass is not None)
        progress = Progress(salt, steps, runs=steps)
        return {"run 0": (new_pass, 1), "progress": progress, "entropy": None}

    def _with_seeds(self, step: int, begins_pass: bool, function: Any, *arguments: Any) -> Any:
        name = f"seeds {self.goal.salt} {step}"
        # One of a step that was never delivered would be stale, for instance from another epoch.
        recorded = self.read(name) if step < self.goal.steps else None
        if self.has_just_resumed:  # so __iter__ runs again, and makes other calls than it did then
            self.has_just_resumed = False
            return function(*arguments)
        self._seeds.begin(step, recorded, begins_pass=begins_pass)
        try:
            return function(*arguments)
        finally:
            if seeds := self._seeds.end():
                self.write(name, seeds)


class SeedLog:
    """The seeds that a stream gives to new generators, such as webdataset's from the clock.

    A replay gets the same ones. Where the stream asks for the system's entropy, the seed is derived
    from one number for each worker, so there is nothing to record, however often it asks. This
    hooks into `random` and NumPy for the rest of the process, but acts only within a step.
    """

    def __init__(self, entropy: int) -> None:
        self._entropy = entropy
        # In other threads the order of the calls is chance, and forks would all get one seed.
        self._home = os.getpid(), threading.get_ident()
        self._step: int | None = None
        self._room = _MOST
        self._hook()

    def begin(self, step: int, recorded: Seeds | None, *, begins_pass: bool) -> None:
        self._step, self._seeds = step, recorded or {}
        self._calls: dict[str, int] = {}
        self._room = _MOST if begins_pass else self._room

    def end(self) -> Seeds:
        self._step = None
        return self._seeds

    def _choose(self, seed: Any) -> Any:
        if self._step is None or (os.getpid(), threading.get_ident()) != self._home:
            return seed
        frame: Any = sys._getframe(2)
        while frame.f_globals is vars(random):
            frame = frame.f_back
        caller = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".replace("__mp_", "__")
        self._calls[caller] = count = self._calls.get(caller, 0) + 1
        name = f"{caller} {count}"
        if seed is None:
            text = f"{self._entropy} {self._step} {name}".encode()
            return int.from_bytes(hashlib.blake2b(text, digest_size=16).digest(), "little")
        if self._room > 0 and type(seed) in (int, float, str, bytes):
            self._room -= 1
            return self._seeds.setdefault(name, seed)
        return seed

    def _hook(self) -> None:
        stock_seed, stock_rng = random.Random.seed, np.random.default_rng
        numpys = vars(np.random.bit_generator)
        stock_bits = numpys["randbits"]

        @functools.wraps(stock_seed)
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            stock_seed(generator, self._choose(a), version)

        @functools.wraps(stock_rng)
        def default_rng(seed: Any = None) -> Any:
            return stock_rng(self._choose(seed))

        def randbits(count: int) -> int:
            chosen = self._choose(None)
            return int(stock_bits(count) if chosen is None or count != 128 else chosen)

        random.Random.seed = seed  # type: ignore[method-assign, assignment]
        np.random.default_rng, numpys["randbits"] = default_rng, randbits
