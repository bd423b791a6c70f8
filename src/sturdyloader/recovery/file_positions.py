"""The positions in the files that a dataset opened before its workers started.

Forks share them. A dataset may count on that, as when its workers each take the next record, so
they stay shared while it only reads on. A worker that seeks gets a position of its own, because
with a shared one it would now and then read from another worker's place.
"""

import functools
import io
import os
import re
from collections.abc import Callable
from typing import Any

from sturdyloader.errors import LoaderError
from sturdyloader.objects import graph
from sturdyloader.platform import shared_files

BUFFERED = (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom)
READS = "read", "readall", "readinto"

_DESCRIPTOR_NAME = re.compile("(^|_)(fd|fileno|descriptor|file|handle)$", re.IGNORECASE)


def arrange(parts: dict[str, Any], workers: int, *, is_stream: bool, is_first: bool) -> None:
    """Call it in each worker, before the dataset runs."""
    if not (readers := shared_files.readers()):
        return
    walk, shared, numbers = graph.Walk(parts, is_file), set(), set()
    for node in walk:
        if type(node.value) is int and is_first and _DESCRIPTOR_NAME.search(str(node.step[2])):
            numbers.add(node.value)
        elif is_file(node.value) and (descriptor := descriptor_of(node.value)) in readers:
            walk.look_around(node)
            if is_stream or not isinstance(node.value, BUFFERED):  # or it seeks, as in a gzip file
                shared.add(descriptor)
                if workers > 1 or not is_stream:
                    _SharedPosition(node.value, descriptor, node.path)
    if numbers.intersection(readers) and workers > 1:
        _separate_on_lseek(numbers)
    # What is left belongs to native code, which seeks and buffers where we cannot see it.
    for descriptor in set(readers) - shared - numbers:
        shared_files.separate(descriptor)


def is_file(value: Any) -> bool:
    return issubclass(type(value), (*BUFFERED, io.FileIO))


def layers(file: Any) -> list[Any]:
    """Return the file and those beneath it. The last makes the system calls."""
    if not isinstance(file, BUFFERED):
        return [file]
    return [file, *layers(file.buffer if isinstance(file, io.TextIOWrapper) else file.raw)]


def descriptor_of(file: Any) -> int:
    """Return -1 for one that is closed, in memory, or in an archive."""
    try:
        return int(layers(file)[-1].fileno())
    except (OSError, ValueError, AttributeError):
        return -1


class _SharedPosition:
    """Follows this worker's reads of a file, up to the seek that gives it its own position."""

    def __init__(self, file: Any, descriptor: int, path: str) -> None:
        self._descriptor, self._path = descriptor, path
        self._is_buffered = isinstance(file, BUFFERED)
        self._position = shared_files.first_position(descriptor) or 0  # if no other has read
        self._has_read = False
        *upper, raw = layers(file)
        for layer in (*upper, raw):  # a seek within the buffer does not reach the next
            layer.seek = functools.partial(self._seek, layer.seek, layer is raw)
        for name in READS if isinstance(raw, io.FileIO) else ():
            setattr(raw, name, functools.partial(self._read, getattr(raw, name)))

    def _seek(self, seek: Callable[..., int], is_raw: bool, offset: int, whence: int = 0, /) -> int:
        is_absolute = whence != os.SEEK_CUR
        if is_absolute and not self._has_read:
            shared_files.separate(self._descriptor, self._position)
        result = seek(offset, whence)  # if it has read, this may rewind the file for the next epoch
        if is_raw:
            self._position = result if is_absolute else self._position + offset
        if is_absolute:
            shared_files.separate(self._descriptor, self._position)
        return result

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        result, self._has_read = read(*arguments), True
        self._position += result if isinstance(result, int) else len(result or b"")
        is_at_risk = self._is_buffered and shared_files.is_shared(self._descriptor)
        if is_at_risk and os.lseek(self._descriptor, 0, os.SEEK_CUR) != self._position:
            raise LoaderError(
                f"several workers read {self._path}, which was opened before they started. They "
                "share its position, so each would get arbitrary pieces of it. For each to read it "
                "all, open it in __iter__ or seek() first. For each to take the next record, open "
                "it with buffering=0."
            )
        return result


def _separate_on_lseek(descriptors: set[int]) -> None:
    lseek = os.lseek

    def separating(descriptor: int, offset: int, whence: int, /) -> int:
        if whence != os.SEEK_CUR and descriptor in descriptors:
            shared_files.separate(descriptor)
        return lseek(descriptor, offset, whence)

    os.lseek = separating
