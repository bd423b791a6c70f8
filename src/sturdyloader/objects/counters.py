"""What a source remembers in plain sight: numbers that it counts with, and containers it fills.

A checksum shows such state only once it has affected a batch, and a schedule may take hours to.
"""

import dis
import inspect
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from sturdyloader.objects import graph, members
from sturdyloader.objects.graph import Node

Slot = tuple[str, str, str | int]
"""Where a number lies: its owner's path, a key of `members.WRITERS`, and its name."""

Numbers = Mapping[Slot, float]

_Read = tuple[str, str]
"""The class through whose `self` a name is read, if any, and that name."""

_ENTRIES = {"__getitem__", "__getitems__", "__call__", "__next__", "forward", "apply", "transform"}
_ADDING = {"append", "appendleft", "extend", "add", "update"}
_CACHES = (dict, list, set, deque, defaultdict, OrderedDict)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")
_COPIES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")
_ITEM = "[]"  # after a name, for an item of it


def slot_of(node: Node) -> Slot | None:
    """Return None unless it is a number that `restore` can put back."""
    if node.parent is None or node.is_data or not _is_plain(node.step[2], node.value):
        return None
    kind = members.KINDS.get(node.step[1])
    return (node.parent.path, kind, node.step[2]) if kind else None


def _is_plain(key: Any, value: Any) -> bool:
    return type(value) in (int, float) and type(key) in (str, int)


def dicts_of(slots: Iterable[Slot]) -> set[str]:
    """Return the paths of the dicts that those lie in."""
    return {path for path, kind, _ in slots if kind == "item"}


def restore(parts: Mapping[str, Any], numbers: Numbers, whole: Collection[str] = ()) -> None:
    """One whose owner this copy does not have is passed over.

    The dicts at the paths in `whole` lose all other numbers.
    """
    owners = defaultdict(list)  # an object and its classes have the same path
    for node in graph.Walk(parts, lambda _: False) if numbers or whole else ():
        owners[node.path].append(node.value)
    for path in whole:
        for counts in (each for each in owners[path] if isinstance(each, dict)):
            for key, value in [*counts.items()]:
                if _is_plain(key, value) and (path, "item", key) not in numbers:
                    del counts[key]
    for (path, kind, key), number in numbers.items():
        any(members.WRITERS[kind](owner, key, number) for owner in owners[path])


def is_running_iterator(value: Any) -> bool:
    """Whether it hides its place, as a generator or an `itertools.cycle` does."""
    if type(value) is types.GeneratorType:
        return inspect.getgeneratorstate(value) != inspect.GEN_CLOSED
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def first_read(suspects: list[Node], nodes: Iterable[Node]) -> str | None:
    """Name a suspect that the code among `nodes` reads. Adding to a container is not reading."""
    functions = [node for node in nodes if type(node.value) is types.FunctionType and suspects]
    reads = {each for owner, code in _used(functions) for each in _reads(owner, code)}
    return next((node.path for node in suspects if reads & _ways_to(node)), None)


def counted(slots: list[Slot], nodes: list[Node]) -> set[Slot]:
    """Return those that the code among `nodes` works out from their old value, as `+=` does.

    A number that is only assigned is mostly the key of a cache, and means nothing without it.
    """
    functions = [node for node in nodes if type(node.value) is types.FunctionType and slots]
    updates = {each for owner, code in _used(functions) for each in _updates(owner, code)}
    owners = {node.path: node for node in reversed(nodes) if updates}

    def is_updated(owner: Node, kind: str, key: str | int) -> bool:
        if kind == "item":
            return any((each, name + _ITEM) in updates for each, name in _ways_to(owner))
        return not updates.isdisjoint(_ways_through(owner.value, key))

    return {s for s in slots if s[0] in owners and is_updated(owners[s[0]], s[1], s[2])}


def may_measure_cache(slot: Slot, nodes: list[Node]) -> bool:
    """Whether it lies beside a container that is read, and that a new copy has not filled yet."""
    holders = {slot[0]}
    if slot[1] == "item":
        holders |= {node.parent.path for node in nodes if node.parent and node.path == slot[0]}
    empty = [n for n in nodes if type(n.value) in _CACHES and not n.value and n.path != slot[0]]
    return bool(first_read([n for n in empty if n.parent and n.parent.path in holders], nodes))


def _ways_to(node: Node) -> set[_Read]:
    """Return how code reaches it, or the container that it is in."""
    while node.parent and node.step[0].startswith("["):
        node = node.parent
    key, owner = node.step[2], node.parent and node.parent.value
    return _ways_through(owner, key[-1] if type(key) is tuple else key)


def _ways_through(owner: Any, name: Any) -> set[_Read]:
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return {("", name), *((each.__name__, name) for each in classes)}


def _used(functions: list[Node]) -> list[tuple[str, types.CodeType]]:
    """Return code with its class's name, but no method that loading never names."""
    methods: dict[str, list[tuple[str, types.CodeType]]] = {}
    used = []
    for node in functions:
        *_, owner, name = f".{node.value.__qualname__}".replace("<locals>", "").split(".")
        is_bound = node.parent is not None and type(node.parent.value) is types.MethodType
        if owner and name not in _ENTRIES and not is_bound:
            methods.setdefault(name, []).append((owner, node.value.__code__))
        else:
            used.append((owner, node.value.__code__))
    for owner, code in used:  # which grows
        used += [(owner, each) for each in code.co_consts if isinstance(each, types.CodeType)]
        used += [each for name in code.co_names for each in methods.pop(name, ())]
    return used


def _reads(owner: str, code: types.CodeType) -> Iterator[_Read]:
    steps = list(dis.get_instructions(code))
    for before, step, after in zip(steps[-1:] + steps, steps, steps[1:], strict=False):
        is_adding = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _ADDING
        if step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") and not is_adding:
            is_own = before.argval == "self" or before.opname in ("COPY", "DUP_TOP")
            yield owner * (is_own and step.opname == "LOAD_ATTR"), step.argval


def _updates(owner: str, code: types.CodeType) -> Iterator[_Read]:
    """Yield what a statement reads, does arithmetic with, and stores again."""
    loads: list[_Read] = []
    target, has_arithmetic, last = loads[:], False, None
    for step in dis.get_instructions(code):
        name = step.opname
        if name in _COPIES:  # as `+=` does with what it is about to store
            target = target or loads[:]
            continue
        if name in _LOADS:
            loads.append((owner * (last == "self" and name in _LOADS[:2]), step.argval))
        is_operator = name.startswith(("BINARY_", "INPLACE_"))
        has_arithmetic |= is_operator and "SUBSCR" not in name and step.argrepr != _ITEM
        if has_arithmetic and name == "STORE_SUBSCR":
            twice = [each for each, count in Counter(loads).items() if count > 1]
            yield from ((each, key + _ITEM) for each, key in target + twice)
        elif has_arithmetic and name in _STORES:
            yield from (each for each in loads if each[1] == step.argval)
        if name.startswith(("STORE_", "POP_", "JUMP_", "RETURN_", "FOR_")):
            loads, target, has_arithmetic = [], [], False
        last = step.argval
