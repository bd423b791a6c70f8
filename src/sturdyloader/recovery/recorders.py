"""Inside a worker: recording what a replacement needs, and using what a predecessor recorded."""

import functools
import pickle
import zlib
from typing import Any

import torch

from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.events.types import Inexact, InexactRecovery
from sturdyloader.protocol.messages import RetireRequest, WorkerConfig, WorkerExit
from sturdyloader.protocol.status_page import StatusPage
from sturdyloader.protocol.tasks import Checkpoint, Signal
from sturdyloader.randomness import rng
from sturdyloader.randomness.watch import Watcher
from sturdyloader.recovery.checkpoint import OwnRecord
from sturdyloader.recovery.own_states import DrawReporter, HiddenRandomness, Restorer
from sturdyloader.recovery.shared_handles import SharedHandles
from sturdyloader.transport.arena import Arena
from sturdyloader.worker.job import Job

_HIDDEN = "its dataset has randomness that cannot be saved"


class Recorder:
    """Runs a job's requests. This one serves endless sources, which go on with new seeds."""

    def __init__(
        self,
        job: Job,
        config: WorkerConfig,
        page: StatusPage,
        errors: ErrorHandler,
        handles: SharedHandles,
    ) -> None:
        self._job = job
        self._config = config
        self._page = page
        self._errors = errors
        self._handles = handles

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
    """For map-style datasets, whose place is just the state of the generators."""

    _restorer: Restorer | None = None
    _draws: DrawReporter | None = None
    _is_salted = False

    def start(self) -> None:
        config, own = self._config, self._errors.own
        self._watcher = Watcher()
        self._recorded = config.checkpoint.get("generators")
        self._own_record = OwnRecord(own, config.checkpoint)
        if not self._recorded:  # no task was finished, so the first seed gives the very same run
            self._job.open(config.worker, 0)
            if "follows others" in config.checkpoint:  # whose generators were seeded alike
                entropy = zlib.crc32(rng.capture()), config.worker
                self._restorer = Restorer(own, {}, is_complete=False, entropy=entropy)
            self._draws = DrawReporter(own, self._errors.notify)
            return
        self._is_salted = "unrepeatable" in config.checkpoint
        self._job.watch_seeds()
        self._job.open(config.worker, config.generation if self._is_salted else 0)
        seed = torch.default_generator.initial_seed()
        rng.restore(self._recorded)
        if self._is_salted:
            rng.set_initial_seed(seed)
        saved, is_complete = self._own_record.saved, self._own_record.is_complete
        entropy = zlib.crc32(self._recorded), config.worker + config.generation
        self._restorer = Restorer(own, saved, is_complete=is_complete, entropy=entropy)

    def load(self, request: bytes, arena: Arena) -> Any:
        if self._restorer is None or self._restorer.is_done:
            return super().load(request, arena)
        load = functools.partial(super().load, request, arena)
        try:
            return self._restorer.load(load, self._may_repeat_hidden_draws)
        except HiddenRandomness:
            self._errors.notify(InexactRecovery(_HIDDEN, Inexact.NEW_SEEDS))
            raise WorkerExit(RetireRequest({"unrepeatable": pickle.dumps(True)})) from None

    def checkpoint_update(self) -> Checkpoint:
        update = self._own_record.update()
        if update and self._draws:
            states, at_start = self._own_record.latest, self._draws.at_start
            self._draws.report(path for path in states if states[path] != at_start.get(path))
        if self._watcher.has_moved() and (state := rng.capture()) != self._recorded:
            update["generators"] = self._recorded = state
        return update

    def _may_repeat_hidden_draws(self) -> bool:
        return self._job.has_used_seed and not self._is_salted
