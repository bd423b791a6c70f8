"""`Pool` beside the standard class, and what it does that the standard class cannot."""

import contextlib
import faulthandler
import functools
import gc
import inspect
import multiprocessing
import multiprocessing.pool
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from support import (
    exact,
    in_forked_trainer,
    is_running,
    linux_only,
    run,
    run_forked_script,
    slow,
    wait_until,
    with_small_dev_shm,
    write_script,
)

from sturdyloader import LoaderError, Policy, Pool, WorkerCrashed, WorkerHung
from sturdyloader.policy import SETTINGS

MIB = 1 << 20
FORK = multiprocessing.get_context("fork")


def square(number):
    return number * number


def add(first, second=0, *, third=0):
    return first + second + third


def odd_only(number):
    if number % 2 == 0:
        raise KeyError(number)
    return number


def not_five(number):
    return 1 // (number - 5)


def same(value):
    return value


def pid(_=None):
    return os.getpid()


def remember(value):
    global REMEMBERED
    REMEMBERED = value


def recall(_=None):
    return REMEMBERED


def make_lock():
    return threading.Lock()


def lock_at_300(number):
    return make_lock() if number == 300 else number


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler._sigsegv()


def crash_on(bad, number):
    return crash() if number in bad else number


def is_first(marker):
    with contextlib.suppress(FileExistsError):
        Path(marker).touch(exist_ok=False)
        return True
    return False


def die_once(marker, value):
    if is_first(marker):
        os.kill(os.getpid(), signal.SIGKILL)
    return value


class Counter:
    calls = 0

    def __call__(self, _):
        self.calls += 1
        return self.calls


def broken_source(count=3):
    yield from range(count)
    raise OSError("the source broke")


def outcome(function, *args, **kwargs):
    try:
        return "returned", function(*args, **kwargs)
    except Exception as error:
        return type(error), error.args


def kind_raised(function, *args, **kwargs):
    return outcome(function, *args, **kwargs)[0]


def steps(iterator, count):
    return [outcome(next, iterator) for _ in range(count)]


def callbacks(start):
    good, bad = [], []
    result = start(callback=good.append, error_callback=lambda error: bad.append(error.args))
    result.wait()
    return good, bad, result.ready(), result.successful(), outcome(result.get)


def unready(pool):
    result = pool.apply_async(time.sleep, (60,))
    result.wait(0.01)
    waits = outcome(result.get, 0.01), outcome(pool.imap(time.sleep, [60]).next, 0.01)
    return result.ready(), kind_raised(result.successful), waits


def after_close(pool):
    pending, lazy = pool.map_async(square, range(50), 1), pool.imap(square, iter(range(500)))
    early = outcome(pool.join)
    pool.close()
    late = [outcome(each, square, [1]) for each in (pool.map, pool.imap, pool.apply_async)]
    pool.join()
    return early, late, outcome(pool.__enter__), pending.ready(), pending.get(), list(lazy)


def fed_by_its_results(pool):
    """The iterable waits for what the pool returns."""
    import queue

    waiting, seen = queue.Queue(), []
    waiting.put(2)
    for value in pool.imap(square, iter(waiting.get, None)):
        seen.append(value)
        waiting.put(value if value < 1000 else None)
    return seen


def submits_from_a_callback(pool):
    later = []
    pool.apply_async(
        square, (3,), callback=lambda n: later.append(pool.apply_async(square, (n,)))
    ).get()
    return later[0].get()


ARRAYS = [
    np.arange(6.0).reshape(2, 3),
    np.asfortranarray(np.arange(200_000, dtype="i4").reshape(400, 500)),
    np.arange(400_000)[::2],
    np.ma.masked_less(np.arange(100_000), 3),
    np.array(["a", None], object),
    {"bytes": bytes(3 * MIB), "empty": np.empty((0, 3))},
]

