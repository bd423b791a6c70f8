"""What `Policy.log_dir` records."""

import dataclasses
import json
import multiprocessing
import os
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from sources import Filled
from support import each_value, in_forked_trainer, kill_worker, run_forked_script
from test_mp_pool import die_once

from sturdyloader import DataLoader, Policy, Pool, checks, install
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.events import bus, run_log
from sturdyloader.events import records as log_file
from sturdyloader.events.types import Heartbeat, Notice, WorkersStopped


def records(folder, kind=None):
    bus.flush()
    lines = [
        line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()
    ]
    return [record for record in map(json.loads, lines) if kind in (None, record["event"])]


def test_every_death_is_recorded_although_the_console_summarises(tmp_path, warnings_logged):
    folder = tmp_path / "New Logs"
    with DataLoader(Filled(99), num_workers=1, policy=Policy(log_dir=folder)) as loader:
        batches = iter(loader)
        for _ in range(8):
            next(batches)
            kill_worker(loader, 0)
    header = records(folder)[0]
    assert (header["event"], header["version"], header["pid"]) == ("start", 1, os.getpid())
    assert [(each["worker"], each["cause"]) for each in records(folder, "death")] == [
        (0, "SIGKILL")
    ] * 8
    last = records(folder, "figures")[-1]
    assert (last["batches"], last["restarts"]) == (8, 8) and 0 < last["memory"] < last["limit"]
    assert (last["workers"], last["pool_size"]) == (0, 1)
    assert warnings_logged()[-1].endswith(f"`sturdyloader report '{folder}'` lists them all.")


@pytest.mark.parametrize("workers", [0, 1])
def test_it_names_samples_and_holds_no_data_and_no_environment(workers, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "secret-token")
    samples = [{"label": np.array([31337 * (index == 2)])} for index in range(5)]
    policy = Policy(log_dir=tmp_path, on_error="skip")
    list(
        DataLoader(
            samples, num_workers=workers, policy=policy, checks=[checks.Labels("label", [0])]
        )
    )
    with Pool(1, policy=policy) as pool:
        pool.apply(die_once, (tmp_path / "died", "secret (argument). Yes"))
    assert [each["sample"] for each in records(tmp_path, "left_out")] == ["sample 2"]
    assert records(tmp_path, "death")[0]["activity"] == "while running the call die_once(...)"
    texts = [
        value for record in records(tmp_path) for value in record.values() if type(value) is str
    ]
    assert not [text for text in texts if "31337" in text or "secret" in text]


SCRIPT = """
    import os, sys, sturdyloader
    def train():
        policy = sturdyloader.Policy(log_dir="Logs")
        for index, _ in enumerate(sturdyloader.DataLoader(range(50), num_workers=1, policy=policy)):
            if index == 20:
                exec(sys.argv[1])
    if __name__ == "__main__":
        train()
"""


@pytest.mark.parametrize(
    ("action", "status", "how"),
    [("pass", 0, "exited"), ("1 / 0", 1, "failed"), ("os.kill(os.getpid(), 9)", -9, None)],
)
def test_how_the_process_ended(action, status, how, tmp_path):
    run_forked_script(tmp_path, SCRIPT, action, expect=status, cwd=tmp_path)
    last = [each for each in records(tmp_path / "Logs") if each["event"] != "signal"][-1]
    assert (last["event"], last.get("how")) == ("end" if how else "figures", how)
    assert last["memory"] > 0 and ("division by zero" in last.get("text", "")) == (how == "failed")


def test_a_child_of_multiprocessing_records_its_exception(tmp_path):
    def rank():
        list(DataLoader(range(3), policy=Policy(log_dir=tmp_path)))
        try:
            raise KeyError("real")
        except KeyError:
            sys.exit(1)  # as torch.multiprocessing.spawn does

    (child := multiprocessing.Process(target=rank)).start()
    child.join()
    (end,) = records(tmp_path, "end")
    assert (end["how"], end["text"]) == ("failed", "KeyError: 'real'")


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, warnings_logged):
    (tmp_path / "file").touch()

    def trainer():  # apart, as the log is written to again at exit
        loader = DataLoader(range(9), num_workers=1, policy=Policy(log_dir=tmp_path / "file/logs"))
        assert len([*loader, *loader]) == 18
        return warnings_logged()

    (line,) = in_forked_trainer(trainer)
    assert "cannot be written (Not a directory)" in line


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)

    def trainer():
        loader = DataLoader(range(99), num_workers=1, policy=Policy(log_dir="logs"))
        batches = iter(loader)
        os.chdir("elsewhere")
        kill_worker(loader, 0)
        list(batches)
        return len(records(tmp_path / "logs", "death"))

    assert in_forked_trainer(trainer) == 1


