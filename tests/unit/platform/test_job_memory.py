from schedulers import launch_with, slurm_variables

from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader.platform.job_memory import JobMemory

MIB = 1 << 20


def test_the_tightest_limit_counts_and_page_cache_does_not(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(str(200 * MIB))
    (tmp_path / "memory.stat").write_text(f"anon {50 * MIB}\nfile {140 * MIB}\nshmem {10 * MIB}")
    cgroup = MemoryCgroup(tmp_path / "events", (tmp_path / "memory.max",))
    launch_with(monkeypatch, slurm_variables(MEM_PER_NODE=200))
    assert JobMemory(None, cgroup).room([], 2)[:4] == (200 * MIB, 140 * MIB, "its cgroup", True)
    launch_with(monkeypatch, slurm_variables(MEM_PER_NODE=100))
    limit, free, origin, *_ = JobMemory(None, cgroup).room([], 2)
    assert (limit, origin) == (50 * MIB, "Slurm, split between 2 ranks") and free < limit
    assert JobMemory(10 * MIB, cgroup).room([], 1).origin == "Policy.memory_limit"
