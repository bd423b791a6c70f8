"""An exception in one line, for logs and reports."""

import builtins
import os
from collections.abc import Callable, Iterator
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import Any

from sturdyloader.errors import LoaderError
from sturdyloader.text.private_text import PrivateText

GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_LONGEST = 300  # characters of one message


def summary(error: BaseException) -> PrivateText:
    """Return its type and message, and those of the exception at the root of its chain."""

    def line(words: Callable[[BaseException], str]) -> str:
        outer, inner = _one_line(words(error)), _one_line(words(root(error)))
        return outer if inner in outer else f"{outer}, caused by {inner}"

    return PrivateText(line(type_and_message), line(public_text))


def public_text(error: BaseException) -> str:
    """For the run log. Our messages and the system's name the data, and others may quote them."""
    if isinstance(error, LoaderError) and error.public_message:
        return f"{_type_name(error)}: {error.public_message}"
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return f"{_type_name(error)}: {os.strerror(error.errno)}"
    names_data = any(
        isinstance(link, LoaderError | MaybeEncodingError) or getattr(link, "filename", None)
        for link in _chain(error)
    )
    return _type_name(error) if names_data else type_and_message(error)


def root(error: BaseException) -> BaseException:
    return list(_chain(error))[-1]


def type_and_message(error: BaseException) -> str:
    text = message(error).strip()
    return f"{_type_name(error)}: {text}" if text else _type_name(error)


def message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        context = None if error.__suppress_context__ else error.__context__
        links = *(error.exceptions if isinstance(error, GROUP) else ()), error.__cause__, context
        error = next((link for link in links if link is not None), None)


def _one_line(text: str) -> str:
    first, *others = filter(str.strip, text.splitlines())
    line = f"{first} {others[0].strip()}" if others and first.endswith(":") else first
    if len(line) > _LONGEST:  # a file's name tends to come last
        line = f"{line[: _LONGEST * 2 // 3]} ... {line[-_LONGEST // 3 :]}"
    return printable(line).rstrip(".")


def printable(text: str) -> str:
    """Spell out what a terminal would take as a command."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _type_name(error: BaseException) -> str:
    kind = type(error)
    is_plain = kind.__module__ in ("builtins", "__main__")
    return kind.__qualname__ if is_plain else f"{kind.__module__}.{kind.__qualname__}"
