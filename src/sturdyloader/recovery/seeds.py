"""The seeds that a stream takes from the system or the clock, so that a replay gets the same.

A seed that the stream computes is left alone. If it differs in a replay, the replay is wrong.
"""

import contextlib
import dis
import functools
import hashlib
import itertools
import os
import random
import secrets
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from sturdyloader.protocol.position import Journal, Position, Seeds

_MOST = 256  # in a pass. More than that are one for each sample
_TRIES = 10  # as a few draws may come out the same for other seeds
_CLOCKS = {"time", "monotonic", "perf_counter"}
_SOURCES = _CLOCKS | {f"{name}_ns" for name in _CLOCKS} | {"now", "utcnow", "getpid", "urandom"}
_SOURCES |= {"SystemRandom", "randbits", "token_bytes", "uuid4"}


class SeedLog:
    """The system's entropy is derived from one number, so only seeds from the clock are kept."""

    def __init__(self, position: Position) -> None:
        self.entropy = secrets.randbits(62) if position.entropy is None else position.entropy
        self.unsent: list[tuple[int, Seeds]] = []
        self._goal = position.progress.steps
        self._known = {step: dict(seeds) for step, seeds in position.journal.seeds}
        self.is_unseeded = False  # a call has plainly asked for the system's entropy
        self._home: object = None
        self._room = _MOST
        self._hooks = list(self._make_hooks())
        self._is_replaying = bool(self._goal)

    def arrive(self) -> None:
        """The replay is over."""
        self._known, self._is_replaying = {}, False

    def call(self, step: int, function: Callable[[], Any], *, begins_pass: bool = False) -> Any:
        self._step, self._seeds = step, self._known.get(step, {})
        self._calls: Counter[str] = Counter()
        self._room = _MOST if begins_pass else self._room
        # In other threads the order of the calls is chance, and forks would all get one seed.
        self._home = os.getpid(), threading.get_ident()
        hooks = [hook for hook in self._hooks if getattr(hook[0], hook[1]) is hook[2]]
        try:
            for owner, name, _, ours in hooks:
                setattr(owner, name, ours)
            return function()
        finally:
            self._home = None
            for owner, name, stock, _ in hooks:
                setattr(owner, name, stock)
            if self._seeds and self._is_replaying:
                self._known[step] = self._seeds
            elif self._seeds:
                self.unsent.append((step, self._seeds))

    def _choose(self, seed: Any, kind: str = "", *, is_plain: bool = False) -> Any:
        if (os.getpid(), threading.get_ident()) != self._home:
            return seed
        frame: Any = sys._getframe(2)
        while frame.f_globals is vars(random) or frame.f_globals is globals():
            frame = frame.f_back
        caller = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".replace("__mp_", "__")
        self._calls[caller + kind] += 1
        name = f"{caller}{kind} {self._calls[caller + kind]}"
        if seed is None:
            self.is_unseeded |= bool(kind) or is_plain
            text = f"{self.entropy} {self._step} {name}".encode()
            return int.from_bytes(hashlib.blake2b(text, digest_size=16).digest(), "little")
        if self._room > 0 and type(seed) in (int, float, str, bytes) and _reads_clock(frame):
            self._room -= 1
            return self._seeds.setdefault(name, seed)
        return seed

    def _make_hooks(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """Yield each function's owner and name, the function, and ours in its place."""
        method, new, python = random.Random.seed, np.random.default_rng, random.seed
        bits = vars(np.random.bit_generator)["randbits"]

        def randbits(count: int) -> Any:
            return (count == 128 and self._choose(None)) or bits(count)

        def if_given(stock: Any) -> Any:
            return lambda seed=None: stock(seed if seed is None else self._choose(seed, " global"))

        choose = self._choose
        hooks: list[tuple[Any, str, Any]] = [
            (random.Random, "seed", lambda own, a=None, version=2: method(own, choose(a), version)),
            (random, "seed", lambda a=None, version=2: python(choose(a, " global"), version)),
            (np.random, "default_rng", lambda seed=None: new(choose(seed, is_plain=True))),
            (np.random, "seed", if_given(np.random.seed)),
            (np.random.bit_generator, "randbits", randbits),
            (torch, "manual_seed", if_given(torch.manual_seed)),
        ]
        for owner, name, ours in hooks:
            yield owner, name, (stock := getattr(owner, name)), functools.wraps(stock)(ours)


def depends_on_entropy(function: Callable[[], Any]) -> bool:
    """Whether its result follows what it takes from the system: seeds, and `os.urandom`.

    Those bytes may be a key, so they are real ones. They are repeated only in these trial calls.
    """
    stock, home = os.urandom, (os.getpid(), threading.get_ident())
    drawn: dict[tuple[int, int, int], bytes] = {}

    def result(entropy: int) -> Any:
        calls = itertools.count()

        def urandom(size: int) -> bytes:
            if (os.getpid(), threading.get_ident()) != home:
                return stock(size)
            return drawn.setdefault((entropy, next(calls), size), stock(size))

        try:
            vars(os)["urandom"] = urandom
            return SeedLog(Position(Journal(), entropy=entropy)).call(0, function)
        finally:
            vars(os)["urandom"] = stock

    first = result(start := secrets.randbits(61))
    for entropy in range(start + 1, start + _TRIES):
        if (other := result(entropy)) != first:
            return (result(entropy), result(start)) == (other, first)
    return False


def _reads_clock(frame: types.FrameType) -> bool:
    """Whether that function does, or one that it calls by name."""
    if _names_a_source(frame.f_code):
        return True
    own = type(frame.f_locals.get("self"))
    for name in frame.f_code.co_names:
        with contextlib.suppress(AttributeError):
            helper = frame.f_globals.get(name) or getattr(own, name)
            if type(helper) is types.FunctionType and _names_a_source(helper.__code__):
                return True
    return False


@functools.cache
def _names_a_source(code: types.CodeType) -> bool:
    """The `time` in `time.sleep` is only a module."""
    return any(
        step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
        and step.argval in _SOURCES
        and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        for step, following in itertools.pairwise(dis.get_instructions(code))
    )
