"""`sturdyloader doctor`: its readers on fixture files, its rules, and real limits."""

import json
import resource
import tempfile

import pytest
from click.testing import CliRunner
from schedulers import STEP, TORCHRUN, launch_with, slurm_variables
from support import in_forked_trainer, linux_only

from sturdyloader import DataLoader, Policy
from sturdyloader.cli.main import main
from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader_stress.doctor import facts as gathered
from sturdyloader_stress.doctor.findings import BOTH, OURS, STOCK, judge

GIB = 1 << 30
HEALTHY = {
    **dict.fromkeys(("memory_limit", "cpu_quota", "cgroup_processes", "allocated_cpus")),
    **dict.fromkeys(("processes", "file_size", "address_space", "locked_memory", "gpu_error")),
    **dict.fromkeys(("commit_room", "process_commit")),
    **dict.fromkeys(("allocated_memory", "allocated_cpus_on_node")),
    "system": "Linux",
    "cgroup": 2,
    "oom_kills_group": False,
    "max_map_count": 65530,
    "remove_ipc": False,
    "shm_size": 64 * GIB,
    "shm_free": 64 * GIB,
    "memfd": True,
    "open_files": 65536,
    "tmpdir": "/tmp",
    "tmpdir_usable": True,
    "pool_threads": 16,
    "openmp": ["libgomp.so.1"],
    "kernel": "6.1",
    "memory": 128 * GIB,
    "affinity": 16,
    "local_ranks": 1,
    "ranks_in_task": 1,
    "gpu": "A GPU",
    "gpu_required": True,
    "start_method": "fork",
    "versions": {"torch": "2.4.0", "numpy": "2.0.0"},
}


def read(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return gathered.read_settings(root)


def test_cgroup_v2_limits_come_from_every_level(tmp_path):
    facts = read(
        tmp_path,
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/memory.max": str(8 * GIB),
            "sys/fs/cgroup/job/memory.oom.group": "1",
            "sys/fs/cgroup/job/cpu.max": "250000 100000",
            "sys/fs/cgroup/job/pids.max": "512",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/memory.oom.group": "0",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "proc/sys/vm/max_map_count": "1000",
        },
    )
    assert facts == {
        "cgroup": 2,
        "memory_limit": 8 * GIB,
        "oom_kills_group": True,
        "cpu_quota": 2.5,
        "cgroup_processes": 512,
        "max_map_count": 1000,
        "remove_ipc": False,
    }


def test_cgroup_v1_in_a_container_whose_own_group_is_the_top(tmp_path):
    files = {
        "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(GIB),
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    }
    facts = read(tmp_path, files)
    assert (facts["cgroup"], facts["memory_limit"], facts["cpu_quota"]) == (1, GIB, 0.5)
    files["sys/fs/cgroup/memory/memory.limit_in_bytes"] = "9223372036854771712"
    files["sys/fs/cgroup/cpu/cpu.cfs_quota_us"] = "-1"
    facts = read(tmp_path, files)
    assert (facts["memory_limit"], facts["cpu_quota"]) == (None, None)


@pytest.mark.parametrize(
    ("main", "addition", "expected"),
    [
        ("", "", True),
        ("#RemoveIPC=no", "", False),
        ("#RemoveIPC=yes\nRemoveIPC = No", "", False),
        ("RemoveIPC=no", "RemoveIPC=true", True),
    ],
)
def test_remove_ipc(tmp_path, main, addition, expected):
    files = {"etc/systemd/logind.conf": main, "etc/systemd/logind.conf.d/a.conf": addition}
    assert read(tmp_path, files)["remove_ipc"] is False
    assert read(tmp_path, {"run/systemd/system/unit": ""})["remove_ipc"] is expected


