"""Which processes another one has started."""

import contextlib
from pathlib import Path

import psutil

from sturdyloader.platform import IS_LINUX


def children(pid: int) -> list[int]:
    """List the direct children of `pid`, without scanning every process where possible."""
    with contextlib.suppress(OSError):
        if IS_LINUX and (lists := list(Path(f"/proc/{pid}/task").glob("*/children"))):
            return [int(child) for path in lists for child in path.read_text().split()]
    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def descendants(pid: int) -> list[int]:
    return [found for child in children(pid) for found in (child, *descendants(child))]