USES = {
    "apply": lambda pool: (pool.apply(add, (1, 2), {"third": 3}), pool.apply(add, [4])),
    "map": lambda pool: [pool.map(square, range(n), c) for n in (0, 1, 50) for c in (None, 1, 7)],
    "iterables": lambda pool: [pool.map(same, each) for each in ("ab", {1: 2}, iter([1]), {3})],
    "starmap": lambda pool: pool.starmap(add, [(1, 2), [3], range(2), iter([5, 6])]),
    "imap": lambda pool: [
        list(pool.imap(square, iter(range(n)), c)) for n in (0, 200) for c in (1, 3)
    ],
    "unordered": lambda pool: [sorted(pool.imap_unordered(square, range(99), c)) for c in (1, 4)],
    "an error": lambda pool: (
        outcome(pool.apply, odd_only, (4,)),
        outcome(pool.map, not_five, range(9)),
    ),
    "errors in imap": lambda pool: steps(pool.imap(odd_only, range(5)), 7),
    "an error in a chunk": lambda pool: steps(pool.imap(not_five, range(9), 2), 7),
    "a broken source": lambda pool: [steps(pool.imap(same, broken_source(), c), 5) for c in (1, 2)],
    "a source that breaks at once": lambda pool: [
        steps(each(same, broken_source(0), c), 2)
        for each in (pool.imap, pool.imap_unordered)
        for c in (1, 1, 4)
    ],
    "many quick calls": lambda pool: steps(pool.imap(odd_only, range(600)), 601),
    "a function with state": lambda pool: list(pool.imap(Counter(), range(600))),
    "a broken list": lambda pool: outcome(pool.map, same, broken_source()),
    "callbacks": lambda pool: [
        callbacks(functools.partial(*call))
        for call in (
            (pool.apply_async, odd_only, (1,)),
            (pool.apply_async, odd_only, (2,)),
            (pool.map_async, square, range(9)),
            (pool.map_async, not_five, range(9)),
            (pool.map_async, square, []),
            (pool.starmap_async, add, [(1, 2)]),
        )
    ],
    "unready": unready,
    "after close": after_close,
    "fed by its results": fed_by_its_results,
    "from a callback": submits_from_a_callback,
    "unpicklable": lambda pool: (
        kind_raised(pool.map, lambda number: number, [1]),
        kind_raised(pool.apply, same, (threading.Lock(),)),
        kind_raised(pool.apply, make_lock),
        [kind for kind, _ in steps(pool.imap(lock_at_300, range(400)), 400)],
        kind_raised(pickle.dumps, pool),
        pool.apply(square, (2,)),
    ),
    "bad arguments": lambda pool: (
        kind_raised(pool.imap, same, [], 0),
        kind_raised(pool.map, same, 3),
        kind_raised(pool.starmap, add, [1]),
        kind_raised(pool.apply, 3),
    ),
    "arrays": lambda pool: exact(pool.map(same, ARRAYS)),
    "kinds": lambda pool: (
        isinstance(pool.apply_async(pid), multiprocessing.pool.AsyncResult),
        isinstance(pool, multiprocessing.pool.Pool),
        [worker.is_alive() for worker in pool._pool],
    ),
}


@pytest.mark.parametrize("method", [None, slow("spawn")])
@pytest.mark.parametrize("use", USES)
def test_it_does_what_the_standard_pool_does(use, method):
    context = multiprocessing.get_context(method)
    with context.Pool(2) as stock:
        expected = USES[use](stock)
    with Pool(2, context=context) as pool:
        assert USES[use](pool) == expected


def test_it_has_the_standard_signatures_and_refuses_the_same_arguments():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    stock = multiprocessing.pool.Pool
    for name in set(vars(stock)) - {"Process"}:
        if name[0] != "_":
            assert parameters(vars(Pool)[name]) == parameters(getattr(stock, name))
    assert parameters(Pool)[:-1] == parameters(stock)
    for options in ({"processes": 0}, {"maxtasksperchild": 0}, {"initializer": 3}):
        assert outcome(Pool, **options) == outcome(stock, **options)


def test_workers_are_set_up_and_replaced_after_their_tasks(warnings_logged):
    with Pool(1, remember, ("given",), maxtasksperchild=2) as pool:
        pids = pool.map(pid, range(6), 1)
        assert [pids.count(each) for each in pids] == [2] * 6
        assert pool.map(recall, range(5), 1) == ["given"] * 5
        assert pool.stats().restarts == 0
    assert not warnings_logged()


def test_an_initializer_that_raises_fails_the_tasks():
    with Pool(2, odd_only, (2,)) as pool, pytest.raises(KeyError):
        pool.map(square, range(4))


def meet(_):
    REMEMBERED.wait(30)
    return multiprocessing.current_process()._identity[-1]


