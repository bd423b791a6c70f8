"""`SharedList`: records that any number of workers read without copying them."""

import array
import errno
import io
import multiprocessing.context
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, SupportsIndex, TypeVar, overload

import numpy as np

from sturdyloader.errors import LoaderError
from sturdyloader.platform import Mapping, Segment, explain_shortage
from sturdyloader.platform.handles import Handle, Passed

_T = TypeVar("_T")


class SharedList(Sequence[_T]):
    """A read-only list whose items lie pickled in one block of shared memory.

    Reading a plain list writes to its items' reference counts, so each worker ends up with its own
    copy. Here each read makes a new object, and changing that does not change the list.
    """

    __module__ = "sturdyloader"
    __slots__ = ("_ends", "_memory", "_segment")

    def __init__(self, items: Iterable[_T] = ()) -> None:
        ends = array.array("Q", [0])

        def write(file: IO[bytes]) -> None:
            pickler = _Pickler()
            for index, item in enumerate(items):
                ends.append(ends[-1] + file.write(pickler.pickled(item, index)))
            file.write(bytes(-ends[-1] % ends.itemsize))
            file.write(ends)

        try:
            self._open(*Segment.holding(write), len(ends) - 1)
        except OSError as error:
            if error.errno in (
                errno.EFBIG,
                errno.ENOSPC,
                errno.ENOMEM,
            ):  # others are the iterable's
                explanation = explain_shortage(error.errno)
                raise LoaderError(f"there is no room for a SharedList. {explanation}") from error
            raise

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: SupportsIndex) -> _T: ...

    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        ends, place = self._ends, operator.index(index)
        if place < 0:
            place += len(ends) - 1
        if not 0 <= place < len(ends) - 1:
            raise IndexError(f"index {index} is out of range for a SharedList of {len(self)}")
        return pickle.loads(self._memory[ends[place] : ends[place + 1]])

    def __iter__(self) -> Iterator[_T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} items>"

    def __copy__(self) -> "SharedList[_T]":
        return self

    def __deepcopy__(self, memo: object) -> "SharedList[_T]":
        return self

    def __reduce__(self) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:
            return SharedList, (list(self),)
        return _attach, (Passed(self._segment.handle.fileno()), len(self._memory), len(self))

    def _open(self, segment: Segment, size: int, count: int) -> None:
        segment.handle.keep_in_forks()  # which may pass the list on
        self._segment = segment
        self._memory = np.asarray(Mapping(segment, size, read_only=True)).data.toreadonly()
        self._ends = self._memory[size - 8 * (count + 1) :].cast("Q")


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)

    def pickled(self, item: Any, index: int) -> bytes:
        self._file.seek(self._file.truncate(0))
        self.memo = {}  # `clear_memo` would keep the size of the largest item's table
        try:
            self.dump(item)
        except Exception as error:
            raise LoaderError(
                f"item {index} cannot go into a SharedList, as it cannot be pickled "
                f"({type(error).__name__}: {error}). Turn it into plain data."
            ) from error
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        """torch would pickle the whole storage with each row that is a view of it."""
        if (torch := sys.modules.get("torch")) is None or not isinstance(value, torch.Tensor):
            return NotImplemented
        from sturdyloader.torch_private import tensors

        return tensors.reduce_without_spare_storage(value)


def _attach(passed: Passed, size: int, count: int) -> "SharedList[Any]":
    shared: SharedList[Any] = SharedList.__new__(SharedList)
    shared._open(Segment(Handle.inherited(passed.descriptor)), size, count)
    return shared
