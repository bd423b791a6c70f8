"""What the code that loads a dataset's samples does with the objects that the dataset holds."""

import types
from collections import Counter, defaultdict
from collections.abc import Iterable

from sturdyloader.objects import bytecode
from sturdyloader.objects.bytecode import Name, Use
from sturdyloader.objects.graph import Node

_ENTRIES = {"__getitem__", "__getitems__", "__call__", "__next__", "forward", "apply", "transform"}


class LoadingCode:
    """The functions among `nodes`. A node that is asked about stands for the container it is in."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._reads: Counter[Name] = Counter()
        self._scans: set[Name] = set()
        self._uses: defaultdict[Name, Counter[Use]] = defaultdict(Counter)
        for each in _used([node for node in nodes if type(node.value) is types.FunctionType]):
            self._reads.update(bytecode.reads(*each))
            self._scans.update(bytecode.scans(*each))
            for name, use in bytecode.uses(*each):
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

    def _times_read(self, node: Node) -> int:
        return sum(self._reads[way] for way in _ways_to(node))

    def _tally(self, node: Node) -> Counter[Use]:
        return sum((self._uses[way] for way in _ways_to(node) if way in self._uses), Counter())


def _counts(uses: Counter[Use]) -> int:
    return uses[Use.COUNT] + uses[Use.COUNT_ITEM]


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
