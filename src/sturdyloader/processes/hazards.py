"""Reasons not to fork a process."""

import threading

import torch

from sturdyloader.platform import procinfo

_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)


def in_trainer() -> str | None:
    for name in procinfo.named_threads():
        if name == "event_engine" or name.startswith("grpc_"):
            return "gRPC is running in this process, and forks of such a process often crash"
    return None


def after_imports() -> str | None:
    """Say what imports have left in the launcher that its forks would share or lose."""
    if files := procinfo.files_open_for_reading():
        return f"left {min(files)} open"
    threads = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    threads += [name for name in procinfo.named_threads() if name not in _FORK_SAFE_THREADS]
    if threads:
        return f"started the thread {threads[0]!r}"
    if torch.cuda.is_initialized():
        return "initialised CUDA"
    return None
