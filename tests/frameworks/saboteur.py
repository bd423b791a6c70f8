"""Runs a script, or `-m module`, and kills one of its workers in the middle of the first epoch.

At the end it prints what sturdyloader served. `--spare` turns the kill off.
"""

import json
import os
import runpy
import signal
import sys

from support import wait_until

from sturdyloader.dataloader.iterators import WorkerIterator

spare = sys.argv[1] == "--spare"
del sys.argv[: 1 + spare]
served = {"batches": 0, "restarts": 0}
stock_next = WorkerIterator.__next__


def counting_next(self):
    batch = stock_next(self)
    metrics = self._group._totals
    served["batches"] += 1
    if served["batches"] == 3 and not spare:
        os.kill(self._group.pid_of(0), signal.SIGKILL)
        wait_until(metrics.restarts.total)
    served.update(
        restarts=metrics.restarts.total(), checks=len(self._checks), policy=vars(self.policy)
    )
    return batch


WorkerIterator.__next__ = counting_next
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
os.write(1, f"\nserved {json.dumps(served)}\n".encode())
