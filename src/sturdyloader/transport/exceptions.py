"""Exceptions across processes, piece by piece, so that one bad piece does not lose the rest."""

import contextlib
import copy
import itertools
import pickle
import reprlib
import types
from dataclasses import dataclass
from typing import Any, cast

import tblib

from sturdyloader.errors import LoaderError
from sturdyloader.text import causes
from sturdyloader.transport.codec import dumps

_MOST_LINKS = 50  # of a chain that are sent whole. Its root always is

NOTE_FILE = "<note>"
"""The file name of a frame that only shows a note."""


@dataclass(frozen=True)
class _Piece:
    """A value, or its repr where the value cannot make the trip."""

    data: bytes | None
    text: str

    @classmethod
    def of(cls, value: Any) -> "_Piece":
        data, text = None, f"<{type(value).__qualname__}>"
        with contextlib.suppress(Exception):
            text = reprlib.repr(value)
        with contextlib.suppress(Exception):
            data = dumps(value)
        return cls(data, text)

    def rebuild(self) -> Any:
        if self.data is not None:
            with contextlib.suppress(Exception):
                return pickle.loads(self.data)
        return self.text


@dataclass(frozen=True)
class PackedException:
    whole: _Piece | None  # for a class that says how it is pickled
    cls: _Piece
    base_arguments: tuple[_Piece, ...]
    attributes: dict[str, _Piece]
    members: "tuple[PackedException, ...]"
    frames: list[tblib.Traceback]  # unlinked, as pickle would recurse through the links
    cause: "PackedException | None"
    context: "PackedException | None"
    suppress_context: bool
    message: str
    text: str
    summary: str

    def rebuild(self) -> BaseException:
        """Return the exception as it was, or else a `LoaderError` with its text and frames."""
        try:
            error = self._instance()
        except Exception:
            error = LoaderError(
                f"a worker raised an exception that cannot be rebuilt:\n{self.text}"
            )
            notes = self.attributes.get("__notes__")
            if notes is not None:
                vars(error)["__notes__"] = notes.rebuild()
        else:
            if causes.message(error) != self.message:
                add_note(error, f"In the worker it read: {self.text}")
        error.__cause__ = self.cause.rebuild() if self.cause else None
        error.__context__ = self.context.rebuild() if self.context else None
        error.__suppress_context__ = self.suppress_context
        return error.with_traceback(_real_frames(_linked(self.frames)) if self.frames else None)

    def _instance(self) -> BaseException:
        cls = self.cls.rebuild()
        error = self.whole.rebuild() if self.whole else None
        if type(error) is not cls:
            # The class's own __init__ may want other arguments than those it passed on.
            base = _builtin_base(cls)
            arguments = [piece.rebuild() for piece in self.base_arguments]
            if self.members:
                arguments.append([member.rebuild() for member in self.members])
            error = base.__new__(cls, *arguments)
            base.__init__(error, *arguments)
        for name, piece in self.attributes.items():
            with contextlib.suppress(Exception):
                BaseException.__setattr__(error, name, piece.rebuild())
        assert isinstance(error, BaseException)
        return error


def pack(error: BaseException, outer: tuple[BaseException, ...] = ()) -> PackedException:
    cls, outer = type(error), (*outer, error)
    base = _builtin_base(cls)

    def pack_link(link: BaseException | None) -> PackedException | None:
        if link is None or len(outer) > _MOST_LINKS or any(link is each for each in outer):
            return None
        return pack(causes.root(link) if len(outer) == _MOST_LINKS else link, outer)

    group: Any = error if isinstance(error, causes.GROUP) else None
    arguments = (group.message,) if group else base.__reduce__(error)[1]
    has_own_pickle = cls.__reduce__ is not base.__reduce__
    return PackedException(
        whole=_Piece.of(error) if has_own_pickle else None,
        cls=_Piece.of(cls),
        base_arguments=tuple(map(_Piece.of, arguments)),
        attributes={name: _Piece.of(value) for name, value in _attributes(error).items()},
        members=tuple(pack(member, outer) for member in group.exceptions) if group else (),
        frames=_unlinked(error.__traceback__),
        cause=pack_link(error.__cause__),
        context=None if error.__context__ is error.__cause__ else pack_link(error.__context__),
        suppress_context=error.__suppress_context__,
        message=causes.message(error),
        text=causes.type_and_message(error),
        summary=causes.summary(error),
    )


def summary(error: BaseException | PackedException) -> str:
    return error.summary if isinstance(error, PackedException) else causes.summary(error)


def rebuilt(error: BaseException | PackedException) -> BaseException:
    return error.rebuild() if isinstance(error, PackedException) else error


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, also for frozen exceptions and for Python 3.10."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def with_notes_shown(error: BaseException) -> BaseException:
    """Python 3.10 prints no notes, so there each becomes the name of a frame in the traceback."""
    if not hasattr(BaseException, "add_note"):
        for note in reversed(getattr(error, "__notes__", ())):
            code = {"co_filename": NOTE_FILE, "co_name": str(note)}
            frame = {"f_globals": {}, "f_code": code, "f_lineno": 1}
            entry = {"tb_frame": frame, "tb_lineno": 1, "tb_next": None}
            first = _real_frames(tblib.Traceback.from_dict(entry))
            first.tb_next, error.__traceback__ = error.__traceback__, first
    return error


def _unlinked(frames: types.TracebackType | None) -> list[tblib.Traceback]:
    entries, entry = [], frames and tblib.Traceback(frames)
    while entry is not None:
        entries.append(entry)
        entry.tb_next, entry = None, entry.tb_next
    return entries


def _linked(entries: list[tblib.Traceback]) -> tblib.Traceback:
    copies = list(map(copy.copy, entries))
    for entry, following in itertools.pairwise(copies):
        entry.tb_next = following
    return copies[0]


def _real_frames(frames: tblib.Traceback) -> types.TracebackType:
    # From a generator, which has no caller while it is suspended. Otherwise the rebuilt frames
    # would refer to ours, and that cycle would keep the iterator's workers alive.
    # They keep it suspended, by way of `frames`: in Python 3.12 it would remember who closed it.
    frames.maker = (each.as_traceback() for each in [frames])
    return cast(types.TracebackType, next(frames.maker))


def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _attributes(error: BaseException) -> dict[str, Any]:
    found = dict(vars(error))
    for cls in type(error).__mro__:
        for name, member in vars(cls).items():
            # Slots, and fields such as ImportError.name. AttributeError.obj may be the dataset.
            is_field = isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
            if is_field and (cls, name) != (AttributeError, "obj") and name != "exceptions":
                value = getattr(error, name, None)
                if value is not None:
                    found[name] = value
    return found
