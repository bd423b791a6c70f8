"""Deciding whether and how far a loader is accelerated, and saying so."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sturdyloader.nnunet.augmentation import batches, self_check
from sturdyloader.nnunet.substitution import Hooked, can_hook
from sturdyloader.text import log
from sturdyloader.text.causes import printable, summary
from sturdyloader.transport.arena import Arena

_OFF = "fast augmentation is off"


@dataclass
class Acceleration:
    """`loop` is None if the loader reads its crops and builds its batches by itself."""

    pipeline: Callable[..., Any]
    loop: batches.Loop | None

    def substitutions(self, source: Any, arena: Arena) -> Iterator[tuple[Any, str, Any]]:
        """Yield one batch's stand-ins. Call it first, as other stand-ins would count as edits."""
        if not can_hook(source.transforms):  # the trainer has taken them away since
            return
        yield source, "transforms", Hooked(source.transforms, self.pipeline)
        if self.loop is None:
            return
        if reason := batches.obstacle(source):
            log.say_once(f"fast augmentation leaves reading unchanged from now on ({reason}).")
            return
        arguments = source, self.loop, batches.can_defer_properties(source), arena
        yield source, "generate_train_batch", functools.partial(batches.draw, *arguments)


def accelerate(source: Any) -> tuple[Acceleration | None, str]:
    """Also return the line for the log. Call it in the trainer, so a job compiles once."""
    stock = getattr(source, "transforms", None)
    if not can_hook(stock):
        return None, f"{_OFF}, as this loader has no transforms of batchgeneratorsv2."
    if importlib.util.find_spec("numba") is None:
        return None, f"{_OFF}, as numba is missing. To get it: pip install 'sturdyloader[nnunet]'"
    with self_check.unnoticed():
        try:
            from sturdyloader.nnunet.augmentation.pipeline import Pipeline
        except Exception as error:
            return None, f"{_OFF}, as numba does not work here ({summary(error)})."
        axes = len(getattr(source, "final_patch_size", range(3)))
        pipeline = Pipeline(stock, axes - getattr(source, "patch_size_was_2d", False))
        reason = batches.obstacle(source)
        loop = None if reason else self_check.loop_of(source)
    replaced, kept = ["reading"] * (loop is not None) + pipeline.replaced, pipeline.kept
    if loop is None:
        kept = {"reading": reason or "the installed release gives other results"} | kept
    acceleration = Acceleration(pipeline, loop) if replaced else None
    return acceleration, printable(_describe(replaced, kept))


def _describe(replaced: list[str], kept: dict[str, str]) -> str:
    def listed(names: Any) -> str:
        return ", ".join(dict.fromkeys(name.removesuffix("Transform") or name for name in names))

    groups = [
        f"{listed(name for name in kept if kept[name] == reason)} ({reason})"
        for reason in dict.fromkeys(kept.values())
    ]
    start = f"fast augmentation is on for {listed(replaced)}." if replaced else f"{_OFF}."
    return f"{start} Unchanged: {'; '.join(groups)}." if groups else start