def test_all_workers_run_at_once_under_consecutive_identities():
    before = multiprocessing.Process()._identity[-1]
    with Pool(3, remember, (multiprocessing.Barrier(3),)) as pool:
        assert sorted(pool.map(meet, range(3), 1)) == [before + 1, before + 2, before + 3]


def threads(_=None):
    pools = sorted(each["num_threads"] for each in threadpoolctl.threadpool_info())
    return torch.get_num_threads(), pools, os.environ.get("OMP_NUM_THREADS")


def test_tasks_have_the_threads_of_the_standard_pool():
    with multiprocessing.Pool(1) as stock, Pool(1) as pool:
        assert pool.apply(threads) == stock.apply(threads)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_workers_that_are_not_forks_draw_their_own_numbers_and_keep_their_threads(method, tmp_path):
    source = """
        import multiprocessing, os, sys, numpy as np, torch, sturdyloader
        OWN = np.random.default_rng()
        def start(barrier):
            global BARRIER
            BARRIER = barrier
        def draw(_):
            BARRIER.wait(60)
            torch.ones(1 << 20).add_(1)
            return torch.get_num_threads(), np.random.rand(), torch.rand(1).item(), OWN.random()
        if __name__ == "__main__":
            torch.ones(1 << 20).add_(1)  # here, as a fork server may import this script
            context = multiprocessing.get_context(sys.argv[1])
            with sturdyloader.Pool(2, start, (context.Barrier(2),), context=context) as pool:
                first, second = pool.map(draw, range(2))
            assert first[0] == second[0] == torch.get_num_threads()
            assert first[1] != second[1] and first[2] != second[2]
            assert sys.argv[1] == "forkserver" or first[3] != second[3]
    """
    run_forked_script(tmp_path, source, method)


def test_a_task_whose_worker_dies_is_run_again(tmp_path, warnings_logged):
    with Pool(2) as pool:
        tasks = [(str(tmp_path / str(n % 3)), n) for n in range(30)]
        assert pool.starmap(die_once, tasks) == list(range(30))
        assert pool.stats().restarts == 3
        assert all(worker.is_alive() for worker in pool._pool)
    assert len(lines := warnings_logged()) == 3
    assert all(f"(SIGKILL) while running the call die_once('{tmp_path}" in line for line in lines)


def test_random_kills_change_no_result():
    draws = random.Random(0)
    with Pool(2, policy=Policy(max_restarts=1000)) as pool:
        arrays = (np.full(draws.choice([9, 99_999]), n) for n in range(400))
        for number, array in enumerate(pool.imap(same, arrays, 2)):
            assert (array == number).all()
            if number % 10 == 0 and (workers := pool.stats().workers):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(workers[0].pid, signal.SIGKILL)
        assert number == 399 and pool.stats().restarts > 5


@pytest.mark.parametrize("chunksize", [1, 5])
def test_a_task_that_always_kills_fails_alone(chunksize):
    bad = (0, 3, 4, 11)
    with Pool(2) as pool:
        results = pool.imap(functools.partial(crash_on, bad), range(12), chunksize)
        for number in range(12):
            if number not in bad:
                assert next(results) == number
                continue
            with pytest.raises(WorkerCrashed, match=rf"crash_on\({number}\) crashed 3") as caught:
                next(results)
            assert (caught.value.sample, caught.value.signal) == (number, "SIGSEGV")
            assert "in crash_on" in caught.value.stack
        assert list(results) == []


def touch_or_exit(folder, number):
    if number in (2, 5):
        sys.exit(3)
    (folder / str(number)).touch()


def test_a_map_finishes_the_other_tasks_and_names_each_that_kills(tmp_path):
    with Pool(2) as pool, pytest.raises(WorkerCrashed, match="exit code 3") as caught:
        pool.starmap(touch_or_exit, [(tmp_path, n) for n in range(8)], 4)
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == [0, 1, 3, 4, 6, 7]
    text = str(caught.value) + "".join(caught.value.__notes__)
    assert "), 2) crashed" in text and "), 5) crashed" in text


class KillsOnArrival:
    def __reduce__(self):
        return crash, ()


def test_an_argument_that_kills_is_found_in_its_chunk():
    with Pool(1) as pool:
        found = steps(pool.imap(same, [1, 2, KillsOnArrival()], 3), 3)
    assert [kind for kind, _ in found] == ["returned", "returned", WorkerCrashed]