@pytest.mark.parametrize(
    ("changes", "check", "level", "harms"),
    [
        ({"shm_size": 64 << 20, "shm_free": 64 << 20}, "/dev/shm", "warning", STOCK),
        ({"shm_size": None, "shm_free": None}, "/dev/shm", "warning", STOCK),
        ({"memfd": False}, "memfd", "warning", OURS),
        ({"open_files": 1024}, "open files", "warning", STOCK),
        ({"open_files": 64}, "open files", "problem", BOTH),
        ({"processes": 40}, "processes and threads", "problem", BOTH),
        ({"cgroup_processes": 512}, "processes and threads", "warning", BOTH),
        ({"file_size": 0}, "file size", "problem", BOTH),
        ({"address_space": 64 * GIB}, "address space", "warning", BOTH),
        ({"locked_memory": 65536}, "locked memory", "warning", BOTH),
        ({"max_map_count": 1000}, "vm.max_map_count", "warning", STOCK),
        ({"memory_limit": GIB // 2}, "memory", "problem", BOTH),
        ({"oom_kills_group": True}, "kill for memory", "warning", BOTH),
        ({"cpu_quota": 4.0}, "CPU quota", "warning", BOTH),
        ({"allocated_cpus": 32}, "CPU affinity", "warning", BOTH),
        ({"allocated_cpus": 4}, "CPU affinity", "warning", BOTH),
        ({"pool_threads": 64}, "thread pools", "warning", STOCK),
        ({"openmp": ["libgomp-a34b.so.1", "libiomp5.so"]}, "OpenMP runtimes", "warning", BOTH),
        ({"tmpdir": "/" + "x" * 75}, "TMPDIR", "warning", STOCK),
        ({"tmpdir_usable": False}, "TMPDIR", "warning", STOCK),
        ({"remove_ipc": True}, "RemoveIPC", "warning", STOCK),
        ({"start_method": "forkserver"}, "start method", "warning", STOCK),
        ({"versions": {"torch": "2.2.2", "numpy": "2.0.0"}}, "versions", "problem", BOTH),
        ({"gpu": None, "gpu_error": "the driver is too old"}, "GPU", "problem", BOTH),
        (
            {"gpu": None, "gpu_error": "none is found", "gpu_required": False},
            "GPU",
            "warning",
            BOTH,
        ),
        ({"allocated_memory": GIB // 2}, "memory", "warning", BOTH),
    ],
)
def test_each_fault_is_one_finding_with_its_victims_and_a_fix(changes, check, level, harms):
    (finding,) = [each for each in judge(HEALTHY | changes) if each.level != "ok"]
    assert (finding.check, finding.level, finding.harms) == (check, level, harms)
    assert finding.text
    assert set() < finding.fixes.keys() <= {"shell", "Docker", "Kubernetes", "Slurm"}


@pytest.mark.parametrize(
    ("changes", "workers"),
    [
        ({}, 15),
        ({"local_ranks": 4}, 3),
        ({"cpu_quota": 0.5}, 1),
        ({"allocated_cpus": 6}, 5),
        ({"memory_limit": 6 * GIB}, 4),
        ({"allocated_memory": 12 * GIB, "local_ranks": 2}, 4),
        ({"allocated_cpus": 8, "affinity": 8, "local_ranks": 4}, 7),
        ({"allocated_cpus": 16, "local_ranks": 4, "ranks_in_task": 4}, 3),
    ],
)
def test_the_recommended_workers_fit_the_allocation(changes, workers):
    assert gathered.recommended_workers(HEALTHY | changes) == workers


def test_tasks_that_one_cgroup_holds_to_the_jobs_cores_get_no_warning():
    facts = HEALTHY | {"allocated_cpus": 4, "allocated_cpus_on_node": 16, "local_ranks": 4}
    assert [each.check for each in judge(facts) if each.level != "ok"] == []


def test_the_facts_of_this_machine_are_those_that_the_rules_know():
    assert in_forked_trainer(gathered.gather).keys() == HEALTHY.keys()


@pytest.mark.parametrize(
    ("granted", "enforced", "shown", "believed"),
    [
        (1, "max", "1 GiB, from Slurm", (GIB // 8, "Slurm, split between 8 ranks")),
        (1, GIB, "1 GiB, from its cgroup (v2)", (GIB, "its cgroup")),
        (2, GIB // 2, "512 MiB, from its cgroup (v2)", (GIB // 2, "its cgroup")),
    ],
)
def test_it_reports_what_a_loader_believes(
    granted, enforced, shown, believed, tmp_path, monkeypatch
):
    launch_with(monkeypatch, STEP | TORCHRUN | slurm_variables(MEM_PER_NODE=1024 * granted))
    read(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(enforced)})
    cgroup = MemoryCgroup.find(tmp_path)
    monkeypatch.setattr(gathered, "ROOT", tmp_path)
    monkeypatch.setattr(MemoryCgroup, "find", lambda *_: cgroup)

    def both():
        list(DataLoader([0], policy=Policy(log_dir=tmp_path / "logs")))
        return {each.check: each.value for each in judge(gathered.gather())}

    doctors = in_forked_trainer(both)
    (log,) = (tmp_path / "logs").iterdir()
    start, figures, *_ = map(json.loads, log.read_text().splitlines())
    assert (doctors["memory"], doctors["ranks on the node"]) == (shown, "8")
    assert (figures["limit"], figures["limit_from"]) == believed
    assert doctors["CPU affinity"] == f"{start['cpus']} cores, 6 allocated"


@linux_only
def test_memfd_is_found_by_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert in_forked_trainer(gathered.gather)["memfd"]


def test_real_limits_are_found_and_no_secret_is_shown(tmp_path):
    files = tmp_path / "report.json", tmp_path / "report.html"

    def doctor():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        tempfile.tempdir = None  # as in a new process, which has yet to look at TMPDIR
        command = ["doctor", "--json", str(files[0]), "--html", str(files[1])]
        variables = {"API_TOKEN": "hunter2", "TMPDIR": "/no/such/folder"}
        result = CliRunner().invoke(main, command, env=variables, catch_exceptions=False)
        return result.exit_code, result.output

    status, output = in_forked_trainer(doctor)
    assert status == 1
    assert "PROBLEM: open files: 100" in output
    assert "Fix (Docker): --ulimit nofile=65536" in output
    assert "WARNING: TMPDIR: /no/such/folder" in output
    assert "\x1b" not in output
    report = json.loads(files[0].read_text())
    assert (report["format"], report["version"]) == ("sturdyloader doctor", 1)
    assert (report["verdict"], report["nodes"][0]["facts"]["open_files"]) == ("fail", 100)
    assert not any("hunter2" in text for text in (output, *(file.read_text() for file in files)))
