"""An augmenter's workers from `_start()` to `_finish()`, and the order of their batches."""

import contextlib
import functools
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from batchgenerators.dataloading import nondet_multi_threaded_augmenter

from sturdyloader.bad_samples.budget import SkipBudget
from sturdyloader.bad_samples.checking import Check
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.inline import Inline, InlineTotals
from sturdyloader.engine.interrupts import Handover
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.engine.worker_group import WorkerView
from sturdyloader.integrations.batchgenerators.augmenter_job import AugmenterJob, is_endless
from sturdyloader.integrations.batchgenerators.seeded import AsInWorker, Seeds
from sturdyloader.nnunet import source as nnunet_sources
from sturdyloader.nnunet.augmentation.acceleration import accelerate
from sturdyloader.nnunet.raw_checks import require_all_cases
from sturdyloader.nnunet.source import CaseCatalog
from sturdyloader.nnunet.trainer import (
    ErrorsLogged,
    calling_trainer,
    log_writer,
    results_folder,
    role_of,
)
from sturdyloader.nnunet.validation import guard_of
from sturdyloader.platform import locks
from sturdyloader.policy import Policy
from sturdyloader.protocol.tasks import JobSpec, Signal
from sturdyloader.text import log


class Run:
    """For the non-deterministic augmenter: whoever is idle loads, and the oldest batch is due."""

    ordered = False

    def __init__(self, augmenter: Any, policy: Policy, checks: Sequence[Check]) -> None:
        _apply_number_of_workers(augmenter, policy, ordered=self.ordered)
        self._workers = workers = int(augmenter.num_processes)
        if workers < 0:
            raise ValueError(f"num_processes must be 0 or more, not {workers}.")
        in_flight = self._in_flight(augmenter)
        job = _job_for(augmenter, augmenter.generator, policy, checks, self.ordered)
        job.prepare_seeds(
            augmenter.seeds, from_global=policy.seed is not None and not job.is_seeded
        )
        self._seeds = _seeds_for(augmenter, job, policy)
        pin = _pin if augmenter.pin_memory else None
        spec = JobSpec(
            workers, in_flight, job.recovery, pin=pin, has_device=torch.cuda.is_available
        )
        self.group = runtime_of(augmenter).start_workers(job, spec, policy)
        self._echo = runtime_of(augmenter).log.echo
        self._handover = Handover()
        self._last_batches = runtime_of(augmenter).totals.last_batches
        self._worker_raised = False
        self._lock = locks.RLock()  # the stock augmenters may be read from several threads
        self._fill(in_flight)

    @property
    def has_failed(self) -> bool:
        return self._worker_raised or not self.group.is_open

    def views(self) -> list[WorkerView]:
        return [WorkerView(self.group, worker) for worker in range(self._workers)]

    def next_batch(self) -> Any:
        with self._lock, ErrorsLogged(self._echo):
            handover, began = self._handover, time.monotonic()
            handover.check()
            while handover.result is None:
                handover.take(self.group.peek(self._due()), self._advance)
            self._worker_raised = handover.result.error is not None
            batch = handover.value()
            self.group.count_delivery(began)
            if type(batch) is dict and "keys" in batch:
                self._last_batches.append(batch["keys"])
            handover.result = None
            return batch

    def abandon(self, grace: float) -> None:
        self.group.close(grace, wait=False)

    def __reduce__(self) -> Any:
        raise TypeError("an augmenter cannot be pickled while it runs. Call _finish() first.")

    def _in_flight(self, augmenter: Any) -> int:
        return self._workers + max(int(augmenter.num_cached), 1)

    def _fill(self, in_flight: int) -> None:
        self._order: deque[int] = deque()  # of the tasks, if they have seeds
        for _ in range(in_flight):
            self._submit()

    def _submit(self) -> None:
        if self._seeds is None:
            self.group.submit(None, None)
        else:
            self._order.append(self.group.submit(self._seeds.ahead(len(self._order)), None))

    def _due(self) -> int | None:
        return self._order[0] if self._order else None

    def _advance(self, result: Result) -> Exception | None:
        self.group.remove(result)
        if self._seeds is not None:
            self._order.popleft()
            self._seeds.place += 1
        self._submit()
        return None


class OrderedRun(Run):
    """Round robin. An epoch ends at the Nth end marker, from whichever of the N workers."""

    ordered = True

    def _in_flight(self, augmenter: Any) -> int:
        return self._workers * (1 + max(int(augmenter.num_cached_per_queue), 1))

    def _fill(self, in_flight: int) -> None:
        self._task_ids: list[deque[int]] = [deque() for _ in range(self._workers)]
        self._turn = self._ends = 0
        for count in range(in_flight):
            worker = count % self._workers
            self._task_ids[worker].append(self.group.submit(None, worker))

    def _due(self) -> int:
        return self._task_ids[self._turn][0]

    def _advance(self, result: Result) -> Exception | None:
        self.group.remove(result)
        self._task_ids[result.worker].popleft()
        self._task_ids[result.worker].append(self.group.submit(None, result.worker))
        self._turn = (self._turn + 1) % self._workers
        self._ends += result.ends_pass
        if self._ends == self._workers:
            self._turn = self._ends = 0
            return StopIteration()
        return None


