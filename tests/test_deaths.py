"""Workers that die, on every front end, with real signals."""

import contextlib
import errno
import functools
import os
import pickle
import resource
import signal
import socket
import threading
import time

import numpy as np
import psutil
import pytest
import sources
import torch
from front_ends import ALL, COUNT, ENDLESS, MAP, ORDERED, every_front_end, front_ends
from sources import Accident, Calling, Filled, Noisy, NoisyTogether, firsts, kill, segfault
from support import (
    all_pairs,
    each_value,
    exact,
    in_forked_trainer,
    is_running,
    kill_worker,
    seed_everything,
    slow,
    take,
    wait_until,
    worker_pids,
)
from torch.utils.data import default_collate, get_worker_info

from sturdyloader import (
    DataLoader,
    LoaderError,
    MultiThreadedAugmenter,
    NonDetMultiThreadedAugmenter,
    Policy,
    WorkerCrashed,
)
from sturdyloader.platform import Channel
from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader.protocol.messages import ResultMessage
from sturdyloader.transport import codec

WAYS = {
    sources.kill: "SIGKILL",
    sources.segfault: "SIGSEGV",
    sources.abort: "SIGABRT",
    sources.exit_3: "exit code 3",
    sources.exit_0: "exit code 0",
}


def die_mid_write(monkeypatch, accident):
    encode = codec.encode

    def scribble(batch, arena):
        tensor = batch["data"] if isinstance(batch, dict) else batch
        if (index := int(tensor[0, 0])) == 7 and not accident.count:
            encode(torch.full_like(tensor, -1), arena)
        accident(index)
        return encode(batch, arena)

    monkeypatch.setattr(codec, "encode", scribble)


def die_mid_message(monkeypatch, accident):
    send, way, reports = Channel.send, accident.action, []

    def send_half(channel, message, handles=()):
        def begin_and_die():
            os.write(channel.fileno(), (5000).to_bytes(8, "little") + b"half")
            way()

        if type(message) is tuple and len(message) == len(ResultMessage._fields):
            reports.append(message)
            accident.action = begin_and_die
            accident(len(reports))
        send(channel, message, handles)

    monkeypatch.setattr(Channel, "send", send_half)


