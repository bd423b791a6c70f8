"""Accelerate rebuilds each loader as a stock one. Ours get their class and settings back."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sturdyloader.nnunet.substitution import rebind


def patch(module: ModuleType) -> None:
    for name in ("prepare_data_loader", "skip_first_batches"):
        if (stock := vars(module).get(name)) and not hasattr(stock, "runs_on_sturdyloader"):
            rebind(stock, _keeping_settings(stock))


def _keeping_settings(rebuild: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rebuild)
    def wrapper(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return _with_settings(rebuild(dataloader, *args, **kwargs), _innermost(dataloader))

    vars(wrapper)["runs_on_sturdyloader"] = True
    return wrapper


def _inner_name(loader: Any) -> str | None:
    """Return the attribute in which a wrapper for XLA or for sharding keeps the real loader."""
    names = vars(loader) if type(loader).__module__.startswith("accelerate.") else ()
    return next((name for name in ("_loader", "base_dataloader") if name in names), None)


def _innermost(loader: Any) -> Any:
    name = _inner_name(loader)
    return _innermost(vars(loader)[name]) if name else loader


def _with_settings(rebuilt: Any, given: Any) -> Any:
    import torch.utils.data

    from sturdyloader.dataloader.loader import DataLoader
    from sturdyloader.errors import LoaderError

    if not isinstance(given, DataLoader):
        return rebuilt
    if name := _inner_name(rebuilt):
        vars(rebuilt)[name] = _with_settings(vars(rebuilt)[name], given)
    elif type(rebuilt) is torch.utils.data.DataLoader:
        ours = object.__new__(DataLoader)
        vars(ours).update(vars(rebuilt), policy=given.policy, checks=given.checks)
        return ours
    elif given.checks:
        raise LoaderError(
            f"Accelerate has rebuilt this loader as a {type(rebuilt).__qualname__}, which would "
            "not run its checks. Turn use_stateful_dataloader off, or call the checks in the "
            "dataset's __getitem__."
        )
    return rebuilt
