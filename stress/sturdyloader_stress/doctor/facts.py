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
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import threadpoolctl

from sturdyloader_stress import allocation, machine
from sturdyloader_stress.doctor import gpu
from sturdyloader_stress.units import GIB

Facts = dict[str, Any]

_LIBRARIES = ("sturdyloader", "torch", "numpy", "batchgenerators", "nnunetv2", "monai", "grpcio")


_NO_LIMIT = 1 << 60  # cgroup v1 spells it as a number near 2**63


def gather() -> Facts:
    facts = read_settings(Path("/" if machine.IS_LINUX else os.devnull)) | machine.limits()
    facts |= _shared_memory() | _temporary_folder() | _thread_pools()
    facts |= {
        "system": machine.NAME,
        "commit_room": machine.commit_room(),
        "process_commit": getattr(psutil.Process().memory_info(), "private", None),
        "kernel": platform.release(),
        "memory": psutil.virtual_memory().total,
        "affinity": len(getattr(psutil.Process(), "cpu_affinity", list)()) or os.cpu_count() or 1,
        "allocated_cpus": allocation.task_cpus(),
        "allocated_cpus_on_node": allocation.whole("SLURM_CPUS_ON_NODE"),
        "allocated_memory": allocation.memory_on_node(),
        "local_ranks": allocation.local_ranks(),
        "ranks_in_task": allocation.ranks_in_task(),
        "start_method": multiprocessing.get_context().get_start_method(),
        "versions": _versions(),
    }
    return facts | gpu.facts()


def cpus(facts: Facts) -> int:
    """Return the cores that this rank may use."""
    ranks = facts["local_ranks"]
    if allocated := facts["allocated_cpus"]:  # to one task, which may be bound to them
        share = min(facts["affinity"], allocated) / facts["ranks_in_task"]
    else:
        share = facts["affinity"] / ranks
    return max(1, math.floor(min(share, (facts["cpu_quota"] or math.inf) / ranks)))


def memory(facts: Facts) -> int:
    """Return the bytes that this rank may use."""
    limits = facts["memory"], facts["memory_limit"], facts["allocated_memory"]
    return int(min(filter(None, limits)) // facts["local_ranks"])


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


def read_settings(root: Path) -> dict[str, Any]:
    groups = _Groups(root)
    memory = groups.numbers("memory", "memory.limit_in_bytes") + groups.numbers("", "memory.max")
    return {
        "cgroup": 1 if "memory" in groups.paths else 2 if "" in groups.paths else None,
        "memory_limit": min((limit for limit in memory if limit < _NO_LIMIT), default=None),
        "oom_kills_group": 1 in groups.numbers("", "memory.oom.group"),
        "cpu_quota": min(_cpu_quotas(groups), default=None),
        "cgroup_processes": min(
            groups.numbers("pids", "pids.max") + groups.numbers("", "pids.max"), default=None
        ),
        "max_map_count": _number(root / "proc/sys/vm/max_map_count"),
        "remove_ipc": _removes_ipc(root),
    }


class _Groups:
    def __init__(self, root: Path) -> None:
        self._mount = root / "sys/fs/cgroup"
        self.paths: dict[str, PurePosixPath] = {}  # by controller, which is "" in v2
        for line in _text(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            self.paths.update(
                dict.fromkeys(controllers.split(","), PurePosixPath(path.lstrip("/")))
            )

    def folders(self, controller: str) -> list[Path]:
        """This process's group and those above it, whose limits apply too."""
        path = self.paths.get(controller)
        parts = () if path is None else (path, *path.parents)
        return [self._mount / controller / part for part in parts]

    def numbers(self, controller: str, name: str) -> list[int]:
        values = (_number(folder / name) for folder in self.folders(controller))
        return [value for value in values if value is not None]


def _cpu_quotas(groups: _Groups) -> list[float]:
    pairs = [_text(folder / "cpu.max").split() for folder in groups.folders("")]
    for folder in groups.folders("cpu"):
        pairs.append([_text(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    valid = [pair for pair in pairs if len(pair) == 2 and all(map(str.isdecimal, pair))]
    return [int(quota) / int(period) for quota, period in valid if int(period)]


def _removes_ipc(root: Path) -> bool:
    if not (root / "run/systemd/system").is_dir():
        return False
    homes = [root / home / "systemd" for home in ("usr/lib", "run", "etc")]
    main = next((text for home in homes[::-1] if (text := _text(home / "logind.conf"))), "")
    additions = {path.name: path for home in homes for path in home.glob("logind.conf.d/*.conf")}
    text = "\n".join([main, *(_text(path) for _, path in sorted(additions.items()))])
    # Distributions differ in the default, which the main file shows in a comment.
    values = re.findall(r"^\s*RemoveIPC\s*=\s*(\w+)", text, re.MULTILINE)
    values = values or re.findall(r"^#RemoveIPC=(\w+)", main, re.MULTILINE) or ["yes"]
    return values[-1].lower() in ("yes", "true", "on", "1")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None
