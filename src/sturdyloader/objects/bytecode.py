"""The attributes, globals and captured variables that a function's code reads and changes."""

import dis
import enum
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, takewhile
from types import CodeType

Name = tuple[str, str]
"""The class through whose `self` a name is reached, if any, and that name."""


class Use(enum.Enum):
    COUNT = enum.auto()  # its new value is worked out from the old one
    COUNT_ITEM = enum.auto()
    ASSIGN = enum.auto()
    ASSIGN_ITEM = enum.auto()
    ADD = enum.auto()  # without a key
    REMOVE = enum.auto()
    TEST = enum.auto()  # with `in`, `len` or `if`


_METHODS = {
    **dict.fromkeys(["append", "appendleft", "extend", "add", "insert"], Use.ADD),
    **dict.fromkeys(["discard", "remove", "pop", "popleft", "popitem"], Use.REMOVE),
    **dict.fromkeys(["update", "setdefault"], Use.ASSIGN_ITEM),
    "clear": Use.ASSIGN,
}
_WRITE_ONLY = {"append", "appendleft", "extend", "add", "update", "discard", "remove"}
_VIEWS = {"keys", "values", "items"}
_SCANNING = {"list", "tuple", "set", "sorted", "reversed", "iter", "min", "max", "sum", "choice"}
_LOGGING = {"print", "warn", "debug", "info", "warning", "error", "exception", "critical"}
ENDS = ("STORE_", "POP_", "JUMP_", "RETURN_", "FOR_", "RAISE_")  # of a statement or a condition
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = (*_ATTRIBUTES, "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_MOVES = ("COPY", "DUP_TOP", "SWAP", "ROT_", "EXTENDED_ARG")


def reads(owner: str, code: CodeType) -> Iterator[tuple[int, Name]]:
    """Each comes with its instruction's offset. Adding to a container is not reading it."""
    steps, names = _steps(owner, code)
    for step, name, after in zip(steps, names, steps[1:], strict=False):
        is_write = after.opname in _ATTRIBUTES and after.argval in _WRITE_ONLY
        if step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") and not is_write:
            yield step.offset, name


def scans(owner: str, code: CodeType) -> Iterator[tuple[int, Name]]:
    """Return the containers that it goes through, as against looking up a key."""
    steps, names = _steps(owner, code)
    for place, (step, after) in enumerate(pairwise(steps)):
        if step.opname in _LOADS and (
            after.opname == "GET_ITER"
            or (after.opname in _ATTRIBUTES and after.argval in _VIEWS)
            or _called(steps, place + 1) in _SCANNING
        ):
            yield step.offset, names[place]


def uses(owner: str, code: CodeType) -> Iterator[tuple[int, Name, Use]]:
    steps, names = _steps(owner, code)
    loads: dict[int, Name] = {}
    start = 0  # of the statement
    for place, step in enumerate(steps):
        kind, name, use = step.opname, None, None
        if kind in _LOADS:
            loads[place] = names[place]
            name, use = loads.get(place - 1), _METHODS.get(step.argval)
        elif place - 1 in loads and _is_test(steps, place):
            name, use = loads[place - 1], Use.TEST
        elif kind == "DELETE_SUBSCR":
            name, use = loads.get(_start_of(steps, place - 1) - 1), Use.REMOVE
        elif kind in _STORES:
            name, use = _assignment(steps[start:place], start, loads, names[place])
        elif kind == "STORE_SUBSCR":
            name, use = _item_assignment(steps[:place], start, loads)
        if name and use:
            yield step.offset, name, use
        if kind.startswith(ENDS):
            start = place + 1


def own_names(owner: str, code: CodeType) -> Iterator[tuple[int, str]]:
    """Return the attributes of `self`, and the globals and captured variables, that it loads."""
    for step, (holder, name) in zip(*_steps(owner, code), strict=True):
        if step.opname in _LOADS and (holder or step.opname not in _ATTRIBUTES):
            yield step.offset, name


def _assignment(
    value: list[dis.Instruction], start: int, loads: dict[int, Name], name: Name
) -> tuple[Name, Use]:
    if value and _is_in_place(value[-1]):
        same = [each for each in loads.values() if each[1] == name[1]]
        return same[-1] if same else name, Use.COUNT
    return name, Use.COUNT if name in _operands(value, start, loads) else Use.ASSIGN


def _item_assignment(
    steps: list[dis.Instruction], start: int, loads: dict[int, Name]
) -> tuple[Name | None, Use]:
    last = len(steps) - 1
    is_augmented = _is_in_place(steps[last])
    key_end = _start_of(steps, last - 1) - 2 if is_augmented else last
    name = loads.get(_start_of(steps, key_end) - 1)
    is_count = is_augmented or (name and _operands(steps[start:], start, loads)[name] > 1)
    return name, Use.COUNT_ITEM if is_count else Use.ASSIGN_ITEM


def _operands(value: list[dis.Instruction], start: int, loads: dict[int, Name]) -> Counter[Name]:
    """Return the names that a statement has loaded, if it does any arithmetic."""
    is_sum = any(map(_is_arithmetic, value))
    return Counter(name for place, name in loads.items() if place >= start and is_sum)


def _is_test(steps: list[dis.Instruction], place: int) -> bool:
    tests = "CONTAINS_OP", "POP_JUMP", "TO_BOOL", "UNARY_NOT"
    return steps[place].opname.startswith(tests) or _called(steps, place) == "len"


def _called(steps: list[dis.Instruction], place: int) -> str:
    """Return the name of the function, if that instruction calls one with a single argument."""
    if "CALL" not in steps[place].opname:
        return ""
    before = _start_of(steps, place - 1) - 1
    return str(steps[before - (steps[before].opname == "PUSH_NULL")].argval)


def _steps(owner: str, code: CodeType) -> tuple[list[dis.Instruction], list[Name]]:
    """Statements that log or raise are left out, as what they read reaches no sample."""
    steps: list[dis.Instruction] = []
    start = 0
    for step in dis.get_instructions(code):
        if (kind := step.opname) == "RAISE_VARARGS" or (kind == "POP_TOP" and logs(steps[start:])):
            del steps[start:]
        if not kind.startswith(_MOVES):
            steps.append(step)
        if kind.startswith(ENDS):
            start = len(steps)
    return steps, [_name(owner, *pair) for pair in zip(steps[-1:] + steps, steps, strict=False)]


def logs(statement: list[dis.Instruction]) -> bool:
    """Whether it calls a name such as `self.log.info`, and changes no container."""
    loads = [each for each in statement if each.opname.startswith("LOAD_")]
    path = [*loads[:1], *takewhile(lambda each: each.opname in _ATTRIBUTES, loads[1:])]
    changes = any(each.argval in _METHODS for each in loads if each.opname in _ATTRIBUTES)
    return bool(path) and path[-1].opname in _LOADS and path[-1].argval in _LOGGING and not changes


def _name(owner: str, before: dis.Instruction, step: dis.Instruction) -> Name:
    # From Python 3.13, one instruction may deal with two variables.
    last = before.argval[-1] if before.opname.count("FAST") == 2 else before.argval
    is_own = "LOAD_" in before.opname and last == "self"
    return owner * (is_own and step.opname.endswith(("ATTR", "METHOD"))), step.argval


def _is_in_place(step: dis.Instruction) -> bool:
    kind = step.opname
    return kind.startswith("INPLACE_") or (kind == "BINARY_OP" and step.argrepr.endswith("="))


def _is_arithmetic(step: dis.Instruction) -> bool:
    is_lookup = step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
    return step.opname.startswith(("BINARY_", "INPLACE_")) and not is_lookup


def _start_of(steps: list[dis.Instruction], end: int) -> int:
    """Return where the expression that ends at `end` begins."""
    values = 0
    for place in range(end, -1, -1):
        values += dis.stack_effect(steps[place].opcode, steps[place].arg)
        if values > 0:
            return place
    return 0
