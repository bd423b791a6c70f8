"""Whether this rank has been given GPUs, which ones, and whether they work."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from sturdyloader.platform import slurm
from sturdyloader.platform.ranks import local_rank, ranks_in_task, ranks_on_node
from sturdyloader_stress import isolation

_SECONDS = 120
_DEVICE_FILES = Path("/dev")
_OTHER_SCHEDULERS = "PBS_JOBID", "LSB_JOBID"


def _selection() -> str | None:
    amd = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if torch.version.hip else ()
    names = *amd, "CUDA_VISIBLE_DEVICES"
    return next((os.environ[name].strip() for name in names if name in os.environ), None)


def _has_device_files() -> bool:
    """Every AMD graphics chip brings /dev/kfd, so that counts only for a ROCm build."""
    if torch.version.hip:
        return (_DEVICE_FILES / "kfd").exists()
    return any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _is_required() -> bool:
    """Whether a GPU that does not work fails the node."""
    if _is_withheld():
        return False
    if slurm.is_in_job():
        return slurm.has_gpus()
    # A variable alone may come from a login script that the nodes without GPUs read too.
    is_scheduled = any(name in os.environ for name in _OTHER_SCHEDULERS)
    return is_scheduled or _has_device_files() or torch.cuda.is_available()


def _is_withheld() -> bool:
    """A job may see GPUs that belong to other jobs, and must leave them alone."""
    if getattr(torch.version, "xpu", None):  # a build for Intel's GPUs, which are not tried
        return True
    if (selection := _selection()) is not None:
        return selection in ("", "NoDevFiles") or selection.startswith("-")
    is_scheduled = slurm.is_in_job() or any(name in os.environ for name in _OTHER_SCHEDULERS)
    return is_scheduled and not slurm.has_gpus()


def _devices() -> list[torch.device]:
    """Return this rank's share of the GPUs that it sees. The ranks of a node cover them all."""
    if _is_withheld() or not torch.cuda.is_available():
        return []
    # Where each rank is shown only its own GPU, every rank's is number 0.
    count, rank, ranks = torch.cuda.device_count(), local_rank(), ranks_on_node()
    if slurm.shows_own_gpus(count) and ranks_in_task() == 1:
        rank, ranks = 0, 1
    indices = range(rank % count, count, max(ranks, rank + 1))
    return [torch.device("cuda", index) for index in indices]


def select() -> torch.device | None:
    """Make this rank's first GPU the current one, as pinning would otherwise use GPU 0."""
    if device := next(iter(_devices()), None):
        torch.cuda.set_device(device)
    return device


def facts() -> dict[str, Any]:
    """In a process of its own, as a driver may hang and does not survive a fork."""
    tried = isolation.call(lambda: (*_try(), _is_required()), _SECONDS)
    found = tried.value or (None, f"trying it {tried.trouble}", True)
    return dict(zip(("gpu", "gpu_error", "gpu_required"), found, strict=True))


def _try() -> tuple[str | None, str | None]:
    """Return the GPUs' names and their errors. There is neither for a rank that has none."""
    try:
        if devices := _devices():
            errors = [f"GPU {each.index}: {error}" for each in devices if (error := _fault(each))]
            if errors:
                return None, "; ".join(errors)
            names = Counter(map(torch.cuda.get_device_name, devices))
            return ", ".join(f"{n} x {name}" if n > 1 else name for name, n in names.items()), None
        if _is_withheld() or not (_is_required() or _selection()):
            return None, None
        if not (torch.version.cuda or torch.version.hip):
            return None, "this build of torch is for the CPU only"
        torch.cuda.init()  # for the driver's own reason
        return None, "torch finds none"
    except Exception as error:
        return None, _first_line(error)


def _fault(device: torch.device) -> str | None:
    try:
        torch.cuda.set_device(device)
        total = torch.ones(8).pin_memory().to(device, non_blocking=True).sum().item()
    except Exception as error:
        return _first_line(error)
    return None if total == 8 else "it computes wrongly"


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
