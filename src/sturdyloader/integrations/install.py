"""`install()`: put the stock classes on supervised workers.

`sturdyloader run` loads this module into every Python process, so it imports next to nothing until
a loader is used.
"""

from __future__ import annotations

import functools
import os
import sys

from sturdyloader.import_hook import patch_now_and_on_import
from sturdyloader.text.log import say_once, warn_once

TYPE_CHECKING = False  # importing typing would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from sturdyloader.policy import Policy

    Patch = Callable[[ModuleType], None]

_policy: Policy | None = None
_NOT_SET = ("", "0", "false", "no", "off")


def install(policy: Policy | None = None) -> None:
    """Run torch's `DataLoader`, batchgenerators' augmenters and subclasses on supervised workers.

    It works before or after they are imported, and may be called again. Loaders that start from
    now on use `policy`; without one, that of an earlier call, or else the environment's.
    With `STURDYLOADER_DISABLE=1` it does nothing.
    """
    global _policy
    if os.environ.get("STURDYLOADER_DISABLE", "").strip().lower() not in _NOT_SET:
        say_once("not active, because STURDYLOADER_DISABLE is set.")
        return
    if policy is not None:
        from sturdyloader.policy import resolve

        _policy = resolve(policy)
    patch_now_and_on_import(_patch_for)
    if _policy is not None or os.environ.get("STURDYLOADER_SEED"):
        _seed_once(_current_policy().seed)


@functools.lru_cache(1)
def _seed_once(seed: int | None) -> None:
    if seed is not None:
        from sturdyloader.integrations.seeding import seed_program

        seed_program(seed)


def follow_accelerate() -> None:
    """For our own loaders, so that `Accelerator.prepare()` keeps them without `install()`."""
    patch_now_and_on_import(_accelerate_patch_for)


def _confirm() -> None:
    say_once("active. Data loading workers are supervised and replaced if they die.")


def _refuse(loader: Any) -> None:
    from sturdyloader.torch_private import unsupported

    raise unsupported("the DataLoader makes its iterator in another way")


def _patch_torch(module: ModuleType) -> None:
    if not (hasattr(module, "_BaseDataLoaderIter") and hasattr(module.DataLoader, "_get_iterator")):
        module.DataLoader.__iter__ = _refuse  # or it would go on unsupervised, and not say so
        return
    stock_init = module._BaseDataLoaderIter.__init__

    @functools.wraps(stock_constructor := module.DataLoader.__init__)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        from sturdyloader.dataloader import construction

        stock_constructor(self, *args, **kwargs)
        if not hasattr(type(self), "stats"):  # ours have a policy of their own
            construction.note(self, kwargs, _current_policy())

    def _get_iterator(self: Any) -> Any:
        from sturdyloader.dataloader import iterators

        if not self.num_workers:
            say_once(
                "active. A loader has no workers (num_workers=0), so a crash in it ends the run."
            )
        elif not iterators.uses_threads(self):
            _confirm()
        return iterators.iterator_for(self, _policy)

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """Some libraries make the iterator themselves, and may have imported its class already."""
        loader = args[0] if args else kwargs.get("loader")
        choice, workers = None, getattr(loader, "num_workers", 0)
        if workers and not hasattr(cls, "runs_on_sturdyloader"):
            from sturdyloader.integrations.foreign_iterators import new_iterator

            choice = new_iterator(cls, loader, _policy)
        if choice is not None and not isinstance(choice, str):
            _confirm()
            return choice
        iterator: Any = object.__new__(cls)
        if choice is not None:
            iterator._sturdyloader_obstacle = choice
        return iterator

    @functools.wraps(stock_init)
    def __init__(self: Any, loader: Any) -> None:
        from sturdyloader.torch_private import warning_origin

        warning_origin.skip_our_frames()
        if not hasattr(self, "runs_on_sturdyloader") and loader.num_workers:
            name = f"{type(loader).__module__}.{type(loader).__qualname__}"
            why = vars(self).get("_sturdyloader_obstacle", "it brings its own workers")
            warn_once(f"leaving {name} alone, as {why}. Its workers are not supervised.")
        stock_init(self, loader)

    module.DataLoader.__init__, module.DataLoader._get_iterator = construct, _get_iterator
    module._BaseDataLoaderIter.__new__ = staticmethod(__new__)
    module._BaseDataLoaderIter.__init__ = __init__


def _patch_augmenter(cls: Any) -> None:
    stock_next, stock_finish, stock_del = cls.__next__, cls._finish, cls.__del__
    is_finalizing = sys.is_finalizing

    def _start(self: Any) -> None:
        _augmenters().start(self, _policy)
        _confirm()

    def __next__(self: Any) -> Any:
        return _augmenters().next_batch(self, functools.partial(stock_next, self))

    def _finish(self: Any, timeout: float = 10, force: bool = False) -> None:
        if "_sturdyloader_run" in vars(self):
            _augmenters().finish(self, timeout, force)
        elif getattr(self, "_processes", None):
            stock_finish(self)

    def __del__(self: Any) -> None:
        if is_finalizing():  # multiprocessing's exit hook has run, and any module may be gone
            return
        if "_sturdyloader_run" in vars(self):
            _augmenters().abandon(self)
        stock_del(self)

    @functools.cache
    def _augmenters() -> Any:
        from sturdyloader.integrations.batchgenerators import augmenters

        return augmenters

    cls._start, cls.__next__, cls._finish, cls.__del__ = _start, __next__, _finish, __del__


def _patch_ordered(module: ModuleType) -> None:
    cls = module.MultiThreadedAugmenter
    stock_init = cls.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from sturdyloader.integrations.batchgenerators.augmenters import without_semaphores

        if type(self)._start is not cls._start:  # it may hand the events to workers of its own
            stock_init(self, *args, **kwargs)
        else:
            with without_semaphores():
                stock_init(self, *args, **kwargs)

    cls.__init__ = __init__
    _patch_augmenter(cls)


def _patch_unthreaded(module: ModuleType) -> None:
    cls = module.SingleThreadedAugmenter
    stock_next = cls.__next__

    def __next__(self: Any) -> Any:
        from sturdyloader.integrations.batchgenerators.augmenters import unthreaded_run

        if (run := unthreaded_run(self, _policy)) is None:
            return stock_next(self)
        _confirm()
        return run.next_batch()

    cls.__next__ = __next__


_PATCHES: dict[str, Patch] = {
    "torch.utils.data.dataloader": _patch_torch,
    "batchgenerators.dataloading.multi_threaded_augmenter": _patch_ordered,
    "batchgenerators.dataloading.single_threaded_augmenter": _patch_unthreaded,
    "batchgenerators.dataloading.nondet_multi_threaded_augmenter": (
        lambda module: _patch_augmenter(module.NonDetMultiThreadedAugmenter)
    ),
}


def _accelerate_patch_for(name: str) -> Patch | None:
    if name != "accelerate.data_loader":
        return None
    from sturdyloader.integrations import accelerate

    return accelerate.patch


def _patch_for(name: str) -> Patch | None:
    if not name.startswith(("nnunetv2.", "totalsegmentator.", "batchgenerators.utilities.")):
        return _PATCHES.get(name)
    from sturdyloader.nnunet import patches

    return patches.patch_for(name, _current_policy)


def _current_policy() -> Policy:
    from sturdyloader.policy import resolve

    return resolve(_policy)
