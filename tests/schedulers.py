"""The variables that Slurm and torchrun set, for the tests of what is read from them."""

import os

_PREFIXES = ("SLURM", "LOCAL_", "TORCHELASTIC_", "OMPI_", "PBS_", "NCPUS", "CUDA_", "HIP_", "ROCR_")


def slurm_variables(**variables):
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


JOB = slurm_variables(JOB_ID=7)
STEP = JOB | slurm_variables(
    STEP_NUM_TASKS=11, STEP_TASKS_PER_NODE="4(x2),3", CPUS_ON_NODE=24, PROCID=0
)
TORCHRUN = {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}


def launch_with(monkeypatch, variables):
    """Set these variables in place of those of any job that the tests run in."""
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
