"""Gathering the facts. Only named variables are read, since others may hold secrets."""

import contextlib
import ctypes
import importlib.metadata
import math
import multiprocessing
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl
import torch

from sturdyloader_stress import isolation, machine
from sturdyloader_stress.doctor import system
from sturdyloader_stress.units import GIB

Facts = dict[str, Any]

_LIBRARIES = ("sturdyloader", "torch", "numpy", "batchgenerators", "nnunetv2", "monai", "grpcio")
_GPU_SECONDS = 60


def gather() -> Facts:
    facts = system.read(Path("/" if machine.IS_LINUX else os.devnull)) | machine.limits()
    facts |= _shared_memory() | _temporary_folder() | _thread_pools()
    facts |= {
        "system": machine.NAME,
        "commit_room": machine.commit_room(),
        "process_commit": getattr(psutil.Process().memory_info(), "private", None),
        "kernel": platform.release(),
        "memory": psutil.virtual_memory().total,
        "affinity": len(getattr(psutil.Process(), "cpu_affinity", list)()) or os.cpu_count() or 1,
        "allocated_cpus": _allocated_cpus(),
        "local_ranks": _whole("LOCAL_WORLD_SIZE") or 1,
        "start_method": multiprocessing.get_context().get_start_method(),
        "versions": _versions(),
    }
    gpu = isolation.call(_try_gpu, _GPU_SECONDS)
    facts["gpu"], facts["gpu_error"] = gpu.value or (None, f"trying it {gpu.trouble}")
    return facts


def cpus(facts: Facts) -> int:
    """Return the cores that this rank may use."""
    limits = facts["affinity"], facts["allocated_cpus"], facts["cpu_quota"]
    return max(1, math.floor(min(filter(None, limits)) / facts["local_ranks"]))


def memory(facts: Facts) -> int:
    """Return the bytes that this rank may use."""
    return int(min(filter(None, (facts["memory"], facts["memory_limit"]))) // facts["local_ranks"])


def recommended_workers(facts: Facts) -> int:
    """One core and 2 GiB stay with the trainer, and each worker gets a core and 1 GiB."""
    return max(1, min(cpus(facts) - 1, memory(facts) // GIB - 2, 16))


def _whole(variable: str) -> int | None:
    match = re.match(r"\d+", os.environ.get(variable, ""))
    return int(match[0]) if match else None


def _allocated_cpus() -> int | None:
    if per_task := _whole("SLURM_CPUS_PER_TASK") or _whole("NCPUS"):  # the latter is PBS's
        return per_task
    on_node = _whole("SLURM_CPUS_ON_NODE")
    return on_node and max(1, on_node // (_whole("SLURM_STEP_TASKS_PER_NODE") or 1))


def _shared_memory() -> Facts:
    facts: Facts = {"shm_size": None, "shm_free": None, "memfd": False}
    if sys.platform != "linux" or not machine.IS_LINUX:
        return facts
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir="/dev/shm"):
        usage = shutil.disk_usage("/dev/shm")
        facts |= {"shm_size": usage.total, "shm_free": usage.free}
    return facts | {"memfd": _has_memfd()}


def _has_memfd() -> bool:
    """Ask the kernel itself: conda's Pythons lack `os.memfd_create`, and so did glibc once."""
    libc, arguments = ctypes.CDLL(None), (b"sturdyloader-doctor", ctypes.c_ulong(0))
    number = ctypes.c_long({"x86_64": 319, "aarch64": 279}.get(platform.machine(), -1))
    has_wrapper = hasattr(libc, "memfd_create")
    descriptor = libc.memfd_create(*arguments) if has_wrapper else libc.syscall(number, *arguments)
    if descriptor < 0:
        return False
    os.close(descriptor)
    return True


def _temporary_folder() -> Facts:
    folder = os.environ.get("TMPDIR") or (tempfile.gettempdir() if machine.IS_WINDOWS else "/tmp")
    return {"tmpdir": folder, "tmpdir_usable": os.path.isdir(folder) and os.access(folder, os.W_OK)}


def _thread_pools() -> Facts:
    pools = threadpoolctl.threadpool_info()
    openmp = [Path(pool["filepath"]).name for pool in pools if pool["user_api"] == "openmp"]
    return {
        "pool_threads": max((pool["num_threads"] for pool in pools), default=1),
        # torch for Windows also loads Intel's library of empty stubs, which is no runtime.
        "openmp": sorted(name for name in openmp if "stubs" not in name),
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def own_device() -> torch.device:
    """Where each task is shown only its own GPUs, every task's is number 0."""
    rank = _whole("LOCAL_RANK")
    if rank is None:
        rank = (_whole("SLURM_LOCALID") or 0) % torch.cuda.device_count()
    return torch.device("cuda", rank)


def _try_gpu() -> tuple[str | None, str | None]:
    """Return the GPU's name and its error. There is neither on a machine that has none."""
    if not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        has_nodes = any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/kfd").exists()
        is_expected = has_nodes if visible is None else visible not in ("", "-1", "NoDevFiles")
        if not is_expected:
            return None, None
        if not (torch.version.cuda or torch.version.hip):
            return None, "this build of torch is for the CPU only"
    try:
        torch.cuda.init()
        device = own_device()
        total = torch.ones(8).pin_memory().to(device, non_blocking=True).sum().item()
        return torch.cuda.get_device_name(device), None if total == 8 else "it computes wrongly"
    except Exception as error:
        return None, (str(error).strip() or type(error).__name__).splitlines()[0]
