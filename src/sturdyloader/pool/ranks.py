"""This process's place in a distributed job."""

import os
import socket

import torch.distributed

from sturdyloader.events.types import ProcessRef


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
