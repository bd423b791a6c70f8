"""Gathering the facts. Cores, memory and ranks come from the readers that the loader uses.

Only named variables are read, since others may hold secrets.
"""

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

from sturdyloader.platform import ranks, slurm
from sturdyloader.platform.cgroups import ROOT, Cgroups, MemoryCgroup, read_number, read_text
from sturdyloader.platform.job_memory import tightest_limit
from sturdyloader.platform.scheduling import usable_cpus
from sturdyloader.text.units import GIB
from sturdyloader_stress import machine
from sturdyloader_stress.doctor import gpu

Facts = dict[str, Any]

_LIBRARIES = ("sturdyloader", "torch", "numpy", "batchgenerators", "nnunetv2", "monai", "grpcio")


def gather() -> Facts:
    facts = read_settings(ROOT) | machine.limits()
    facts |= _shared_memory() | _temporary_folder() | _thread_pools()
    facts |= {
        "system": machine.NAME,
        "commit_room": machine.commit_room(),
        "process_commit": getattr(psutil.Process().memory_info(), "private", None),
        "kernel": platform.release(),
        "memory": psutil.virtual_memory().total,
        "affinity": usable_cpus(),
        "allocated_cpus": ranks.task_cpus(),
        "allocated_cpus_on_node": slurm.number("CPUS_ON_NODE"),
        "allocated_memory": slurm.memory_on_node(),
        "local_ranks": ranks.ranks_on_node(),
        "ranks_in_task": ranks.ranks_in_task(),
        "start_method": multiprocessing.get_context().get_start_method(),
        "versions": _versions(),
    }
    return facts | gpu.facts()


def cpus(facts: Facts) -> int:
    """Return the cores that this rank may use."""
    on_node = facts["local_ranks"]
    if allocated := facts["allocated_cpus"]:  # to one task, which may be bound to them
        share = min(facts["affinity"], allocated) / facts["ranks_in_task"]
    else:
        share = facts["affinity"] / on_node
    return max(1, math.floor(min(share, (facts["cpu_quota"] or math.inf) / on_node)))


def memory_limit(facts: Facts) -> tuple[int, str]:
    """Return the limit that loaders keep this node's ranks under, and where it comes from."""
    return tightest_limit(facts["memory"], facts["memory_limit"], facts["allocated_memory"])


def memory(facts: Facts) -> int:
    """Return the bytes that this rank may use."""
    return int(memory_limit(facts)[0] // facts["local_ranks"])


def recommended_workers(facts: Facts) -> int:
    """One core and 2 GiB stay with the trainer, and each worker gets a core and 1 GiB."""
    return max(1, min(cpus(facts) - 1, memory(facts) // GIB - 2, 16))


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


def read_settings(root: Path) -> Facts:
    """Read the kernel's and systemd's settings from the files under `root`."""
    groups = Cgroups(root)
    return {
        "cgroup": groups.version(),
        "memory_limit": MemoryCgroup.find(root).limit(),
        "oom_kills_group": groups.kills_whole_group(),
        "cpu_quota": groups.cpu_quota(),
        "cgroup_processes": groups.most_processes(),
        "max_map_count": read_number(root / "proc/sys/vm/max_map_count"),
        "remove_ipc": _removes_ipc(root),
    }


def _removes_ipc(root: Path) -> bool:
    if not (root / "run/systemd/system").is_dir():
        return False
    homes = [root / home / "systemd" for home in ("usr/lib", "run", "etc")]
    main = next((text for home in homes[::-1] if (text := read_text(home / "logind.conf"))), "")
    additions = {path.name: path for home in homes for path in home.glob("logind.conf.d/*.conf")}
    text = "\n".join([main, *(read_text(path) for _, path in sorted(additions.items()))])
    # Distributions differ in the default, which the main file shows in a comment.
    values = re.findall(r"^\s*RemoveIPC\s*=\s*(\w+)", text, re.MULTILINE)
    values = values or re.findall(r"^#RemoveIPC=(\w+)", main, re.MULTILINE) or ["yes"]
    return values[-1].lower() in ("yes", "true", "on", "1")
