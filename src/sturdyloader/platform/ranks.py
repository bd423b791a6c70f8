"""This process's place in a distributed job, from its launcher and from torch's process group.

The launchers nest: each of srun's tasks may be a torchrun, which starts ranks of its own.
"""

import multiprocessing
import os
import socket
import sys
from typing import Any, NamedTuple

from sturdyloader.platform import slurm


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
    group = _process_group()
    rank = group.get_rank() if group else _first_number("RANK", "SLURM_PROCID")
    return ProcessRef("the trainer's process", os.getpid(), socket.gethostname(), rank)


def is_one_rank_of_many() -> bool:
    if group := _process_group():
        return bool(group.get_world_size() > 1)
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")


def ranks_on_node() -> int:
    """Return how many ranks share this node's memory."""
    launched = slurm.tasks().on_node * ranks_in_task()
    if launched == 1 and multiprocessing.parent_process() and (group := _process_group()):
        # `torch.multiprocessing.spawn` sets no variable. Assume one rank for each GPU of the node.
        ranks: int = group.get_world_size()
        return min(ranks, int(sys.modules["torch"].cuda.device_count()) or ranks)
    return launched


def ranks_in_task() -> int:
    """Return how many ranks share the cores of one task, as those of a torchrun do."""
    ranks = _first_number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return ranks  # torchrun counts only its own, and knows nothing of srun's other tasks
    # Otherwise the number is for the whole node. Scripts often copy it from srun's variables.
    return max(ranks // slurm.tasks().on_node, 1)


def local_rank() -> int:
    return _first_number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") or 0


def task_cpus() -> int | None:
    """Return the cores that Slurm or PBS has given this task."""
    return slurm.task_cpus() or _first_number("NCPUS")


def _first_number(*variables: str) -> int | None:
    texts = (os.environ.get(name, "") for name in variables)
    return next((int(text) for text in texts if text.isdecimal()), None)


def _process_group() -> Any:
    """Return `torch.distributed` if it has a group. There is none unless torch is imported."""
    distributed = sys.modules.get("torch.distributed")
    # Builds of torch without distributed support lack the function.
    is_initialized = getattr(distributed, "is_initialized", None)
    return distributed if is_initialized and is_initialized() else None