def test_a_flood_of_events_keeps_the_latest_within_two_files(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MOST_BYTES", 5000)
    sink = run_log.RunLog(str(tmp_path), Policy(), "loader", lambda: None)
    for number in range(510):
        sink.write(Notice(str(number)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 11_000
    parts = [each["part"] for each in records(tmp_path, "start")]
    assert parts[1] == parts[0] + 1 > 2 and records(tmp_path)[-1]["text"].startswith("509")


def test_a_month_of_figures_takes_a_few_megabytes(tmp_path, monkeypatch):
    """Even if memory swings all the time."""
    loader, lines, clock = DataLoader(range(3)), [], [0.0]
    stats = loader.stats()
    monkeypatch.setattr(run_log, "time", types.SimpleNamespace(time=lambda: clock[0], strftime=str))
    sink = run_log.RunLog(str(tmp_path), Policy(), "NonDetMultiThreadedAugmenter 1", lambda: stats)
    figures = sink._log.memory([])
    sink._log.memory = lambda _: figures | {"memory": figures["limit"] * (len(lines) % 2)}
    sink._log.file.write, beat = lines.append, Heartbeat()
    for clock[0] in range(0, 31 * 86_400, 20):
        sink.write(beat)
    assert 10_000 < len(lines) < (20 << 20) / len(json.dumps(lines[-1]))


def test_under_install_no_message_points_to_stats(monkeypatch, tmp_path):
    def trainer():
        install()
        loader, lines = torch.utils.data.DataLoader(Filled(99), num_workers=1), []
        runtime_of(loader).log.echo = lines.append
        batches = iter(loader)
        for _ in range(7):
            next(batches)
            kill_worker(runtime_of(loader), 0)
        list(batches)
        bus.flush()
        return lines[-1]

    assert in_forked_trainer(trainer).endswith("`sturdyloader report logs` would list them all.")


def test_a_loader_that_is_deleted_after_one_epoch_leaves_its_totals(tmp_path, monkeypatch):
    """Even once the figures out of turn are used up, and if the sinks' thread is behind."""
    monkeypatch.setattr(run_log, "_MOST_EXTRAS", 0)
    alive = [DataLoader(range(3)).stats()]
    sink = run_log.RunLog(str(tmp_path), Policy(), "loader", lambda: alive[0])
    sink.write(Heartbeat())
    alive[0] = dataclasses.replace(alive[0], batches=3)
    closed = WorkersStopped(at_exit=False)
    assert sink.wants(closed)
    alive[0] = None
    sink.write(closed)
    assert [each["batches"] for each in records(tmp_path, "figures")] == [0, 3]


SECRET = "PATIENT-0042"
URL = f"https://reader:{SECRET}@archive.invalid/1.dcm"


class Table:
    def __repr__(self):
        return f"name\n{SECRET} (flat 2)\n"


class Records:
    """Indexed by numbers or by URLs. The second sample goes wrong."""

    def __init__(self, go_wrong):
        self.records, self.go_wrong = (
            [{"contact": f"{SECRET}@example.org", "url": URL}] * 4,
            go_wrong,
        )

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.go_wrong() if index in (1, URL) else 0


def wrap_missing_file():
    try:
        os.stat(URL)
    except OSError as error:
        raise RuntimeError(f"reading failed: {error}") from error


FAULTS = {
    "crash": os.abort,
    "slow": lambda: time.sleep(0.4) or os.stat(URL),
    "missing file": lambda: os.stat(URL),
    "wrapped": wrap_missing_file,
    "wrong value": lambda: 42.0042,
    "complaint": lambda: 1,
    "unsendable": lambda: {SECRET: threading.Lock()},
}


@each_value(fault=FAULTS, indices=[range(4), [0, URL, 2]])
def test_no_record_index_or_value_reaches_the_log_by_any_fault(fault, indices, tmp_path):
    def is_good(value):
        return (
            f"{SECRET} is bad"
            if value == 1
            else type(value) is dict or checks.Finite(None, 9)(value)
        )

    def train():
        for on_error in "skip", "raise":
            options = {"retries": 1, "retry_delay": 0.01, "stall_warning": 0.1}
            policy = Policy(log_dir=tmp_path, on_error=on_error, start_method="fork", **options)
            dataset = Records(FAULTS[fault])
            list(DataLoader(dataset, None, None, indices, None, 1, policy=policy, checks=[is_good]))

    (child := multiprocessing.Process(target=train)).start()
    child.join()
    text = json.dumps(records(tmp_path))
    assert records(tmp_path, "end")[0]["how"] == "failed"
    assert records(tmp_path, "left_out") or fault == "unsendable"
    assert SECRET not in text
    assert "42.0042" not in text


def test_no_argument_of_a_task_reaches_the_log(tmp_path):
    def run_tasks():
        with Pool(1, policy=Policy(log_dir=tmp_path)) as pool:
            pool.apply(abort_with, (Table(), URL, {"name": f"\n{SECRET}"}))

    (child := multiprocessing.Process(target=run_tasks)).start()
    child.join()
    assert "while running the call abort_with(...)" in records(tmp_path, "end")[0]["text"]
    assert SECRET not in json.dumps(records(tmp_path))


def abort_with(*arguments):
    os.abort()
