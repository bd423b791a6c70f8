"""Quantities as reports spell them."""

MIB = 1 << 20
GIB = 1 << 30


def size(count: float | None) -> str:
    if count is None:
        return "unlimited"
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def number(count: float | None) -> str:
    if count is None:
        return "unlimited"
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
