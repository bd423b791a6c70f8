"""What a source remembers in plain sight: numbers that it counts with, and lists that it fills.

A checksum shows such state only once it has affected a batch, and a schedule may take hours to.
"""

import dis
import inspect
import itertools
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sturdyloader.objects import graph, members
from sturdyloader.objects.graph import Node

_ENTRIES = {"__getitem__", "__getitems__", "__call__", "__next__", "forward", "apply", "transform"}
_ADDING = {"append", "appendleft", "extend", "add", "update"}
_PLACES = ("ATTR", "GLOBAL", "DEREF")


def numbers(parts: Mapping[str, Any]) -> dict[str, int]:
    """Return, by path, the integers that `restore` can put back."""
    return {path: node.value for path, node in _integers(parts).items()}


def restore(parts: Mapping[str, Any], values: Mapping[str, int]) -> None:
    owners = dict(reversed(_nodes(parts))) if values else {}
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        if owner in owners and (found := members.attributes(owners[owner].value)) is not None:
            found[name] = value


def _integers(parts: Mapping[str, Any]) -> dict[str, Node]:
    """An instance's attribute hides its class's, which has the same path."""
    found = reversed(_nodes(parts))
    return {path: node for path, node in found if type(node.value) is int and _is_attribute(node)}


class Sizes:
    """The integers in a dataset, and the lengths of its containers."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._nodes = _nodes(parts)
        self._sizes: dict[str, float] = {}
        for path, node in reversed(self._nodes):
            if type(node.value) in (int, float):
                self._sizes[path] = node.value
            elif members.is_container(node.value):
                self._sizes[path] = members.size(node.value)

    def changed_since(self, earlier: "Sizes", *kinds: type) -> list[Node]:
        return [
            node
            for path, node in self._nodes
            if issubclass(type(node.value), kinds)
            and self._sizes.get(path) != earlier._sizes.get(path)
        ]

    def iterators(self) -> list[Node]:
        """Return those that hide their place, such as a generator or an `itertools.cycle`."""
        return [node for _, node in self._nodes if _is_running_iterator(node.value)]

    def first_read(self, suspects: Iterable[Node]) -> str | None:
        """Name one that the dataset's code reads. Counting up or adding to it is not reading."""
        functions = [node for _, node in self._nodes if type(node.value) is types.FunctionType]
        suspects = list(suspects)
        read = {name for code in _used(functions if suspects else []) for name in _reads(code)}
        return next((node.path for node in suspects if _name_of(node) in read), None)


def _nodes(parts: Mapping[str, Any]) -> list[tuple[str, Node]]:
    return [(node.path, node) for node in graph.Walk(parts, lambda _: False) if not node.is_data]


def _is_attribute(node: Node) -> bool:
    return node.step[0] == ".{}"


def _name_of(node: Node) -> Any:
    """Return the name by which code reaches it, or the container that it is in."""
    while node.parent and node.step[0].startswith("["):
        node = node.parent
    key = node.step[2]
    return key[-1] if type(key) is tuple else key


def _is_running_iterator(value: Any) -> bool:
    if type(value) is types.GeneratorType:
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def _used(functions: list[Node]) -> list[types.CodeType]:
    """Leave out the methods that loading never names, such as one that prints statistics."""
    methods: dict[str, list[types.CodeType]] = {}
    codes = []
    for node in functions:
        code, (*owners, name) = node.value.__code__, node.value.__qualname__.split(".")
        is_bound = node.parent is not None and type(node.parent.value) is types.MethodType
        if owners and owners[-1] != "<locals>" and name not in _ENTRIES and not is_bound:
            methods.setdefault(name, []).append(code)
        else:
            codes.append(code)
    for code in codes:  # which grows
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        codes += [each for name in code.co_names for each in methods.pop(name, ())]
    return codes


def _reads(code: types.CodeType) -> Iterator[str]:
    uses: Counter[Any] = Counter()
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        action, _, place = step.opname.partition("_")
        if place in _PLACES and action == "LOAD":
            is_method = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            uses[step.argval] += not (is_method and following.argval in _ADDING)
        elif place in _PLACES and action == "STORE":
            uses[step.argval] -= 1
    return (name for name, count in uses.items() if count > 0)
