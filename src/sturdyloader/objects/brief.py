"""A short `repr` that runs none of the user's code, so that the engine's thread may call it."""

import dataclasses
import datetime
import pathlib
import reprlib
from typing import Any

import numpy as np
import torch

from sturdyloader.objects import members

_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_LIBRARY_VALUES = (pathlib.PurePath, np.generic, datetime.date, torch.dtype, torch.device)


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        kind = type(x)
        try:
            if kind in (bytes, bytearray) and len(x) > self.maxother:
                return f"<{len(x):,} bytes>"
            is_value = issubclass(kind, _LIBRARY_VALUES) and members.is_library(kind.__module__)
            if kind in _PLAIN or kind in _CONTAINERS or is_value:
                return super().repr1(x, level)
            if kind in (np.ndarray, torch.Tensor):
                return self._array(x, level)
            if level > 0 and (fields := _fields(x)):
                shown = [f"{name}={self.repr1(value, level - 1)}" for name, value in fields]
                shown[self.maxtuple :] = ["..."] * (len(shown) > self.maxtuple)
                return f"{kind.__name__}({', '.join(shown)})"
        except Exception:
            pass
        return f"<{kind.__name__}>"

    def _array(self, array: Any, level: int) -> str:
        if array.ndim == 0 or (array.ndim == 1 and "int64" in str(array.dtype)):  # as indices are
            return self.repr1((array[: self.maxlist + 1] if array.ndim else array).tolist(), level)
        return f"<{type(array).__name__} {tuple(array.shape)} of {array.dtype}>"


def _fields(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, tuple):
        return list(zip(getattr(kind, "_fields", ()), tuple.__iter__(value), strict=False))
    return list((members.attributes(value) or {}).items()) if dataclasses.is_dataclass(kind) else []


_brief = _Brief()
_brief.maxlevel, _brief.maxlist, _brief.maxtuple = 3, 16, 16
_brief.maxstring = _brief.maxother = 200
brief = _brief.repr
