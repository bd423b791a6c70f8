"""The random generators that a dataset owns, also those that it makes or replaces as it runs."""

import contextlib
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, cast

from sturdyloader.objects import graph, members
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.objects.counters import Slot
from sturdyloader.objects.graph import Node
from sturdyloader.objects.watch import Watch
from sturdyloader.randomness import rng
from sturdyloader.randomness.watch import StateCache

States = dict[str, bytes]
"""Pickled states, by the paths of their generators."""

_MOST_WATCHED = 256
_GROWING = (dict, list, defaultdict, Counter, OrderedDict)


class RandomState(NamedTuple):
    """The states of the global generators, and of those that a dataset owns."""

    of_globals: bytes | None
    own: States

    @classmethod
    def capture(cls, own: "OwnGenerators") -> "RandomState":
        return cls(rng.capture(), own.capture())

    def drawn_until(self, later: "RandomState") -> dict[str | int, int]:
        """Return a checksum of both states of each generator that has moved.

        The global ones have their numbers for keys.
        """
        moved = [path for path in self.own if later.own.get(path, self.own[path]) != self.own[path]]
        pairs: dict[str | int, Any] = {
            path: (pickle.loads(self.own[path]), pickle.loads(later.own[path]))
            for path in moved[:8]
        }
        if self.of_globals and later.of_globals and self.of_globals != later.of_globals:
            both = zip(rng.unpack(self.of_globals), rng.unpack(later.of_globals), strict=True)
            pairs |= dict(enumerate(both))
        sums = {key: [_checksum(state) for state in pair] for key, pair in pairs.items()}
        return {key: first ^ last for key, (first, last) in sums.items() if first != last}

    def restore(self, own: "OwnGenerators") -> None:
        if self.of_globals is not None:
            rng.restore(self.of_globals)
        own.restore(self.own)

    @classmethod
    @contextlib.contextmanager
    def preserved(cls, own: "OwnGenerators") -> Iterator[None]:
        before = cls.capture(own)
        try:
            yield
        finally:
            if cls.capture(own) != before:
                before.restore(own)

    @staticmethod
    def change(own: "OwnGenerators", *entropy: int) -> None:
        """Have all draw other numbers, which depend only on where they stood and on `entropy`."""
        seed = rng.initial_seed()
        rng.seed_all(rng.derive(rng.mark(), *entropy))
        rng.set_initial_seed(seed)
        own.reseed(*entropy)


class OwnGenerators:
    """It searches on first use, and again when an object has gained or filled an attribute."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._nodes: dict[str, Node] = {}
        self._containers: list[Any] = []
        self._empty: list[Node] = []
        self._unset: list[tuple[dict[str, Any], str]] = []  # attributes that hold None
        self._shape: object = None
        self._caches: defaultdict[str, StateCache] = defaultdict(StateCache)
        self.watch = Watch([])  # of the latest search, which saves a walk
        self.waiting: States = {}  # for generators that this copy has not made yet
        self.with_devices = False  # in the trainer, a GPU's default generator is the model's

    def find(self) -> dict[str, Any]:
        if self._present_shape() != self._shape:
            self._search()
        found = rng.device_generators() if self.with_devices else {}
        for path, node in self._nodes.items():
            if _is_own(value := node.look_again_or_none()) and rng.is_readable(value):
                found[path] = value
        return found

    @property
    def count(self) -> int:
        """How many the last search has found."""
        return len(self._nodes)

    def numbers(self, owners: Container[str] | None = None) -> dict[Slot, float]:
        """Return those of `watch`, after a new search if one is due."""
        if self._present_shape() != self._shape:
            self._search()
        return self.watch.numbers(owners)

    def are_still_none(self) -> bool:
        """Quicker than `find`, for the many datasets that have none."""
        if self._nodes or self.waiting or (self.with_devices and rng.device_generators()):
            return False
        return self._present_shape() == self._shape

    def capture(self) -> States:
        found = self.find().items()
        return {path: self._caches[path].pickled(each) for path, each in found} | self.waiting

    def restore(self, states: States) -> None:
        """A state whose generator does not exist, or is now of another kind, is passed over."""
        for path, generator in self.find().items() if states else ():
            with contextlib.suppress(LookupError, TypeError, ValueError, RuntimeError):
                rng.set_state(generator, pickle.loads(states[path]))

    def wait_for(self, states: States) -> None:
        """Keep those that `restore` has passed over, as the dataset may make their generators."""
        found = self.find() if states else {}
        self.waiting = {path: state for path, state in states.items() if path not in found}

    def has_arrivals(self) -> bool:
        return not self.waiting.keys().isdisjoint(self.find())

    def remove_all_but(self, kept: States) -> bool:
        """Take them out of the dicts that make them on demand. Return whether that was possible."""
        if not (paths := self.find().keys() - kept.keys()) <= self._nodes.keys():
            return False
        new = [self._nodes[path] for path in paths]
        owners = [node.parent and node.parent.look_again_or_none() for node in new]
        if not all(isinstance(owner, dict) for owner in owners):
            return False
        for node, owner in zip(new, owners, strict=True):
            cast(Any, owner).pop(node.step[2])
        return True

    def reseed(self, *entropy: int, but: str = "") -> None:
        """Generators that were in step, as an image's and its mask's may be, stay in step."""
        for path, generator in self.find().items():
            if path != but:
                state = fingerprint(rng.get_state(generator), 0)
                rng.reseed(generator, rng.derive(state, *entropy) % 2**32)

    def _search(self) -> None:
        self._containers, self._empty, self._unset = [], [], []
        self._caches.clear()
        walk, long, found, others = graph.Walk(self._roots, rng.is_generator), {}, [], []
        for node in walk:
            if type(node.value) not in graph.SCALARS and _is_own(node.value):
                walk.look_around(node)
                found.append(node)
                while node.is_data and node.parent:  # more may be added beside it
                    node = node.parent
                long[id(node.value)] = node.value
            elif not node.is_data:
                others.append(node)
                self._add_to_shape(node)
        self._nodes = graph.by_path(found)
        self._containers += [each for each in long.values() if type(each) in _GROWING]
        self._shape, self.watch = self._present_shape(), Watch(others)

    def _add_to_shape(self, node: Node) -> None:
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
            if type(node.value) in _GROWING:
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
            shape.append(type(node.look_again_or_none()))
        return shape


def _checksum(state: Any) -> int:
    """`fingerprint` is slow with the 625 numbers of Python's generator."""
    is_pythons = type(state) is tuple and len(state) == 3 and type(state[1]) is tuple
    return hash(state[1]) if is_pythons else fingerprint(state, 0)


def _is_own(value: Any) -> bool:
    return rng.is_generator(value) and not rng.is_global(value)
