"""The thread that copies batches into pinned memory.

The ring itself is never page-locked: torch does not track asynchronous copies from memory that it
does not own, so a slot could be rewritten while the device still reads it.
"""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import threadpoolctl
import torch

from sturdyloader.engine.delivery import Result
from sturdyloader.engine.mailbox import Mailbox
from sturdyloader.errors import LoaderError
from sturdyloader.platform.handles import fork_lock


def _device_module() -> Any:
    accelerator = getattr(torch, "accelerator", None)
    device = accelerator.current_accelerator() if accelerator else None
    return getattr(torch, device.type if device else "cuda")


def current_device_binder() -> Callable[[], None]:
    """Return a function that gives another thread the calling thread's device."""
    module = _device_module()
    if not (module.is_available() and hasattr(module, "set_device")):  # Apple's has one device
        return lambda: None
    index = module.current_device()
    return lambda: module.set_device(index)


@functools.cache
def _openmp_libraries() -> Any:
    """Listing them holds the dynamic linker's lock and needs the GIL.

    In a background thread, that could deadlock with an import, or leave the lock taken in a fork.
    """
    with fork_lock:
        return threadpoolctl.ThreadpoolController().select(user_api="openmp")


class Pinner:
    """Results pass through in order on their way to the mailbox."""

    def __init__(self, pin: Callable[[Any], Any], mailbox: Mailbox) -> None:
        self._pin = pin
        self._mailbox = mailbox
        self._bind_device = current_device_binder()
        self._openmp = _openmp_libraries()
        self._queue: queue.SimpleQueue[Result | None] = queue.SimpleQueue()
        self._queued: deque[int] = deque()  # the worker of each, until it is in the mailbox
        self._thread = threading.Thread(target=self._run, name="sturdyloader-pin", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def post(self, result: Result) -> None:
        self._queued.append(result.worker)
        self._queue.put(result)

    def undelivered(self) -> list[int]:
        """List the worker of each batch that is being pinned, or that waits for the caller."""
        return [
            *self._queued.copy(),
            *(each.worker for each in self._mailbox.results.copy().values()),
        ]

    def finish(self, seconds: float) -> None:
        self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        try:
            # A parallel copy would take the workers' cores. Unlike torch.set_num_threads this
            # affects no other thread, but torch must have set this one up first.
            torch.get_num_threads()
            self._openmp.limit(limits=1)
            self._bind_device()
            while self._pin_next():
                self._mailbox.wake_loop()
        except BaseException as cause:
            error = LoaderError(
                f"the thread that pins memory failed ({type(cause).__name__}: {cause}). Check that "
                "this process can use its device, or pass pin_memory=False."
            )
            error.__cause__ = cause
            self._mailbox.fail(error)

    def _pin_next(self) -> bool:
        result = self._queue.get()
        if result is not None and self._mailbox.stop_by is None:
            result.decode(then=self._pin)
            self._mailbox.post(result)
            self._queued.popleft()
            self._mailbox.announce()
        return result is not None
