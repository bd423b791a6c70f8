"""Making an export on small logits with and without the stand-ins, before they are first used."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.resampling import known
from sturdyloader.nnunet.resampling.stand_ins import StandIn, with_stand_ins

_TARGET = 5, 8, 7
_TRIALS = (  # the shape of the logits, their spacing, and the value of one of them
    (_TARGET, [1.0, 1.0, 1.0], np.nan),
    ((4, 5, 6), [1.0, 1.0, 1.0], np.nan),
    ((2, 5, 6), [9.0, 1.0, 1.0], np.nan),
    ((2, *_TARGET[1:]), [9.0, 1.0, 1.0], 1.0),
)


def agrees(stock: Callable[..., Any], arguments: dict[str, Any], logits_name: str) -> bool:
    logits, configuration = arguments[logits_name], arguments["configuration_manager"]
    resamples = known.changes_shape(configuration.resampling_fn_probabilities)
    threads = torch.get_num_threads()
    try:
        for shape, spacing, value in _TRIALS if resamples else _TRIALS[:1]:
            small = arguments | {
                logits_name: _small_logits(logits, shape, value),
                "configuration_manager": StandIn(configuration, spacing=spacing),
                "properties_dict": arguments["properties_dict"] | _small_properties(),
            }
            if _outcome(stock, small) != _outcome(stock, with_stand_ins(small, len(logits))):
                return False
    except Exception:  # this release works in another way
        torch.set_num_threads(threads)
        return False
    return True


def _small_logits(like: Any, shape: tuple[int, ...], value: float) -> Any:
    draws = np.random.default_rng(0)
    values = draws.standard_normal((len(like), *shape)) * 10 ** draws.uniform(-2, 1, shape)
    values[-1, :, :2] = values[0, :, :2] = abs(values[0, :, :2]) * 3  # ties
    values[1, -1, -1, -1] = value
    if isinstance(like, torch.Tensor):
        return torch.from_numpy(values).to(like.dtype)
    return values.astype(like.dtype)


def _small_properties() -> dict[str, Any]:
    return {
        "spacing": [1.0, 1.0, 1.0],
        "shape_after_cropping_and_before_resampling": _TARGET,
        "shape_before_cropping": tuple(size + 1 for size in _TARGET),
        "bbox_used_for_cropping": [[1, size + 1] for size in _TARGET],
    }


def _outcome(stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if "output_file" not in arguments:
        return _content(stock(**arguments))
    with tempfile.TemporaryDirectory() as folder:
        stock(**arguments | {"target_shape": _TARGET, "output_file": str(Path(folder, "small"))})
        return {path.name: _read(path) for path in Path(folder).iterdir()}


def _read(path: Path) -> Any:
    """Equal arrays can make different files, as threads write their blocks in any order."""
    if path.suffix == ".b2nd":
        import blosc2

        return _content(blosc2.open(str(path), mode="r")[...])
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return {name: _content(array) for name, array in arrays.items()}
    return path.read_bytes()


def _content(array: Any) -> Any:
    return array.shape, array.dtype, array.tobytes()
