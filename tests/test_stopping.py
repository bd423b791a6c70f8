"""Stopping is bounded in every state, and leaves nothing behind."""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from front_ends import ALL, ENDLESS, MAP, every_front_end, front_ends
from sources import Accident, Calling, Filled, block, firsts, spin, stop
from support import (
    each_value,
    forked_script,
    in_forked_trainer,
    is_running,
    kill_worker,
    linux_only,
    run_forked_script,
    slow,
    take,
    wait_until,
    worker_pids,
)

from sturdyloader import DataLoader, LoaderError, Policy, Pool, WorkerCrashed
from sturdyloader.engine.mailbox import Mailbox
from sturdyloader.launch import children
from sturdyloader.transport import codec

GROUP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.runtime.GRACE", 0.2)


def family(loader, workers=2):
    pids = worker_pids(loader, workers)
    return [*pids, psutil.Process(pids[0]).ppid()]


@each_value(front=ALL, state=[block, spin, stop])
def test_close_from_another_thread_ends_stuck_workers_and_the_wait(
    front, state, tmp_path, short_grace, monkeypatch
):
    accident = Accident(tmp_path, state, {0, 1})
    loader = front.make(accident)
    batches = front.batches(loader)
    pids = family(loader)
    waiting, sleep = threading.Event(), Mailbox.sleep
    monkeypatch.setattr(Mailbox, "sleep", lambda *arguments: (waiting.set(), sleep(*arguments)))
    wait_until(lambda: accident.count == 2)
    # Not sooner: after a close, an augmenter's next call starts new workers.
    closer = threading.Thread(target=lambda: (waiting.wait(), loader.close()))
    closer.start()
    with pytest.raises(LoaderError, match="was closed"):
        next(batches)
    closer.join()
    wait_until(lambda: not any(map(is_running, pids)))
    assert loader.stats().restarts == 0
    loader.close()
    front.check(loader)


@each_value(front=ALL, method=["fork", "spawn"])
def test_close_right_after_the_start(front, method):
    loader = front.make(start_method=method)
    loader.close()
    batches = front.batches(loader)
    loader.close()
    assert (loader.stats().workers, loader.stats().ring_memory) == ((), 0)
    del batches


def test_close_with_a_stopped_launcher(short_grace):
    loader = MAP.make()
    batches = iter(loader)
    next(batches)
    pids = family(loader)
    os.kill(pids[-1], signal.SIGSTOP)
    loader.close()
    wait_until(lambda: not any(map(is_running, pids)))


@every_front_end
def test_forgetting_to_close_is_harmless(front):
    loader = front.make()
    batches = front.batches(loader)
    kept = next(batches)
    pids = family(loader)
    del loader, batches
    wait_until(lambda: not any(map(is_running, pids)))
    assert firsts([kept]) in ([0], [1])


@linux_only
def test_the_launcher_of_a_loader_that_is_dropped_at_the_last_moment_ends_first(tmp_path):
    """From 3.12, Python waits for its resource tracker, and that for all that it has spawned."""
    source = """
        import threading, psutil, sturdyloader
        from sturdyloader.platform import exiting
        from sturdyloader.transport.ring import Ring
        if __name__ == "__main__":
            loader = sturdyloader.DataLoader([0], num_workers=1, multiprocessing_context="spawn")
            for _ in loader:
                launcher = psutil.Process(loader.stats().workers[0].pid).parent()
            exiting.call_at_exit(lambda: print(launcher.is_running()), priority=0)
            began = threading.Event()  # the thread that cleans up gets no further than this
            Ring.close = lambda _: (began.set(), threading.Event().wait())
            del loader
            began.wait()
    """
    assert run_forked_script(tmp_path, source).stdout == "False\n"


def test_a_loader_in_a_cycle_with_its_dataset_is_collected():
    dataset = Filled(9)
    dataset.loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    next(iter(dataset.loader))
    pids = family(dataset.loader)
    del dataset
    gc.collect()
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_busy_worker_may_finish_its_sample_but_not_its_batch(tmp_path):
    def cache(index):
        (tmp_path / f"begun-{index}").touch()
        time.sleep(0.5)
        (tmp_path / f"written-{index}").touch()

    with DataLoader(Filled(99, accident=cache), 99, num_workers=1) as loader:
        batches = iter(loader)
        wait_until((tmp_path / "begun-0").exists)
    del batches
    assert len(list(tmp_path.glob("begun-*"))) == len(list(tmp_path.glob("written-*"))) < 99