def test_a_pool_that_may_not_restart_fails_every_task_with_the_cause():
    errors = []
    with Pool(1, policy=Policy(max_restarts=0)) as pool:
        result = pool.map_async(
            functools.partial(crash_on, [1]), range(500), 1, None, errors.append
        )
        with pytest.raises(WorkerCrashed, match="max_restarts=0"):
            result.get()
        with pytest.raises(WorkerCrashed, match="max_restarts=0"):
            pool.apply(square, (2,))
    assert len(errors) == 1


def test_a_killed_launcher_is_replaced():
    with Pool(1, remember, (7,)) as pool:
        launcher = psutil.Process(pool.apply(os.getppid))
        assert launcher.ppid() == os.getpid()
        launcher.kill()
        assert pool.map(recall, range(4)) == [7] * 4


def double_then_die_once(marker, array, tensor, shared):
    array *= 2
    tensor.numpy()[:] *= 2  # OpenMP hangs in a fork of a process that has used it
    shared += die_once(marker, 1)
    return array, tensor


def test_a_second_run_gets_the_arguments_as_they_were_sent(tmp_path):
    array, tensor, shared = np.ones(MIB), torch.ones(MIB), torch.zeros(3).share_memory_()
    with Pool(1) as pool:
        results = pool.apply(double_then_die_once, (tmp_path / "died", array, tensor, shared))
    assert [(each.min(), each.max()) for each in results] == [(2, 2), (2, 2)]
    assert (array.max(), tensor.min(), tensor.max()) == (1, 2, 2)
    assert shared.tolist() == [1, 1, 1]


def shared_memory(pid):
    maps = psutil.Process(pid).memory_maps(grouped=False)
    return sum(each.size for each in maps if "memfd:sturdyloader" in each.path)


@linux_only
def test_large_results_stay_intact_and_keep_no_shared_memory():
    before = shared_memory(os.getpid())
    with Pool(2) as pool:
        sizes = [3, 20, 1, 20, 20, 2, 20, 20, 3, 1, 2, 20]
        kept = pool.map(same, [np.full(size * MIB, size, "u1") for size in sizes], 1)
        assert [(each.min(), each.max()) for each in kept] == [(n, n) for n in sizes]
        assert max(shared_memory(each.pid) for each in pool.stats().workers) < 20 * MIB
        wait_until(lambda: shared_memory(os.getpid()) < before + 20 * MIB)


@linux_only
@pytest.mark.parametrize("size", [20 * MIB, slow(2200 * MIB)])
def test_large_arrays_cross_in_shared_memory_without_dev_shm(size, tmp_path):
    source = f"""
        import numpy as np, psutil, torch, sturdyloader
        def is_shared(array):
            address = array.__array_interface__["data"][0]
            for each in psutil.Process().memory_maps(grouped=False):
                start, end = (int(text, 16) for text in each.addr.split("-"))
                if start <= address < end:
                    return "memfd" in each.path
        def reverse(tensor):
            return tensor.numpy()[::-1], is_shared(tensor.numpy())
        if __name__ == "__main__":
            array = np.zeros({size}, "u1")
            array[:3] = 1, 2, 3
            with sturdyloader.Pool(1) as pool:
                result, was_shared = pool.apply(reverse, (torch.from_numpy(array),))
            assert was_shared and not is_shared(result)
            assert result[-3:].tolist() == [3, 2, 1] and np.count_nonzero(result) == 3
    """
    run(with_small_dev_shm([sys.executable, write_script(tmp_path, source)], "1m"))


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass
    return seconds


def wait_for(event):
    return event.wait(60)


def test_by_default_a_task_that_waits_is_left_to(monkeypatch, warnings_logged):
    monkeypatch.setitem(vars(SETTINGS["stall_timeout"]), "default", 0.3)
    with multiprocessing.Manager() as manager, Pool(1) as pool:
        result = pool.apply_async(wait_for, (event := manager.Event(),))
        wait_until(lambda: any("it is left to" in line for line in warnings_logged()))
        event.set()
        assert (result.get(60), pool.stats().restarts) == (True, 0)


def test_a_long_busy_task_is_not_a_hang_and_an_idle_one_is(warnings_logged):
    with Pool(1, policy=Policy(stall_warning=0.3, stall_timeout=0.5)) as pool:
        assert pool.apply(spin, (1.5,)) == 1.5
        assert not warnings_logged()
        with pytest.raises(WorkerHung, match=r"sleep\(99\) hung 3 workers"):
            pool.apply(time.sleep, (99,))
    assert "no progress while running the call sleep(99)" in warnings_logged()[0]


