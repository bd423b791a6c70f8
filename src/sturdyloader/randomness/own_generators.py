"""The random generators that a dataset owns, also those that it makes or replaces as it runs."""

import contextlib
import math
import pickle
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from sturdyloader.objects import graph, members
from sturdyloader.objects.graph import Node
from sturdyloader.randomness import rng
from sturdyloader.randomness.watch import StateCache

States = dict[str, bytes]
"""Pickled states, by the paths of their generators."""

_SEARCH_SHARE = 0.005  # of the time that searching again may take
_FREE_SEARCHES = 8
_MOST_WATCHED = 256


class OwnGenerators:
    """It searches on first use, and again when an object has gained or filled an attribute."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._nodes: dict[str, Node] = {}
        self._containers: list[Any] = []
        self._empty: list[Node] = []
        self._unset: list[tuple[dict[str, Any], str]] = []  # attributes that hold None
        self._shape: object = None
        self._searches = 0
        self._next_search = -math.inf
        self._caches: defaultdict[str, StateCache] = defaultdict(StateCache)
        self.may_lack_some = False  # because a search is due, but would take too much of the time

    def find(self, *, search: bool = False) -> dict[str, Any]:
        self.may_lack_some = self._present_shape() != self._shape
        if search or (self.may_lack_some and time.monotonic() >= self._next_search):
            self._search()
        found = {}
        for path, node in self._nodes.items():
            if _is_own(value := _look_again(node)) and rng.is_readable(value):
                found[path] = value
        return found

    def are_still_none(self) -> bool:
        """Quicker than `find`, for the many datasets that have none."""
        return not (self._nodes or self.may_lack_some) and self._present_shape() == self._shape

    def capture(self) -> States:
        return {path: self._caches[path].pickled(each) for path, each in self.find().items()}

    def restore(self, states: States) -> None:
        """A state whose generator does not exist, or is now of another kind, is passed over."""
        for path, generator in self.find().items() if states else ():
            with contextlib.suppress(LookupError, TypeError, ValueError, RuntimeError):
                rng.set_state(generator, pickle.loads(states[path]))

    def reseed(self, paths: Iterable[str], *entropy: int) -> None:
        found = self.find()
        for path in paths:
            seed = rng.derive(zlib.crc32(path.encode(errors="replace")), *entropy)
            rng.reseed(found[path], seed % 2**32)

    def _search(self) -> None:
        began = time.monotonic()
        self._nodes, self._containers, self._empty, self._unset = {}, [], [], []
        self._caches.clear()
        walk = graph.Walk(self._roots, rng.is_generator)
        for node in walk:
            if type(node.value) not in graph.SCALARS and _is_own(node.value):
                walk.look_around(node)
                self._nodes[node.path] = node
            elif not node.is_data:
                self._watch(node)
        self._shape, self.may_lack_some = self._present_shape(), False
        self._searches += 1
        if self._searches >= _FREE_SEARCHES:
            self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE

    def _watch(self, node: Node) -> None:
        if node.value is None:
            owner: Any = node.parent and node.parent.value
            if type(owner) is tuple:
                return
            if issubclass(type(owner), type) and members.is_installed(owner.__module__):
                return  # a library's default, which instances override
            if node.parent is None or len(self._empty) + len(self._unset) >= _MOST_WATCHED:
                return
            attributes, name = members.attributes(owner) or {}, node.step[2]
            if type(name) is str and name in attributes:
                self._unset.append((attributes, name))
            else:
                self._empty.append(node)
        elif type(node.value) not in graph.SCALARS and len(self._containers) < _MOST_WATCHED:
            if type(node.value) in (dict, list):
                self._containers += [node.value] if len(node.value) <= graph.LONG else []
            elif not members.is_code(node.value):
                found = members.attributes(node.value)
                self._containers += [] if found is None else [found]

    def _present_shape(self) -> object:
        """This runs for every batch."""
        shape: list[object] = [*map(len, self._containers)]
        for attributes, name in self._unset:
            shape.append(type(attributes.get(name)))
        for node in self._empty:
            shape.append(type(_look_again(node)))
        return shape


def _is_own(value: Any) -> bool:
    return rng.is_generator(value) and not rng.is_global(value)


def _look_again(node: Node) -> Any:
    try:
        return node.look_again()
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
