"""The promises on every system, with workers that start as they do there by default.

On Windows and macOS each worker imports torch, so these tests start few.
"""

import ctypes
import json
import os
import random
import sys
import time
import uuid

import numpy as np
import psutil
import pytest
import torch
from front_ends import MAP, every_front_end
from sources import Accident, Calling, Noisy, block, firsts, kill, segfault
from support import (
    DEFAULT_START,
    WINDOWS,
    exact,
    is_running,
    run,
    run_forked_script,
    run_script,
    seed_everything,
    started,
    take,
    wait_until,
    windows_only,
    write_script,
)

from sturdyloader import (
    DataLoader,
    LoaderError,
    Policy,
    Pool,
    StatefulDataLoader,
    WorkerCrashed,
    WorkerHung,
)
from sturdyloader.platform import Segment

pytestmark = [pytest.mark.portable, pytest.mark.timeout(240)]

COMMAND = [sys.executable, "-m", "sturdyloader"]


@pytest.fixture(autouse=True)
def _start_as_by_default(monkeypatch):
    monkeypatch.setenv("STURDYLOADER_START_METHOD", DEFAULT_START)


def test_the_bytes_are_those_of_torch_despite_a_crash(tmp_path):
    def two_epochs(kind, dataset):
        seed_everything()
        loader = kind(dataset, 3, shuffle=True, num_workers=2, persistent_workers=True)
        return [exact(batch) for _ in range(2) for batch in loader]

    accident = Accident(tmp_path, segfault, {7})
    expected = two_epochs(torch.utils.data.DataLoader, Noisy())
    assert two_epochs(DataLoader, Noisy(accident=accident)) == expected
    assert accident.count == 1


@every_front_end
def test_a_killed_worker_costs_no_batch(front, tmp_path):
    assert front.check(front.make(Accident(tmp_path, kill, {7}))).restarts == 1


def test_a_crash_comes_with_its_name_stack_and_sample(tmp_path):
    loader = MAP.make(Accident(tmp_path, segfault, {7}), workers=1, max_restarts=0)
    error = MAP.error_from(loader, WorkerCrashed)
    name, code = ("access violation", 0xC0000005) if WINDOWS else ("SIGSEGV", None)
    assert (error.signal, error.exit_code, error.sample) == (name, code, 7)
    assert f"died ({name}) while loading sample 7" in str(error)
    assert error.stack.endswith("in segfault")
    assert "another thread" not in error.stack


def block_with_the_gil():
    if WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(-1)
    while True:
        ctypes.PyDLL(None).pause()


@pytest.mark.parametrize(
    ("way", "limit", "cause"),
    [(block_with_the_gil, "hang_timeout", "hang_timeout=5"), (block, "stall_timeout", "no CPU")],
)
@pytest.mark.slow
def test_a_hang_comes_with_its_stack_and_sample(way, limit, cause, tmp_path, monkeypatch):
    if WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version"):
        # Asked for another process's CPU time, Wine 8 gives that of the asker.
        monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (0, 0, 0, 0))
    loader = MAP.make(Accident(tmp_path, way, {7}), workers=1, max_restarts=0, **{limit: 5})
    error = MAP.error_from(loader, WorkerHung)
    assert cause in str(error)
    assert error.sample == 7
    assert f"in {way.__name__}" in error.stack
    assert "another thread" not in error.stack


def test_a_slow_worker_shows_its_stack_and_carries_on(tmp_path, warnings_logged):
    def read_slowly():
        wait_until((tmp_path / "go").exists)

    with MAP.make(Accident(tmp_path, read_slowly, {0}), workers=1, stall_warning=0.5) as loader:
        batches = iter(loader)
        wait_until(lambda: "in read_slowly" in "".join(warnings_logged()), seconds=180)
        (tmp_path / "go").touch()
        MAP.check_delivers_all(batches)
    assert loader.stats().restarts == 0


