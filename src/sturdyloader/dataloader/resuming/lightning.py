"""Telling that Lightning is loading a state, which only the stack shows."""

import inspect
import traceback


def is_called_by_lightning() -> bool:
    loops = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__", "").startswith(loops) for frame, _ in frames)
