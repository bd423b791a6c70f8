"""Machines with little to give."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import tempfile

import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from front_ends import ALL, ENDLESS, MAP, ORDERED, front_ends
from sources import Accident, Calling, Filled, firsts, kill
from support import (
    each_value,
    in_forked_trainer,
    ring_mappings,
    run,
    slow,
    take,
    wait_until,
    with_small_dev_shm,
    worker_pids,
    write_script,
)

from sturdyloader import LoaderError
from sturdyloader.platform import IS_LINUX

# LLVM's and Intel's OpenMP, which conda's torch uses, make a file in every process.
OPENMP_FILE_SIZE = 1024 * any(
    each["prefix"] in ("libomp", "libiomp") for each in threadpoolctl.threadpool_info()
)

SHM = """
    import os, subprocess, sys, torch
    from front_ends import ALL
    from sources import Filled
    from sturdyloader import DataLoader

    def check(front, elements, **settings):
        with front.make(samples=Filled(6, elements), **settings) as loader:
            batches = front.batches(loader)
            next(batches)
            # So there is nothing for a logout to remove. OpenMP does not miss its files.
            assert [name for name in os.listdir("/dev/shm") if "__KMP_" not in name] == []
            front.check_delivers_all(batches, start=1, count=6)

    if __name__ == "__main__":
        for front in ALL:
            check(front, 1_100_000)  # a batch is larger than /dev/shm
        subprocess.run(["mount", "-o", "remount,ro", "/dev/shm"], check=True)
        for front in ALL:
            check(front, 20_000)
        dataset = torch.utils.data.TensorDataset(torch.arange(9))
        loader = DataLoader(dataset, 9, num_workers=1, multiprocessing_context=sys.argv[1])
        assert next(iter(loader))[0].tolist() == list(range(9))
