"""Tensors of one batch that are views of the same memory.

With torch's loader a write to one shows in the others, so they travel as views of one leaf.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sturdyloader.torch_private import tensors as torch_tensors

_WIDEST_ELEMENT = 16  # bytes
_MOST_WORK = 10_000  # for NumPy's search for a common element


class View(NamedTuple):
    """The bytes of its storage from a tensor's first element to its last."""

    start: int
    end: int
    tensor: torch.Tensor


class Overlaps:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors  # so that no other storage takes the place of theirs
        self._blocks: dict[tuple[int, int], tuple[torch.Tensor, int]] = {}
        by_storage = defaultdict(list)
        for tensor in tensors:
            by_storage[torch_tensors.storage_id(tensor)].append(tensor)
        for storage, members in by_storage.items():
            for group in filter(_is_aliased, _groups(members)) if members[1:] else ():
                start, end = group[0].start, max(view.end for view in group)
                start -= start % _WIDEST_ELEMENT
                block = torch.empty(0, dtype=torch.uint8, device="cpu")
                block.set_(members[0].untyped_storage(), start, (end - start,), (1,))
                self._blocks |= {(storage, view.start): (block, start) for view in group}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def recipe(self, tensor: torch.Tensor) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        """Return None unless `tensor` is a view of a common block."""
        start, size = _view(tensor).start, tensor.element_size()
        block, first = self._blocks.get((torch_tensors.storage_id(tensor), start), (tensor, 0))
        if block is tensor or tensor.is_conj() or tensor.is_neg():
            return None
        layout = (start - first) // size, tuple(tensor.shape), tensor.stride()
        return _view_of, (block, tensor.dtype, layout, tensor.requires_grad)


def _view(tensor: torch.Tensor) -> View:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first, size = int(tensor.storage_offset()), tensor.element_size()
    return View(first * size, (first + 1 + sum((n - 1) * step for n, step in steps)) * size, tensor)


def _groups(tensors: Sequence[torch.Tensor]) -> Iterator[list[View]]:
    """Yield the views whose ranges overlap."""
    group: list[View] = []
    end = 0
    for view in sorted(map(_view, tensors), key=lambda view: view.start):
        if group and view.start >= end:
            yield group
            group = []
        group.append(view)
        end = max(end, view.end)
    yield group


def _is_aliased(group: list[View]) -> bool:
    """Two crops of a large volume mostly have no element in common, and then travel alone."""
    if len(group) == 1:
        return False
    extent = max(view.end for view in group) - group[0].start
    if extent <= 2 * sum(view.tensor.nbytes for view in group):  # too small to be worth a search
        return True
    pairs = itertools.combinations([_as_array(view.tensor) for view in group], 2)
    try:
        return any(np.shares_memory(*pair, max_work=_MOST_WORK) for pair in pairs)  # type: ignore[arg-type]
    except RuntimeError:  # NumPy's TooHardError
        return True


def _as_array(tensor: torch.Tensor) -> Any:
    """Return an array of bytes with the same addresses, whatever the dtype."""
    return torch_tensors.as_array(
        tensor.as_strided((*tensor.shape, 1), (*tensor.stride(), 1)).view(torch.uint8)
    )


def _view_of(
    block: torch.Tensor, dtype: torch.dtype, layout: tuple[Any, ...], requires_grad: bool
) -> torch.Tensor:
    view = torch.empty(0, dtype=dtype, device="cpu").set_(block.untyped_storage(), *layout)
    return view.requires_grad_() if requires_grad else view
