"""Walking the objects that a dataset refers to, at a cost that does not grow with its records.

Of a long list or dict only the first few items are visited, and a few more each time that those
have led to something wanted. What lies outside long containers is visited first, and of that the
many siblings of one type last, so that records do not use up the steps before a transform is met.
"""

import contextlib
import enum
import itertools
import logging
import pathlib
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch

from sturdyloader.objects import members
from sturdyloader.objects.members import Step
from sturdyloader.shared_list import SharedList

LONG = 64
"""Items, above which a container is taken for data."""

_AT_A_TIME = 8
_MOST_PARTS = 1000
_MOST_IN_VAIN = 10_000  # steps since the last find

SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
CONSTANTS = (pathlib.PurePath, enum.Enum, np.generic, np.dtype, torch.dtype, torch.device)
_CLOSED = (
    *CONSTANTS,
    *(np.ndarray, torch.Tensor, types.ModuleType, SharedList),
    *(logging.Logger, logging.Handler, BaseProxy),  # these look after themselves in a fork
)


@dataclass(eq=False, slots=True)
class Node:
    value: Any
    parent: "Node | None"
    step: Step
    is_data: bool = False  # it lies in a long container
    is_alike: bool = False  # it lies in one of many siblings of one type
    unvisited: Iterator[Step] | None = None

    @property
    def path(self) -> str:
        """Such as `dataset.transform.transforms[2].R`. It is the same in every process."""
        shown, _, key = self.step
        is_plain = type(key) in SCALARS or type(key) is tuple or isinstance(key, CONSTANTS)
        step = shown.format(key if is_plain else f"{type(key).__name__} {id(key)}")
        return self.parent.path + step if self.parent else step

    @property
    def named(self) -> "Node":
        """Itself, or for an item the outermost container that it is in."""
        return self.parent.named if self.parent and self.step[0].startswith("[") else self

    def look_again(self) -> Any:
        """Return what is at this path now. It raises if that is nothing."""
        if self.parent is None:
            return self.value
        return self.step[1](self.parent.look_again(), self.step[2])

    def look_again_or_none(self) -> Any:
        try:
            return self.look_again()
        except (AttributeError, LookupError, TypeError, ValueError):
            return None


class Walk:
    """Yields each object once, and each scalar, nearest first."""

    def __init__(self, roots: Mapping[str, Any], stops_at: Callable[[Any], bool]) -> None:
        self._stops_at = stops_at
        self._near = deque(Node(root, None, ("{}", getattr, name)) for name, root in roots.items())
        self._alike: deque[Node] = deque()
        self._data: deque[Node] = deque()
        self._root_modules = {_module_of(root) for root in roots.values()}
        self._steps_left = _MOST_IN_VAIN
        self.is_complete = True

    def __iter__(self) -> Iterator[Node]:
        seen = {}
        while queue := self._near or self._alike or self._data:
            node = queue.popleft()
            if type(value := node.value) in SCALARS:
                yield node
            elif id(value) not in seen:
                seen[id(value)] = value
                yield node
                if not (issubclass(type(value), _CLOSED) or self._stops_at(value)):
                    self._open(node)

    def look_around(self, found: Node) -> None:
        """There may be more like this one in the long containers that it lies in."""
        self._steps_left = _MOST_IN_VAIN
        node: Node | None = found
        while node := node and node.parent:
            if node.unvisited is not None:
                self._add(node, itertools.islice(node.unvisited, _AT_A_TIME), is_data=True)

    def _open(self, node: Node) -> None:
        if self._steps_left <= 0:
            self.is_complete = False
            return
        self._add(node, members.of_object(node.value, self._is_own), node.is_data)
        if not members.is_container(node.value):
            return
        items = members.items(node.value)
        if members.size(node.value) <= LONG or _holds_parts(node.value):
            self._add(node, items, node.is_data, are_items=True)
        else:
            node.unvisited = items
            self._add(node, itertools.islice(items, _AT_A_TIME), is_data=True)

    def _add(
        self, parent: Node, steps: Iterator[Step], is_data: bool, are_items: bool = False
    ) -> None:
        kinds: Counter[type] = Counter()
        with contextlib.suppress(RuntimeError):  # another thread has changed the container
            for step in steps:
                self._steps_left -= 1
                try:
                    value = step[1](parent.value, step[2])
                except (AttributeError, LookupError, ValueError):  # an empty slot or cell
                    value = None
                kinds[type(value)] += are_items
                is_alike = parent.is_alike or kinds[type(value)] > _AT_A_TIME
                queue = self._data if is_data else self._alike if is_alike else self._near
                queue.append(Node(value, parent, step, is_data, is_alike))

    def _is_own(self, module: Any) -> bool:
        if members.is_library(module):
            return False
        return module in self._root_modules or not members.is_installed(module)


def find(roots: Mapping[str, Any], is_wanted: Callable[[Any], bool]) -> Iterator[Node]:
    walk = Walk(roots, is_wanted)
    for node in walk:
        if type(node.value) not in SCALARS and is_wanted(node.value):
            walk.look_around(node)
            yield node


def by_path(nodes: Iterable[Node]) -> dict[str, Node]:
    """An attribute has the same path as the class's default that it hides, so it gets a number.

    The default is met last. It keeps its path, as the attribute may appear only later.
    """
    keyed, met = [], Counter[str]()
    for node in reversed([*nodes]):
        met[path := node.path] += 1
        keyed.append((path if met[path] == 1 else f"{path} ({met[path]})", node))
    return dict(reversed(keyed))


def longest_container(roots: Mapping[str, Any]) -> str:
    """Return the path of the longest list or dict, if any is long."""
    nodes = [node for node in Walk(roots, lambda _: False) if members.is_container(node.value)]
    longest = max(nodes, key=lambda node: members.size(node.value), default=None)
    return longest.path if longest and members.size(longest.value) > LONG else ""


def _holds_parts(container: Any) -> bool:
    """Whether it lists datasets or transforms, of which any one may differ from the others."""
    with contextlib.suppress(RuntimeError, LookupError, StopIteration):
        _, read, key = next(members.items(container))
        first = read(container, key)
        is_part = issubclass(type(first), torch.utils.data.Dataset) or callable(first)
        return is_part and members.size(container) <= _MOST_PARTS
    return False


def _module_of(root: Any) -> Any:
    return (root if type(root) is types.FunctionType else type(root)).__module__
