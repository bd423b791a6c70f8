"""How a replacement takes up a dead worker's work. `worker/main` has a recorder for each way."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sturdyloader.contract.brief import brief
from sturdyloader.contract.sample_files import Length
from sturdyloader.contract.samples import Indices, SampleRef


class Recovery:
    fails_alone = False  # a task that keeps killing fails, and the others go on
    probes_at_once = False  # no batch comes twice, so a sample is probed after a single death
    skip_shortens_epoch = False
    may_wait_for_input = False  # so that a worker which uses no CPU is not hung
    may_load_twice = False  # another process can load a batch again, and takes it from nobody
    retry_needs_replay = False
    runs_calls = False  # which may take long, use threads, and need much memory

    def name(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef | None:
        """Name what was being loaded, unless it is only a place in a stream."""
        return None

    def candidates(self, request: bytes) -> Sequence[SampleRef]:
        """Return the sample at each position that this request may load."""
        return ()

    def size(self) -> int | None:
        """Return how many different samples there are, if that is known. In the caller's thread."""
        return None

    def remedy(self, poison: SampleRef) -> str:
        return f"To reproduce it, load dataset[{brief(poison.sample)}] in a debugger."


@dataclass(frozen=True)
class Reissue(Recovery):
    """Any request can be loaded at any time. A position counts through its indices."""

    batched: bool = False  # a request is a sequence of indices, not one index
    dataset: Callable[[], Any] = lambda: None  # a weak reference, to name a sample's files
    length: Length = lambda _: None  # of its parts, as the caller's thread found them
    fails_alone = may_load_twice = True

    def name(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef:
        ref = SampleRef.of_indices(Indices.of(request), self.batched, position)
        return ref.with_files(self.dataset(), self.length)

    def candidates(self, request: bytes) -> Sequence[SampleRef]:
        indices = Indices.of(pickle.loads(request)).candidates(self.batched)
        return [SampleRef.of_sample(index) for index in indices]

    def size(self) -> int | None:
        try:
            return len(self.dataset())
        except Exception:  # a map-style dataset need not have a length
            return None


class Replay(Recovery):
    """A stream, which has to be brought back to where it was."""

    skip_shortens_epoch = may_wait_for_input = retry_needs_replay = True


class Reseed(Recovery):
    """An endless random stream, which must not repeat itself.

    If it tells which samples it draws, a position is a place in their `catalog`.
    """

    def __init__(self, catalog: Sequence[SampleRef] = (), remedy: str = "") -> None:
        self._catalog, self._remedy = catalog, remedy
        self.probes_at_once = self.may_load_twice = bool(catalog)

    def name(self, request: Any, position: int | None, suspects: Sequence[int]) -> SampleRef | None:
        positions = suspects if position is None else [position]
        if not (self._catalog and positions):
            return None
        return SampleRef.of_several([self._catalog[each] for each in positions])

    def candidates(self, request: bytes) -> Sequence[SampleRef]:
        return self._catalog

    def size(self) -> int | None:
        return len(self._catalog) or None

    def remedy(self, poison: SampleRef) -> str:
        return self._remedy


class Rerun(Recovery):
    """Calls of the user's functions, which are safe to repeat. A position counts through them."""

    fails_alone = runs_calls = True
