"""What a pool's worker does: call a function, once for each item of a chunk."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import Any

from sturdyloader import rng
from sturdyloader.contract.brief import brief
from sturdyloader.executor import arguments
from sturdyloader.platform.handles import Handle
from sturdyloader.processes import children
from sturdyloader.processes.status import Phase
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.leaves import LeafWriter
from sturdyloader.worker.job import Job


@dataclass(eq=False)
class CallJob(Job):
    """A request is a function, its keywords, the items, and whether each is several arguments."""

    initializer: Callable[..., object] | None
    initargs: Iterable[Any]
    most_tasks: int | None
    modules: Sequence[str] = ()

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

    def load(self, request: arguments.Request, arena: Arena) -> list[Any]:
        self._tasks += self._is_first_try
        self.is_spent = self._tasks == self.most_tasks
        self._is_first_try = False
        self.page.enter(Phase.LOAD)
        function, keywords, items, is_spread = arguments.unpack(request, self._handles)
        results = []
        try:
            for position, item in enumerate(items):
                self.page.enter(Phase.LOAD, position)
                results.append(self.call(function, item if is_spread else (item,), keywords))
        finally:
            children.flush_output()  # or `terminate` would lose it
        return results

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
