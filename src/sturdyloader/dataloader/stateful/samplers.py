"""Saving a sampler's place, and finding it again by drawing the same indices."""

import copy
from collections.abc import Callable, Container, Iterator
from typing import Any

from sturdyloader.dataloader.stateful.state_format import CursorState, SamplersState
from sturdyloader.errors import LoaderError
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.protocol.samples import Indices
from sturdyloader.randomness import rng
from sturdyloader.recovery import source_state


class Samplers:
    """All that decides a loader's order. It does not keep the loader alive."""

    def __init__(self, loader: Any) -> None:
        self._parts: dict[str, Any] = {}
        for name in ("generator", "sampler", "batch_sampler"):
            part = getattr(loader, name)
            while part is not None and not any(part is known for known in self._parts.values()):
                self._parts[name] = part
                name, part = f"{name}.sampler", getattr(part, "sampler", None)

    def capture(self) -> SamplersState:
        parts = self._parts.items()
        return {
            "global": rng.get_global_state(),
            "generators": {name: rng.get_state(each) for name, each in self._generators().items()},
            "epochs": {
                n: int(p.epoch) for n, p in parts if hasattr(getattr(p, "epoch", ""), "__index__")
            },
            "own": {name: source_state.snapshot(part) for name, part in parts},
        }

    def restore(self, state: SamplersState, *, own: bool = True) -> None:
        for name, part in self._parts.items():
            if own:
                source_state.restore(part, copy.deepcopy(state["own"].get(name, ())))
            epoch = state["epochs"].get(name)
            if epoch is not None and epoch != getattr(part, "epoch", epoch):
                getattr(part, "set_epoch", lambda _: None)(epoch)
                part.epoch = epoch
        for name, generator in self._generators().items():
            if name in state["generators"]:
                rng.set_state(generator, state["generators"][name])
        rng.set_global_state(state["global"])

    def drop_all_but_shared(self, state: SamplersState, other: "Samplers") -> None:
        """For a loader that takes `other`'s place: what it has made anew is not to be restored."""
        theirs = other._parts | other._generators()
        for name, part in (self._parts | self._generators()).items():
            if theirs.get(name) is not part:
                state["own"].pop(name, None)
                state["generators"].pop(name, None)

    def generator_names(self) -> list[str]:
        return sorted(self._generators())

    def _generators(self) -> dict[str, Any]:
        """A stored layout lists these names, so finding more would refuse old states."""
        found = {name: part for name, part in self._parts.items() if rng.is_generator(part)}
        for name, part in self._parts.items():
            found |= {f"{name}.{key}": each for key, each in rng.generators_of(part).items()}
        return found


class Cursor:
    """Follows one epoch's indices. Make it just before the sampler's `__iter__` is called."""

    def __init__(self, samplers: Samplers) -> None:
        self._samplers = samplers
        self._at_start = samplers.capture()
        self._at_first_draw: SamplersState | None = None  # which is when most samplers shuffle
        self._checksum = 0
        self._indices: Iterator[Any] = iter(())
        self.drawn = 0

    def follow(self, indices: Iterator[Any]) -> "Cursor":
        self._indices = indices
        return self

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self._at_first_draw is None:
            self._at_first_draw = self._samplers.capture()
        index = next(self._indices)
        self.drawn += 1
        self._checksum = fingerprint(Indices.of(index).index, self._checksum)
        return index

    def save(self) -> CursorState:
        return {
            "start": self._at_start,
            "first draw": self._at_first_draw,
            "drawn": self.drawn,
            "checksum": self._checksum,
        }

    def _rewind(self, saved: CursorState, begin: Callable[[], Iterator[Any]], *, own: bool) -> None:
        """Go to the start of the saved epoch. `begin` makes its iterator."""
        self._samplers.restore(saved["start"], own=own)
        self._indices, self.drawn, self._checksum = begin(), 0, 0
        self._at_start, self._at_first_draw = saved["start"], saved["first draw"]
        if self._at_first_draw is not None:
            self._samplers.restore(self._at_first_draw, own=False)

    def seek(
        self, saved: CursorState, begin: Callable[[], Iterator[Any]], wanted: Container[int]
    ) -> dict[int, Any]:
        """Draw as many indices as the saved run had. Return those with the `wanted` numbers."""
        # Some samplers' own state still counts the previous epoch, and loading it skips ahead.
        for own in (True, False):
            self._rewind(saved, begin, own=own)
            draws = zip(range(saved["drawn"]), self, strict=False)
            kept = {number: copy.copy(index) for number, index in draws if number in wanted}
            if self.drawn == saved["drawn"] and saved["checksum"] in (None, self._checksum):
                return kept
        raise LoaderError(
            "the saved state cannot be resumed, because the sampler does not yield the indices "
            "it did then. Use the same sampler and data. If it has randomness of its own, keep the "
            "generator in an attribute, or give it state_dict() and load_state_dict()."
        )
