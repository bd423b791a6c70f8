"""The nnU-Net trainer that a loader works for."""

import contextlib
import datetime
import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

from sturdyloader.platform.ranks import this_process
from sturdyloader.randomness import rng
from sturdyloader.text import log

TRAINING, VALIDATION = "training", "validation"
_HOOKS, _ROLE, _LOADERS = "_sturdyloader_hooks", "_sturdyloader_role", "_sturdyloader_loaders"


def calling_trainer() -> Any:
    """Return the trainer among this thread's callers, or None. Its loaders do not refer to it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if hasattr(type(caller), "print_to_log_file"):
                return caller
    return None


def log_writer(trainer: Any) -> Callable[[str], None] | None:
    """Return a function that adds to the training log. nnU-Net's own is silent except on rank 0."""
    path = getattr(trainer, "log_file", None)

    def write(text: str) -> None:
        with contextlib.suppress(OSError), open(str(path), "a", errors="replace") as log:
            log.write(f"{datetime.datetime.now()}: sturdyloader: {text}\n")

    return write if path else None


def results_folder(trainer: Any) -> str | None:
    folder = getattr(trainer, "output_folder", None)
    return os.path.abspath(folder) if folder else None


def role_of(trainer: Any, augmenter: Any) -> str:
    """nnU-Net starts both loaders before it gives them their names: that for training first."""
    if _ROLE not in vars(augmenter):
        count = vars(trainer)[_LOADERS] = vars(trainer).get(_LOADERS, 0) + 1
        is_validation = count % 2 == 0 or getattr(trainer, "dataloader_val", None) is augmenter
        is_training = not is_validation or getattr(trainer, "dataloader_train", None) is augmenter
        vars(augmenter)[_ROLE] = TRAINING if is_training else VALIDATION
    return str(vars(augmenter)[_ROLE])


def batches_before(trainer: Any, role: str) -> int:
    """Return how many the epochs so far have taken, which is not 0 under `--c`."""
    name = "num_iterations_per_epoch" if role == TRAINING else "num_val_iterations_per_epoch"
    return int(getattr(trainer, "current_epoch", 0) * getattr(trainer, name, 0))


def seed_epoch(seed: int, trainer: Any, start: Callable[[], Any]) -> Any:
    """So that dropout and the like go on under `--c` as they would have."""
    rng.seed_all(rng.derive(seed, this_process().rank or 0, trainer.current_epoch))
    return start()


def warn(trainer: Any, text: str) -> None:
    log.warn(text)
    if write := log_writer(trainer):
        write(text)


class ErrorsLogged:
    """nnU-Net's log would just stop. An error that passes through two of these is logged once."""

    def __init__(self, write: Callable[[str], None] | None) -> None:
        self._write = write

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, StopIteration)
        if self._write is not None and is_failure and "_is_logged" not in vars(error):
            vars(error)["_is_logged"] = True
            text = "".join(traceback.format_exception(error))
            self._write(f"this error was raised:\n{text.rstrip()}")


def around(
    trainer: Any, name: str, hook: Callable[[Any, Callable[[], Any]], Any], *, base: bool = False
) -> None:
    """Have this trainer's method called through `hook`, whichever subclass has overridden it.

    With `base`, it is the first definition of the method, which an override may never call.
    The class holds the wrapper: an attribute that referred to the trainer would keep it alive.
    """
    classes = type(trainer).__mro__[:: -1 if base else 1]
    owner = next((cls for cls in classes if name in vars(cls)), None)
    vars(trainer).setdefault(_HOOKS, {})[name] = hook
    if owner is None or hasattr(method := vars(owner)[name], _HOOKS):
        return

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = vars(self).get(_HOOKS, {})
        if (own := hooks.pop(name, None)) is None:  # or this is a call of super()
            return method(self, *args, **kwargs)
        try:
            return own(self, lambda: method(self, *args, **kwargs))
        finally:
            hooks[name] = own

    vars(wrapper)[_HOOKS] = True
    setattr(owner, name, wrapper)


def hook_of(trainer: Any, name: str) -> Any:
    return vars(trainer).get(_HOOKS, {}).get(name)


def with_errors_logged(trainer: Any, call: Callable[[], Any]) -> Any:
    with ErrorsLogged(log_writer(trainer)):
        return call()
