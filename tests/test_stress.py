"""`sturdyloader stress` has to pass a good loader, fail a bad one, and leave nothing behind."""

import dataclasses
import importlib.util
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from support import (
    ROOT,
    environment,
    in_forked_trainer,
    is_running,
    linux_only,
    on_loopback,
    run,
    started,
    wait_until,
    write_script,
)

import sturdyloader
from sturdyloader.cli.main import main
from sturdyloader.platform import IS_LINUX
from sturdyloader_stress import runner
from sturdyloader_stress.scenarios import SCENARIOS
from sturdyloader_stress.scenarios.stage import OURS, STOCK, Options


def play(name, kit=OURS, **options):
    scenario = SCENARIOS[name] if isinstance(name, str) else name
    return in_forked_trainer(lambda: runner.run(scenario, kit, Options(**options)))


SKIPS = {
    "pinned-copies": "there is no GPU",
    "distributed-kills": "needs several ranks",
    "small-shm": "cannot make a private /dev/shm",
}
if not importlib.util.find_spec("nnunetv2"):
    SKIPS["throughput-nnunet"] = "nnU-Net is not installed"
if not IS_LINUX:
    SKIPS |= {"small-shm": "only Linux has /dev/shm", "live-threads": "not forked here"}
    SKIPS |= {"killed-launcher": "only Linux has a launcher", "memory-pressure": "Pss_Anon"}
QUICK = {"kills", "pool-kills"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name, each in SCENARIOS.items()
        if not each.needs
    ],
)
def test_sturdyloader_passes(name):
    result = play(name, seed=3)
    if result["status"] == "skipped":
        assert SKIPS[name] in result["detail"]
        pytest.skip(result["detail"])
    assert result["status"] == "passed", result


@pytest.mark.parametrize(
    "name",
    [
        "kills",
        "augmenter-exceptions",
        "poison-sample",
        pytest.param("kept-batches", marks=pytest.mark.slow),
    ],
)
def test_the_stock_loaders_fail(name):
    assert play(name, STOCK)["status"] == "failed"


def drops(batches):
    return (batch for number, batch in enumerate(batches) if number != 7)


def stops_early(batches):
    return itertools.islice(batches, 150)


def repeats(batches):
    for number, batch in enumerate(batches):
        yield from [batch] * (1 + (number == 7))


def corrupts(batches):
    for number, batch in enumerate(batches):
        batch["data"][0].view(-1)[-1] ^= number == 7
        yield batch


def rewrites(batches):
    previous = None
    for batch in batches:
        yield batch
        previous = previous or batch
    previous["data"][0].zero_()


HOARD = []


def leaks_descriptors(batches):
    HOARD.extend(os.pipe())
    return batches


def leaks_memory(batches):
    HOARD.append(b"x" * (16 << 20))
    return batches


def leaks_a_process(batches):
    HOARD.append(subprocess.Popen(["sleep", "600"]))
    Path(os.environ["EVIDENCE"]).write_text(f"/proc/{HOARD[-1].pid}/exe")
    return batches


def leaks_shared_memory(batches):
    Path(path := f"/dev/shm/torch_{os.getpid()}_1_1").touch()
    Path(os.environ["EVIDENCE"]).write_text(path)
    return batches


def leaks_a_file(batches):
    Path(os.environ["EVIDENCE"]).write_text(tempfile.mkstemp()[1])
    return batches


@pytest.mark.parametrize(
    ("fault", "name", "text"),
    [
        (drops, "kills", "expected samples 28 to 31, but got [32, 33, 34, 35]"),
        (stops_early, "preemption", "the data ended at sample 600 of 800"),
        (repeats, "throughput-tiny", "expected samples 64 to 71"),
        (corrupts, "changing-sizes", "sample 7 arrived with wrong bytes"),
        (rewrites, "kept-batches", "sample 0 arrived with wrong bytes"),
        (leaks_descriptors, "leaks", "descriptors"),
        (leaks_memory, "leaks", "MiB"),
        (leaks_a_process, "killed-trainer", "left things behind: 1 running"),
        pytest.param(
            leaks_shared_memory, "segfaults", "left things behind: 1 in /dev/shm", marks=linux_only
        ),
        (leaks_a_file, "segfaults", "left things behind: 1 in TMPDIR"),
    ],
)
@pytest.mark.slow
def test_a_faulty_loader_fails_and_is_cleaned_up_after(fault, name, text, tmp_path, monkeypatch):
    class Faulty(sturdyloader.DataLoader):
        def __iter__(self):
            return iter(fault(super().__iter__()))

    monkeypatch.setenv("EVIDENCE", str(evidence := tmp_path / "evidence"))
    result = play(name, dataclasses.replace(OURS, loader=Faulty))
    assert result["status"] == "failed"
    assert text in result["detail"]
    if evidence.exists():
        wait_until(lambda: not os.path.exists(evidence.read_text()))


def test_the_command_runs_a_scenario_and_writes_its_report(tmp_path):
    def stress():
        options = "--quick", "--only", "exceptions", "--json", str(tmp_path / "r.json")
        return CliRunner().invoke(main, ["stress", *options], catch_exceptions=False).output

    assert in_forked_trainer(stress).startswith("passed  exceptions (sturdyloader): ")
    (result,) = json.loads((tmp_path / "r.json").read_text())["nodes"][0]["results"]
    assert " ".join(result) == "scenario loader status detail seconds throughput"


