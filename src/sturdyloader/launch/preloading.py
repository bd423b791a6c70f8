"""What a launcher that is not the trainer's fork may import for its workers.

People choose spawn because a fork is unsafe for their code, and no list of hazards is complete. So
the launcher imports only libraries whose import is known to leave nothing that a fork would break.
"""

import contextlib
import importlib
import threading
from collections.abc import Iterable

import torch

from sturdyloader.objects import members
from sturdyloader.platform import fork_call
from sturdyloader.torch_private import worker_setup as torch_workers

_SAFE = ("numpy", "PIL", "scipy", "skimage", "torch", "torchvision")


def safe_among(modules: Iterable[str]) -> list[str]:
    """In the trainer. A clone of one of these libraries is the user's own code."""
    return [
        name
        for name in modules
        if (package := name.partition(".")[0]) == "sturdyloader"
        or (package in _SAFE and members.is_installed(package))
    ]


def preload(modules: Iterable[str]) -> str | None:
    """Return what makes forking unsafe all the same, as a site's start-up code may."""
    for module in modules:
        with contextlib.suppress(Exception):  # a worker will meet the error and report it
            importlib.import_module(module)
    if torch.cuda.is_initialized() or _forks_are_barred_from_devices():
        return "the launcher has asked for a GPU, which a fork then cannot use"
    for thread in threading.enumerate():
        if not (thread is threading.main_thread() or thread.name.startswith("sturdyloader")):
            return f"the launcher has the thread {thread.name!r}, which a fork would lack"
    return None


def _forks_are_barred_from_devices() -> bool:
    """`torch.cuda.is_available()` is enough for that, and only a fork can tell."""
    try:
        return bool(fork_call.call(torch_workers.is_barred_from_devices, seconds=10))
    except (OSError, fork_call.NoAnswer):
        return False
