"""From an error to its cause: the sample's name and file, its batch again, and repeated data."""

import faulthandler
import importlib.util
import json
import os
import pickle
import pty
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from support import in_forked_trainer, wait_until, write_script
from torch.utils import data

from sturdyloader import DataLoader, LoaderError, Policy, WorkerCrashed, reproduce
from sturdyloader.cli.main import main
from sturdyloader.cli.reporting import document, sections
from sturdyloader.events import bus
from sturdyloader.platform import IS_LINUX
from sturdyloader.text import log


class Unlucky(data.Dataset):
    """It fails for one draw in twenty, of three generators."""

    def __init__(self, crashes_except_in=None):
        self.own, self.spared = np.random.default_rng(0), crashes_except_in

    def __len__(self):
        return 400

    def __getitem__(self, index):
        draws = random.random(), self.own.random(), torch.rand(()).item()
        if sum(draws) % 1 < 0.05 and index > 20:
            if self.spared and data.get_worker_info() and os.getpid() != self.spared:
                faulthandler.disable()
                os.kill(os.getpid(), signal.SIGSEGV)
            raise ValueError(index, draws)
        return index


class UnluckyStream(data.IterableDataset):
    def __iter__(self):
        return map(Unlucky().__getitem__, range(data.get_worker_info().id, 400))


@pytest.mark.parametrize("dataset", [Unlucky, UnluckyStream])
def test_an_error_is_reproduced_with_its_draws_and_leaves_the_generators_alone(dataset):
    loader = DataLoader(dataset(), 3, num_workers=2)
    with pytest.raises(ValueError) as first:
        list(loader)
    before = random.getstate(), torch.get_rng_state().tolist()
    for error in first.value, pickle.loads(pickle.dumps(first.value)):
        with pytest.raises(ValueError) as again:
            reproduce(loader, error)
        assert again.value.args == first.value.args
    assert before == (random.getstate(), torch.get_rng_state().tolist())
    assert data.get_worker_info() is None
    with pytest.raises(LoaderError, match="post_mortem"):
        reproduce(loader, again.value)


def test_a_crash_is_reproduced_in_a_later_process_from_the_file_that_it_names(tmp_path):
    def crash():
        torch.manual_seed(0)
        dataset = Unlucky(crashes_except_in=os.getpid())
        with pytest.raises(WorkerCrashed) as caught:
            list(DataLoader(dataset, 3, num_workers=2, policy=Policy(log_dir=tmp_path)))
        return caught.value.sample, caught.value.__notes__[-1]

    sample, note = in_forked_trainer(crash)
    (path,) = tmp_path.glob("sturdyloader_batch_*.json")
    assert repr(str(path)) in note
    with pytest.raises(ValueError) as again:
        reproduce(DataLoader(Unlucky(), 3), path)
    assert again.value.args[0] == sample
    with pytest.raises(LoaderError, match="is of a Unlucky, but this loader has a range"):
        reproduce(DataLoader(range(3)), path)
    content = json.loads(path.read_text())
    for text, problem in (json.dumps(content | {"version": 2}), "later"), ("[", "not a whole"):
        path.write_text(text)
        with pytest.raises(LoaderError, match=problem):
            reproduce(DataLoader(Unlucky(), 3), path)