def test_terminate_ends_busy_workers_and_leaves_no_result_waiting():
    called = []
    with Pool(1) as pool:
        worker = pool.apply(pid)
        running = pool.apply_async(time.sleep, (99,), error_callback=called.append)
        endless = pool.imap(square, iter(int, 1))
    pool.join()
    assert not is_running(worker) and not called and not pool._pool[0].is_alive()
    for wait in (running.get, endless.next):
        with pytest.raises(LoaderError, match="terminated"):
            wait()


def test_a_callback_may_raise_or_end_the_pool(capsys):
    with Pool(1) as pool:
        assert pool.apply_async(square, (2,), callback=odd_only).get() == 4
        assert pool.apply_async(square, (3,), callback=lambda _: pool.terminate()).get() == 9
        pool.join()
    assert "KeyError: 4" in capsys.readouterr().err


def test_a_dropped_pool_finishes_its_tasks_and_then_ends():
    result = Pool(1).map_async(pid, range(200), 1)
    gc.collect()
    (worker,) = set(result.get())
    wait_until(lambda: not is_running(worker))


def test_a_stop_iteration_does_not_cut_the_results_short():
    with Pool(1) as pool, pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.imap(next, [iter([1]), iter([])]))


class Item:
    pass


def test_it_reads_a_bounded_way_ahead_and_keeps_nothing_of_finished_tasks():
    alive, most = weakref.WeakSet(), 0

    def items():
        nonlocal most
        for _ in range(600):
            alive.add(item := Item())
            most = max(most, len(alive))
            yield item

    gc.disable()
    try:
        with Pool(2) as pool:
            assert sum(1 for _ in pool.imap_unordered(id, items())) == 600
            wait_until(lambda: not alive)
    finally:
        gc.enable()
    assert most < 100


def test_apply_async_sends_its_arguments_as_they_are_at_the_call():
    options, array = {}, np.zeros(MIB)
    with Pool(1, None, None) as pool:
        pool.apply_async(time.sleep, (0.2,))
        small = [options.update(n=n) or pool.apply_async(same, (options,)) for n in range(200)]
        large = [array.fill(n) or pool.apply_async(np.max, (array,)) for n in range(9)]
        assert [each.get()["n"] for each in small] == list(range(200))
        assert [each.get() for each in large] == list(range(9))


def test_a_callback_that_waits_holds_up_no_task_and_one_that_exits_no_join(tmp_path):
    has_begun = threading.Event()

    def callback(_):
        has_begun.set()
        wait_until((tmp_path / "later").exists)
        sys.exit()

    pool = Pool(1)
    pool.apply_async(int, callback=callback)
    has_begun.wait()
    for name in ("sooner", "later"):
        pool.map_async(is_first, [tmp_path / name])
    pool.close()
    pool.join()
    assert (tmp_path / "later").exists()


def test_interrupts_at_any_moment_leave_a_pool_that_works_and_ends():
    def trainer():
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        draws = random.Random(0)
        with Pool(2) as pool:
            results, waiting = pool.imap(square, range(20_000)), pool.apply_async(int)

            # Apart, as in 3.14 an interrupt at a loop's jump escapes the `with` around the loop.
            def use():
                nonlocal waiting
                while True:
                    waiting.wait(0)
                    with contextlib.suppress(multiprocessing.TimeoutError, StopIteration):
                        results.next(0)
                    if waiting.ready():
                        waiting = pool.apply_async(int)

            for _ in range(100):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_PROF, draws.uniform(1e-5, 2e-3))
                    use()
            return pool.map(square, range(4))

    assert in_forked_trainer(trainer) == [0, 1, 4, 9]


