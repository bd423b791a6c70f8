import os

import pytest

from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader.platform.job_memory import JobMemory, launched_on_node, slurm_limit

MIB = 1 << 20


@pytest.fixture
def variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "LOCAL_WORLD", "OMPI_")):
            monkeypatch.delenv(name)
    return lambda **given: [monkeypatch.setenv(name, str(text)) for name, text in given.items()]


@pytest.mark.parametrize(
    ("given", "limit"),
    [
        ({}, None),
        ({"SLURM_MEM_PER_NODE": 0}, None),
        ({"SLURM_MEM_PER_NODE": 900}, 900 * MIB),
        ({"SLURM_MEM_PER_CPU": 100, "SLURM_CPUS_ON_NODE": 3}, 300 * MIB),
        ({"SLURM_MEM_PER_GPU": 100, "SLURM_GPUS_ON_NODE": 2}, 200 * MIB),
    ],
)
def test_slurms_limit(given, limit, variables):
    variables(**given)
    assert slurm_limit() == limit


@pytest.mark.parametrize(
    ("given", "ranks"),
    [
        ({"SLURM_TASKS_PER_NODE": 8}, None),
        ({"SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_PTY_PORT": 1}, None),
        ({"SLURM_STEP_TASKS_PER_NODE": 1, "LOCAL_WORLD_SIZE": 4}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": 1}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": 2}, 3),
    ],
)
def test_ranks_on_the_node(given, ranks, variables):
    variables(**given)
    assert launched_on_node() == ranks


def test_the_tightest_limit_counts_and_page_cache_does_not(tmp_path, variables):
    (tmp_path / "memory.max").write_text(str(200 * MIB))
    (tmp_path / "memory.stat").write_text(f"anon {50 * MIB}\nfile {140 * MIB}\nshmem {10 * MIB}")
    cgroup = MemoryCgroup(tmp_path / "events", (tmp_path / "memory.max",))
    variables(SLURM_MEM_PER_NODE=200)
    assert JobMemory(None, cgroup).room([], 2)[:4] == (200 * MIB, 140 * MIB, "its cgroup", True)
    variables(SLURM_MEM_PER_NODE=100)
    limit, free, origin, *_ = JobMemory(None, cgroup).room([], 2)
    assert (limit, origin) == (50 * MIB, "Slurm, split between 2 ranks") and free < limit
    assert JobMemory(10 * MIB, cgroup).room([], 1).origin == "Policy.memory_limit"
