"""What a pool's worker does: call a function, once for each item of a chunk."""

import functools
import secrets
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import Any

from sturdyloader.mp_pool import arguments, tensor_writes
from sturdyloader.objects.brief import brief
from sturdyloader.platform import exiting
from sturdyloader.platform.handles import Handle
from sturdyloader.protocol.status_page import Phase
from sturdyloader.randomness import rng
from sturdyloader.text.private_text import PrivateText
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.leaves import LeafWriter
from sturdyloader.worker.job import Job

_MOST_ARGUMENTS = 12


@dataclass(eq=False)
class CallJob(Job):
    """A request is a function, its keywords, the items, and whether each is several arguments."""

    initializer: Callable[..., object] | None
    initargs: Iterable[Any]
    most_tasks: int | None
    modules: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.functions = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"functions": {}}

    def note_function(self, function: Any) -> None:
        """In the caller. It keeps the code, and none of the data that the function is bound to."""
        while isinstance(function, functools.partial):
            function = function.func
        function = getattr(function, "__func__", function)
        kept = function if isinstance(function, types.FunctionType | type) else type(function)
        # A local function travels by value, with the globals that it has now.
        if self.functions is not None and "<locals>" not in kept.__qualname__:
            self.functions[f"{kept.__module__}.{kept.__qualname__}"] = kept

    def parts(self) -> dict[str, Any]:
        return {"initializer": self.initializer, "initargs": self.initargs}

    def open(self, worker: int, salt: int) -> None:
        self._tasks = 0
        if salt:
            rng.seed_all(secrets.randbits(62))
        if self.initializer is not None:
            self.initializer(*self.initargs)

    def begin(self, handles: list[Handle]) -> None:
        self._handles = handles
        self._is_first_try = True

    def load(self, request: arguments.Request, arena: Arena) -> Any:
        self._tasks += self._is_first_try
        self.is_spent = self._tasks == self.most_tasks
        self._is_first_try = False
        self.page.enter(Phase.LOAD)
        function, keywords, items, is_spread = arguments.unpack(request, self._handles)
        results, watch = [], tensor_writes.Watch() if tensor_writes.arrived else None
        try:
            for position, item in enumerate(items):
                self.page.enter(Phase.LOAD, position)
                results.append(self.call(function, item if is_spread else (item,), keywords))
        finally:
            exiting.flush_output()  # or `terminate` would lose it
        writes = watch.writes(lambda: arguments.unpack(request, self._handles)) if watch else []
        return tensor_writes.WithWrites(results, writes) if writes else results

    def call(self, function: Callable[..., Any], args: Any, keywords: Mapping[str, Any]) -> Any:
        return function(*args, **keywords)

    def encode(self, batch: Any, arena: Arena) -> codec.Encoded:
        try:
            return codec.encode_with(LeafWriter(arena), batch, arena)
        except MemoryError:
            raise
        except Exception as error:
            raise MaybeEncodingError(
                error, _Shown(batch[0] if len(batch) == 1 else batch)
            ) from error


class _Shown:
    """The error shows a whole repr, which may be gigabytes."""

    def __init__(self, value: Any) -> None:
        self._text = brief(value)

    def __repr__(self) -> str:
        return self._text


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def call_text(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> PrivateText:
    shown = [brief(each) for each in args[: _MOST_ARGUMENTS + 1]]
    shown += [f"{name}={brief(each)}" for name, each in keywords.items()]
    shown[_MOST_ARGUMENTS:] = ["..."] * (len(shown) > _MOST_ARGUMENTS)
    call = f"the call {function_name(function)}"
    return PrivateText(f"{call}({', '.join(shown)})", f"{call}(...)")
