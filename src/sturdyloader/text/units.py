"""Quantities as messages spell them and as users type them."""

import re

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SECONDS = {
    word: seconds
    for seconds, words in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
    }.items()
    for word in words.split()
}


def seconds_in(text: str) -> float:
    """Read "90", "2m", "1h 30min", or Slurm's "1:30:00" and "2-00:00:00". Raise `ValueError`."""
    text = text.strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        parts = zip(clock.groups("0"), "dhms", strict=True)
    elif len(text) < 100 and re.fullmatch(rf"({_NUMBER} *[a-z]+ *)+", text):
        parts = zip(re.findall(_NUMBER, text), re.findall("[a-z]+", text), strict=True)
    else:
        return float(text)
    try:
        return float(sum(float(number) * _SECONDS[unit] for number, unit in parts))
    except KeyError:
        raise ValueError(text) from None


def bytes_in(text: str) -> float:
    """Read "4G", "4GB", "4Gi" or "4 GiB", which all count in powers of 1024. Raise `ValueError`."""
    text = text.strip().lower()
    if size := re.fullmatch(rf"{_NUMBER} *([kmgtp]?)i?b?", text):
        return int(float(size[1]) * 1024 ** "_kmgtp".index(size[2] or "_"))
    return float(text)


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def duration_text(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.1f} s"


def number_text(number: float) -> str:
    """Spell it with three significant digits, or whole if it has more."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
