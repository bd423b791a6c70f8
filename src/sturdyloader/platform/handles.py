"""Descriptors, or on Windows handles, that close with their owner and are not inherited.

`Region` is the same for a mapping of shared memory.
"""

import multiprocessing.connection
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from sturdyloader.platform import locks

if sys.platform == "win32":
    import _winapi

    _close, _set_inheritable = _winapi.CloseHandle, os.set_handle_inheritable
    _duplicate = multiprocessing.reduction.duplicate
else:
    _close, _set_inheritable = os.close, os.set_inheritable
    _duplicate = os.dup


class _Closable(Protocol):
    def close(self) -> None: ...


_open: "weakref.WeakSet[_Closable]" = weakref.WeakSet()

fork_lock = locks.RLock()
"""Held across every fork. Take it for a change that a child must not see half done."""


def on_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def close_in_children(resource: _Closable) -> None:
    with fork_lock:
        _open.add(resource)


class Handle:
    """Owns one descriptor."""

    _close = staticmethod(_close)  # at exit, a finalizer may outlast this module's globals
    _descriptor = -1  # if Ctrl-C cuts `__init__` short

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        close_in_children(self)

    @classmethod
    def copy_of(cls, descriptor: int) -> "Handle":
        return cls(_duplicate(descriptor))

    @classmethod
    def inherited(cls, descriptor: int) -> "Handle":
        """Take over what another process has passed, and pass it on to no further one."""
        _set_inheritable(descriptor, False)
        return cls(descriptor)

    def keep_in_forks(self) -> None:
        with fork_lock:
            _open.discard(self)

    def fileno(self) -> int:
        return self._descriptor

    def duplicate(self) -> "Handle":
        return self.copy_of(self._descriptor)

    def detach(self) -> int:
        """Give up the descriptor, so that it survives a fork."""
        descriptor, self._descriptor = self._descriptor, -1
        return descriptor

    def close(self) -> None:
        descriptor = self.detach()
        if descriptor >= 0:
            self._close(descriptor)

    def __del__(self) -> None:
        self.close()


class Passed:
    """A descriptor that reaches a child of multiprocessing, however that is started."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> Any:
        if sys.platform == "win32":
            return Passed, (_copy_for_child(self.descriptor),)
        return _receive, (multiprocessing.reduction.DupFd(self.descriptor),)


def _receive(duplicate: Any) -> Passed:
    return Passed(duplicate.detach())


def _copy_for_child(descriptor: int) -> Any:
    starter: Any = multiprocessing.context.get_spawning_popen()
    return starter.duplicate_for_child(descriptor)


def reduce_pipe(value: Any) -> Any:
    """On Windows a pipe's own pickle opens only once, and this one in each worker. Else None."""
    if sys.platform == "win32" and type(value) is multiprocessing.connection.PipeConnection:
        return type(value), (_copy_for_child(value.fileno()), value.readable, value.writable)
    return None


def _close_inherited() -> None:
    try:
        for resource in list(_open):
            resource.close()
    finally:
        fork_lock.release()


on_fork(
    before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=_close_inherited
)


class Region:
    """A segment in this process's address space, for as long as this object lives."""

    address = 0
    size = 0

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, False),
        }