class InlineRun:
    """Without workers: the caller loads."""

    has_failed = False

    def __init__(
        self, augmenter: Any, source: Any, policy: Policy, checks: Sequence[Check], *, ordered: bool
    ) -> None:
        self._job = job = _job_for(augmenter, source, policy, checks, ordered)
        self._seeds = _seeds_for(augmenter, job, policy)
        self._surroundings = AsInWorker() if self._seeds else contextlib.nullcontext
        self._totals = InlineTotals(runtime_of(augmenter), policy)
        self._inline = Inline(job, job.recovery, policy, runtime_of(augmenter))
        self._pins = bool(getattr(augmenter, "pin_memory", False)) and torch.cuda.is_available()
        self._echo = runtime_of(augmenter).log.echo

    def serves(self, source: Any, transform: Any) -> bool:
        return self._job.data_loader is source and self._job.transform is transform

    def views(self) -> list[WorkerView]:
        return []

    def next_batch(self) -> Any:
        self._totals.begin()
        request = None
        if self._seeds is not None:
            request = self._seeds.ahead(0)
            self._seeds.place += 1
        with ErrorsLogged(self._echo), self._surroundings():
            while (batch := self._inline.load(request)) is Signal.NOTHING:
                pass
        if batch is Signal.END:
            raise StopIteration
        self._totals.count()
        return _pin(batch) if self._pins else batch

    def abandon(self, grace: float) -> None:
        pass

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the augmenter makes its own


def _job_for(
    augmenter: Any, source: Any, policy: Policy, checks: Sequence[Check], ordered: bool
) -> AugmenterJob:
    trainer = calling_trainer()
    catalog = nnunet_sources.describe(source, trainer, checked=policy.nnunet_checks)
    runtime = runtime_of(augmenter)
    runtime.totals.pace.setting = "num_processes" if trainer is None else "nnUNet_n_proc_DA"
    if trainer is not None:
        runtime.name = role_of(trainer, augmenter)
        runtime.epoch = functools.partial(_epoch_of, weakref.ref(trainer))
        runtime.log.echo = log_writer(trainer)
        runtime.default_log_dir = results_folder(trainer)
        if catalog is not None:
            _tell_trainer(trainer, source, catalog, policy, runtime.skips)
    endless = not ordered or is_endless(source)
    catalog = catalog if endless else None  # leaving out a case would upset a finite epoch
    job = AugmenterJob(source, augmenter.transform, checks, catalog, ordered, endless)
    has_own_seeds = any(seed is not None for seed in getattr(augmenter, "seeds", ()))
    job.is_seeded = not (policy.seed is None or catalog is None or ordered or has_own_seeds)
    # Whoever gives seeds or does without workers may count on the stock bytes.
    is_free = job.is_seeded or (getattr(augmenter, "num_processes", 0) > 0 and not has_own_seeds)
    if catalog is not None and {"auto": is_free, "on": True}.get(policy.fast_augmentation):
        job.acceleration, line = accelerate(source)
        runtime.remark = line
        log.say_once(line)
        if write := log_writer(trainer):
            write(line)
    return job


def _tell_trainer(
    trainer: Any, source: Any, catalog: CaseCatalog, policy: Policy, skips: SkipBudget
) -> None:
    if not nnunet_sources.is_v1(source):
        guard_of(trainer, lambda: policy).learn(source._data, catalog, skips)
    if policy.nnunet_checks and (folder := catalog.files[0].folder).is_dir():
        require_all_cases(folder)


def _apply_number_of_workers(augmenter: Any, policy: Policy, *, ordered: bool) -> None:
    """Not where the number decides which batches there are."""
    if policy.num_workers and not ordered and all(seed is None for seed in augmenter.seeds):
        augmenter.num_processes, augmenter.seeds = policy.num_workers, [None] * policy.num_workers


def _seeds_for(augmenter: Any, job: AugmenterJob, policy: Policy) -> Seeds | None:
    if policy.seed is None or not job.is_seeded:
        return None
    return Seeds.of(augmenter, calling_trainer(), policy.seed)


def _epoch_of(trainer: "weakref.ref[Any]") -> int | None:
    epoch = getattr(trainer(), "__dict__", {}).get("current_epoch")
    return epoch if isinstance(epoch, int) else None


def _pin(batch: Any) -> Any:
    if isinstance(batch, dict):
        return nondet_multi_threaded_augmenter.pin_memory_of_all_eligible_items_in_dict(batch)
    return batch
