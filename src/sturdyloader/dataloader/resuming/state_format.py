"""Values in a form that `torch.load(weights_only=True)` accepts: part of the state's format."""

import base64
from typing import Any

import numpy as np
import torch

_TAG = "sturdyloader type"


def to_plain(value: Any) -> Any:
    """Objects of other types than these stay as they are."""
    if isinstance(value, bytes):
        return {_TAG: "bytes", "data": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        layout = {"dtype": value.dtype.str, "shape": list(value.shape)}
        return to_plain(value.tobytes()) | layout | {_TAG: kind}
    return _inside(value, to_plain)


def from_plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()  # whatever `map_location` it was loaded with
    if not isinstance(value, dict) or _TAG not in value:
        return _inside(value, from_plain)
    data = base64.b64decode(value["data"])
    if value[_TAG] == "bytes":
        return data
    array = np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
    return array if value[_TAG] == "array" else array[()]


def _inside(value: Any, convert: Any) -> Any:
    if type(value) is dict:
        return {key: convert(part) for key, part in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
