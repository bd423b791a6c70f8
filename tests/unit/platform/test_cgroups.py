"""Reading the kernel's memory counters, from fixture files."""

import pytest

from sturdyloader.platform.cgroups import MemoryCgroup, OomWatch

VMSTAT = {"proc/vmstat": "nr_free_pages 12\noom_kill 70\nnuma_hit 3\n"}
V1_CONTROL = "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n"
V2_EVENTS = "low 0\nhigh 0\nmax 9\noom 5\noom_kill 3\noom_group_kill 0\n"
MACHINES = {
    "v2 under Slurm": (
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.events": V2_EVENTS,
            "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_7/memory.max": "4096\n",
            "sys/fs/cgroup/slurm/memory.max": "8192\n",
        },
        (3, 4096),
    ),
    "v2 in a container": (
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.events": V2_EVENTS,
            "sys/fs/cgroup/memory.max": "max\n",
        },
        (3, None),
    ),
    "v1 in a container that sees the host's path": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a:b\n4:memory:/docker/a:b\n0::/\n",
            "sys/fs/cgroup/memory/memory.oom_control": V1_CONTROL,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1024\n",
        },
        (2, 1024),
    ),
    "v1 without a limit": (
        {
            "proc/self/cgroup": "4:memory:/user\n",
            "sys/fs/cgroup/memory/user/memory.oom_control": V1_CONTROL,
            "sys/fs/cgroup/memory/user/memory.limit_in_bytes": "9223372036854771712\n",
        },
        (2, None),
    ),
    "v1 on a kernel without the counter": (
        {
            "proc/self/cgroup": "4:memory:/\n",
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\n",
        },
        (70, None),
    ),
    "no cgroups": ({}, (70, None)),
}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return MemoryCgroup.find(root)


@pytest.mark.parametrize("name", MACHINES)
def test_kills_and_limit(name, tmp_path):
    files, expected = MACHINES[name]
    ledger = lay_out(tmp_path, VMSTAT | files)
    assert (ledger.kills(), ledger.limit()) == expected


def test_a_system_with_no_such_files(tmp_path):
    assert not OomWatch(MemoryCgroup.find(tmp_path)).claim_kill()


def test_each_kill_is_credited_once_and_only_while_it_is_recent(tmp_path):
    watch = OomWatch(lay_out(tmp_path, VMSTAT))
    assert not watch.claim_kill()
    lay_out(tmp_path, {"proc/vmstat": "oom_kill 72\n"})
    watch.age()
    assert [watch.claim_kill() for _ in range(3)] == [True, True, False]
    lay_out(tmp_path, {"proc/vmstat": "oom_kill 73\n"})
    watch.age()
    watch.age()
    assert not watch.claim_kill()


@pytest.mark.parametrize(
    "stat", ["anon 30\nshmem 10\nfile 55", "rss 1\ntotal_rss 30\ntotal_shmem 10"]
)
def test_the_page_cache_does_not_count_against_the_headroom(stat, tmp_path):
    (tmp_path / "limit").write_text("100\n")
    (tmp_path / "memory.stat").write_text(stat)
    assert MemoryCgroup(tmp_path / "events", (tmp_path / "limit",)).headroom() == 60


def test_a_kernel_without_the_counter_still_shows_its_limit(tmp_path):
    files = {"proc/self/cgroup": "4:memory:/\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "99"}
    cgroup = lay_out(tmp_path, files)
    assert (cgroup.limit(), cgroup.counts_kills) == (99, False)


V1 = {"memory.limit_in_bytes": 4096, "memory.stat": "total_rss 1000\n"}
V2 = {"memory.max": 4096, "memory.stat": "anon 1000\n"}


def v1_with(line):
    return V1 | {"memory.stat": V1["memory.stat"] + line}


@pytest.mark.parametrize(
    ("files", "swap_kib", "soft", "hard"),
    [
        (V2, 0, [], 4096),
        (V2, 8, [4096], 4096 + 8192),
        (V2 | {"memory.swap.max": 0}, 8, [], 4096),
        (V2 | {"memory.swap.max": 1024}, 8, [4096], 5120),
        (V2 | {"memory.swap.max": 1024}, 0, [], 4096),
        (V2 | {"memory.high": 2048}, 0, [2048], 4096),
        (V1, 8, [4096], 4096 + 8192),
        (V1 | {"memory.swappiness": 0}, 8, [], 4096),
        (v1_with("hierarchical_memsw_limit 4096"), 8, [], 4096),
        (v1_with("hierarchical_memsw_limit 6144"), 8, [4096], 6144),
        (v1_with("hierarchical_memory_limit 2048"), 0, [], 2048),
    ],
)
def test_the_hard_limit_is_where_the_kernel_kills(
    files, swap_kib, soft, hard, tmp_path, monkeypatch
):
    monkeypatch.setattr("sturdyloader.platform.cgroups.ROOT", tmp_path)
    texts = {name: str(value) for name, value in files.items()}
    lay_out(tmp_path, texts | {"proc/meminfo": f"SwapFree: {swap_kib} kB\n"})
    rooms = MemoryCgroup(tmp_path / "events", (tmp_path / next(iter(files)),)).rooms()
    assert [each.limit for each in rooms if not each.is_hard] == soft
    assert [each[:2] for each in rooms if each.is_hard] == [(hard, hard - 1000)]
