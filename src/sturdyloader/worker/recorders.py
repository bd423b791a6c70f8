"""Inside a worker: recording what a replacement needs, and using what a predecessor recorded."""

import pickle
from typing import Any

from sturdyloader import rng
from sturdyloader.contract.messages import ReplayFailed, RetireRequest, WorkerConfig
from sturdyloader.contract.task import Checkpoint, Signal
from sturdyloader.processes.status import StatusPage
from sturdyloader.rng_watch import Watcher
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.error_handler import ErrorHandler
from sturdyloader.worker.job import Job


class WorkerExit(BaseException):
    """Ends the worker with a last message to the trainer."""

    def __init__(self, message: RetireRequest | ReplayFailed) -> None:
        self.message = message


class Recorder:
    """Runs a job's requests. This one serves endless sources, which go on with new seeds."""

    def __init__(
        self, job: Job, config: WorkerConfig, page: StatusPage, errors: ErrorHandler
    ) -> None:
        self._job = job
        self._config = config
        self._page = page
        self._errors = errors

    def start(self) -> None:
        """Open the job and bring it to where the checkpoint says."""
        self._job.open(self._config.worker, self._config.generation)

    def load(self, request: bytes, arena: Arena) -> Any:
        return self._errors.with_retries(
            lambda: self._job.load(pickle.loads(request), arena), Signal.END
        )

    def checkpoint_update(self) -> Checkpoint:
        return {}


class GeneratorRecorder(Recorder):
    """For map-style datasets, whose place is just the state of the global generators."""

    _recorded: bytes | None = None

    def start(self) -> None:
        self._watcher = Watcher()
        self._recorded = self._config.checkpoint.get("generators")
        # If no task was finished nothing can repeat, and the first seed gives the very same run.
        salt = self._config.generation if self._recorded else 0
        self._job.open(self._config.worker, salt)
        if self._recorded:
            rng.restore(self._recorded)

    def checkpoint_update(self) -> Checkpoint:
        if not self._watcher.has_moved() or (state := rng.capture()) == self._recorded:
            return {}
        self._recorded = state
        return {"generators": state}
