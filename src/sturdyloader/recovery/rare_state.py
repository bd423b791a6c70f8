"""What a map-style dataset remembers from other batches than the one that is checked.

A cache is filled by any batch that a new copy loads. So what the dead worker had changed, and the
witness leaves as it was, may be more than a cache, and only a replay is sure to restore it.
Without one, the code has to show that samples do not depend on it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from sturdyloader.objects import counters, graph, members, watch
from sturdyloader.objects.bytecode import Use
from sturdyloader.objects.counters import Numbers, Slot
from sturdyloader.objects.graph import Node
from sturdyloader.objects.loading_code import LoadingCode

_COUNTING = {Use.COUNT, Use.COUNT_ITEM}
_ASSIGNING = {Use.ASSIGN, Use.ASSIGN_ITEM}
_FILLING = {Use.ASSIGN_ITEM, Use.TEST}


class RareState(NamedTuple):
    unchecked: str = ""  # the path of something that only a replay is sure to restore
    lost: str = ""  # and of something that samples depend on, and that no anchor has
    counts: frozenset[Slot] = frozenset()  # that can be put back if there is no replay
    needs_later_batches: bool = False  # as the last good sample is theirs, and not the witness's


class Search:
    """`nodes` are those of a new copy that has loaded the witness, which changed the `touched`.

    With `has_rest`, the batches after the witness can be loaded again too.
    """

    def __init__(
        self, code: LoadingCode, nodes: list[Node], touched: list[Node], *, has_rest: bool
    ) -> None:
        self._code, self._nodes, self._has_rest = code, nodes, has_rest
        self._by_path = {node.path: node for node in reversed(nodes)}
        self._touched = {node.named.path: node.named for node in touched}
        # What is set up once, such as a file, is the same in each part of a `ConcatDataset`.
        self._set_up = {_kind(n) for n in touched if n.named.value is n.named.look_again_or_none()}
        self._unfilled = {node.named.path for node in touched if _is_empty(node.value)}

    def find(
        self, changed: Collection[str], moved: set[Slot], recorded: Numbers, *, is_shared: bool
    ) -> RareState:
        """`changed` and `moved` are the dead worker's. What is shared has outlived it."""
        code, dicts = self._code, counters.dicts_of(recorded)
        numbers = {slot: node for slot in moved if (node := self._holder(slot))}
        paths = (self._by_path.get(path) or self._new_attribute(path) for path in sorted(changed))
        found = [node for node in paths if node]
        others = [node for node in found if not self._is_checked(node)]
        known = [*filter(code.reads_beyond_counting, [*others, *numbers.values()])]
        unwatched = [] if is_shared else [*filter(self._may_have_changed, self._nodes)]
        # One that is filled in one go, such as a dict of open files, is the same in a new copy.
        growing = [node for node in found if watch.size_of(node.path) in changed]
        drawn_on = [*filter(code.reads_earlier_items, growing)]
        unchecked = known + drawn_on + unwatched
        lost = [node for node in known if node.path not in dicts and self._is_collection(node)]
        counts = [slot for slot, node in numbers.items() if not lost and self._is_count(node)]
        put_back = {numbers[slot].path for slot in counts}
        put_back |= {node.path for node in known if counters.slot_of(node) in counts}
        put_back |= {n.path for n in found if n.path in dicts and Use.COUNT_ITEM in code.uses(n)}
        history = filter(self._is_history, [*known, *filter(code.sometimes_writes, unwatched)])
        lost += [node for node in (*drawn_on, *history) if node.path not in put_back]
        caches = [node for node in self._touched.values() if code.uses(node) <= _FILLING]
        return RareState(
            unchecked[0].path if unchecked else "",
            lost[0].path if lost else "",
            frozenset(counts),
            self._has_rest and (bool(known) or code.changes_more_than(caches)),
        )

    def _may_have_changed(self, node: Node) -> bool:
        """No worker watches the items of an array or a long container."""
        if not (_is_long(node.value) and self._code.uses(node) & {Use.ASSIGN_ITEM, Use.COUNT_ITEM}):
            return False
        return self._code.reads_beyond_counting(node) and not self._is_checked(node)

    def _is_history(self, node: Node) -> bool:
        code, uses = self._code, self._code.uses(node)
        if self._is_like_touched(node):
            return False
        # A set of bad samples that is only tested spares work, and a cache may list its keys.
        lists_keys = Use.REMOVE in uses and self._is_beside_cache(node)
        if uses <= {Use.ADD, Use.REMOVE, Use.TEST} and (lists_keys or not code.reads_items(node)):
            return False
        return code.depends_on_history(node)

    def _is_collection(self, node: Node) -> bool:
        """Whether samples read the items of a container that is only added to or taken from."""
        uses = self._code.uses(node) - {Use.TEST}
        if type(node.value) in (int, float) or not uses or uses & _ASSIGNING:
            return False
        return self._code.reads_items(node) and not self._is_beside_cache(node)

    def _is_checked(self, node: Node) -> bool:
        return self._is_like_touched(node) and not self._collects(node)

    def _is_like_touched(self, node: Node) -> bool:
        is_like = node.path in self._touched or _kind(node) in self._set_up
        return is_like and node.path not in self._unfilled

    def _collects(self, node: Node) -> bool:
        """Whether earlier batches' items are read from a set or dict.

        Unlike a list, these do not grow again when the witness is loaded twice.
        """
        code = self._code
        if type(node.value) is set:
            return Use.ADD in code.uses(node) and code.reads_items(node)
        return Use.ASSIGN_ITEM in code.uses(node) and code.scans(node)

    def _is_count(self, node: Node) -> bool:
        """One beside a cache may be its size or its cursor."""
        counts = self._code.uses(node) & _COUNTING and self._code.reads_beyond_counting(node)
        return bool(counts) and not self._is_beside_cache(node)

    def _is_beside_cache(self, node: Node) -> bool:
        if (owner := node.parent) is None:
            return False
        beside = [_attribute(owner, name) for name in self._code.attributes_used(owner)]
        beside = [self._by_path.get(each.path, each) for each in beside]
        return any(map(self._is_cache, beside + [n for n in self._nodes if n.parent is owner]))

    def _is_cache(self, node: Node) -> bool:
        """What the witness sets up is right after the later batches, whatever is put back."""
        if type(node.value) is bool or (self._has_rest and node.path in self._touched):
            return False
        if (uses := self._code.uses(node)) & _COUNTING:
            return False
        if uses & _ASSIGNING:
            return self._code.reads(node)
        return uses >= {Use.ADD, Use.TEST} and self._code.reads_items(node)

    def _holder(self, slot: Slot) -> Node | None:
        path, kind, key = slot
        if (owner := self._by_path.get(path)) is None:
            return None
        return owner.named if kind == "item" else _attribute(owner, str(key), 0)

    def _new_attribute(self, path: str) -> Node | None:
        owner, _, name = path.rpartition(".")
        return _attribute(self._by_path[owner], name) if owner in self._by_path else None


def _attribute(owner: Node, name: str, value: object = None) -> Node:
    return Node(value, owner, (".{}", getattr, name))


def _kind(node: Node) -> tuple[type, object]:
    owner = node.named.parent and node.named.parent.value
    return owner if isinstance(owner, type) else type(owner), node.named.step[2]


def _is_long(value: object) -> bool:
    is_array = issubclass(type(value), np.ndarray | torch.Tensor)
    return is_array or (members.is_container(value) and members.size(value) > graph.LONG)


def _is_empty(value: object) -> bool:
    if type(value) is set:
        return not value
    return members.is_container(value) and not members.size(value)
