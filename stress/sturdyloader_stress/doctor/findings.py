"""Judging the facts: whom each one harms, and how to fix it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sturdyloader.text.units import GIB, MIB, number_text, size_text
from sturdyloader_stress.doctor import facts as gathered
from sturdyloader_stress.doctor.facts import Facts

STOCK, OURS, BOTH = "the stock loaders", "sturdyloader", "both"


@dataclass(frozen=True)
class Finding:
    """`level` is "ok", "warning" or "problem". Only a problem fails a node."""

    check: str
    value: str
    level: str = "ok"
    harms: str | None = None
    text: str = ""
    fixes: dict[str, str] = field(default_factory=dict)

    def warn(self, harms: str, text: str, **fixes: str) -> "Finding":
        return replace(self, level="warning", harms=harms, text=text, fixes=fixes)

    def fail(self, text: str, **fixes: str) -> "Finding":
        return replace(self, level="problem", harms=BOTH, text=text, fixes=fixes)


_Rule = Callable[[Facts], Finding]
_RULES: list[tuple[_Rule, Callable[[str], bool]]] = []


def _rules_for(applies: Callable[[str], bool]) -> Callable[[_Rule], None]:
    return lambda rule: _RULES.append((rule, applies))


_rule = _rules_for(lambda system: True)
_linux_rule = _rules_for(lambda system: system == "Linux")
_posix_rule = _rules_for(lambda system: system != "Windows")
_windows_rule = _rules_for(lambda system: system == "Windows")


def judge(facts: Facts) -> list[Finding]:
    return [rule(facts) for rule, applies in _RULES if applies(facts["system"])]


def _limit_text(limit: int | None, spell: Callable[[float], str]) -> str:
    return "unlimited" if limit is None else spell(limit)


def _lift(flag: str, name: str, value: str) -> dict[str, str]:
    """The fixes for one of the limits that `ulimit` shows."""
    unit = f"Limit{name.upper()}={'infinity' if value == 'unlimited' else value}"
    docker = f"--ulimit {name}={-1 if value == 'unlimited' else value}"
    return {
        "shell": f"ulimit -{flag} {value}; the hard limit is in /etc/security/limits.conf",
        "Docker": "run `ulimit -v unlimited` in the entry point" if name == "as" else docker,
        "Kubernetes": f"{unit} in the container runtime's systemd unit",
        "Slurm": f"{unit} in slurmd's unit, and PropagateResourceLimitsExcept={name.upper()}",
    }


@_linux_rule
def _shm(facts: Facts) -> Finding:
    fixes = {
        "shell": "mount -o remount,rw,size=50% /dev/shm",
        "Docker": "--shm-size=16g",
        "Kubernetes": "mount an emptyDir with `medium: Memory` at /dev/shm",
        "Slurm": "enlarge /dev/shm on the node, and clear it in the epilog",
    }
    if facts["shm_size"] is None:
        text = "Workers cannot pass a single batch."
        return Finding("/dev/shm", "missing or read-only").warn(STOCK, text, **fixes)
    found = Finding("/dev/shm", size_text(facts["shm_size"]))
    # Two batches of 128 MiB, as in 3D segmentation, for each worker.
    needed = max(GIB, 256 * MIB * gathered.recommended_workers(facts) * facts["local_ranks"])
    if facts["shm_size"] and facts["shm_free"] < needed:
        text = (
            f"{size_text(facts['shm_free'])} is free, and large batches need {size_text(needed)}. "
            'Workers then die with "Bus error" or "No space left on device".'
        )
        return found.warn(STOCK, text, **fixes)
    return found


@_linux_rule
def _memfd(facts: Facts) -> Finding:
    if facts["memfd"]:
        return Finding("memfd", "available")
    return Finding("memfd", "refused").warn(
        OURS,
        "Batches pass through a file in TMPDIR instead, which is slow if that is on a disk.",
        shell="export TMPDIR=/dev/shm",
        Docker="allow memfd_create in the seccomp profile",
        Kubernetes="seccompProfile: {type: RuntimeDefault}",
    )


@_posix_rule
def _open_files(facts: Facts) -> Finding:
    limit, fixes = facts["open_files"], _lift("n", "nofile", "65536")
    found = Finding("open files", _limit_text(limit, number_text))
    if limit is not None and limit < 128:
        return found.fail("That is too few for a handful of workers.", **fixes)
    if limit is not None and limit < 4096:
        text = 'Each tensor in flight or kept takes one, until "Too many open files".'
        return found.warn(STOCK, text, **fixes)
    return found


@_posix_rule
def _processes(facts: Facts) -> Finding:
    limits = [each for each in (facts["processes"], facts["cgroup_processes"]) if each is not None]
    limit = min(limits, default=None)
    found = Finding("processes and threads", _limit_text(limit, number_text))
    fixes = _lift("u", "nproc", "16384")
    if limit is not None and limit == facts["cgroup_processes"]:
        fixes = {
            "shell": "raise TasksMax for the systemd slice",
            "Docker": "--pids-limit=-1",
            "Kubernetes": "raise the kubelet's podPidsLimit",
            "Slurm": "TasksMax=infinity in slurmd's unit",
        }
    if limit is not None and limit < 64:
        return found.fail("Workers and their threads cannot all start.", **fixes)
    if limit is not None and limit < max(1024, 16 * facts["pool_threads"]):
        return found.warn(BOTH, "A job with many workers or GPUs may not start.", **fixes)
    return found


@_posix_rule
def _file_size(facts: Facts) -> Finding:
    limit, fixes = facts["file_size"], _lift("f", "fsize", "unlimited")
    found = Finding("file size", _limit_text(limit, size_text))
    text = (
        "It also limits shared memory. A larger batch kills the stock loaders' workers, and sends "
        "sturdyloader's by a slow path."
    )
    if limit is not None and limit < 256 * MIB:
        return found.fail(text, **fixes)
    return found.warn(BOTH, text, **fixes) if limit is not None and limit < 4 * GIB else found


@_posix_rule
def _address_space(facts: Facts) -> Finding:
    limit, fixes = facts["address_space"], _lift("v", "as", "unlimited")
    found = Finding("address space", _limit_text(limit, size_text))
    fixes["Slurm"] = "VSizeFactor=0, and limit memory with ConstrainRAMSpace=yes"
    text = "torch and CUDA reserve far more addresses than they use memory, and fail to allocate."
    if limit is not None and limit < 8 * GIB:
        return found.fail(text, **fixes)
    return found if limit is None else found.warn(BOTH, text, **fixes)


@_linux_rule
def _locked_memory(facts: Facts) -> Finding:
    found = Finding("locked memory", _limit_text(facts["locked_memory"], size_text))
    if facts["gpu"] and facts["locked_memory"] is not None and facts["locked_memory"] < GIB:
        text = "InfiniBand between nodes needs more, and so does pinned memory on ROCm."
        return found.warn(BOTH, text, **_lift("l", "memlock", "unlimited"))
    return found


@_linux_rule
def _mappings(facts: Facts) -> Finding:
    count = facts["max_map_count"]
    found = Finding("vm.max_map_count", "unknown" if count is None else number_text(count))
    if count is not None and count < 65530:
        fix = "sysctl -w vm.max_map_count=1048576"
        text = "Each tensor that the trainer keeps takes one mapping."
        on_host = f"on the host, {fix}"
        return found.warn(STOCK, text, shell=fix, Docker=on_host, Kubernetes=on_host, Slurm=on_host)
    return found


@_rule
def _memory(facts: Facts) -> Finding:
    limit, origin = gathered.memory_limit(facts)
    if limit == facts["memory"]:
        limit = round(limit / GIB) * GIB or limit  # or equal nodes would differ by a few pages
    elif limit == facts["memory_limit"]:
        origin += f" (v{facts['cgroup']})"
    found = Finding("memory", f"{size_text(limit)}, from {origin}")
    fixes = {
        "shell": "raise MemoryMax for the systemd slice, or use a larger machine",
        "Docker": "--memory=32g",
        "Kubernetes": "raise resources.limits.memory",
        "Slurm": "--mem=32G, or raise DefMemPerCPU",
    }
    text = "Workers, their batches and the trainer all count against it, and the kernel kills one."
    if (ranks := facts["local_ranks"]) > 1:
        text = f"Each of {ranks} ranks has {size_text(gathered.memory(facts))}. {text}"
    # Slurm's default grant may be tiny, and stops nothing unless a cgroup enforces it.
    if gathered.memory(facts | {"allocated_memory": None}) < GIB:
        return found.fail(text, **fixes)
    return found.warn(BOTH, text, **fixes) if gathered.memory(facts) < 4 * GIB else found


@_windows_rule
def _paging_file(facts: Facts) -> Finding:
    room, each = facts["commit_room"], facts["process_commit"] or 0
    needed = (gathered.recommended_workers(facts) + 1) * (each + GIB)
    if room is None or room >= needed:
        return Finding("paging file", "unknown" if room is None else "large enough")
    return Finding("paging file", "too small").warn(
        BOTH,
        f"Windows can promise {size_text(room)} more, and a trainer with its workers needs "
        f'{size_text(needed)}. Then workers fail with "WinError 1455".',
        shell="enlarge it in SystemPropertiesPerformance.exe, under Advanced > Virtual memory",
    )


@_linux_rule
def _oom_group(facts: Facts) -> Finding:
    if not facts["oom_kills_group"]:
        return Finding("kill for memory", "one process")
    return Finding("kill for memory", "the whole job").warn(
        BOTH,
        "When one worker runs out of memory the kernel kills every process of the job. No "
        "supervisor survives that.",
        shell="write 0 to the cgroup's memory.oom.group, or set OOMPolicy=continue in its unit",
        Docker="write 0 to the container's memory.oom.group",
        Kubernetes="singleProcessOOMKill: true in the kubelet's configuration (1.32 and later)",
        Slurm="srun --oom-kill-step=0, or remove OOMKillStep from TaskPluginParam",
    )


@_linux_rule
def _cpu_quota(facts: Facts) -> Finding:
    quota = facts["cpu_quota"]
    found = Finding("CPU quota", "none" if quota is None else f"{quota:.3g} cores")
    if quota is not None and quota < facts["affinity"] / 2:
        return found.warn(
            BOTH,
            f"Programs see {facts['affinity']} cores and start that many threads, which are then "
            "throttled together.",
            shell=f"export OMP_NUM_THREADS={gathered.cpus(facts)}",
            Docker="--cpuset-cpus in place of --cpus",
            Kubernetes="the static CPU manager policy, with whole CPUs as request and limit",
        )
    return found


@_rule
def _affinity(facts: Facts) -> Finding:
    usable, allocated = facts["affinity"], facts["allocated_cpus"]
    value = f"{usable} cores" + (f", {allocated} allocated" if allocated else "")
    found = Finding("CPU affinity", value)
    if allocated and usable < allocated:
        text = "The job is bound to fewer cores than it was given, so its workers take turns."
        fixes = {"Slurm": f"srun --cpus-per-task={allocated}", "shell": "unset OMP_PROC_BIND"}
        return found.warn(BOTH, text, **fixes)
    # A cgroup holds all tasks of a node to the same cores.
    if allocated and usable > 2 * max(allocated, facts["allocated_cpus_on_node"] or 0):
        text = "Jobs are not held to their cores, so they slow each other's workers down."
        return found.warn(BOTH, text, Slurm="TaskPlugin=task/cgroup and ConstrainCores=yes")
    if gathered.cpus(facts) < 2:
        return found.warn(
            BOTH,
            "Each rank has one core for its trainer and all of its workers.",
            shell="start fewer ranks, or widen the taskset",
            Docker="--cpus=8",
            Kubernetes="raise resources.limits.cpu",
            Slurm="--cpus-per-task=8, or set DefCpuPerGPU",
        )
    return found


@_rule
def _ranks(facts: Facts) -> Finding:
    """The loader splits the memory limit by this number, so a site should be able to check it."""
    return Finding("ranks on the node", str(facts["local_ranks"]))


@_rule
def _thread_pools(facts: Facts) -> Finding:
    found = Finding("thread pools", f"{facts['pool_threads']} threads")
    if facts["pool_threads"] > max(16, 2 * gathered.cpus(facts)):
        return found.warn(
            STOCK,
            "Each worker may start that many for BLAS and OpenMP.",
            shell="export OMP_NUM_THREADS=1",
            Docker="--env OMP_NUM_THREADS=1",
            Kubernetes="set OMP_NUM_THREADS to 1 in the container's env",
            Slurm="export OMP_NUM_THREADS=1 in the job script",
        )
    return found


@_rule
def _openmp(facts: Facts) -> Finding:
    found = Finding("OpenMP runtimes", ", ".join(facts["openmp"]) or "none")
    if len({name.replace(".", "-").partition("-")[0] for name in facts["openmp"]}) > 1:
        text = "Two different runtimes in one process can hang or crash it, above all after a fork."
        return found.warn(BOTH, text, shell="install torch and NumPy from the same channel")
    return found


@_posix_rule
def _tmpdir(facts: Facts) -> Finding:
    found = Finding("TMPDIR", facts["tmpdir"])
    fixes = {
        "shell": "export TMPDIR=/tmp",
        "Docker": "--tmpfs /tmp --env TMPDIR=/tmp",
        "Kubernetes": "mount an emptyDir at /tmp",
        "Slurm": "give jobs a private /tmp with namespace/tmpfs (job_container/tmpfs before "
        "25.11), and leave TMPDIR unset",
    }
    if not facts["tmpdir_usable"]:
        text = "It is missing or read-only, so Python puts the workers' sockets elsewhere or fails."
        return found.warn(STOCK if facts["memfd"] else BOTH, text, **fixes)
    if len(facts["tmpdir"].encode(errors="replace")) > 75:  # multiprocessing adds 32 of the 107
        return found.warn(STOCK, 'Workers fail with "AF_UNIX path too long".', **fixes)
    return found


@_linux_rule
def _remove_ipc(facts: Facts) -> Finding:
    if not facts["remove_ipc"]:
        return Finding("RemoveIPC", "off")
    fix = "RemoveIPC=no in /etc/systemd/logind.conf, then restart systemd-logind"
    text = "When a user's last login ends, systemd deletes their running jobs' shared memory."
    return Finding("RemoveIPC", "on").warn(STOCK, text, shell=fix, Slurm=f"on each node, {fix}")


@_rule
def _start_method(facts: Facts) -> Finding:
    found = Finding("start method", facts["start_method"])
    if facts["start_method"] != "fork":
        text = "Datasets with lambdas or notebook classes fail, and each worker imports everything."
        return found.warn(STOCK, text, shell="run the job with `sturdyloader run -- COMMAND`")
    return found


@_rule
def _versions(facts: Facts) -> Finding:
    versions = facts["versions"]
    found = Finding("versions", ", ".join(f"{name} {text}" for name, text in versions.items()))
    old_torch = versions.get("torch", "").startswith(("1.", "2.0.", "2.1.", "2.2."))
    if old_torch and not versions.get("numpy", "1.").startswith("1."):
        text = "torch before 2.3 cannot exchange arrays with NumPy 2."
        return found.fail(text, shell="pip install 'numpy<2', or upgrade torch")
    return found


@_rule
def _gpu(facts: Facts) -> Finding:
    if not facts["gpu_error"]:
        return Finding("GPU", facts["gpu"] or "none")
    found, error = Finding("GPU", "unusable"), facts["gpu_error"].rstrip(".")
    if not facts["gpu_required"]:
        return found.warn(
            BOTH,
            f"A variable names a GPU that this rank does not seem to have: {error}.",
            shell="unset CUDA_VISIBLE_DEVICES, or if there is a GPU, check `nvidia-smi`",
            Docker="--gpus all",
            Kubernetes="put nvidia.com/gpu in resources.limits",
            Slurm="--gpus-per-node=1",
        )
    return found.fail(
        f"This rank cannot use a GPU that it was given: {error}.",
        shell="compare the driver in `nvidia-smi` with the CUDA version that torch was built for",
        Docker="--gpus all",
        Kubernetes="put nvidia.com/gpu in resources.limits, and check the device plugin",
        Slurm="--gpus-per-node for as many GPUs as there are ranks, and check gres.conf",
    )