def test_an_exception_keeps_its_type_and_iteration_goes_on():
    batches = iter(DataLoader(Calling(lambda index: 6 // (index - 1)), None, num_workers=1))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "while loading sample 1" in caught.value.__notes__[0]
    assert list(batches) == [6, 3]


@pytest.mark.parametrize("grows", sorted({Segment.GROWS, False}))
def test_slots_follow_the_batches_and_kept_ones_stay_intact(grows, monkeypatch):
    monkeypatch.setattr(Segment, "GROWS", grows)
    sizes = [20_000] * 20 + [2_000_000] * 20 + [20_000] * 200
    dataset = Calling(lambda i: torch.full((sizes[i],), i, dtype=torch.int32), len(sizes))
    with DataLoader(dataset, num_workers=1, prefetch_factor=2) as loader:
        batches = iter(loader)
        for index in range(32):
            assert firsts([next(batches)]) == [index]
        kept = take(batches, 2)
        assert loader.stats().ring_memory >= 2 * 8_000_000
        for index, batch in enumerate(batches, 34):
            assert firsts([batch]) == [index]
        assert loader.stats().ring_memory < 3 * 8_000_000 + 6 * 2**20
    assert loader.stats().ring_memory == 0
    assert firsts(kept) == [32, 33]


class Sharing(torch.utils.data.Dataset):
    def __init__(self, context):
        self.count, self.queue = context.Value("i", 0), context.SimpleQueue()
        self.tensor = torch.zeros(4).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.count.get_lock():
            self.count.value += 1
        self.queue.put(index)
        self.tensor[index] += 1
        return index


SHARING = """
    import multiprocessing, torch
    from test_everywhere import Sharing
    from sturdyloader import DataLoader

    if __name__ == "__main__":
        torch.multiprocessing.set_sharing_strategy("file_system")  # the only one except on Linux
        dataset = Sharing(multiprocessing.get_context("spawn"))
        for workers in (3, 1):
            loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context="spawn")
            assert list(loader) == [0, 1, 2, 3]
            loader.close()
        queued = sorted(dataset.queue.get() for _ in range(8))
        print(dataset.count.value, queued, dataset.tensor.tolist())
"""


@pytest.mark.slow
def test_locks_queues_and_shared_tensors_reach_every_worker(tmp_path, monkeypatch):
    monkeypatch.delenv("STURDYLOADER_START_METHOD")
    printed = run_script(tmp_path, SHARING).stdout
    assert printed == "8 [0, 0, 1, 1, 2, 2, 3, 3] [2.0, 2.0, 2.0, 2.0]\n"


@pytest.mark.slow
def test_a_clean_start_takes_a_lambda():
    policy = Policy(start_method="clean")
    loader = DataLoader(Calling(lambda index: -index), None, num_workers=1, policy=policy)
    assert list(loader) == [0, -1, -2, -3]
    loader.close()


def test_a_loader_resumes_in_mid_epoch():
    def make():
        return StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=1)

    with make() as first, make() as second:
        batches = iter(first)
        take(batches, 4)
        state = first.state_dict()
        expected = exact(list(batches))
        second.load_state_dict(state)
        assert exact(list(second)) == expected


class RemembersTheLast:
    last = -1

    def __call__(self, index):
        last, self.last = self.last, index
        return last


class AlsoReadsEntropy(RemembersTheLast):
    def __call__(self, index):
        os.urandom(8)  # as for the name of a temporary file
        return super().__call__(index)


def native_generator():
    library = ctypes.CDLL("msvcrt" if WINDOWS else None)
    return lambda index: library.rand()


def resumed_without_workers_or_forks(new_function, monkeypatch, **options):
    monkeypatch.setattr("sturdyloader.recovery.dataset_replay.CAN_FORK_AFTER_IMPORTS", False)

    def make():
        function = new_function()
        dataset = Calling(lambda index: [index, function(index)], 12)
        return StatefulDataLoader(dataset, 2, policy=Policy(**options))

    with make() as first, make() as second:
        take(batches := iter(first), 3)
        second.load_state_dict(first.state_dict())
        del batches
        return [index for indices, _ in second for index in indices.tolist()], second.stats()


@pytest.mark.parametrize("new_function", [RemembersTheLast, AlsoReadsEntropy, native_generator])
def test_state_that_a_resume_has_lost_is_an_error_without_forks_too(new_function, monkeypatch):
    with pytest.raises(LoaderError, match=r"(?s)remembers something.*reseed"):
        resumed_without_workers_or_forks(new_function, monkeypatch)
    rest, stats = resumed_without_workers_or_forks(
        new_function, monkeypatch, on_replay_failure="reseed"
    )
    assert (rest, stats.inexact) == (list(range(6, 12)), 1)


UNSEEDED = {
    "default_rng": lambda index: np.random.default_rng().random(),
    "RandomState": lambda index: np.random.RandomState().rand(),
    "Random": lambda index: random.Random().random(),
    "urandom": lambda index: os.urandom(8),
    "uuid4": lambda index: uuid.uuid4().hex,
}


@pytest.mark.parametrize("name", UNSEEDED)
def test_unseeded_randomness_is_resumed_without_forks_too(name, monkeypatch):
    rest, stats = resumed_without_workers_or_forks(lambda: UNSEEDED[name], monkeypatch)
    assert (rest, stats.inexact) == (list(range(6, 12)), 0)


UNGUARDED = """
    from sources import Filled
    from sturdyloader import DataLoader
    from sturdyloader import Policy

    policy = Policy(start_method="spawn", max_restarts=0)
    list(DataLoader(Filled(4), num_workers=1, policy=policy))
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    errors = run_script(tmp_path, UNGUARDED, expect=1).stderr
    assert "if __name__ == '__main__':" in errors.rpartition("sturdyloader.WorkerCrashed")[2]


TRAINER = """
    import subprocess, sys, time
    from sources import Calling
    from sturdyloader import DataLoader

    def load(index):
        time.sleep(999 * index)
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"]).pid

    if __name__ == "__main__":
        loader = DataLoader(Calling(load), None, num_workers=1)
        for pid in loader:
            print(pid, loader.stats().workers[0].pid, flush=True)
"""


def test_a_killed_trainer_takes_its_workers_and_their_programs_along(tmp_path):
    with started([sys.executable, write_script(tmp_path, TRAINER)]) as trainer:
        pids = [int(word) for word in trainer.stdout.readline().split()]
        assert [is_running(pid) for pid in pids] == [True, True]
        trainer.kill()
        wait_until(lambda: not any(map(is_running, pids)))


OUTLASTING = """
    import os, sys, sturdyloader
    from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
    from front_ends import ENDLESS, MAP
    from sources import Cases

    if __name__ == "__main__":
        sturdyloader.install()
        running = [iter(MAP.make(workers=1)), ENDLESS.make(workers=1)]
        running.append(MultiThreadedAugmenter(Cases(8, 1), None, 1))
        # At exit Python empties the modules that are still in use, those imported last first.
        sys.kept = list(sys.modules.values())
        os.kept = running, [next(each) for each in running]
"""


@pytest.mark.slow
def test_loaders_and_batches_that_outlast_the_modules_end_in_silence(tmp_path):
    (line,) = run_script(tmp_path, OUTLASTING).stderr.splitlines()
    assert line.startswith("sturdyloader: active")


INTERRUPTED = """
    import os, signal, sys
    from sources import Filled, firsts
    from support import wait_until
    from sturdyloader import DataLoader

    if __name__ == "__main__":
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        loader = DataLoader(Filled(200), num_workers=1)
        batches = iter(loader)
        next(batches)
        os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))  # its own group or console
        wait_until(lambda: heard)
        print(firsts(batches) == list(range(1, 200)), loader.stats().restarts)
