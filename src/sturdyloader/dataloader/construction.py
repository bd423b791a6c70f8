"""What is noted and changed when a DataLoader is made: its name, and its number of workers."""

import multiprocessing
import os
import sys
import traceback
from collections import Counter
from typing import Any

from torch.utils.data import IterableDataset

from sturdyloader.engine.runtime import runtime_of
from sturdyloader.objects import members
from sturdyloader.policy import Policy
from sturdyloader.text import log
from sturdyloader.text.causes import printable

_USUAL_DEPTH = 2
_made: Counter[str] = Counter()


def note(loader: Any, given: dict[str, Any], policy: Policy) -> None:
    """`given` are the keywords of its constructor, which has just run."""
    runtime = runtime_of(loader)
    if runtime.is_constructed:
        return
    runtime.is_constructed = True
    runtime.has_chosen_depth = given.get("prefetch_factor") is not None
    name = printable(f"{type(loader.dataset).__name__} ({_calling_line()})")
    _made[name] += 1
    runtime.name = name if _made[name] == 1 else f"{name} {_made[name]}"
    if policy.num_workers is not None and not multiprocessing.current_process().daemon:
        _set_workers(loader, policy.num_workers, name)


def _calling_line() -> str:
    """The innermost one of the user's own, or else of a library other than torch."""
    library = ""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package not in ("sturdyloader", "torch") and package not in sys.stdlib_module_names:
            place = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
            if not members.is_installed(module):
                return place
            library = library or place
    return library


def _set_workers(loader: Any, workers: int, name: str) -> None:
    if isinstance(loader.dataset, IterableDataset) and workers > 1 and loader.num_workers < 2:
        log.warn_once(
            f"{name} keeps num_workers={loader.num_workers}: each worker would repeat a stream "
            "that does not split itself. If this one does, change the number in the program."
        )
        return
    changes: dict[str, Any] = {"prefetch_factor": loader.prefetch_factor or _USUAL_DEPTH}
    if not workers:
        changes = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
    vars(loader).update(changes, num_workers=workers)
