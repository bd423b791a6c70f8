"""Telling a signal for the whole job from one that was for a single worker.

Python's handlers do not learn the sender. So a *witness*, a process of the job that runs none of
the user's code, notes when each signal reaches it. That is the launcher, or else this file, run as
a script. It imports only the standard library.
"""

import mmap
import signal
import sys
import time

SIZE = 8 * signal.NSIG

DELAY = 2.0
"""Seconds between two processes, as a scheduler signals them one by one."""

_STEP = 0.01


class Arrivals:
    """The time at which each signal last reached the witness, in shared memory."""

    def __init__(self, descriptor: int = -1) -> None:
        """Without a `descriptor`, only forks share it."""
        self._times = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")
        self._explained: dict[int, float] = {}

    def note(self, number: int, *_: object) -> None:
        self._times[number] = time.monotonic()

    def begin(self) -> None:
        """In a new worker, which has not had the signals so far."""
        self._explained = dict(enumerate(self._times))

    def has_reached_witness(self, number: int, patience: float) -> bool:
        """The handler may run late, so any arrival counts that has not explained a signal yet."""
        earliest = time.monotonic() - DELAY
        for _ in range(round(patience / _STEP)):  # counted, so that a suspended job loses no time
            if (arrival := self._times[number]) > min(earliest, self._explained[number]):
                self._explained[number] = arrival
                return True
            time.sleep(_STEP)
        return False


if __name__ == "__main__":
    descriptor, *numbers = map(int, sys.argv[1:])
    arrivals = Arrivals(descriptor)
    for each in numbers:
        signal.signal(each, arrivals.note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    sys.stdin.buffer.read()  # until the trainer closes it or ends
