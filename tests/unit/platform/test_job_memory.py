from schedulers import launch_with, slurm_variables

from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader.platform.job_memory import JobMemory

MIB = 1 << 20


def test_the_tightest_limit_counts_and_page_cache_does_not(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(str(200 * MIB))
    (tmp_path / "memory.stat").write_text(f"anon {50 * MIB}\nfile {140 * MIB}\nshmem {10 * MIB}")
    cgroup = MemoryCgroup(tmp_path / "events", (tmp_path / "memory.max",))
    (tmp_path / "memory.swap.max").write_text("0")
    launch_with(monkeypatch, slurm_variables(MEM_PER_NODE=100))
    assert set(JobMemory(None, cgroup).rooms([], 2)) == {(200 * MIB, 140 * MIB, "its cgroup")}
    assert JobMemory(10 * MIB, cgroup).rooms([], 1).hard.origin == "Policy.memory_limit"


def test_slurms_variables_and_a_ranks_share_are_soft_limits(tmp_path, monkeypatch):
    launch_with(monkeypatch, slurm_variables(MEM_PER_NODE=100))
    soft, hard = JobMemory(None, cgroup := MemoryCgroup(tmp_path / "events")).rooms([], 2)
    assert (soft.limit, soft.origin, hard) == (50 * MIB, "Slurm, split between 2 ranks", None)
    soft, hard = JobMemory(64_000 * MIB, cgroup).rooms([], 640)
    assert (soft.limit, hard.limit) == (100 * MIB, 64_000 * MIB)
