"""Descriptors that close with their owner and are not inherited by forked children."""

import os
import threading
import weakref
from typing import Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


_open: "weakref.WeakSet[_Closable]" = weakref.WeakSet()

fork_lock = threading.RLock()
"""Held across every fork. Take it for a change that a child must not see half done."""


def close_in_children(resource: _Closable) -> None:
    with fork_lock:
        _open.add(resource)


class Handle:
    """Owns one descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        close_in_children(self)

    def fileno(self) -> int:
        return self._descriptor

    def duplicate(self) -> "Handle":
        return Handle(os.dup(self._descriptor))

    def detach(self) -> int:
        """Give up the descriptor, so that it survives a fork."""
        descriptor, self._descriptor = self._descriptor, -1
        return descriptor

    def close(self) -> None:
        descriptor = self.detach()
        if descriptor >= 0:
            os.close(descriptor)

    def __del__(self) -> None:
        self.close()


def _close_inherited() -> None:
    try:
        for resource in list(_open):
            resource.close()
    finally:
        fork_lock.release()


os.register_at_fork(
    before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=_close_inherited
)
