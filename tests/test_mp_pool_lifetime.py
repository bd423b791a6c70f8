"""How a pool's workers begin and end. Each test passes with the standard class too."""

import functools
import gc
import multiprocessing
import multiprocessing.pool
import multiprocessing.util
import os
import signal
import threading
import time
import traceback
import weakref

import pytest
from support import slow, wait_until

import sturdyloader


@pytest.fixture(params=["fork", slow("spawn")])
def context(request):
    return multiprocessing.get_context(request.param)


@pytest.fixture(params=[multiprocessing.pool.Pool, sturdyloader.Pool], ids=["standard", "ours"])
def make_pool(request, context, monkeypatch):
    """A loader's limits on waiting are made short, to show that they do not apply."""
    for name in ("processes.RETIRE_SECONDS", "processes.EXIT_SECONDS", "loop.GRACE"):
        monkeypatch.setattr(f"sturdyloader.engine.{name}", 0.01)
    return functools.partial(request.param, context=context)


def save(path, after=0.0):
    time.sleep(after)
    path.touch()


def save_in_thread(path):
    threading.Thread(target=save, args=(path, 0.6)).start()


def save_in_finalizer(path):
    multiprocessing.util.Finalize(None, save, (path, 0.6), exitpriority=1)


@pytest.mark.parametrize("most_tasks", [None, 1])
def test_join_waits_for_threads_and_finalizers(make_pool, most_tasks, tmp_path):
    with make_pool(2, maxtasksperchild=most_tasks) as pool:
        pool.apply_async(save_in_thread, (tmp_path / "thread",))
        pool.apply_async(save_in_finalizer, (tmp_path / "finalizer",))
        pool.close()
        pool.join()
        assert sorted(os.listdir(tmp_path)) == ["finalizer", "thread"]


def serve(queue):
    for path in iter(queue.get, None):
        save(path, 0.03)


def test_join_waits_for_an_initializer_that_serves_a_queue(make_pool, context, tmp_path):
    queue = context.Queue()
    with make_pool(2, serve, (queue,)) as pool:
        for item in [*(tmp_path / str(n) for n in range(20)), None, None]:
            queue.put(item)
        pool.close()
        pool.join()
    assert len(os.listdir(tmp_path)) == 20


def keep(given):
    global KEPT
    KEPT = given


def produce(_):
    KEPT.put(bytes(100_000))


def test_a_closed_pool_hands_over_what_its_queues_hold(make_pool, context):
    queue = context.Queue()
    with make_pool(1, keep, (queue,)) as pool:
        pool.map(produce, range(10))
        pool.close()
        pool._pool[0].join(0.5)
        assert [len(queue.get(timeout=30)) for _ in range(10)] == [100_000] * 10
        pool.join()


def handle_sigterm(folder, ready):
    signal.signal(signal.SIGTERM, lambda *_: (save(folder / str(os.getpid()), 0.2), os._exit(0)))
    keep(ready)


def work_on(_):
    KEPT.wait(60)
    time.sleep(99)


def test_terminate_lets_a_handler_of_sigterm_finish(make_pool, context, tmp_path):
    ready = context.Barrier(3)
    with make_pool(2, handle_sigterm, (tmp_path, ready)) as pool:
        pool.map_async(work_on, range(2), 1)
        ready.wait(60)
    assert len(os.listdir(tmp_path)) == 2


def take_device(queue):
    queue.get()


def test_tasks_go_only_to_workers_that_are_ready(make_pool, context):
    devices = context.Queue()
    devices.put(0)
    with make_pool(2, take_device, (devices,)) as pool:
        assert pool.map_async(abs, range(20), 1).get(60) == list(range(20))


def name(_):
    KEPT.wait(60)
    return multiprocessing.current_process().name


def test_workers_have_the_standard_names_and_are_active_children(make_pool, context):
    before, others = context.Process()._identity[-1], set(multiprocessing.active_children())
    kind = context.get_start_method().title()
    with make_pool(2, keep, (context.Barrier(2),)) as pool:
        names = sorted(pool.map(name, range(2), 1))
        children = set(multiprocessing.active_children()) - others
        assert names == sorted(f"{kind}PoolWorker-{before + n}" for n in (1, 2))
        assert sorted(child.name for child in children) == names
        assert all(child.is_alive() and child.pid for child in children)
    pool.join()
    assert not set(multiprocessing.active_children()) - others


def wait_for_file(path):
    wait_until(path.exists)


def test_the_chunks_of_a_map_can_be_counted_down(make_pool, tmp_path):
    with make_pool(2) as pool:
        result = pool.map_async(wait_for_file, [tmp_path / each for each in "aabbb"], 2)
        assert (result._number_left, result._chunksize) == (3, 2)
        save(tmp_path / "a")
        wait_until(lambda: result._number_left == 2)
        save(tmp_path / "b")
        assert (result.get(60), result._number_left) == ([None] * 5, 0)


def fail_or_save(path):
    if path is None:
        raise KeyError("no path")
    save(path, 0.2)


def test_a_map_raises_only_when_all_its_tasks_have_run(make_pool, tmp_path):
    with make_pool(2) as pool, pytest.raises(KeyError) as caught:
        pool.map(fail_or_save, [None, tmp_path / "a", tmp_path / "b"], 1)
    assert len(os.listdir(tmp_path)) == 2
    assert 'raise KeyError("no path")' in "".join(traceback.format_exception(caught.value))


def test_a_pool_whose_workers_retire_may_be_closed_early(make_pool):
    with make_pool(2, maxtasksperchild=1) as pool:
        results = [pool.apply_async(abs, (-n,)) for n in range(4)]
        pool.close()
        pool.join()
        assert [each.get(0) for each in results] == [0, 1, 2, 3]


class Item:
    pass


def same(value):
    return value


def test_arguments_and_results_are_let_go_of(make_pool):
    items = [Item() for _ in range(10)]
    with make_pool(2) as pool:
        alive = weakref.WeakSet([*items, *pool.map(same, items)])
        del items
        wait_until(lambda: gc.collect() >= 0 and not alive)
