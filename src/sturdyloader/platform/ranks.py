"""This process's place in a distributed job."""

import multiprocessing
import os
import socket
from typing import NamedTuple

import torch.distributed

from sturdyloader.platform.job_memory import launched_on_node


class ProcessRef(NamedTuple):
    name: int | str  # a worker's number, or another process's role
    pid: int | None
    host: str
    rank: int | None

    def __str__(self) -> str:
        parts = [f"worker {self.name}" if isinstance(self.name, int) else self.name]
        parts += [f"pid {self.pid}"] if self.pid else []
        parts += [f"rank {self.rank}"] if self.rank is not None else []
        return f"{', '.join(parts)} on {self.host}"


def this_process() -> ProcessRef:
    ranks = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID"))
    rank = next((int(text) for text in ranks if text.isdecimal()), None)
    rank = torch.distributed.get_rank() if _has_process_group() else rank
    return ProcessRef("the trainer's process", os.getpid(), socket.gethostname(), rank)


def is_one_rank_of_many() -> bool:
    if _has_process_group():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def ranks_on_node() -> int:
    """Ranks that `torch.multiprocessing.spawn` has started are taken to be on one node."""
    launched = launched_on_node()
    is_spawned = multiprocessing.parent_process() is not None and _has_process_group()
    if is_spawned and launched in (None, 1):
        ranks = torch.distributed.get_world_size()
        return min(ranks, torch.cuda.device_count() or ranks)
    return launched or 1