def test_a_scenario_that_hangs_or_crashes_fails():
    def variant(action, seconds):
        return dataclasses.replace(SCENARIOS["kills"], play=action, seconds=lambda _: seconds)

    assert "it hung" in play(variant(lambda _: threading.Event().wait(), 0.2))["detail"]
    assert "killed by SIGABRT" in play(variant(lambda _: os.abort(), 60))["detail"]


def test_what_does_not_fit_the_allocation_is_skipped_or_cut_down():
    assert play("throughput-volumes", memory=100 << 20)["status"] == "skipped"
    assert [point["workers"] for point in play("throughput-tiny", cpus=1)["throughput"]] == [1]


@pytest.mark.timeout(400)  # off Linux, the workers of every epoch import torch
@pytest.mark.slow
def test_the_command_with_a_soak_and_the_sites_own_data(tmp_path):
    site = """
        import sources
        def noisy(): return sources.Noisy(50)
    """
    write_script(tmp_path, site, "site_data.py")
    command = (
        "sturdyloader stress --quick --compare --only kills --soak 1s --dataset site_data:noisy"
    )
    reports = "--json", "r.json", "--html", "r.html"
    output = run([*command.split(), *reports], cwd=tmp_path, seconds=390).stdout
    results = json.loads((tmp_path / "r.json").read_text())["nodes"][0]["results"]
    assert [(each["scenario"], each["status"]) for each in results] == [
        *[("kills", "passed"), ("kills", "failed")],
        *[("soak", "passed")] * 2,
        *[("site-dataset", "passed")] * 2,
    ]
    assert "passed  site-dataset (sturdyloader): 50 samples" in output
    assert output.splitlines()[-1].startswith("PASS")


@pytest.mark.parametrize(
    "arguments",
    [
        "--only nothing",
        "--only soak",
        "--soak forever",
        "--soak inf",
        "--wait 0",
        "--seed -1",
        "--json no/r",
        "--dataset no:x",
    ],
)
def test_a_wrong_call_exits_with_two(arguments):
    assert CliRunner().invoke(main, ["stress", *arguments.split()]).exit_code == 2


def test_the_list_and_the_manual_have_every_scenario():
    listed = CliRunner().invoke(main, ["stress", "--list"]).output.splitlines()
    assert [line.split()[0] for line in listed] == list(SCENARIOS)
    manual = (ROOT / "docs/clusters.md").read_text()
    assert [name for name in SCENARIOS if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupt_cleans_up(tmp_path, number):
    command = ["sturdyloader", "stress", "--only", "hangs", "--compare"]

    def as_in_a_terminal():  # a shell's background jobs inherit an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    variables = environment(TMPDIR=str(tmp_path))
    with started(command, env=variables, preexec_fn=as_in_a_terminal) as process:
        assert "passed" in process.stdout.readline()  # next, the stock loader hangs
        runner_process = psutil.Process(process.pid)
        family = wait_until(lambda: len(found := runner_process.children(True)) == 3 and found)
        process.send_signal(number)
        assert process.wait(60) == 130
    wait_until(lambda: not any(is_running(each.pid) for each in family))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_two_ranks_under_torchrun_make_one_report_that_singles_out_the_odd_one(tmp_path):
    script = '[ "$RANK" = 1 ] && ulimit -n 100; exec sturdyloader stress --quick "$@"'
    command = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python sh -c"
    command = [*command.split(), script, "sh", "--only", "distributed-kills", "--json", "r.json"]
    output = run(on_loopback(command), cwd=tmp_path, expect=1).stdout
    nodes = json.loads((tmp_path / "r.json").read_text())["nodes"]
    assert [node["results"][0]["status"] for node in nodes] == ["passed", "passed"]
    assert "3 kills, in step with 2 ranks" in nodes[1]["results"][0]["detail"]
    assert [[each["kind"] for each in node["remarks"]] for node in nodes] == [
        [],
        ["failed", "differs"],
    ]
    assert re.search(r"^FAIL: \S+ \(rank 1\), 1 of 2 ranks", output, re.MULTILINE)


@pytest.mark.slow
def test_a_rank_that_never_reports_is_named(tmp_path):
    variables = environment(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    command = [sys.executable, "-m", "sturdyloader", "stress", "--only", "distributed-kills"]
    output = run(on_loopback([*command, "--wait", "2s"]), env=variables, expect=1).stdout
    assert "skipped distributed-kills (sturdyloader): a rank is missing" in output
    assert "rank 1: fail\n  never reported" in output


def test_the_suite_drives_loaders_only_through_public_names():
    """It shares no more with the loader than the readers of the cluster and the frame of output."""
    for path in (ROOT / "stress").rglob("*.py"):
        shared = "text" if path.parent.name == "scenarios" else "text|platform|cli"
        text = re.sub(rf"from sturdyloader\.({shared})\b", "", path.read_text())
        assert not re.search(r"(from|import) sturdyloader\.|from sturdyloader ", text), path
        assert set(re.findall(r"\bsturdyloader\.(\w+)", text)) <= set(sturdyloader.__all__), path


@pytest.mark.slow
def test_storage_is_measured_with_temporary_files_and_workers_are_advised_as_measured(tmp_path):
    (storage := tmp_path / "storage").mkdir()
    options = ["--quick", "--only", "throughput-images", "--path", storage, "--json", "out.json"]
    output = run([sys.executable, "-m", "sturdyloader", "stress", *options], cwd=tmp_path).stdout
    (node,) = json.loads((tmp_path / "out.json").read_text())["nodes"]
    assert [each["status"] for each in node["results"]] == ["passed"] * 2
    assert all("MiB/s" in each["detail"] for each in node["results"])
    assert "as measured" in output and 0 <= node["busy_share"] <= 1
    assert not list(storage.iterdir())
