"""Which GPUs `doctor` takes to be this rank's, and when one that does not work fails it."""

import pytest
import torch
from schedulers import JOB, STEP, launch_with, slurm_variables
from support import linux_only

from sturdyloader_stress.doctor import gpu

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
        (STEP | slurm_variables(JOB_GPUS=0), "cuda", "nvidia0", [], None),
        (JOB | slurm_variables(JOB_GPUS=0), "cuda", "null", [], "problem"),
        (STEP | slurm_variables(GPUS_ON_NODE=1), "cpu", "nvidia0", [], "problem"),
        ({"PBS_JOBID": "7"}, "cuda", "nvidia0", [], None),
        ({"PBS_JOBID": "7", "CUDA_VISIBLE_DEVICES": "0"}, "cuda", "null", [], "problem"),
        ({"LOCAL_RANK": "3"}, "cuda", "nvidia0", [True], "cuda:0"),
        ({}, "cuda", "nvidia0", [True] + [False] * 7, "problem"),
        ({}, "cuda", "nvidia0", [True, True], "cuda:0, cuda:1"),
        (TWO_RANKS, "cuda", "nvidia0", [False, True, False, True], "cuda:1, cuda:3"),
        (TWO_RANKS, "cuda", "nvidia0", [True, True, True, False], "problem"),
        (
            STEP | slurm_variables(GPUS_ON_NODE=4, LOCALID=1),
            "cuda",
            "nvidia0",
            [False, True],
            "problem",
        ),
        ({"LOCAL_RANK": "1"}, "cuda", "nvidia0", [False, True], "cuda:1"),
        (
            STEP | slurm_variables(STEP_GPUS="2,3", LOCALID=1),
            "cuda",
            "nvidia0",
            [False, True],
            "cuda:1",
        ),
    ],
)
def test_only_a_gpu_that_the_rank_was_given_can_fail_it(
    monkeypatch, tmp_path, variables, build, file, working, expected
):
    launch_with(monkeypatch, variables)
    (tmp_path / file).touch()
    assert find_gpu(monkeypatch, build, tmp_path, working) == expected
