"""The `state_dict` protocol, for sources that may or may not have it."""

import copy
from typing import Any


def save(source: Any) -> tuple[Any, ...]:
    """Return the source's state in a tuple, which is empty if it keeps none."""
    if hasattr(source, "state_dict") and hasattr(source, "load_state_dict"):
        return (source.state_dict(),)
    return ()


def snapshot(source: Any) -> tuple[Any, ...]:
    return copy.deepcopy(save(source))


def restore(source: Any, saved: tuple[Any, ...]) -> None:
    for state in saved:
        source.load_state_dict(state)