def test_a_task_for_which_no_thread_can_be_started_is_refused(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with Pool(1) as pool:
        with monkeypatch.context() as patch, pytest.raises(LoaderError, match="ulimit -u"):
            patch.setattr(threading.Thread, "start", refuse)
            pool.apply(Path.touch, (tmp_path / "ran",))
        assert pool.apply(square, (3,)) == 9 and not (tmp_path / "ran").exists()


def test_a_lock_that_only_forks_can_use_is_refused_as_an_argument():
    with Pool(1) as pool, pytest.raises(RuntimeError, match="fork context"):
        pool.apply(str, (multiprocessing.get_context("fork").Lock(),))


def test_the_workers_of_a_closed_pool_are_seen_to_end_without_a_join():
    with Pool(2) as pool:
        result = pool.map_async(square, range(4))
        pool.close()
        wait_until(lambda: not any(worker.is_alive() for worker in pool._pool))
        assert result.get(0) == [0, 1, 4, 9]


def fill_row(table, row):
    table[row] = row + 1


def increment(tensor, barrier):
    barrier.wait(60)
    tensor.numpy()[:] += 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.bfloat16, torch.complex64])
def test_writes_to_a_tensor_argument_reach_the_caller(dtype):
    tables = [torch.zeros(6, 4, dtype=dtype) for _ in range(2)]
    for cls, table in zip((multiprocessing.Pool, Pool), tables, strict=True):
        with cls(2) as pool:
            pool.starmap(fill_row, [(table[1:, ::2], row) for row in range(4)], 1)
    assert (tables[0] != 0).any() and torch.equal(*tables)


def test_two_writes_to_one_element_are_an_error_that_names_the_remedy():
    with multiprocessing.Manager() as manager, Pool(2) as pool:
        call = torch.zeros(3), manager.Barrier(2)
        with pytest.raises(LoaderError, match="share_memory_"):
            pool.starmap(increment, [call] * 2, 1)


def wait_for_the_rest(folder, number):
    """Item 500 ends only once the caller has seen all the others."""
    if number == 500:
        wait_until((folder / "seen").exists)
    return number


def test_quick_calls_do_not_wait_behind_a_slow_one(tmp_path):
    with Pool(2) as pool:
        results = pool.imap_unordered(functools.partial(wait_for_the_rest, tmp_path), range(1000))
        assert sorted(results.next(60) for _ in range(999)) == [*range(500), *range(501, 1000)]
        (tmp_path / "seen").touch()
        assert list(results) == [500]


def note_run(descriptor, number):
    os.write(descriptor, b"%d " % number)
    if number % 97 == 0:
        time.sleep(0.015)
    return crash_on([700], number)


def test_among_quick_calls_only_the_one_that_kills_runs_again(tmp_path):
    with open(tmp_path / "runs", "ab") as log, Pool(2, context=FORK) as pool:
        found = steps(pool.imap(functools.partial(note_run, log.fileno()), range(1500)), 1500)
    kind, (text,) = found.pop(700)
    assert kind is WorkerCrashed and "note_run(700) crashed 3 workers" in text
    assert [value for _, value in found] == [*range(700), *range(701, 1500)]
    runs = sorted(map(int, (tmp_path / "runs").read_text().split()))
    assert runs == sorted([*range(1500), 700, 700])


def test_kills_among_quick_calls_change_no_result():
    with Pool(2, maxtasksperchild=700, policy=Policy(max_restarts=1000)) as pool:
        for number, result in enumerate(pool.imap(square, range(5000))):
            assert result == number * number
            if number % 300 == 0 and (workers := pool.stats().workers):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(workers[0].pid, signal.SIGKILL)
    assert number == 4999


def start_helper_then_die_once(folder):
    if is_first(folder / "died"):
        # A large process takes a while to end.
        source = "import time; held = b'.' * (400 << 20); print(flush=True); time.sleep(99)"
        helper = subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE)
        helper.stdout.readline()
        (folder / "pid").write_text(str(helper.pid))
        os.kill(os.getpid(), signal.SIGKILL)
    return is_running(int((folder / "pid").read_text()))


@linux_only
def test_what_a_dead_workers_task_started_has_ended_before_the_second_run(tmp_path):
    with Pool(2) as pool:
        assert pool.apply(start_helper_then_die_once, (tmp_path,)) is False


@linux_only
def test_a_fork_of_a_process_that_has_used_openmp_finishes(tmp_path):
    source = """
        import multiprocessing, torch, sturdyloader
        def total(size):
            return int(torch.ones(size).add_(1).sum())
        if __name__ == "__main__":
            torch.set_num_threads(2)
            total(1 << 20)
            with sturdyloader.Pool(2, context=multiprocessing.get_context("fork")) as pool:
                assert pool.map(total, [1 << 20] * 4, 1) == [2 << 20] * 4
    """
    run_forked_script(tmp_path, source)
