"""Inside a worker: recording what a replacement needs, and using what a predecessor recorded."""

import pickle
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from sturdyloader.engine import randomness
from sturdyloader.engine.job import Job, Signal
from sturdyloader.engine.messages import Checkpoint, Resignation, Unrecoverable, Welcome
from sturdyloader.processes.board import Board, Phase
from sturdyloader.transport.arena import Arena

_LONGEST_PAUSE = 30.0


class Farewell(BaseException):
    """Ends the worker with a last message to the trainer."""

    def __init__(self, message: Resignation | Unrecoverable) -> None:
        self.message = message


class Recorder:
    """Runs a job's requests. This one serves endless sources, which go on with new seeds."""

    def __init__(
        self, job: Job, welcome: Welcome, board: Board, notify: Callable[[str, str], None]
    ) -> None:
        self._job = job
        self._welcome = welcome
        self._board = board
        self._notify = notify

    def start(self) -> None:
        """Open the job and bring it to where the checkpoint says."""
        self._job.open(self._welcome.worker, self._welcome.generation, self._board)

    def load(self, request: bytes, arena: Arena) -> Any:
        if not self._welcome.policy.retries:
            return self._job.load(pickle.loads(request), arena)
        # A retry draws the same numbers, so it reads the same cases and gives the same bytes.
        generators = randomness.capture()
        failures: Counter[int | None] = Counter()
        latest: Exception | None = None
        while True:
            try:
                batch = self._job.load(pickle.loads(request), arena)
            except Exception as error:
                if latest is not None and isinstance(error.__cause__, StopIteration):
                    break
                latest = error
                position = self._board.place().position
                failures[position] += 1
                if failures[position] > self._welcome.policy.retries:
                    raise
                self._pause_before_retry(error, failures[position])
                randomness.restore(generators)
            else:
                if latest is None or batch is not Signal.END:
                    return batch
                break
        raise latest  # it ended a generator, which no retry can bring back

    def checkpoint_update(self) -> Checkpoint:
        return {}

    def _pause_before_retry(self, error: Exception, retry: int) -> None:
        policy = self._welcome.policy
        pause = min(
            policy.retry_delay * 2 ** min(retry - 1, 16), max(_LONGEST_PAUSE, policy.retry_delay)
        )
        raised = traceback.format_exception_only(error)[0].strip()
        self._notify("retry", f"{raised}. Retry {retry} of {policy.retries} in {pause:g} s")
        deadline = time.monotonic() + pause
        while (left := deadline - time.monotonic()) > 0:
            self._board.enter(Phase.IDLE)  # so that the pause is no hang, and close() ends it
            time.sleep(min(left, 0.02))


class GeneratorRecorder(Recorder):
    """For map-style datasets, whose place is just the state of the global generators."""

    _recorded: bytes | None = None

    def start(self) -> None:
        self._recorded = self._welcome.checkpoint.get("generators")
        # If no task was finished nothing can repeat, and the first seed gives the very same run.
        salt = self._welcome.generation if self._recorded else 0
        self._job.open(self._welcome.worker, salt, self._board)
        if self._recorded:
            randomness.restore(self._recorded)

    def checkpoint_update(self) -> Checkpoint:
        state = randomness.capture()
        if state == self._recorded:
            return {}
        self._recorded = state
        return {"generators": state}
