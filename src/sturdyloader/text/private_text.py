"""Text that shows the user's data. The console and errors get it whole, but not the run log."""

from collections.abc import Iterable
from typing import Any


class PrivateText(str):
    """`public` says the same without arguments and values. It is built, never cut from the text."""

    public: str

    def __new__(cls, text: str, public: str = "") -> "PrivateText":
        self = super().__new__(cls, text)
        self.public = public
        return self


def public(text: str) -> str:
    return text.public if isinstance(text, PrivateText) else text


def joined(parts: Iterable[str], separator: str = "") -> PrivateText:
    """Use this to build a sentence, as an f-string would drop what is public."""
    parts = list(parts)
    return PrivateText(separator.join(parts), separator.join(map(public, parts)))


def of_path(path: str) -> PrivateText:
    """The keys in a path such as `dataset.readers['Smith']` may be data."""
    return PrivateText(path, path.partition("[")[0])


def formatted(template: str, **values: Any) -> PrivateText:
    """Like `template.format`, which would drop the public form of the values."""
    shown = {name: public(value) for name, value in values.items()}
    return PrivateText(template.format_map(values), template.format_map(shown))