"""


@pytest.mark.parametrize("method", ["fork", slow("spawn")])
def test_a_small_or_read_only_dev_shm_has_no_effect(method, tmp_path):
    command = with_small_dev_shm([sys.executable, write_script(tmp_path, SHM), method], "4m")
    said = run(command).stderr
    assert [line for line in said.splitlines() if not line.startswith("OMP: ")] == []


def limit(which, value):
    resource.setrlimit(which, (value, resource.getrlimit(which)[1]))


@front_ends(MAP)
def test_few_descriptors_with_many_tensors_and_many_kept_batches(front):
    def trainer():
        limit(resource.RLIMIT_NOFILE, 256)
        many = Calling(lambda index: [torch.full((9,), index) for _ in range(300)], 8)
        with front.make(samples=many) as loader:
            assert [len(batch) for batch in take(front.batches(loader), 8)] == [300] * 8
        with front.make(samples=Filled(600)) as loader:
            batches = front.batches(loader)
            kept = take(batches, 200)
            before = psutil.Process().num_fds(), ring_mappings()
            kept += take(batches, 400)
            after = psutil.Process().num_fds(), ring_mappings()
        assert len(set(firsts(kept))) >= (600 if front.is_ordered else 300)
        return np.subtract(after, before).max()

    assert in_forked_trainer(trainer) <= 4  # the ring may not have reached its size by then


@front_ends(MAP)
def test_descriptor_numbers_above_1024(front, tmp_path):
    def trainer():
        limit(resource.RLIMIT_NOFILE, 2048)
        while os.open(os.devnull, os.O_RDONLY) < 1100:
            pass
        return front.check(front.make(Accident(tmp_path, kill, {7}))).restarts

    assert in_forked_trainer(trainer) == 1


def test_running_out_of_descriptors_names_the_limit():
    def trainer():
        limit(resource.RLIMIT_NOFILE, psutil.Process().num_fds() + 16)
        return str(MAP.error_from(MAP.make(workers=20), LoaderError))

    assert "Raise it with `ulimit -n`" in in_forked_trainer(trainer)


@each_value(front=ALL, folder=["long", "missing", "read-only"])
def test_a_bad_tmpdir_has_no_effect(front, folder, tmp_path, monkeypatch):
    path = {"long": tmp_path / ("x" * 200), "missing": tmp_path / "no", "read-only": "/proc"}[
        folder
    ]
    if folder == "long":
        path.mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    assert front.check(front.make(Accident(tmp_path, kill, {7}))).restarts == 1


@pytest.mark.parametrize("folder", ["long", slow("missing")])
@pytest.mark.slow
def test_a_bad_tmpdir_under_forkserver_which_needs_a_socket_there(folder, tmp_path):
    path = tmp_path / ("x" * 200)
    if folder == "long":
        path.mkdir()

    def trainer():
        tempfile.tempdir = str(path)
        multiprocessing.current_process()._config.pop("tempdir", None)
        multiprocessing.forkserver._forkserver.__init__()
        MAP.check(MAP.make(start_method="forkserver"))

    in_forked_trainer(trainer)


@each_value(front=ALL, size=[OPENMP_FILE_SIZE, 50_000])
def test_a_file_size_limit_costs_speed_and_is_named_once(front, size, warnings_logged):
    def trainer():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        sys.stdout = sys.stderr = None  # pytest's are files
        limit(resource.RLIMIT_FSIZE, size)
        front.check(front.make())
        return warnings_logged()

    (warning,) = in_forked_trainer(trainer)
    assert "cannot grow to hold a batch of 78.12 KiB" in warning
    assert "Raise it with `ulimit -f`" in warning


@front_ends(MAP)
def test_an_address_space_limit(front):
    def trainer():
        limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (512 << 20))
        front.check(front.make())
        # Workers may go higher here, so that it is the trainer which cannot map the batch.
        lift = lambda worker: limit(resource.RLIMIT_AS, resource.RLIM_INFINITY)  # noqa: E731
        limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (48 << 20))
        loader = front.make(samples=Filled(1, 64 << 20), workers=1, init=lift)
        return str(front.error_from(loader, LoaderError))

    message = in_forked_trainer(trainer)
    assert "cannot map a batch of 256 MiB" in message
    assert "Raise it with `ulimit -v`" in message


@front_ends(MAP, ENDLESS)
def test_a_ring_that_gets_no_memory_carries_on(front, monkeypatch, warnings_logged):
    def reserve(descriptor, start, length, original=os.posix_fallocate):
        if length > 4096:
            raise OSError(errno.ENOSPC, "full")
        original(descriptor, start, length)

    def write(descriptor, data, start, original=os.pwrite):
        reserve(descriptor, start, len(data))
        return original(descriptor, data, start)

    monkeypatch.setattr(os, "posix_fallocate", reserve)
    monkeypatch.setattr(os, "pwrite", write)
    front.check(front.make())
    (warning,) = warnings_logged()
    assert ("Give the job more memory" if IS_LINUX else "point TMPDIR elsewhere") in warning


def become_unprivileged():
    """The limit on processes does not bind root."""
    if os.getuid() == 0:
        os.setuid(54321)


@front_ends(MAP, ORDERED)
def test_a_process_limit_at_the_start_is_named(front):
    def trainer():
        loader = front.make()
        front.check(loader)  # which also imports all that is needed
        become_unprivileged()
        limit(resource.RLIMIT_NPROC, 1)
        with pytest.raises(LoaderError) as caught:
            front.batches(loader)
        return str(caught.value)

    assert "the limit on processes is 1. Raise it with `ulimit -u`" in in_forked_trainer(trainer)


@pytest.fixture
def failing_forks(tmp_path, monkeypatch):
    """Returns a function that makes so many of the next forks fail, in any process."""
    fork, refusals = os.fork, multiprocessing.Value("i", lock=False)

    def fork_or_fail():
        if refusals.value:
            refusals.value -= 1
            raise BlockingIOError(errno.EAGAIN, "refused")
        return fork()

    monkeypatch.setattr(os, "fork", fork_or_fail)
    monkeypatch.setattr("sturdyloader.launch.launcher.SPARE_DELAY", float("inf"))
    monkeypatch.setattr("sturdyloader.engine.supervisor.RETRY_DELAYS", (0.01,) * 4)
    return lambda count: setattr(refusals, "value", count)


@front_ends(MAP, ENDLESS)
def test_a_fork_that_fails_at_a_restart_is_tried_again(front, failing_forks, tmp_path):
    accident = Accident(tmp_path, lambda: (failing_forks(3), kill()), {7})
    assert front.check(front.make(accident)).restarts == 1


@pytest.mark.parametrize("front", ALL[:3], ids=repr)
def test_a_fork_that_keeps_failing_is_named(front, failing_forks, tmp_path):
    accident = Accident(tmp_path, lambda: (failing_forks(10**6), kill()), {7})
    error = front.error_from(front.make(accident), LoaderError)
    assert "worker 1 of 2 cannot be started. Resource temporarily unavailable: the" in str(error)


def test_an_endless_augmenter_carries_on_with_fewer_workers(failing_forks, warnings_logged):
    with ENDLESS.make() as loader:
        batches = ENDLESS.batches(loader)
        pids = worker_pids(loader, 2)
        failing_forks(10**6)
        os.kill(pids[1], signal.SIGKILL)
        wait_until(lambda: "The others carry on" in "".join(warnings_logged()))
        assert {index % 2 for index in firsts(take(batches, 30))[10:]} == {0}
        failing_forks(0)
        worker_pids(loader, 2)


@front_ends(MAP)
def test_a_daemonic_trainer_whose_samples_start_processes(front, tmp_path):
    def start_a_process():
        process = multiprocessing.get_context("fork").Process()
        process.start()
        process.join()
        assert process.exitcode == 0

    def trainer():
        return front.check(front.make(Accident(tmp_path, start_a_process, {7}))).restarts

    assert in_forked_trainer(trainer, daemon=True) == 0


@front_ends(MAP, ORDERED)
def test_a_fork_of_the_trainer_may_use_the_loader_and_exit_without_disturbing_it(front):
    with front.make() as loader:
        batches = front.batches(loader)
        held = next(batches)
        first, pids = firsts([held]), worker_pids(loader, 2)

        def child():
            loader.close()
            front.check(loader)
            return firsts([held])

        assert in_forked_trainer(child) == first
        assert worker_pids(loader, 2) == pids
        front.check_delivers_all(batches, start=1)
    assert loader.stats().restarts == 0


def test_a_trainer_that_ignores_sigchld(tmp_path):
    def trainer():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        return MAP.check(MAP.make(Accident(tmp_path, kill, {7}))).faults[0].cause

    assert in_forked_trainer(trainer) == "SIGKILL"


@front_ends(MAP, ORDERED)
def test_workers_compute_on_one_thread_and_the_trainer_keeps_its_own(front):
    def threads(index=None):
        np.ones((300, 300)) @ np.ones((300, 300))
        torch.ones(300, 300) @ torch.ones(300, 300)
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        count = psutil.Process().num_threads() - (not IS_LINUX)  # one watches the parent there
        return torch.tensor([count, torch.get_num_threads(), *pools])

    def trainer():
        threadpoolctl.threadpool_limits(16, "blas")
        before = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        with front.make(samples=Calling(threads)) as loader:
            counts = next(front.batches(loader)).unique().tolist()
        assert [pool["num_threads"] for pool in threadpoolctl.threadpool_info()] == before
        return counts

    assert in_forked_trainer(trainer) == [1]


@front_ends(MAP, ENDLESS)
def test_a_batch_a_hundred_times_the_usual_size_and_a_slice_of_a_large_tensor(front):
    whole = torch.arange(10_000_000, dtype=torch.int32)
    sizes = [20_000, 20_000, 2_000_000, 256, 20_000]
    with front.make(samples=Calling(lambda i: whole[: sizes[i]], 5), workers=1) as loader:
        for size, batch in zip(sizes, front.batches(loader), strict=False):
            assert torch.equal(batch[0], whole[:size])
            assert batch.untyped_storage().nbytes() == 4 * size
        assert loader.stats().ring_memory < 30_000_000
