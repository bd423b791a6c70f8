"""Deciding, for each call of an export function, whether it gets the stand-ins."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sturdyloader.nnunet.resampling import known, self_check
from sturdyloader.nnunet.resampling.stand_ins import with_stand_ins
from sturdyloader.text.log import say_once

_STARRED = inspect.Parameter.VAR_POSITIONAL  # such arguments cannot be passed on by name
_checked: dict[tuple[Any, ...], bool] = {}


def export(stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
    if arguments.get("return_probabilities"):  # every class is wanted at full size
        return None
    try:
        logits_name = next(iter(call.signature.parameters))
        logits, manager = arguments[logits_name], _label_manager(arguments)
        resample = arguments["configuration_manager"].resampling_fn_probabilities
        if not (
            known.is_stock_resampling(resample)
            and known.is_stock_manager(manager)
            and known.are_plain_logits(logits, manager)
        ):
            return None
        if edit := known.edit_in_export(stock, resample, manager):
            _say_left_alone(stock, edit)
            return None
        switches = [name for name, value in arguments.items() if value is True]
        settings = resample.keywords, manager.has_regions, len(logits), logits.dtype, switches
        key = stock, resample.func, type(manager), repr(settings)
        if key not in _checked:
            _checked[key] = self_check.agrees(stock, arguments, logits_name)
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
        "It needs as much memory as without sturdyloader."
    )
