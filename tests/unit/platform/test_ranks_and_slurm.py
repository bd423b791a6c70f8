"""What the launchers' variables say about ranks, cores and memory."""

import os
import pty
import subprocess
import sys

import pytest
import torch
from schedulers import JOB, STEP, TORCHRUN, launch_with, slurm_variables
from support import in_forked_trainer, linux_only, run

from sturdyloader.platform import ranks, slurm

MIB = 1 << 20


@pytest.mark.parametrize(
    ("variables", "on_node", "in_task", "cpus"),
    [
        ({}, 1, 1, None),
        ({"NCPUS": "6"}, 1, 1, 6),
        (TORCHRUN, 2, 2, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3, 3, None),
        (STEP | slurm_variables(NODEID=1), 4, 1, 6),
        (STEP | slurm_variables(NODEID=2), 3, 1, 8),
        (STEP | slurm_variables(CPUS_PER_TASK=5), 4, 1, 5),
        # Each of srun's four tasks is a torchrun, which counts only its own two ranks.
        (STEP | TORCHRUN, 8, 2, 6),
        (STEP | slurm_variables(STEP_TASKS_PER_NODE="1(x3)") | TORCHRUN, 2, 2, 24),
        # Without torchrun, a script has set the variable for the whole node.
        (STEP | {"LOCAL_WORLD_SIZE": "4"}, 4, 1, 6),
        (STEP | {"LOCAL_WORLD_SIZE": "8"}, 8, 2, 6),
        (STEP | slurm_variables(STEP_TASKS_PER_NODE=1) | {"LOCAL_WORLD_SIZE": "4"}, 4, 4, 24),
        (STEP | slurm_variables(PTY_PORT=1), 1, 1, 6),
        # A batch script runs once, however many tasks the job has asked for.
        (JOB | slurm_variables(NTASKS=8, TASKS_PER_NODE=8), 1, 1, None),
        (JOB | slurm_variables(NTASKS=4, CPUS_PER_TASK=8, CPUS_ON_NODE=32) | TORCHRUN, 2, 2, 32),
        (STEP | slurm_variables(STEP_TASKS_PER_NODE="?") | {"LOCAL_WORLD_SIZE": "x"}, 1, 1, 24),
    ],
)
def test_the_ranks_that_share_a_node_and_a_task(monkeypatch, variables, on_node, in_task, cpus):
    launch_with(monkeypatch, variables)
    assert (ranks.ranks_on_node(), ranks.ranks_in_task()) == (on_node, in_task)
    assert ranks.task_cpus() == cpus


@pytest.mark.parametrize(("gpus", "on_node"), [(0, 8), (4, 4)])
def test_spawned_ranks_are_counted_by_their_process_group(monkeypatch, gpus, on_node):
    launch_with(monkeypatch, {})
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert in_forked_trainer(ranks.ranks_on_node) == on_node
    assert (ranks.this_process().rank, ranks.is_one_rank_of_many()) == (5, True)


def test_ranks_are_read_without_importing_torch(monkeypatch):
    launch_with(monkeypatch, STEP | TORCHRUN | {"RANK": "3", "WORLD_SIZE": "22"})
    program = (
        "import sys; from sturdyloader.platform.ranks import *;"
        "print(this_process().rank, ranks_on_node(), is_one_rank_of_many(), 'torch' in sys.modules)"
    )
    assert run([sys.executable, "-c", program]).stdout == "3 8 True False\n"


@pytest.mark.parametrize(
    ("variables", "memory"),
    [
        ({}, None),
        (slurm_variables(MEM_PER_NODE=0), None),
        (slurm_variables(MEM_PER_NODE=900), 900 * MIB),
        (slurm_variables(MEM_PER_CPU=100, CPUS_ON_NODE=3), 300 * MIB),
        (slurm_variables(MEM_PER_GPU=100, GPUS_ON_NODE=2), 200 * MIB),
    ],
)
def test_the_memory_that_slurm_grants(monkeypatch, variables, memory):
    launch_with(monkeypatch, variables)
    assert slurm.memory_on_node() == memory


def count_in_descendant(steps):
    """Fork once for each step, take the step, and count srun's tasks in the last process."""
    if not steps:
        return slurm.tasks().total
    if not (pid := os.fork()):
        try:
            steps[0]()
            os._exit(count_in_descendant(steps[1:]))
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@linux_only
@pytest.mark.parametrize(
    ("has_terminal", "steps", "tasks"),
    [
        pytest.param(True, [os.setpgrp], 1, id="typed"),
        pytest.param(True, [os.setpgrp, os.setsid], 1, id="a rank of a typed torchrun"),
        pytest.param(True, [], 11, id="the task itself"),
        pytest.param(True, [os.getpid], 11, id="in a script that is the task"),
        pytest.param(True, [os.setsid], 11, id="a rank of a torchrun that is the task"),
        pytest.param(False, [os.setpgrp], 11, id="in a step that was started from the shell"),
    ],
)
def test_only_a_command_in_the_shell_of_srun_pty_is_alone(monkeypatch, has_terminal, steps, tasks):
    launch_with(monkeypatch, STEP | slurm_variables(PTY_PORT=1))

    def task():
        os.environ["SLURM_TASK_PID"] = str(os.getpid())
        if has_terminal:
            os.open(os.ttyname(terminal), os.O_RDWR)  # which makes it the controlling terminal
        return count_in_descendant(steps)

    other_end, terminal = pty.openpty()
    try:
        assert in_forked_trainer(task) == tasks
    finally:
        os.close(terminal)
        os.close(other_end)


def test_a_batch_script_that_was_submitted_from_a_step_is_alone(monkeypatch):
    command = ["sh", "-c", "echo; read line", "/spool/job00007/slurm_script"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        launch_with(monkeypatch, STEP | slurm_variables(TASK_PID=script.pid))
        found = slurm.tasks(), ranks.ranks_on_node(), slurm.task_cpus()
        script.communicate(b"\n")
    assert found == ((1, 1), 1, 24)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[03-08,11],big1", "gpu03"), ("x1,y[2-3]", "x1"), ("r[1-2]n[7,9]", "r1n7")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert slurm.first_host(nodes) == first