"""


def test_ctrl_c_is_for_the_trainer_alone(tmp_path):
    result = run_forked_script(tmp_path, INTERRUPTED)
    assert (result.stdout, result.stderr) == ("True 0\n", "")


STOCK = """
    import sys
    from torch.utils.data import DataLoader
    from sources import Accident, Filled, firsts, kill

    if __name__ == "__main__":
        dataset = Filled(6, accident=Accident(sys.argv[1], kill, {3}))
        print(firsts(DataLoader(dataset, num_workers=1)), sys.argv[2:])
        sys.exit(7)
"""


def test_run_passes_arguments_and_the_exit_status_on(tmp_path):
    command = [sys.executable, write_script(tmp_path, STOCK), str(tmp_path), "*", "a b", "%PATH%"]
    result = run([*COMMAND, "run", "--", *command], expect=7)
    assert result.stdout == "[0, 1, 2, 3, 4, 5] ['*', 'a b', '%PATH%']\n"
    assert "It is being replaced" in result.stderr
    assert "cannot run 'nothing'" in run([*COMMAND, "run", "nothing"], expect=127).stderr


def test_killing_run_ends_its_command():
    program = "import os, time; print(os.getpid(), flush=True); time.sleep(999)"
    with started([*COMMAND, "run", "--", sys.executable, "-c", program]) as runner:
        pid = int(runner.stdout.readline())
        runner.kill()
        wait_until(lambda: not is_running(pid))


@pytest.mark.slow
def test_doctor_asks_what_matters_on_this_system(tmp_path):
    run([*COMMAND, "doctor", "--json", str(tmp_path / "report.json")])
    (node,) = json.loads((tmp_path / "report.json").read_text())["nodes"]
    checks = {finding["check"] for finding in node["findings"]}
    assert {"memory", "versions", "GPU"} <= checks
    assert ("paging file" in checks, "open files" in checks) == (WINDOWS, not WINDOWS)
    assert ("/dev/shm" in checks) == (node["facts"]["system"] == "Linux")
    assert "libiompstubs5md.dll" not in node["facts"]["openmp"]


@pytest.mark.slow
def test_scan_finds_a_bad_sample(tmp_path):
    write_script(tmp_path, "def build(): return [1.0, float('nan'), 2.0]", "my_data.py")
    result = run([*COMMAND, "scan", "my_data:build", "--workers", "1"], expect=1, cwd=tmp_path)
    assert "sample 1: non-finite" in result.stdout


def fill_memory():
    kept = []
    for _ in range(300):
        kept.append(bytearray(b"x") * (10 << 20))
        time.sleep(0.02)


@pytest.mark.slow
def test_a_task_that_is_ended_for_memory_is_known_to_be():
    limit = 2 * psutil.Process().memory_info().rss + (500 << 20)
    with Pool(1, policy=Policy(memory_limit=limit)) as pool:
        with pytest.raises(WorkerCrashed, match="needs more memory than the job has"):
            pool.apply(fill_memory)
        assert pool.stats().restarts == 2


@windows_only
def test_a_paging_file_that_is_too_small_for_the_ring_costs_speed(monkeypatch, warnings_logged):
    from sturdyloader.platform.windows import api

    def refuse(*arguments, create=api.CreateFileMapping):
        if arguments[4] > 4096:  # a test must not really use up the paging file
            raise ctypes.WinError(1455)
        return create(*arguments)

    monkeypatch.setattr(api, "CreateFileMapping", refuse)
    MAP.check(MAP.make(workers=1))
    (warning,) = warnings_logged()
    assert "The paging file is too small (error 1455)" in warning
    assert "Use fewer workers, or enlarge the paging file" in warning


@windows_only
def test_a_paging_file_that_is_too_small_for_a_worker_is_explained():
    def load_library(worker):
        raise ctypes.WinError(1455)

    error = MAP.error_from(MAP.make(init=load_library, workers=1), OSError)
    assert error.winerror == 1455
    assert "enlarge the paging file" in error.__notes__[0]


@windows_only
def test_fork_is_refused_with_the_alternatives():
    with pytest.raises(LoaderError, match=r'not available on this system\. Use "auto"'):
        iter(MAP.make(start_method="fork"))
