"""Which transform a worker is in, sampled by a thread.

A timer's signal would interrupt system calls and take the place of the user's own alarm.
"""

import _thread
import re
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import Dataset

from sturdyloader.events.pace import Profile
from sturdyloader.objects import members
from sturdyloader.platform import frames

_PATIENCE = 5.0  # seconds in one batch, after which it stops so as not to look like progress
_SWITCH = 2e-4  # seconds. With Python's 5 ms, a sample would slip into the next native call
_GOLDEN = 0.6180339887  # spreads the pauses, so that they keep no beat with the samples

_DATASET_METHODS = {"__getitem__", "__getitems__", "__iter__", "__next__", "generate_train_batch"}
_IN_PROCESS = "sturdyloader.dataloader.in_process"
_CALLS = {"__call__", "forward", "apply"}
_CONTAINER = re.compile(
    r"Compose|Sequential|OneOf|SomeOf|Lambda|^Random(Apply|Choice|Order|Transform)$"
)
_PLUMBING = re.compile(
    r"torch\.nn\.modules\.module|torch\.utils\.(data\._utils\.fetch|_contextlib)|contextlib|monai\.transforms\.(transform|compose)$"
)


class Profiler:
    """For the thread that makes it. `begin` and `end` enclose each batch."""

    def __init__(self, *, in_worker: bool) -> None:
        self._thread, self._in_worker = _thread.get_ident(), in_worker
        self._profile: Profile = {}
        self._is_running = False
        self._began = self._until = 0.0
        self._count = 0
        self._containers: dict[type, bool] = {}

    def begin(self, rate: int) -> None:
        """`rate` is in samples a second."""
        self._period = 1 / rate
        self._began = time.perf_counter()
        self._until = self._began + _PATIENCE
        if not self._is_running and frames.ARE_READABLE:
            self._is_running = True
            (starting := _thread.allocate_lock()).acquire()
            try:  # unlike `threading`, this is not seen by the user's profiler or count of threads
                _thread.start_new_thread(self._sample_stacks, (starting.release,))
                # Python 3.14 writes no stack for a crash while a thread has yet to start.
                starting.acquire(timeout=_PATIENCE)
            except RuntimeError:
                self._is_running = False

    def end(self) -> None:
        self._began = 0.0

    def take(self) -> Profile:
        profile, self._profile = self._profile, {}
        return profile.copy()

    def _sample_stacks(self, on_start: Callable[[], None]) -> None:
        on_start()
        usual = sys.getswitchinterval()
        hurries = self._in_worker and len(frames.innermost()) == 2
        if hurries:
            sys.setswitchinterval(min(_SWITCH, usual))
        try:
            while (then := time.perf_counter()) < self._until:
                self._count += 1
                time.sleep(pause := self._period * (0.5 + self._count * _GOLDEN % 1))
                if self._began and (place := self._place()):
                    # A native call may have kept this thread waiting.
                    late = time.perf_counter() - max(then + pause, self._began)
                    self._profile[place] = self._profile.get(place, 0) + pause + max(late, 0)
        except Exception:  # a profile is never worth an error
            return
        finally:
            if hurries:
                sys.setswitchinterval(usual)
        self._is_running = False

    def _place(self) -> tuple[str, str, int] | None:
        """Name what the innermost dataset or list of transforms has called, or else that itself."""
        frame, called, name = frames.innermost().get(self._thread), None, ""
        while frame is not None:
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            if module.startswith("sturdyloader."):
                if code.co_name in ("load", "_run_task") or module == _IN_PROCESS:
                    break
                if kernel := code.co_name == "__call__" and _stock_of(frame):
                    called, name = frame, kernel
            elif code.co_name in _DATASET_METHODS | _CALLS and self._is_container(frame, module):
                if called is None:
                    return _name_of(frame, with_method=True), code.co_filename, frame.f_lineno or 0
                break
            elif not (_PLUMBING.match(module) or _is_comprehension(code)):
                called, name = frame, ""
            frame = frames.caller_of(frame)
        if called is None:
            return "sturdyloader", __file__, 0
        return name or _name_of(called), called.f_code.co_filename, called.f_code.co_firstlineno

    def _is_container(self, frame: FrameType, module: str) -> bool:
        if (owner := frames.self_of(frame)) is None:
            return False
        if (kind := type(owner)) not in self._containers:
            is_source = issubclass(kind, Dataset) or hasattr(kind, "generate_train_batch")
            if frame.f_code.co_name in _DATASET_METHODS:
                self._containers[kind] = is_source or not members.is_installed(module)
            else:
                self._containers[kind] = bool(_CONTAINER.search(kind.__name__)) or _holds_steps(
                    owner
                )
        return self._containers[kind]


def _holds_steps(owner: Any) -> bool:
    attributes = members.attributes(owner) or {}
    lists = (each for each in attributes.copy().values() if type(each) in (list, tuple))
    return callable(attributes.get("transform")) or any(
        each and all(map(callable, each[:9])) for each in lists
    )


def _is_comprehension(code: CodeType) -> bool:
    return code.co_name in ("<listcomp>", "<dictcomp>", "<genexpr>")


def _stock_of(frame: FrameType) -> str:
    """A kernel goes by the name of the transform whose work it does."""
    stock = (members.attributes(frames.self_of(frame)) or {}).get("stock")
    return "" if stock is None else type(stock).__name__


def _name_of(frame: FrameType, *, with_method: bool = False) -> str:
    method, owner = frame.f_code.co_name, frames.self_of(frame)
    if owner is None:
        return method
    return type(owner).__name__ + (f".{method}" if with_method or method not in _CALLS else "")