def test_a_worker_that_overruns_its_exit_is_killed(monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.worker_group._stop.__defaults__", (0.2,))
    loader = MAP.make(init=lambda worker: threading.Thread(target=block).start())
    MAP.check_delivers_all(iter(loader))
    assert loader.stats().workers == ()


@linux_only
def test_what_a_crashed_worker_left_running_ends_with_the_loader(tmp_path):
    def leave_an_orphan():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
        os._exit(1)

    MAP.check(MAP.make(Accident(tmp_path, leave_an_orphan, {7})))
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.utils.data.DataLoader, None),
        (DataLoader, {}),
        pytest.param(DataLoader, {"start_method": "spawn"}, marks=pytest.mark.slow),
        pytest.param(DataLoader, {"fresh_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_a_copy_that_a_sample_has_started_outlasts_the_epoch(kind, settings, tmp_path):
    os.mkfifo(source := tmp_path / "source")
    options = {} if settings is None else {"policy": Policy(**settings)}

    def trainer():
        loader = kind(Calling(functools.partial(start_copy, source), 1), num_workers=1, **options)
        list(loader)
        getattr(loader, "close", int)()
        finish_copy(source)

    in_forked_trainer(trainer)


def start_copy(source, index=0):
    return subprocess.Popen(["cp", source, source.with_name("copy")]).pid


def finish_copy(source):
    """It raises if nothing reads any more."""

    def opened():
        with contextlib.suppress(OSError):
            return os.open(source, os.O_WRONLY | os.O_NONBLOCK)

    with open(wait_until(opened, 20), "w") as pipe:
        pipe.write("whole")
    copy = source.with_name("copy")
    wait_until(lambda: copy.exists() and copy.read_text() == "whole", 20)


@pytest.mark.parametrize("disturbance", ["it overruns", "its sibling crashes", "it is terminated"])
def test_a_copy_outlasts_a_worker_that_has_not_crashed(disturbance, tmp_path, short_grace):
    os.mkfifo(source := tmp_path / "source")

    def load(index):
        if index == 0:
            start_copy(source)
            (tmp_path / "begun").touch()
        return disturbance == "its sibling crashes" or block()

    def trainer():
        if disturbance == "it is terminated":
            with Pool(1, load, (0,)):
                wait_until((tmp_path / "begun").exists)
        else:
            with DataLoader(Calling(load), num_workers=2) as loader:
                batches = iter(loader)
                wait_until((tmp_path / "begun").exists)
                if disturbance == "its sibling crashes":
                    kill_worker(loader, 1)
                    assert len(list(batches)) == 4
        finish_copy(source)

    in_forked_trainer(trainer)


@pytest.mark.parametrize("method", ["fork", slow("clean")])
def test_the_files_that_openmp_makes_for_each_process_are_removed(method):
    with MAP.make(start_method=method) as loader:
        batches = iter(loader)
        next(batches)
        pids = worker_pids(loader, 2)
        pids = {*pids, psutil.Process(pids[0]).ppid()} - {os.getpid()}
        files = [Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}") for pid in pids]
        for file in files:
            file.touch()  # for the builds of torch that have GNU's OpenMP
        kill_worker(loader, 0)
    wait_until(lambda: not any(file.exists() for file in files), seconds=20)


@linux_only
def test_signals_that_arrive_together_do_not_overflow_a_small_signal_stack():
    def trainer():
        memory = ctypes.create_string_buffer(4096)
        stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
        assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
        with MAP.make(samples=Filled(200)) as loader:
            batches = iter(loader)
            take(batches, 2)
            workers = [psutil.Process(pid) for pid in worker_pids(loader, 2)]
            for process in (*workers, workers[0].parent()):
                process.suspend()
                wait_until(lambda each=process: each.status() == psutil.STATUS_STOPPED)
                for number in (*GROUP_SIGNALS, signal.SIGCONT):
                    process.send_signal(number)
            MAP.check_delivers_all(batches, start=2, count=200)
        return loader.stats().restarts

    assert in_forked_trainer(trainer) == 0


@front_ends(MAP, ENDLESS)
def test_only_the_trainer_reacts_to_signals_for_the_whole_group(front):
    def trainer():
        handled = []
        for number in GROUP_SIGNALS:
            signal.signal(number, lambda number, frame: handled.append(number))
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        with front.make(samples=Filled(200)) as loader:

            def bombarded(batches):
                for count, batch in enumerate(batches):
                    os.killpg(0, GROUP_SIGNALS[count % 5])
                    yield batch

            batches = front.batches(loader)
            for number in GROUP_SIGNALS:  # while the processes are still starting
                os.killpg(0, number)
            front.check_delivers_all(bombarded(batches), count=200)
            assert handlers == {number: signal.getsignal(number) for number in handlers}
        return set(handled), loader.stats().restarts

    assert in_forked_trainer(trainer) == (set(GROUP_SIGNALS), 0)


def send_from_native_code(number):
    getattr(ctypes.CDLL(None), "raise")(number)


def send_from_a_thread(number):
    (thread := threading.Thread(target=send_from_native_code, args=(number,))).start()
    thread.join()


@pytest.mark.parametrize(
    ("send", "number", "settings"),
    [
        (send_from_native_code, signal.SIGTERM, {}),
        (send_from_a_thread, signal.SIGUSR1, {}),
        (lambda number: os.kill(os.getpid(), number), signal.SIGHUP, {}),
        pytest.param(
            signal.raise_signal, signal.SIGTERM, {"fresh_workers": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_signal_that_a_worker_sends_to_itself_ends_it(send, number, settings):
    def trainer():
        signal.signal(number, signal.SIG_DFL)  # the test runner may ignore it
        dataset = Calling(lambda index: send(number) or index)
        with pytest.raises(RuntimeError, match="worker"):
            list(torch.utils.data.DataLoader(dataset, num_workers=1))
        loader = DataLoader(dataset, num_workers=1, policy=Policy(max_restarts=0, **settings))
        with pytest.raises(WorkerCrashed) as caught:
            next(iter(loader))
        return caught.value.signal

    assert in_forked_trainer(trainer) == number.name


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, DataLoader])
def test_a_worker_that_interrupts_itself_gets_a_keyboard_interrupt(kind):
    def load(index):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            return "ignored"
        return "interrupted"

    def trainer():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return list(kind(Calling(load, 1), None, num_workers=1))

    assert in_forked_trainer(trainer) == ["interrupted"]


def test_a_signal_that_the_trainer_ignores_is_ignored_by_a_samples_programs():
    def trainer():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # nohup
        dataset = Calling(lambda _: subprocess.run(["sh", "-c", "kill -HUP $$"]).returncode, 1)
        return [
            list(kind(dataset, None, num_workers=1))
            for kind in (torch.utils.data.DataLoader, DataLoader)
        ]

    assert in_forked_trainer(trainer) == [[0], [0]]


@each_value(front=ALL, moment=["waiting", "decoding"])
def test_iteration_carries_on_whole_after_a_caught_ctrl_c(front, moment, tmp_path):
    def trainer():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        caught, decode, waiting = multiprocessing.Event(), codec.decode, multiprocessing.Event()

        def interrupt():
            waiting.wait()
            wait_until(lambda: psutil.Process(os.getsid(0)).status() == psutil.STATUS_SLEEPING)
            os.killpg(0, signal.SIGINT)
            caught.wait()

        def decode_and_interrupt(*arguments):
            batch = decode(*arguments)
            if not caught.is_set():
                os.killpg(0, signal.SIGINT)
                time.sleep(60)
            return batch

        if moment == "decoding":
            codec.decode = decode_and_interrupt
        accident = Accident(tmp_path, interrupt, {0} if moment == "waiting" else ())
        with front.make(accident, workers=1) as loader:
            batches = front.batches(loader)
            with pytest.raises(KeyboardInterrupt):
                waiting.set()
                next(batches)
            caught.set()
            front.check_delivers_all(batches)
        return loader.stats().restarts

    assert in_forked_trainer(trainer) == 0


def test_ctrl_c_inside_the_sampler_is_an_error_and_not_a_short_epoch():
    def indices():
        yield from range(6)
        raise KeyboardInterrupt

    batches = iter(DataLoader(Filled(20), sampler=indices(), num_workers=1))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(LoaderError, match="cannot go on exactly"):
        next(batches)


def test_processes_that_a_sample_starts_get_their_default_signals():
    def terminated(index):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(abs, (-1,)) == 1
        fork = multiprocessing.get_context("fork").Process(target=block)
        fork.start()
        fork.terminate()
        fork.join()
        return fork.exitcode, subprocess.run(["sh", "-c", "kill -TERM $$"]).returncode

    assert list(DataLoader(Calling(terminated, 2), None, num_workers=2)) == [[-15, -15]] * 2


TRAINER = """
    import select, signal, sys
    from front_ends import ALL
    from sources import Accident, block, spin
    from support import worker_pids

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        ending, method, folder = sys.argv[1:]
        fronts = ALL if method == "fork" else ALL[:1]
        settings = {"fresh_workers": True} if method == "fresh" else {"start_method": method}
        loaders = [
            front.make(Accident(folder, way, {3}, times=None), **settings)
            for front, way in zip(fronts, [block, spin, block, block])
        ]
        iterators = [front.batches(loader) for front, loader in zip(fronts, loaders)]
        kept = [next(batches) for batches in iterators for _ in range(3)]
        for loader in loaders:
            worker_pids(loader, 2)
        print("ready", flush=True)
        while not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        if ending == "raise":
            raise ValueError("the trainer's own error")
"""


@contextlib.contextmanager
def running_trainer(tmp_path, ending, method="fork"):
    with forked_script(tmp_path, TRAINER, ending, method, str(tmp_path)) as trainer:
        assert trainer.stdout.readline() == "ready\n"
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        assert len(descendants) >= (12 if method == "fork" else 2)
        yield trainer
        wait_until(lambda: not any(is_running(each.pid) for each in descendants), seconds=20)


@pytest.mark.parametrize(
    ("ending", "status", "last_line"),
    [
        ("raise", 1, ["ValueError: the trainer's own error"]),
        ("return", 0, []),
        ("ctrl-c", -signal.SIGINT, ["KeyboardInterrupt"]),
    ],
)
def test_the_trainers_own_ending_is_the_last_output(ending, status, last_line, tmp_path):
    with running_trainer(tmp_path, ending) as trainer:
        if ending == "ctrl-c":
            os.killpg(trainer.pid, signal.SIGINT)
            trainer.wait()
        _, errors = trainer.communicate()
    assert (trainer.returncode, errors.splitlines()[-1:]) == (status, last_line)
    assert errors.count("Traceback") == len(last_line)
    assert "sturdyloader" not in errors


@pytest.mark.parametrize("method", ["fork", "clean", slow("forkserver"), slow("fresh")])
def test_nothing_survives_a_trainer_killed_with_sigkill(method, tmp_path):
    with running_trainer(tmp_path, "killed", method) as trainer:
        maps = psutil.Process(trainer.pid).memory_maps()
        assert not [region.path for region in maps if region.path.startswith("/dev/shm")]
        os.kill(trainer.pid, signal.SIGKILL)


def test_workers_outlive_the_thread_that_started_them():
    iterators = []
    loader = MAP.make()
    thread = threading.Thread(target=lambda: iterators.append(iter(loader)) or next(iterators[0]))
    thread.start()
    thread.join()
    assert firsts(take(iterators[0], 99)) == list(range(1, 24))
    assert loader.stats().restarts == 0


def test_batches_left_in_an_ended_iterator_do_not_starve_the_next():
    loader, ended = DataLoader(Filled(99), num_workers=4), []
    for _ in range(3):
        ended.append(iter(loader))
        wait_until(lambda: len(ended[-1]._group._mailbox.results) == 8)
        ended[-1]._shutdown_workers()
    assert firsts(loader) == list(range(99))


@pytest.mark.parametrize("thread_runs", [False, True])
def test_ctrl_c_while_the_workers_start_leaves_nothing(thread_runs, monkeypatch):
    def interrupted(thread, start=threading.Thread.start):
        if thread_runs:
            start(thread)
        raise KeyboardInterrupt

    loader = MAP.make()
    held, *_ = loader
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        iter(loader)
    del held
    MAP.check(loader)


def test_a_dead_launcher_is_noticed_although_a_fork_holds_its_channel(monkeypatch):
    copies = []

    def start(context, main, end, *arguments, start=children.start):
        copies.append(end.duplicate())
        return start(context, main, end, *arguments)

    monkeypatch.setattr(children, "start", start)
    with MAP.make(samples=Filled(999), max_restarts=0) as loader:
        batches = iter(loader)
        next(batches)
        os.kill(family(loader)[-1], signal.SIGKILL)
        with pytest.raises(LoaderError, match=r"the launcher .* died \(SIGKILL\)"):
            list(batches)


def test_an_error_in_the_sampler_costs_no_batch():
    def indices():
        yield from range(4)
        raise ValueError("sampler")

    batches = iter(DataLoader(Filled(20), sampler=indices(), num_workers=1))
    assert firsts(take(batches, 2)) == [0, 1]
    with pytest.raises(ValueError, match="sampler"):
        next(batches)
    assert firsts(batches) == [2, 3]
