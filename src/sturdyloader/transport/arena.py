"""The worker's side of the ring: laying one batch out in a lent slot."""

import contextlib
from typing import Any

import numpy as np
import numpy.typing as npt

from sturdyloader.platform import Mapping, Segment, error_number

Bytes = npt.NDArray[np.uint8]

ALIGNMENT = 64


class SlotWriter:
    """A slot as a worker knows it, kept from one loan to the next."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self.layout: list[Any] = []  # the tensors that its last batch was stacked into
        self._mapped: Bytes = np.empty(0, np.uint8)
        self.size = 0  # as the trainer knows it, since another worker may have grown the slot

    def span(self, start: int, end: int) -> Bytes:
        """Return these bytes, growing the slot if need be. Earlier spans stay valid."""
        if end > self.size:
            self._segment.reserve(self.size, end)
            self.size = end
        if end > len(self._mapped):
            # Mapping ahead keeps a batch of many leaves from taking as many mappings.
            with contextlib.suppress(OSError):
                self._map(max(self.size, 2 * len(self._mapped)))
            if end > len(self._mapped):
                self._map(end)
        return self._mapped[start:end]

    def _map(self, size: int) -> None:
        self.layout.clear()  # or they would keep the old mapping
        self._mapped = np.asarray(Mapping(self._segment, size))


class Arena:
    """Room for one batch. What does not fit in the slot gets private memory instead."""

    def __init__(self, slot: SlotWriter | None = None, allowance: int = 0) -> None:
        self._slot = slot
        self._allowance = allowance
        self._unclaimed: dict[int, tuple[Bytes, int | None]] = {}
        self.stacked: dict[int, Any] = {}  # by the id of the tensor
        self.layout: list[Any] = slot.layout if slot else []
        self.used = 0
        self.wanted = 0
        self.shortage: int | None = None  # the error number, if the system refused memory

    def reset(self) -> None:
        """Forget what a failed attempt at the batch has laid out."""
        self._unclaimed.clear()
        self.stacked.clear()
        self.used = self.wanted = 0

    def mark(self) -> tuple[Any, ...]:
        return self.used, self.wanted, self._unclaimed.copy()

    def go_back_to(self, mark: tuple[Any, ...]) -> None:
        self.used, self.wanted, self._unclaimed = mark

    def allocate(self, size: int) -> tuple[Bytes, int | None]:
        """Return `size` writable bytes, and their offset if they lie in the slot."""
        padded = -(-size // ALIGNMENT) * ALIGNMENT
        self.wanted += padded
        start = self.used
        if self._slot is not None and start + padded <= self._allowance:
            try:
                span = self._slot.span(start, start + padded)
            except OSError as error:
                self.shortage = error_number(error)
            else:
                self.used += padded
                return span if size == padded else span[:size], start
        return np.empty(size, np.uint8), None

    def allocate_again(self, size: int) -> bool:
        """Take the next `size` bytes of the slot, for which the caller has a view already."""
        padded = -(-size // ALIGNMENT) * ALIGNMENT
        if self.used + padded > self._allowance:
            return False
        self.used += padded
        self.wanted += padded
        return True

    def allocate_ahead(self, size: int) -> Bytes:
        """Return bytes for a leaf that is yet to be made, which `claim` will then recognise."""
        span, offset = self.allocate(size)
        self._unclaimed[span.__array_interface__["data"][0]] = span, offset
        return span

    def claim(self, address: int, size: int) -> tuple[Bytes, int | None] | None:
        """Return what `allocate_ahead` gave out at `address`, once."""
        found = self._unclaimed.pop(address, None)
        return found if found is not None and len(found[0]) == size else None