class Stopping(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index < 2:
            breakpoint()
        return index


def test_each_worker_at_a_breakpoint_gets_the_terminal_in_its_turn(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    pid, terminal = pty.fork()
    if pid == 0:
        try:
            sys.stdout, sys.breakpointhook = open(1, "w", closefd=False), sys.__breakpointhook__  # noqa: SIM115
            print("total", int(sum(DataLoader(Stopping(), num_workers=2))), flush=True)
        finally:
            os._exit(0)
    seen, answers = "", [b"p 1111 * (index + 1)\n", b"continue\n"] * 2
    try:
        while "total 6" not in seen:
            seen += os.read(terminal, 4096).decode()
            if answers and seen.count("(Pdb)") > 4 - len(answers):
                os.write(terminal, answers.pop(0))
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(terminal)
    assert re.search(r"^1111", seen, re.M) and "2222" in seen


class Photos(data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            raise OSError("truncated")
        return index


class Together(Photos):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Wrapper(data.Dataset):
    def __init__(self, inner, order=None):
        self.inner, self.order = inner, order

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.inner[self.order[index] if self.order else index]


PATHS = [f"photos/{number}.jpg" for number in range(8)]


def table():
    return importlib.import_module("pandas").DataFrame({"label": range(8), "path": PATHS})


NAMED = {
    "sample 5 (photos/5.jpg)": [
        lambda: Photos(np.array(PATHS)),
        lambda: Photos(table()),
        lambda: Photos(table()["path"]),
        lambda: Together(PATHS),
        lambda: Wrapper(Wrapper(Photos(PATHS))),
    ],
    "sample 2 (photos/5.jpg)": [lambda: Wrapper(data.Subset(Photos(PATHS), range(7, -1, -1)))],
    "sample 2 in": [lambda: Wrapper(Photos(PATHS), [*range(7, -1, -1)])],  # its file is unknown
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("name", "make"), [(k, each) for k in NAMED for each in NAMED[k]])
def test_an_error_names_its_sample_and_never_a_wrong_file(name, make, workers):
    def trainer():  # pandas starts threads
        with pytest.raises(OSError, match="truncated") as caught:
            list(DataLoader(make(), 4, num_workers=workers))
        return caught.value.__notes__[-1]

    if "table" in make.__code__.co_names and not importlib.util.find_spec("pandas"):
        pytest.skip("pandas is missing")
    assert name in in_forked_trainer(trainer)


class Noise(data.Dataset):
    def __init__(self, own=None):
        self.own = own

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (self.own or np.random).random()


class Stream(data.IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        return iter(range(data.get_worker_info().id * self.is_split, 16, 2))


def validate(loader):
    list(loader)


def sampler():
    return data.DistributedSampler(range(8), num_replicas=2, rank=0)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("yield the same batches", lambda: DataLoader(Stream(False), 2, num_workers=2)),
        ("set_epoch", lambda: DataLoader(range(8), 2, sampler=sampler())),
        ("set_epoch", lambda: DataLoader(range(8), 2, sampler=sampler(), num_workers=1)),
        (
            "`numpy.random`",
            lambda: DataLoader(Noise(), 2, num_workers=2, worker_init_fn=np.random.seed),
        ),
        ("dataset.own", lambda: DataLoader(Noise(random.Random(0)), 2, num_workers=1)),
        (None, lambda: DataLoader(Stream(True), 2, num_workers=2)),
        (None, lambda: DataLoader(Noise(), 2, num_workers=2)),
        (None, lambda: DataLoader(range(8), 2, num_workers=2, worker_init_fn=np.random.seed)),
        (
            None,
            lambda: DataLoader(Noise(random.Random(0)), 2, num_workers=1, persistent_workers=True),
        ),
    ],
)
def test_repeated_data_gets_one_warning_if_it_may_be_for_training(words, make, caplog, monkeypatch):
    monkeypatch.setattr(log, "_written", set())
    with make() as loader:
        if not isinstance(loader.dataset, Stream):
            for epoch in torch.no_grad()(lambda each: [*each]), validate, validate:
                epoch(loader)
            bus.flush()
            assert not caplog.messages
        for _ in range(3):
            list(loader)
    bus.flush()
    assert [words in line for line in caplog.messages] == [True] * bool(words)


def test_a_sampler_whose_epoch_is_set_gets_no_warning(caplog, monkeypatch):
    monkeypatch.setattr(log, "_written", set())
    loader = DataLoader(range(8), 2, sampler=sampler())
    for epoch in range(3):
        next(iter(loader))
        loader.sampler.set_epoch(epoch)
        list(loader)
    assert not caplog.messages


def report_of(folder):
    (run,) = document.build(folder, time.time())["runs"]
    return str([sections.headline(run), *sections.overview(run, 9)])


@pytest.mark.slow
def test_the_report_names_the_last_batches_of_a_trainer_that_failed(tmp_path):
    script = """
        import sturdyloader
        policy = sturdyloader.Policy(log_dir="logs", start_method="fork")
        loader = sturdyloader.DataLoader(range(99), 2, num_workers=1, policy=policy)
        for batch in loader:
            assert batch[0] < 10
    """
    subprocess.run(
        [sys.executable, write_script(tmp_path, script)], cwd=tmp_path, capture_output=True
    )
    assert re.search(r"range \(\w+.py:\d\): 8, 9', .*: 10, 11'\]", report_of(tmp_path))


@pytest.mark.skipif(not IS_LINUX, reason="only Linux tells")
@pytest.mark.parametrize("whole_job", [False, True])
def test_the_report_names_sigterm(tmp_path, whole_job):
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            for batch in DataLoader(range(999), num_workers=1, policy=Policy(log_dir=tmp_path)):
                if batch > 3 and list(tmp_path.iterdir()):
                    (os.killpg if whole_job else os.kill)(os.getpid(), signal.SIGTERM)
                time.sleep(0.02)
        finally:
            os._exit(0)
    wait_until(lambda: any("SIGTERM" in each.read_text() for each in tmp_path.iterdir()))
    os.waitpid(pid, 0)
    assert "The run was ended by SIGTERM." in report_of(tmp_path)


def test_scan_reads_a_folder_of_pictures_and_a_function_in_a_file(tmp_path):
    (cats := tmp_path / "train/cats").mkdir(parents=True)
    for name in "good.JPG", "cut.jpg":
        Image.effect_noise((64, 64), 50).save(cats / name)
    os.truncate(cats / "cut.jpg", 900)
    (tmp_path / "my-data.py").write_text("def build():\n    return [1.0, float('nan')]\n")

    def scan(target):
        return in_forked_trainer(lambda: CliRunner().invoke(main, ["scan", str(target)]).output)

    assert "cut.jpg\n1 of 2 samples is bad." in scan(tmp_path / "train")
    assert "sample 1: non-finite" in scan(tmp_path / "my-data.py:build")


class RareCrashes(data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        if int(torch.randint(0, 60, ())) == 0:
            faulthandler.disable()
            os.kill(os.getpid(), signal.SIGSEGV)
        return index


def test_a_second_rare_crash_after_a_replaced_sample_of_the_same_batch_is_found_too():
    torch.manual_seed(1)
    policy = Policy(on_error="replace", start_method="fork")
    with DataLoader(RareCrashes(), 8, shuffle=True, num_workers=2, policy=policy) as loader:
        assert len(list(loader)) == 25
