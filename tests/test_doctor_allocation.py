"""What `doctor` and `stress` take to be theirs: ranks, cores, memory and a GPU."""

import os
import pty
import subprocess
import sys

import pytest
import torch
from support import in_forked_trainer, linux_only

from sturdyloader_stress import allocation
from sturdyloader_stress.doctor import gpu

GIB = 1 << 30


def slurm(**variables):
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


JOB = slurm(JOB_ID=7)
STEP = JOB | slurm(STEP_NUM_TASKS=11, STEP_TASKS_PER_NODE="4(x2),3", CPUS_ON_NODE=24, PROCID=0)
TORCHRUN = {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}


@pytest.fixture
def given(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "LOCAL_", "CUDA_", "HIP_", "ROCR_", "OMPI_", "PBS_", "NCPUS")):
            monkeypatch.delenv(name)

    def give(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return give


@pytest.mark.parametrize(
    ("variables", "on_node", "in_task", "cpus"),
    [
        ({}, 1, 1, None),
        (TORCHRUN, 2, 2, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3, 3, None),
        (STEP | slurm(NODEID=1), 4, 1, 6),
        (STEP | slurm(NODEID=2), 3, 1, 8),
        (STEP | slurm(CPUS_PER_TASK=5), 4, 1, 5),
        (STEP | TORCHRUN, 8, 2, 6),
        (STEP | {"LOCAL_WORLD_SIZE": "4"}, 4, 1, 6),
        (STEP | slurm(PTY_PORT=1), 1, 1, 6),
        (JOB | slurm(NTASKS=4, CPUS_PER_TASK=8, CPUS_ON_NODE=32) | TORCHRUN, 2, 2, 32),
    ],
)
def test_the_ranks_that_share_a_node_and_a_task(given, variables, on_node, in_task, cpus):
    given(variables)
    assert (allocation.local_ranks(), allocation.ranks_in_task()) == (on_node, in_task)
    assert allocation.task_cpus() == cpus


@pytest.mark.parametrize(
    ("variables", "memory"),
    [
        (slurm(MEM_PER_NODE=6144), 6 * GIB),
        (slurm(MEM_PER_NODE=0), None),
        (slurm(MEM_PER_CPU=512, CPUS_ON_NODE=8), 4 * GIB),
        (slurm(MEM_PER_GPU=1024, GPUS_ON_NODE=2), 2 * GIB),
    ],
)
def test_the_memory_that_slurm_grants(given, variables, memory):
    given(variables)
    assert allocation.memory_on_node() == memory


@linux_only
@pytest.mark.parametrize(
    ("has_terminal", "is_typed", "size"), [(True, True, 1), (True, False, 11), (False, True, 11)]
)
def test_only_a_command_in_the_shell_of_srun_pty_is_alone(given, has_terminal, is_typed, size):
    given(STEP | slurm(PTY_PORT=1))

    def task():
        os.environ["SLURM_TASK_PID"] = str(os.getpid())
        if has_terminal:
            os.open(os.ttyname(terminal), os.O_RDWR)  # which makes it the controlling terminal
        if not (pid := os.fork()):
            if is_typed:
                os.setpgrp()
            os._exit(allocation.step_size())
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    other_end, terminal = pty.openpty()
    try:
        assert in_forked_trainer(task) == size
    finally:
        os.close(terminal)
        os.close(other_end)


def test_a_batch_script_that_was_submitted_from_a_step_is_alone(given):
    command = [sys.executable, "-c", "print(flush=True); input()", "/spool/job00007/slurm_script"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        given(STEP | slurm(TASK_PID=script.pid))
        found = allocation.step_size(), allocation.task_cpus()
        script.communicate(b"\n")
    assert found == (1, 24)


TWO_RANKS = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


def find_gpu(monkeypatch, build, files, working):
    """With a stand-in for the driver. `working` says of each visible GPU whether it can be used."""
    current = [0]

    def use(*_):
        if not working or not working[current[0]]:
            raise RuntimeError("the driver refuses")

    def copy(tensor, *_, **__):
        use()
        return tensor

    monkeypatch.setattr(torch.version, "cuda", "13.0" if build == "cuda" else None)
    monkeypatch.setattr(torch.version, "hip", "7.0" if build == "rocm" else None)
    monkeypatch.setattr(gpu, "_DEVICE_FILES", files)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(working))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(working))
    monkeypatch.setattr(torch.cuda, "init", use)
    monkeypatch.setattr(torch.cuda, "set_device", lambda to: current.__setitem__(0, to.index))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: str(device))
    monkeypatch.setattr(torch.Tensor, "pin_memory", copy)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    facts = gpu.facts()
    if facts["gpu_error"]:
        return "problem" if facts["gpu_required"] else "warning"
    return facts["gpu"]


@linux_only  # the stand-ins reach only a fork
@pytest.mark.parametrize(
    ("variables", "build", "file", "working", "expected"),
    [
        ({}, "cuda", "nvidia0", [], "problem"),
        ({}, "cpu", "nvidia0", [], "problem"),
        ({}, "cuda", "null", [False], "problem"),
        ({}, "rocm", "kfd", [], "problem"),
        ({}, "cuda", "kfd", [], None),
        ({}, "cpu", "kfd", [], None),
        ({"ROCR_VISIBLE_DEVICES": ""}, "rocm", "kfd", [], None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, "cuda", "nvidia0", [], None),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "cuda", "null", [], "warning"),
        (JOB, "cuda", "nvidia0", [], None),
        (JOB, "cuda", "nvidia0", [False], None),
        (STEP | slurm(JOB_GPUS=0), "cuda", "nvidia0", [], None),
        (JOB | slurm(JOB_GPUS=0), "cuda", "null", [], "problem"),
        (STEP | slurm(GPUS_ON_NODE=1), "cpu", "nvidia0", [], "problem"),
        ({"PBS_JOBID": "7"}, "cuda", "nvidia0", [], None),
        ({"PBS_JOBID": "7", "CUDA_VISIBLE_DEVICES": "0"}, "cuda", "null", [], "problem"),
        ({"LOCAL_RANK": "3"}, "cuda", "nvidia0", [True], "cuda:0"),
        ({}, "cuda", "nvidia0", [True] + [False] * 7, "problem"),
        ({}, "cuda", "nvidia0", [True, True], "cuda:0, cuda:1"),
        (TWO_RANKS, "cuda", "nvidia0", [False, True, False, True], "cuda:1, cuda:3"),
        (TWO_RANKS, "cuda", "nvidia0", [True, True, True, False], "problem"),
        (STEP | slurm(GPUS_ON_NODE=4, LOCALID=1), "cuda", "nvidia0", [False, True], "problem"),
        ({"LOCAL_RANK": "1"}, "cuda", "nvidia0", [False, True], "cuda:1"),
        (STEP | slurm(STEP_GPUS="2,3", LOCALID=1), "cuda", "nvidia0", [False, True], "cuda:1"),
    ],
)
def test_only_a_gpu_that_the_rank_was_given_can_fail_it(
    given, monkeypatch, tmp_path, variables, build, file, working, expected
):
    given(variables)
    (tmp_path / file).touch()
    assert find_gpu(monkeypatch, build, tmp_path, working) == expected
