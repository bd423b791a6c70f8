"""What Slurm has given this process, read from its variables.

Variables are inherited, so they alone do not show that a process is one of srun's tasks. A batch
script has those of the step that submitted it. A command typed into `srun --pty bash` has those of
the shell's step, although it runs only once.
"""

import contextlib
import os
import re
import subprocess
import sys
from typing import NamedTuple

import psutil

from sturdyloader.platform import procinfo
from sturdyloader.text.units import MIB


class Tasks(NamedTuple):
    """How many of srun's tasks run this command."""

    total: int = 1
    on_node: int = 1


def number(name: str) -> int | None:
    """Return the value of `SLURM_<name>`, or None if it is no number."""
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else None


def is_in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def tasks() -> Tasks:
    if not _is_in_step() or _is_typed():
        return Tasks()
    return Tasks(number("STEP_NUM_TASKS") or 1, _steps_tasks_on_node())


def task_cpus() -> int | None:
    """Return the cores of this task. A batch script has all that the job has on its node."""
    per_task, on_node = number("CPUS_PER_TASK"), number("CPUS_ON_NODE")
    if not _is_in_step():
        return on_node or per_task
    return per_task or (on_node and max(1, on_node // _steps_tasks_on_node()))


def memory_on_node() -> int | None:
    """Return the bytes that were granted, whether or not a cgroup enforces them.

    It is None for --mem=0, which asks for all of the node's memory.
    """
    per_node, per_cpu, cpus, per_gpu, gpus = (
        number(name) or 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE", "MEM_PER_GPU", "GPUS_ON_NODE")
    )
    # A job has only one of them. Any other is inherited from the job that submitted it.
    return max(per_node, per_cpu * cpus, per_gpu * gpus) * MIB or None


def has_gpus() -> bool:
    """In a step only its own GPUs count, as it may have asked for none of the job's."""
    listed = os.environ.get("SLURM_STEP_GPUS" if _is_in_step() else "SLURM_JOB_GPUS")
    return bool(number("GPUS_ON_NODE") or listed)


def shows_own_gpus(visible: int) -> bool:
    """Whether a task that sees this many GPUs sees only ones that no other task does."""
    return "SLURM_GPUS_PER_TASK" in os.environ or visible < (number("GPUS_ON_NODE") or 0)


def node_name() -> str | None:
    return os.environ.get("SLURMD_NODENAME")


def first_host(nodes: str) -> str:
    """Return the first name in a list such as gpu[03-08,11],big1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def address_of_first_node() -> str:
    """Return that of the step's first node, whose name need not resolve. Raise outside a step."""
    name = first_host(os.environ["SLURM_STEP_NODELIST"])
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.check_output(["scontrol", "show", "node", name], text=True, timeout=30)
        if match := re.search(r"NodeAddr=(\S+)", shown):
            return match[1]
    return name


def _steps_tasks_on_node() -> int:
    """Pick this node's count from a list such as 4(x2),3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = number("NODEID") or 0
    for count, nodes in runs:
        node -= int(nodes or 1)
        if node < 0:
            return max(int(count), 1)
    return 1


def _is_in_step() -> bool:
    if number("STEP_NUM_TASKS") is None:
        return False
    try:
        task = psutil.Process(number("TASK_PID") or os.getpid())
        return not any(part.endswith("/slurm_script") for part in task.cmdline())
    except (psutil.Error, OSError):
        return True


def _is_typed() -> bool:
    """Whether this comes from the shell of `srun --pty`, which only task 0 has."""
    if sys.platform == "win32" or "SLURM_PTY_PORT" not in os.environ or number("PROCID"):
        return False
    if not (task := number("TASK_PID")):
        return True
    with contextlib.suppress(psutil.Error, OSError):
        session, group = os.getsid(task), os.getpgid(task)
        if not procinfo.has_terminal(task):
            return False  # a step that was started from that shell, and inherited the variable
        # Only an interactive shell gives a command its own group within the session. torchrun
        # gives each rank a new session, so look at the nearest ancestor that is still in this one.
        for process in (psutil.Process(), *psutil.Process().parents()):
            if os.getsid(process.pid) == session:
                return os.getpgid(process.pid) != group
    return True  # the task is out of sight, as from within tmux or a container
