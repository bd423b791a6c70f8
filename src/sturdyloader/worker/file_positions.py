"""The positions in the files that a dataset opened before its workers started.

Forks share them. A dataset may count on that, as when its workers each take the next record, so
they stay shared while it only reads on. A worker that seeks gets a position of its own, because
with a shared one it would now and then read from another worker's place.
"""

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

_DESCRIPTOR_NAME = re.compile("fd|desc|file|handle", re.IGNORECASE)


def arrange(parts: dict[str, Any], workers: int, *, is_stream: bool, is_first: bool) -> None:
    """Call it in each worker, before the dataset runs."""
    if not (readers := shared_files.readers()):
        return
    walk, shared = graph.Walk(parts, is_file), set()
    for node in walk:
        if type(node.value) is int and is_first and _DESCRIPTOR_NAME.search(str(node.step[2])):
            shared.add(node.value)
        elif is_file(node.value) and (descriptor := descriptor_of(node.value)) in readers:
            walk.look_around(node)
            is_buffered = isinstance(node.value, BUFFERED)
            if is_stream or not is_buffered:  # otherwise it seeks, perhaps within a decompressor
                shared.add(descriptor)
                separate_on_seek(node.value, descriptor)
                if is_buffered and workers > 1:
                    _refuse_other_readers(layers(node.value)[-1], descriptor, node.path)
    # What is left belongs to native code, which seeks and buffers where we cannot see it.
    for descriptor in set(readers) - shared:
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


def separate_on_seek(file: Any, descriptor: int) -> None:
    def separating(seek: Callable[..., int]) -> Callable[..., int]:
        def call(offset: int, whence: int = os.SEEK_SET, /) -> int:
            if whence != os.SEEK_CUR:
                shared_files.separate(descriptor)
            return seek(offset, whence)

        return call

    for layer in layers(file):  # a seek within the buffer does not reach the next
        layer.seek = separating(layer.seek)


def _refuse_other_readers(raw: Any, descriptor: int, path: str) -> None:
    """Each would get pieces of the size of its buffer, whether it wants all records or a share."""
    expected = shared_files.first_position(descriptor) or 0

    def checking(read: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal expected
            result = read(*arguments)
            expected += result if isinstance(result, int) else len(result or b"")
            if shared_files.is_shared(descriptor) and raw.tell() != expected:
                raise LoaderError(
                    f"several workers read {path}, which was opened before they started. They "
                    "share its position, so each would get arbitrary pieces of it. For each to "
                    "read it all, open it in __iter__ or seek() first. For each to take the next "
                    "record, open it with buffering=0."
                )
            return result

        return call

    for name in READS if isinstance(raw, io.FileIO) else ():
        setattr(raw, name, checking(getattr(raw, name)))
