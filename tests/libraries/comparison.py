"""Running a program on stock workers, and again under `install()` with some of them killed."""

import itertools
import os
import signal

from support import exact, in_forked_trainer, seed_everything, wait_until

import sturdyloader
from sturdyloader.engine.worker_group import WorkerGroup

EXACT = sturdyloader.Policy(on_replay_failure="raise")


def undisturbed(program):
    def trainer():
        seed_everything()
        return program()

    return in_forked_trainer(trainer, seconds=280)


def with_kills(program, after=(3, 6), policy=EXACT):
    """A worker is killed once each of those numbers of batches has come, over all loaders."""

    def trainer():
        stock_remove, counter, kills = WorkerGroup.remove, itertools.count(1), []

        def remove(pool, result):
            stock_remove(pool, result)
            if not result.is_empty and (number := next(counter)) in after:
                restarts = pool._totals.restarts
                before = restarts.total()
                os.kill(pool.pid_of(result.worker), signal.SIGKILL)
                wait_until(lambda: restarts.total() > before)
                kills.append(number)

        WorkerGroup.remove = remove
        sturdyloader.install(policy)
        seed_everything()
        outcome = program()
        assert kills == list(after)
        return outcome

    return in_forked_trainer(trainer, seconds=280)


def assert_kills_change_nothing(program, **options):
    def summary():
        return exact(program())

    assert with_kills(summary, **options) == undisturbed(summary)


def two_epochs(loader):
    return [list(loader), list(loader)]
