"""The attributes, globals and captured variables that a function's code reads and changes."""

import dis
from collections import Counter
from collections.abc import Iterator
from types import CodeType

Name = tuple[str, str]
"""The class through whose `self` a name is reached, if any, and that name."""

ITEM = "[]"  # after a name, for a count that is an item of it

_ADDING = {"append", "appendleft", "extend", "add", "update"}
_MUTATING = _ADDING | {"insert", "setdefault", "pop", "popleft", "popitem", "remove", "clear"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_MOVES = ("COPY", "DUP_TOP", "SWAP", "ROT_", "EXTENDED_ARG")


def reads(owner: str, code: CodeType) -> Iterator[Name]:
    """Adding to a container is not reading it."""
    steps = list(dis.get_instructions(code))
    for before, step, after in zip(steps[-1:] + steps, steps, steps[1:], strict=False):
        is_adding = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _ADDING
        if step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") and not is_adding:
            is_own = before.argval == "self" or before.opname in ("COPY", "DUP_TOP")
            yield owner * (is_own and step.opname == "LOAD_ATTR"), step.argval


def changes(owner: str, code: CodeType) -> Iterator[tuple[Name, bool]]:
    """Yield each with whether it is a count, whose new value is worked out from the old one."""
    steps = [each for each in dis.get_instructions(code) if not each.opname.startswith(_MOVES)]
    names = [_name(owner, *pair) for pair in zip(steps[-1:] + steps, steps, strict=False)]
    loads: dict[int, Name] = {}
    start = 0  # of the statement
    for place, step in enumerate(steps):
        kind = step.opname
        if kind in _LOADS:
            loads[place] = names[place]
            if step.argval in _MUTATING and place - 1 in loads:
                yield loads[place - 1], False
        elif kind in (*_STORES, "STORE_SUBSCR"):
            is_sum = any(map(_is_arithmetic, steps[start:place]))
            used = Counter(name for at, name in loads.items() if at >= start and is_sum)
            is_augmented = _is_in_place(steps[place - 1])
            if kind in _STORES:
                same = [name for name in loads.values() if name[1] == step.argval]
                name = same[-1] if same and is_augmented else names[place]
                yield name, is_augmented or name in used
            else:
                end = _start_of(steps, place - 2) - 2 if is_augmented else place - 1  # of the key
                if container := loads.get(_start_of(steps, end) - 1):
                    is_count = is_augmented or used[container] > 1
                    yield (container[0], container[1] + ITEM * is_count), is_count
        if kind.startswith(("STORE_", "POP_", "JUMP_", "RETURN_", "FOR_")):
            start = place + 1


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