@all_pairs(front=ALL, way=WAYS, moment=["init", "sample", "write", "message"])
def test_one_death_costs_no_batch(front, way, moment, tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setenv("RANK", "5")
    accident = Accident(tmp_path, way, {1} if moment == "init" else {7})
    if moment == "write":
        die_mid_write(monkeypatch, accident)
    elif moment == "message":
        die_mid_message(monkeypatch, accident)
    loader = front.make(
        accident if moment == "sample" else sources.no_accident,
        init=accident if moment == "init" else None,
    )
    stats = front.check(loader)
    (warning,), (fault,) = warnings_logged(), stats.faults
    assert (stats.restarts, fault.cause) == (1, WAYS[way])
    assert f"worker {fault.worker}, pid {fault.pid}, rank 5 on " in warning
    assert f"died ({WAYS[way]})" in warning
    if moment == "init":
        assert "while starting" in warning
    if moment == "sample":
        assert ("loading sample 7." if front is MAP else "batch 3 of its stream") in warning
        assert (way.__name__ in fault.stack) == (way not in (sources.kill, sources.exit_3))


@each_value(front=ALL, number=[signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT])
def test_an_idle_worker_is_replaced_while_the_trainer_is_busy(front, number):
    with front.make() as loader:
        batches = front.batches(loader)
        early = take(batches, 4)
        before = worker_pids(loader, 2)
        kill_worker(loader, 0, number)
        wait_until(lambda: len(set(worker_pids(loader, 2)) - set(before)) == 1)
        assert not front.is_ordered or firsts(early) == [0, 1, 2, 3]
        front.check_delivers_all(batches, start=4)


def test_a_spare_fork_takes_over_and_is_itself_expendable(monkeypatch):
    def spare():
        forks = {child.pid for child in launcher.children()} - set(worker_pids(loader, 2))
        return len(forks) == 1 and forks != {lost} and forks.pop()

    monkeypatch.setattr("sturdyloader.launch.launcher.SPARE_DELAY", 0)
    with MAP.make() as loader:
        batches, lost = iter(loader), None
        launcher = psutil.Process(worker_pids(loader, 2)[0]).parent()
        lost = wait_until(spare)
        os.kill(lost, signal.SIGKILL)
        second = wait_until(spare)
        kill_worker(loader, 1)
        wait_until(lambda: second in worker_pids(loader, 2))
        MAP.check_delivers_all(batches)
    assert loader.stats().restarts == 1


def decode_volume():
    segfault()


@pytest.mark.parametrize("dataset", [Noisy, NoisyTogether])
def test_a_poison_sample_is_narrowed_from_its_batch_and_named(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    accident = Accident(tmp_path, decode_volume, {14}, times=None)
    loader = DataLoader(dataset(22, accident), 4, num_workers=2)
    batches = iter(loader)
    assert [batch["index"][0] for batch in take(batches, 3)] == [0, 4, 8]
    with pytest.raises(WorkerCrashed) as caught:
        next(batches)
    error, host = pickle.loads(pickle.dumps(caught.value)), socket.gethostname()
    assert (error.sample, error.batch, error.worker) == (14, [12, 13, 14, 15], 1)
    assert (error.signal, error.exit_code, error.rank, error.host) == ("SIGSEGV", None, 1, host)
    headline, where, *stack, advice = str(error).splitlines()
    assert headline == "sample 14 crashed 3 workers in a row, loaded alone (SIGSEGV)."
    assert where == f"  worker 1, pid {error.pid}, rank 1 on {host}"
    functions = [line.rpartition(" ")[2] for line in stack]
    assert functions[-4:] == ["__getitem__", "__call__", "decode_volume", "segfault"]
    assert "pytest" not in error.stack
    assert "reproduce(loader, error)" in advice
    assert [batch["index"][0] for batch in batches] == [16, 20]


def test_a_sample_that_kills_in_collate_fn_is_narrowed_too():
    def collate(samples):
        return segfault() if 6 in samples else default_collate(samples)

    with pytest.raises(WorkerCrashed, match="sample 6 crashed 3 workers"):
        list(DataLoader(range(8), 4, num_workers=1, collate_fn=collate))


def test_a_batch_that_only_kills_as_a_whole_blames_no_sample():
    def collate(samples):
        return sources.exit_3() if {4, 5} <= set(samples) else samples

    with pytest.raises(WorkerCrashed, match="Each sample of the batch loads alone") as caught:
        list(DataLoader(range(8), 4, num_workers=1, collate_fn=collate))
    error = caught.value
    assert (error.sample, error.batch, error.exit_code) == (None, [4, 5, 6, 7], 3)


def test_a_sample_that_passes_its_probe_is_cleared_and_the_run_stays_exact(tmp_path):
    def run(accident):
        seed_everything()
        return exact(list(DataLoader(Noisy(22, accident), 4, num_workers=2)))

    assert run(Accident(tmp_path, kill, {9}, times=4)) == run(sources.no_accident)


@pytest.mark.parametrize("front", ALL[1:], ids=repr)
def test_a_stream_that_always_crashes_ends_with_signal_and_stack(front, tmp_path):
    loader = front.make(Accident(tmp_path, decode_volume, {7}, times=None))
    error = front.error_from(loader, WorkerCrashed)
    assert (error.signal, error.worker) == ("SIGSEGV", 1)
    assert "decode_volume" in error.stack
    assert "max_restarts=10" in str(error) if front is ENDLESS else "batch 3 of" in str(error)


def test_a_crash_just_as_the_profile_begins_has_its_stack(tmp_path):
    for _ in range(5):
        loader = MAP.make(Accident(tmp_path, decode_volume, {0}, times=None), profile="on")
        assert "decode_volume" in MAP.error_from(loader, WorkerCrashed).stack


@each_value(front=ALL, way=[segfault, kill, sources.exit_0])
def test_workers_that_all_die_at_start_give_a_quick_error(front, way):
    loader = front.make(init=lambda worker: way(), start_method="fork")
    error = front.error_from(loader, WorkerCrashed)
    assert f"while starting ({WAYS[way]})" in str(error)
    assert loader.stats().restarts <= (14 if way is kill else 4)


@front_ends(MAP, ENDLESS)
def test_without_restarts_a_killed_launcher_is_an_error_and_the_loader_can_start_again(front):
    loader = front.make(samples=Filled(200), max_restarts=0)
    batches = front.batches(loader)
    next(batches)
    workers = worker_pids(loader, 2)
    psutil.Process(workers[0]).parent().kill()
    wait_until(lambda: not any(map(is_running, workers)))
    with pytest.raises(WorkerCrashed, match=r"the launcher .* died \(SIGKILL\)"):
        take(batches, 200)
    front.check(loader, 200)


@front_ends(MAP, ORDERED)
def test_the_restart_budget(front, tmp_path):
    loader = front.make(Accident(tmp_path, kill, {3, 7, 11}), max_restarts=2)
    error = front.error_from(loader, WorkerCrashed)
    assert "3 failures in 600 s, and Policy(max_restarts=2)" in str(error)
    assert loader.stats().restarts == 2


def test_a_flood_of_warnings_is_summarised(tmp_path, warnings_logged):
    loader = MAP.make(Accident(tmp_path, kill, range(8)), max_restarts=99)
    assert MAP.check(loader).restarts == 8
    *full, summary = warnings_logged()
    assert len(full) == 5
    assert "3 more warnings about workers: SIGKILL: 3" in summary


def test_a_replacement_gets_a_fresh_seed_for_generators_that_the_dataset_owns(tmp_path):
    accident, own = Accident(tmp_path, kill, {5}), {}

    def init(worker):
        own["generator"] = np.random.default_rng(get_worker_info().seed)

    dataset = Calling(lambda index: accident(index) or own["generator"].random(), 10)
    assert len(set(DataLoader(dataset, None, num_workers=1, worker_init_fn=init))) == 10


@front_ends(MAP, ORDERED)
def test_sigbus_from_a_truncated_file_is_not_blamed_on_shared_memory(front, tmp_path):
    path = tmp_path / "case.npy"
    np.save(path, np.ones(100_000))
    mapped = np.load(path, mmap_mode="r")
    os.truncate(path, 100)
    loader = front.make(Accident(tmp_path, lambda: mapped[-1] + 1, {7}, times=None))
    error = front.error_from(loader, WorkerCrashed)
    assert (error.signal, error.sample) == ("SIGBUS", 7 if front is MAP else None)
    assert "file is truncated" in str(error)
    assert "shared memory" not in str(error)


@each_value(front=ALL, counted=[True, False])
def test_memory_is_blamed_only_if_the_kernel_counted_a_kill(front, counted, tmp_path, monkeypatch):
    counter, limit = tmp_path / "memory.events", tmp_path / "memory.max"
    counter.write_text("oom 4\noom_kill 4\n")
    limit.write_text(f"{8 << 30}\n")
    monkeypatch.setattr(MemoryCgroup, "find", lambda: MemoryCgroup(counter, (limit,)))

    def run_out_of_memory():
        (tmp_path / "new").write_text(f"oom 5\noom_kill {4 + counted}\n")
        (tmp_path / "new").replace(counter)
        kill()

    loader = front.make(Accident(tmp_path, run_out_of_memory, {7}), max_restarts=0)
    error = front.error_from(loader, WorkerCrashed)
    assert (error.signal, error.out_of_memory) == ("SIGKILL", counted)
    for part in ("lack of memory", "limit is 8 GiB", "had reached", "use fewer workers"):
        assert (part in str(error)) == counted


@every_front_end
def test_exceptions_and_unpicklable_batches_on_every_front_end(front, tmp_path):
    def fail():
        raise UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid")

    error = front.error_from(front.make(Accident(tmp_path, fail, {7})), UnicodeDecodeError)
    assert error.object == b"\xff"
    assert "in worker 1" in error.__notes__[-1]
    loader = front.make(samples=[{"handle": threading.Lock()}] * 4)
    loader.collate_fn = lambda samples: {"data": samples[0]}
    assert "batch['data']['handle'] cannot be sent" in str(front.error_from(loader, LoaderError))


def half_written():
    raise EOFError("No data left in file")


@every_front_end
def test_a_read_that_fails_for_a_while_succeeds_with_retries(front, tmp_path, warnings_logged):
    accident = Accident(tmp_path, half_written, {7}, times=2)
    stats = front.check(front.make(accident, retries=2, retry_delay=0.01))
    assert (stats.restarts, accident.count) == (0, 2)
    first, second = warnings_logged()
    assert "EOFError: No data left in file. Retry 1 of 2 in 0.01 s" in first
    assert ("sample 7" if front is MAP else "batch 3") in second


@front_ends(MAP, ORDERED)
def test_retries_run_out(front, tmp_path):
    accident = Accident(tmp_path, half_written, {7}, times=3)
    front.error_from(front.make(accident, retries=2, retry_delay=0.01), EOFError)
    assert accident.count == 3


@pytest.mark.parametrize("dataset", [Noisy, sources.Shards])
def test_retries_leave_the_bytes_unchanged(dataset, tmp_path):
    def run(accident):
        seed_everything()
        policy = Policy(retries=1, retry_delay=0.01)
        make = functools.partial(DataLoader, batch_size=4, num_workers=2, policy=policy)
        return exact(list(make(dataset(accident=accident))))

    places = {1, 2, 9} if dataset is Noisy else {1, 9}
    assert run(Accident(tmp_path, half_written, places)) == run(sources.no_accident)


@pytest.mark.parametrize("cls", [MultiThreadedAugmenter, NonDetMultiThreadedAugmenter])
def test_a_retry_does_not_hide_the_error_that_ended_a_generator(cls):
    class Generating:
        infinite = True

        def set_thread_id(self, worker):
            self.batches = (half_written() for _ in range(9))

        def __next__(self):
            return next(self.batches)

    with pytest.raises(EOFError):
        next(cls(Generating(), None, 1, policy=Policy(retries=3, retry_delay=0.01)))


@pytest.mark.parametrize(("dataset", "method"), [(NoisyTogether, "fork"), slow(Noisy, "auto")])
def test_iteration_goes_on_past_any_number_of_poison_samples(dataset, method, tmp_path):
    poison = range(1, 8, 2)
    samples = dataset(10, Accident(tmp_path, kill, poison, None))
    policy = Policy(max_restarts=6, start_method=method)
    batches = iter(DataLoader(samples, 2, num_workers=1, policy=policy))
    for index in poison:
        with pytest.raises(WorkerCrashed, match=f"^sample {index} crashed 3 workers"):
            next(batches)
    assert next(batches)["index"].tolist() == [8, 9]


def test_only_the_first_crash_on_a_sample_may_leave_a_core_file(tmp_path):
    def crash():
        with open(tmp_path / "limits", "a") as limits:
            print(resource.getrlimit(resource.RLIMIT_CORE)[0], file=limits)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        segfault()

    def train():
        resource.setrlimit(resource.RLIMIT_CORE, (4096, 4096))
        MAP.error_from(MAP.make(Accident(tmp_path, crash, {5}, times=None)), WorkerCrashed)

    if 0 <= resource.getrlimit(resource.RLIMIT_CORE)[1] < 4096:
        pytest.skip("this machine forbids core files")
    in_forked_trainer(train)
    assert (tmp_path / "limits").read_text().split() == ["4096", "0", "0", "0", "0"]


def test_a_spell_without_descriptors_does_not_end_the_pool():
    def train():
        with MAP.make(stall_warning=0.04, stall_timeout=30) as loader:
            seen = take(batches := iter(loader), 12)
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            with contextlib.ExitStack() as files:
                with contextlib.suppress(OSError):
                    while True:
                        files.enter_context(open(os.devnull))
                time.sleep(1.2)  # for the periodic looks at the workers
                assert loader.stats().batches == 12
            return firsts([*seen, *batches])

    assert in_forked_trainer(train) == list(range(COUNT))


@pytest.mark.parametrize("number", [errno.ENOTCONN, errno.ECONNRESET])
def test_a_send_that_fails_as_on_macos_is_a_death_like_any(number, monkeypatch):
    def fail_once(name):
        def send(self, *arguments):
            if os.getpid() == trainer and victims:
                os.kill(victims.pop(), signal.SIGKILL)
                raise OSError(number, os.strerror(number))
            return stock(self, *arguments)

        stock = getattr(socket.socket, name)
        monkeypatch.setattr(socket.socket, name, send)

    trainer, victims = os.getpid(), []
    fail_once("send")
    fail_once("sendmsg")
    with MAP.make(workers=1) as loader:
        seen = take(batches := iter(loader), 6)
        victims += worker_pids(loader, 1)
        assert firsts([*seen, *batches]) == list(range(COUNT))
    assert loader.stats().restarts == 1
