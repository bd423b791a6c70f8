"""While batches follow each other quickly, the caller sends the tasks and reads the results."""

import contextlib
import itertools
import os
import sys
import threading

import pytest
import torch
from sources import Accident, Calling, Filled, Noisy, Shards, block, firsts, kill
from support import exact, in_forked_trainer, linux_only, seed_everything, slow, take, wait_until

from sturdyloader import DataLoader, LoaderError, Policy
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.fast_path import FastPath

COUNT = 30


@pytest.fixture(autouse=True)
def _any_pace_is_quick(monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.fast_path.QUICK", 1000)


def on_the_fast_path(loader):
    """An iterator that has delivered four batches, and whose fast path is enabled."""
    batches = iter(loader)
    kept = take(batches, 4)
    wait_until(lambda: batches._group._fast_path.is_enabled)
    return batches, kept


def disturb(batches, kept, moment, action):
    """Take batches, and call `action` at the given one of the moments when a handler could run."""
    moments, depth = itertools.count(), 0

    def profile(frame, event, _):
        nonlocal depth
        if frame.f_code is FastPath._step.__code__:
            depth += {"call": 1, "return": -1}.get(event, 0)
        if depth and event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            action()

    sys.setprofile(profile)
    try:
        while sys.getprofile() is profile:
            kept.append(next(batches))
    finally:
        sys.setprofile(None)


def test_the_caller_sends_the_tasks(monkeypatch):
    senders, send = [], Dispatcher._send

    def spy(*arguments):
        senders.append(threading.current_thread())
        return send(*arguments)

    monkeypatch.setattr(Dispatcher, "_send", spy)
    batches, kept = on_the_fast_path(DataLoader(Filled(400), num_workers=2))
    assert firsts(kept) + firsts(batches) == list(range(400))
    assert threading.current_thread() in senders


@pytest.mark.parametrize("kind", [Noisy, Shards])
def test_deaths_change_no_byte(kind, tmp_path):
    size = 60 if kind is Noisy else (60, 20)
    seed_everything()
    expected = exact(list(torch.utils.data.DataLoader(kind(size), num_workers=2)))
    seed_everything()
    loader = DataLoader(kind(size, Accident(tmp_path, kill, {20, 21, 50})), num_workers=2)
    assert [exact(batch) for batch in loader] == expected[1]
    assert loader.stats().restarts == 3


def test_a_worker_is_replaced_while_the_caller_is_away():
    with DataLoader(Filled(COUNT), num_workers=2) as loader:
        batches, kept = on_the_fast_path(loader)
        os.kill(loader.stats().workers[0].pid, 9)
        wait_until(lambda: loader.stats().restarts == 1)
        assert firsts([*kept, *batches]) == list(range(COUNT))


def test_a_hang_is_noticed_while_the_caller_waits(tmp_path):
    samples = Filled(COUNT, accident=Accident(tmp_path, block, {20}))
    loader = DataLoader(samples, num_workers=2, policy=Policy(hang_timeout=1))
    assert firsts(loader) == list(range(COUNT))
    assert loader.stats().faults[0].sample == 20


def test_close_from_another_thread_ends_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.runtime.GRACE", 0.2)
    accident = Accident(tmp_path, block, {20})
    loader = DataLoader(Filled(COUNT, accident=accident), num_workers=2)
    batches, kept = on_the_fast_path(loader)
    kept += take(batches, 16)
    closer = threading.Thread(target=loader.close)
    with pytest.raises(LoaderError, match="was closed"):
        disturb(batches, kept, 0, closer.start)
        next(batches)
    closer.join()
    assert firsts(kept) == list(range(20))


@pytest.mark.parametrize(
    ("error", "moments"),
    [
        (KeyboardInterrupt, range(0, 200, 12)),
        (TimeoutError, range(6, 200, 12)),
        slow(KeyboardInterrupt, range(0, 200, 3)),
        slow(TimeoutError, range(0, 200, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finalizer
def test_a_handler_that_raises_at_any_moment_causes_no_wrong_or_missing_batch(error, moments):
    def interrupt():
        raise error

    refusals = 0
    with DataLoader(Filled(COUNT), num_workers=2, persistent_workers=True) as loader:
        for moment in moments:
            batches, kept = on_the_fast_path(loader)
            with contextlib.suppress(error):
                disturb(batches, kept, moment, interrupt)
            try:
                for batch in batches:
                    kept.append(batch)
            except LoaderError as refusal:
                assert "cannot go on exactly" in str(refusal)
                refusals += 1
            else:
                assert len(kept) == COUNT
            assert firsts(kept) == list(range(len(kept)))
        assert firsts(loader) == list(range(COUNT))
    assert refusals


@pytest.mark.parametrize("moment", range(0, 200, 40))
def test_a_handler_may_close_the_loader(moment):
    loader = DataLoader(Filled(COUNT), num_workers=2)
    batches, kept = on_the_fast_path(loader)
    try:
        disturb(batches, kept, moment, loader.close)
        for batch in batches:
            kept.append(batch)
    except LoaderError as error:
        assert "was closed" in str(error)
    assert firsts(kept) == list(range(len(kept)))
    wait_until(lambda: not loader.stats().workers)


def test_batches_of_plain_objects_are_prefetched_in_full(monkeypatch):
    monkeypatch.setattr("sturdyloader.engine.fast_path.QUICK", 0)
    with DataLoader(Calling(str, 99), num_workers=2, prefetch_factor=8) as loader:
        batches = iter(loader)
        take(batches, 20)
        wait_until(lambda: loader.stats().ring_fill == 1)


def test_persistent_workers_that_start_again_do_not_repeat_their_draws():
    loader = DataLoader(Calling(lambda _: torch.rand(1)), num_workers=2, persistent_workers=True)
    with loader:
        first = {batch.item() for batch in loader}
        loader._iterator._shutdown_workers()
        assert first.isdisjoint(batch.item() for batch in loader)


@linux_only
def test_a_users_scheduling_policy_is_left_alone(monkeypatch):
    monkeypatch.setattr("sturdyloader.worker.main.QUICK", 1000)

    def policies():
        samples = Calling(lambda _: os.sched_getscheduler(0))
        in_worker = list(DataLoader(samples, None, num_workers=1))[-1]
        return os.sched_getscheduler(0), in_worker

    def trainer():
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        usual = policies()
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return usual, policies()

    assert in_forked_trainer(trainer) == (
        (os.SCHED_OTHER, os.SCHED_BATCH),
        (os.SCHED_IDLE, os.SCHED_IDLE),
    )
