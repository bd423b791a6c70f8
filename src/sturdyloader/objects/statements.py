"""A function's statements, with what each reads and writes and which may come next."""

import bisect
import dis
from collections.abc import Set
from dataclasses import dataclass, field
from types import CodeType

from sturdyloader.objects import bytecode
from sturdyloader.objects.bytecode import Name, Use

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LEAVING = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_EMPTY = (*_GOING, "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_OUTPUT = {"write", "writerow", "dump", "log", "close", "release"}  # no sample gains from these
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


@dataclass(eq=False)
class Statement:
    """Instructions that always run together, so a condition is a statement of its own."""

    code: CodeType
    line: int | None = None  # on which it ends
    steps: list[dis.Instruction] = field(default_factory=list)
    reads: set[Name] = field(default_factory=set)  # other than to work out their own new values
    scans: set[Name] = field(default_factory=set)
    writes: set[Name] = field(default_factory=set)
    overwrites: set[Name] = field(default_factory=set)  # whatever they held
    resets: set[Name] = field(default_factory=set)  # without putting anything of the sample there
    own_names: set[str] = field(default_factory=set)
    only_reports: bool = False  # what it reads serves for nothing but logging or raising
    following: list["Statement"] = field(default_factory=list)
    handlers: list["Statement"] = field(default_factory=list)

    @property
    def ending(self) -> str:
        return self.steps[-1].opname

    @property
    def is_condition(self) -> bool:
        return "_IF_" in self.ending and len(self.following) == 2

    @property
    def stores_a_choice(self) -> bool:
        """Whether it stores the value of earlier statements, as after `self.file or open()`."""
        effects = (dis.stack_effect(each.opcode, each.arg) for each in self.steps)
        return self.ending.startswith("STORE_") and sum(effects) < 0

    @property
    def is_empty(self) -> bool:
        return all(each.opname.startswith(_EMPTY) for each in self.steps)

    def words(self, *kinds: str) -> set[object]:
        """Return the names and constants of the instructions of those kinds."""
        values = [each.argval for each in self.steps if any(kind in each.opname for kind in kinds)]
        # From Python 3.13, one instruction may deal with two variables.
        return {word for each in values for word in (each if type(each) is tuple else [each])}


def statements(owner: str, code: CodeType, flags: Set[str]) -> list[Statement]:
    """The variables in `flags` are taken to be true."""
    steps = dis.Bytecode(code)
    tries = getattr(steps, "exception_entries", ())  # Python 3.10 has jumps instead
    lines = {place: line for start, end, line in code.co_lines() for place in range(start, end)}
    found: list[Statement] = []
    for step in steps:
        if not found or step.is_jump_target or _is_last(found[-1].steps[-1]):
            found.append(Statement(code))
        found[-1].steps.append(step)
        found[-1].line = lines.get(step.offset)
    starts = [each.steps[0].offset for each in found]

    def at(offset: int) -> Statement:
        return found[bisect.bisect_right(starts, offset) - 1]

    for place, each in enumerate(found):
        if not each.ending.startswith(_LEAVING + _GOING):
            each.following += found[place + 1 : place + 2]
        if each.steps[-1].opcode in _JUMPS:
            targets = each.handlers if each.ending.startswith("SETUP_") else each.following
            targets.append(at(each.steps[-1].argval))
        if each.ending.endswith(("_TRUE", "_FALSE")) and set() < each.words("LOAD_") <= flags:
            del each.following[each.ending.endswith("_FALSE")]
    for entry in tries:
        at(entry.start).handlers.append(at(entry.target))
    for offset, name in bytecode.reads(owner, code):
        at(offset).reads.add(name)
    for offset, name in bytecode.scans(owner, code):
        at(offset).scans.add(name)
    for offset, word in bytecode.own_names(owner, code):
        at(offset).own_names.add(word)
    for offset, name, use in bytecode.uses(owner, code):
        if use is not Use.TEST:
            _note_write(at(offset), offset, name, use)
    line = None  # that goes on with a report
    for each in reversed(found):
        is_part = line is not None and each.line == line and not each.writes
        each.only_reports = is_part or _only_reports(each, found)
        line = each.line if each.only_reports and not each.is_condition else None
    return found


def _only_reports(statement: Statement, body: list[Statement]) -> bool:
    """The later statements have been judged."""
    if statement.is_condition:
        sides = {*map(_past_reports, statement.following)}
        return len(sides) == 1 or any(each.ending == "RAISE_VARARGS" for each in sides)
    if statement.ending == "STORE_FAST":
        variable = statement.steps[-1].argval
        readers = [each for each in body if variable in each.words("LOAD_FAST")]
        return bool(readers) and all(each.only_reports for each in readers)
    if statement.ending == "POP_TOP" and not statement.writes:
        return bytecode.logs(statement.steps) or bool(statement.words("_ATTR", "_METHOD") & _OUTPUT)
    return statement.ending == "RAISE_VARARGS"


def _past_reports(statement: Statement) -> Statement:
    seen = set()
    while (statement.is_empty or statement.only_reports) and statement.following:
        if statement in seen:
            break
        seen.add(statement)
        statement = max(statement.following, key=lambda each: each.steps[0].offset)
    return statement


def _is_last(step: dis.Instruction) -> bool:
    return step.opcode in _JUMPS or step.opname.startswith(bytecode.ENDS + _LEAVING)


def _note_write(statement: Statement, offset: int, name: Name, use: Use) -> None:
    statement.writes.add(name)
    steps, after = statement.steps, statement.following
    is_store = offset == steps[-1].offset  # and not a method
    if is_store and use is Use.ASSIGN_ITEM:
        overwrites = len(steps) > 1 and steps[-2].opname in _CONSTANTS
    else:
        overwrites = use is Use.ASSIGN and not (is_store and name in statement.reads)
    if overwrites:
        statement.overwrites.add(name)
    if use is Use.REMOVE or (overwrites and statement.words("LOAD_FAST") <= {"self"}):
        statement.resets.add(name)
    is_swap = any(each.steps[0].opname.startswith("STORE_") for each in after)
    if overwrites or (is_store and not is_swap):
        statement.reads.discard(name)
