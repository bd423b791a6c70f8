"""What the code that loads a dataset's samples does with the objects that the dataset holds."""

import functools
import types
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from sturdyloader.objects import bytecode, graph, members
from sturdyloader.objects.bytecode import Name, Use
from sturdyloader.objects.flow import Flow
from sturdyloader.objects.graph import Node
from sturdyloader.objects.statements import statements

_DATA = (np.ndarray, np.generic, torch.Tensor, set, dict, *members.SEQUENCES)
_ENTRIES = {"__getitem__", "__getitems__", "__call__", "__next__", "forward", "apply", "transform"}


class LoadingCode:
    """The functions among `nodes`. A node that is asked about stands for the container it is in."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._reads: Counter[Name] = Counter()
        self._scans: set[Name] = set()
        self._uses: defaultdict[Name, Counter[Use]] = defaultdict(Counter)
        self._functions = [node for node in nodes if type(node.value) is types.FunctionType]
        self._used = _used(self._functions)
        for each in self._used:
            self._reads.update(name for _, name in bytecode.reads(*each))
            self._scans.update(name for _, name in bytecode.scans(*each))
            for _, name, use in bytecode.uses(*each):
                self._uses[name][use] += 1

    def reads(self, node: Node) -> bool:
        return self._times_read(node) > 0

    def reads_beyond_counting(self, node: Node) -> bool:
        return self._times_read(node) > _counts(self._tally(node))

    def reads_items(self, node: Node) -> bool:
        """Whether it does more with a container than count in it and test it."""
        uses = self._tally(node)
        return self._times_read(node) > _counts(uses) + uses[Use.TEST]

    def scans(self, node: Node) -> bool:
        return not self._scans.isdisjoint(_ways_to(node))

    def uses(self, node: Node) -> set[Use]:
        return {*self._tally(node)}

    def attributes_used(self, owner: Node) -> set[str]:
        """Return those that have a `Use` through `self`, which need not exist yet."""
        classes = {each.__name__ for each in type(owner.value).__mro__}
        return {name for each, name in self._uses if each in classes}

    def changes_more_than(self, nodes: Iterable[Node]) -> bool:
        """Whether it changes anything else that it reads beyond counting."""
        changed = {way for way, uses in self._uses.items() if {*uses} - {Use.TEST}}
        reads = Counter(name for _, name in self._reads.elements())
        for (_, name), uses in self._uses.items():
            reads[name] -= _counts(uses)
        return any(reads[name] > 0 for _, name in changed.difference(*map(_ways_to, nodes)))

    def depends_on_history(self, node: Node) -> bool:
        """Whether samples read what earlier ones wrote there, and not only after a miss."""
        ways, uses, kind = _ways_to(node), self.uses(node), type(node.value)
        is_dict = issubclass(kind, dict) and Use.ASSIGN_ITEM in uses
        if is_dict and (Use.REMOVE in uses or self._flow.expects_misses(ways)):
            return False
        is_handle = not (kind in graph.SCALARS or issubclass(kind, _DATA))
        is_cache = self._flow.is_written_on_miss_only(ways, is_handle=is_handle)
        return not is_cache and self._flow.reads_old_value(ways)

    def reads_earlier_items(self, node: Node) -> bool:
        """Whether samples go through what others have put there, or look it up with no test."""
        ways, uses = _ways_to(node), self.uses(node)
        if not uses & {Use.ADD, Use.ASSIGN_ITEM}:
            return False
        if self._flow.scans_for_samples(ways, may_evict=bool(uses & {Use.REMOVE, Use.ASSIGN})):
            return self._flow.reads_old_value(ways)
        is_looked_up = Use.ASSIGN_ITEM in uses and self._flow.reads_old_value(ways, by_key=True)
        return is_looked_up and Use.REMOVE not in uses and not self._flow.expects_misses(ways)

    def sometimes_writes(self, node: Node) -> bool:
        """Other objects may have an attribute of the same name."""
        is_attribute = node.named.step[0].startswith(".")
        return self._flow.sometimes_writes(
            {way for way in _ways_to(node) if way[0] or not is_attribute}
        )

    @functools.cached_property
    def _flow(self) -> Flow:
        """A flag that is true by default mostly is, as for `randomize` in MONAI's transforms."""
        flags = {each.value.__code__: _true_by_default(each.value) for each in self._functions}
        return Flow(statements(owner, code, flags.get(code, set())) for owner, code in self._used)

    def _times_read(self, node: Node) -> int:
        return sum(self._reads[way] for way in _ways_to(node))

    def _tally(self, node: Node) -> Counter[Use]:
        return sum((self._uses[way] for way in _ways_to(node) if way in self._uses), Counter())


def _counts(uses: Counter[Use]) -> int:
    return uses[Use.COUNT] + uses[Use.COUNT_ITEM]


def _true_by_default(function: types.FunctionType) -> set[str]:
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    return {
        name for name, each in (defaults | (function.__kwdefaults__ or {})).items() if each is True
    }


def _ways_to(node: Node) -> set[Name]:
    node = node.named
    key, owner = node.step[2], node.parent and node.parent.value
    name = key[-1] if type(key) is tuple else key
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
