"""A cheap checksum of a batch, to tell whether a replayed stream is the same stream.

Stored states hold these numbers, so the order in which `_fold` reads a value must never change.
"""

import itertools
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_ELEMENTS = 1024  # read from a leaf that has more
_DEPTH = 12


def fingerprint(value: Any, checksum: int) -> int:
    """Fold `value` into `checksum`. Addresses and hash order have no part in the result."""
    return _fold(value, checksum, 0, {})


def _fold(value: Any, checksum: int, depth: int, seen: dict[int, Any]) -> int:
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="backslashreplace"), checksum)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value, checksum)
    if isinstance(value, numbers.Number | np.generic):
        return zlib.crc32(repr(value).encode(), checksum)
    if isinstance(value, torch.Tensor):
        return _fold(_as_array(value), checksum, depth, seen)
    if isinstance(value, np.ndarray):
        checksum = zlib.crc32(repr(value.shape).encode(), checksum)
        step = value.size // _ELEMENTS | 1  # odd, so that the sample does not stay in one column
        array = np.asarray(value)
        if array.dtype.kind in "biufcmMSU" and array.dtype.char not in "gG":  # no padding in these
            return zlib.crc32(array.flat[::step].tobytes(), checksum)
        value = array.ravel()[::step].tolist()
    checksum = zlib.crc32(type(value).__qualname__.encode(), checksum)
    if depth >= _DEPTH or id(value) in seen:
        return checksum
    if not isinstance(value, tuple | frozenset):  # whether those are shared is chance
        seen[id(value)] = value
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        total = sum(_fold(item, 0, depth + 1, seen) for item in items)
        return zlib.crc32(str(total).encode(), checksum)
    parts = value if isinstance(value, list | tuple) else _state(value)
    for part in itertools.islice(parts, 0, None, len(parts) // _ELEMENTS | 1):
        checksum = _fold(part, checksum, depth + 1, seen)
    return checksum


def _state(value: Any) -> tuple[Any, ...]:
    """Return what pickle would keep of an object, or nothing for one that it would refuse."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return ()
    if isinstance(reduced, str):
        return ()
    return (*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None))


def _as_array(tensor: torch.Tensor) -> Any:
    try:
        plain = tensor.detach().as_subclass(torch.Tensor)
        if plain.is_floating_point() and plain.element_size() < 4:
            plain = plain.view(torch.int16 if plain.element_size() == 2 else torch.uint8)
        return np.from_dlpack(plain)
    except Exception:  # sparse, nested, quantised and other tensors that NumPy cannot show
        return str(tensor)
