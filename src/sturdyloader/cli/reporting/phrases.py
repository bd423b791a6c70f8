"""Times, counts and ranks as the report spells them."""

import time
from collections.abc import Iterable

from sturdyloader.events.records import Record
from sturdyloader.text.units import size_text


def moment(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.localtime(seconds))


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.1f} s"


def many(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def ranks(numbers: Iterable[int | None]) -> str:
    """Such as "ranks 0-3, 7", or nothing for a job without ranks."""
    known = sorted({number for number in numbers if number is not None})
    spans: list[list[int]] = []
    for number in known:
        if spans and spans[-1][-1] == number - 1:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    text = ", ".join("-".join(map(str, span)) for span in spans)
    return text and f"rank{'s' * (len(known) > 1)} {text}"


def memory(use: Record) -> str:
    share = f"{use['memory'] / (use['limit'] or 1):.0%}"
    sizes = f"{size_text(use['memory'])} of {size_text(use['limit'])}"
    return f"{sizes} ({share}; the limit is from {use['limit_from']})"
