"""Reading the stack of another thread that goes on running.

A finalizer that runs in the middle of a read may let that thread pop the frame, and Python 3.11
and 3.12 then crash. `f_locals` runs finalizers when it drops what its last call has copied, and
that copy keeps the thread's objects alive. In 3.11, making a frame's object may run the collector.
"""

import ctypes
import functools
import gc
import operator
import sys
from collections.abc import Callable
from types import CellType, FrameType
from typing import Any, TypeVar, cast

_T = TypeVar("_T")

# 3.11.0 shows other threads a frame that it is already clearing (CPython's gh-99729).
ARE_READABLE = sys.version_info[:3] != (3, 11, 0)

_POINTER = ctypes.sizeof(ctypes.c_void_p)


def innermost() -> dict[int, FrameType]:
    """By the ids of the threads."""
    return _without_collector(sys._current_frames)


def caller_of(frame: FrameType) -> FrameType | None:
    caller: FrameType | None = _without_collector(functools.partial(getattr, frame, "f_back"))
    return caller


def self_of(frame: FrameType) -> Any:
    """Return None unless it is a method's."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    try:
        value = _read_self(frame)
        return value.cell_contents if type(value) is CellType else value
    except (NameError, ValueError):  # it has been deleted
        return None


def _without_collector(read: Callable[[], _T]) -> _T:
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        try:  # with no bytecode in between, no other thread finds the collector off
            steps: tuple[Callable[[], Any], ...] = gc.disable, read, gc.enable
            # In a variable, the result would form a cycle with this frame, and keep all others.
            return cast(_T, [*map(operator.call, steps)][1])
        except Exception:
            gc.enable()
            raise
    return read()


# The two releases without PyFrame_GetVar no longer change their structures.
if sys.version_info >= (3, 12):
    _get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _read_self(frame: FrameType) -> Any:
        return _get_variable(frame, "self")

elif sys.version_info >= (3, 11):

    class _Variables(ctypes.Structure):
        _fields_ = (("before", ctypes.c_void_p * 9), ("first", ctypes.py_object))

    class _Frame(ctypes.Structure):
        _fields_ = (("before", ctypes.c_void_p * 3), ("variables", ctypes.POINTER(_Variables)))

    def _read_self(frame: FrameType) -> Any:
        read = operator.attrgetter("variables.contents.first")
        return _without_collector(functools.partial(read, _Frame.from_address(id(frame))))

else:

    def _read_self(frame: FrameType) -> Any:
        code = frame.f_code
        cells = code.co_cellvars
        place = code.co_nlocals + cells.index("self") if "self" in cells else 0
        address = id(frame) + FrameType.__basicsize__ + (place - 1) * _POINTER
        return ctypes.py_object.from_address(address).value
