"""Deciding, for each call of an export function, whether it gets the stand-ins.

Before their first use, an export of small logits must give the same result with and without them.
"""

import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sturdyloader.nnunet.case_files import read_array
from sturdyloader.nnunet.resampling import supported
from sturdyloader.nnunet.resampling.by_class import with_stand_ins
from sturdyloader.nnunet.substitution import StandIn
from sturdyloader.text.log import say_once

_STARRED = inspect.Parameter.VAR_POSITIONAL  # such arguments cannot be passed on by name
_checked: dict[tuple[Any, ...], bool] = {}


_TARGET = 5, 8, 7
_TRIALS = (  # the shape of the logits, their spacing, and the value of one of them
    (_TARGET, [1.0, 1.0, 1.0], np.nan),
    (_TARGET, [1.0, 1.0, 1.0], 1.0),
    ((4, 5, 6), [1.0, 1.0, 1.0], np.nan),
    ((2, 5, 6), [9.0, 1.0, 1.0], np.nan),
    ((4, 5, 6), [1.0, 1.0, 1.0], 1.0),
    ((2, 5, 6), [9.0, 1.0, 1.0], 1.0),
    ((2, *_TARGET[1:]), [9.0, 1.0, 1.0], 1.0),
)


def export(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (arguments := _arguments_with_stand_ins(stock, args, kwargs)) is not None:
        threads = torch.get_num_threads()
        try:
            return stock(**arguments)
        except (AttributeError, TypeError):
            # A fork may use the resampled logits in a way that the small ones did not show.
            # If the error has another cause, the stock call raises it again.
            torch.set_num_threads(threads)
    result = stock(*args, **kwargs)
    if arguments is not None:
        _say_left_alone(stock)
    return result


def _arguments_with_stand_ins(
    stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    try:
        call = inspect.signature(stock).bind(*args, **kwargs)
    except TypeError:  # the stock call words it better
        return None
    arguments = dict(zip(call.signature.parameters, call.args, strict=False)) | call.kwargs
    if any(call.signature.parameters[name].kind is _STARRED for name in call.arguments):
        _say_left_alone(stock)
        return None
    try:
        logits_name = next(iter(call.signature.parameters))
        logits, manager = arguments[logits_name], _label_manager(arguments)
        resample = arguments["configuration_manager"].resampling_fn_probabilities
        if not (
            supported.is_stock_resampling(resample)
            and supported.is_stock_manager(manager)
            and supported.are_plain_logits(logits, manager)
        ):
            return None
        if edit := supported.edit_in_export(stock, resample, manager):
            _say_left_alone(stock, edit)
            return None
        switches = [name for name, value in arguments.items() if value is True]
        settings = resample.keywords, manager.has_regions, len(logits), logits.dtype, switches
        key = stock, resample.func, type(manager), repr(settings)
        if key not in _checked:
            _checked[key] = _agrees(stock, arguments, logits_name)
        if _checked[key]:
            return with_stand_ins(arguments, len(logits))
    except (AttributeError, KeyError):  # a fork with other parameters or managers
        pass
    _say_left_alone(stock)
    return None


def _label_manager(arguments: dict[str, Any]) -> Any:
    if "label_manager" in arguments:
        return arguments["label_manager"]
    dataset = arguments["dataset_json_dict_or_file"]
    if isinstance(dataset, str):
        dataset = json.loads(Path(dataset).read_text())
    return arguments["plans_manager"].get_label_manager(dataset)


def _say_left_alone(
    stock: Callable[..., Any], reason: str = "this release exports in another way"
) -> None:
    say_once(
        f"leaving nnU-Net's {stock.__name__} alone, as {reason}. "
        "It resamples every class at once, as without sturdyloader."
    )


def _agrees(stock: Callable[..., Any], arguments: dict[str, Any], logits_name: str) -> bool:
    logits, configuration = arguments[logits_name], arguments["configuration_manager"]
    resamples = supported.changes_shape(configuration.resampling_fn_probabilities)
    threads = torch.get_num_threads()
    try:
        for shape, spacing, value in _TRIALS if resamples else _TRIALS[:2]:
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
        return _content(read_array(path, "seg"))
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return {name: _content(array) for name, array in arrays.items()}
    return path.read_bytes()


def _content(array: Any) -> Any:
    if isinstance(array, tuple):
        return tuple(map(_content, array))
    return array.shape, array.dtype, array.tobytes()
