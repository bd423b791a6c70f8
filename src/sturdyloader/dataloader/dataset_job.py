"""What every DataLoader worker does: seed itself, collate and check."""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.checking import Check
from sturdyloader.bad_samples.error_handler import ErrorHandler
from sturdyloader.objects import walking
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.randomness import rng
from sturdyloader.torch_private import worker_setup as torch_workers
from sturdyloader.transport import leaves
from sturdyloader.transport.arena import Arena
from sturdyloader.transport.exceptions import add_note
from sturdyloader.worker.job import Job


@dataclass(eq=False)
class DatasetJob(Job):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    checks: Sequence[Check]
    batched: bool
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None = None
    workers: int = 0
    base_seed: int = 0
    shared_seed: int | None = None

    def attach(self, page: StatusPage, errors: ErrorHandler) -> None:
        super().attach(page, errors)
        self._is_guarded = bool(self.checks) or errors.carries_on
        self.stream_name = "the stream"
        home = getattr(self.collate_fn, "__module__", None) or ""
        self._may_write_to_samples = not home.startswith(("torch.utils.data.", "monai.data."))
        self._arena = Arena()
        self._collate, self._collates_in_slot = self.collate_fn, False

    def parts(self) -> dict[str, Any]:
        functions = {"collate_fn": self.collate_fn, "worker_init_fn": self.worker_init_fn}
        return {"dataset": self.dataset, **functions, "checks": self.checks}

    def open(self, worker: int, salt: int) -> None:
        self.stream_name = f"worker {worker}'s stream"
        self._collating_into: Arena | None = None
        self._thread = threading.get_ident()
        torch_workers.redirect_shared_storage(self._allocate)
        self.become_worker(worker, salt)
        self._collates_in_slot = torch_workers.is_stock_collate(self.collate_fn)
        if self._collates_in_slot:
            self._collate = torch_workers.stock_collate_with(self._stack)

    def become_worker(self, worker: int, salt: int = 0) -> None:
        """Seed and set up this process as torch does."""
        base_seed = rng.derive(self.base_seed, salt) if salt else self.base_seed
        random.seed(base_seed + worker)
        rng.seed_torch(base_seed + worker)
        np.random.seed(torch_workers.numpy_seed(base_seed, worker))
        torch_workers.seed_data_pipe(self.dataset, self.shared_seed)
        seed = rng.derive(self.base_seed, worker, salt) if salt else self.base_seed + worker
        torch_workers.set_worker_info(worker, self.workers, seed, self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def close(self) -> None:
        torch_workers.clear_worker_info()
        vars(self).clear()

    def finish(self, samples: Any, final: bool = True) -> Any:
        """Collate and check. A batch that is not `final` is only a trial."""
        self.page.enter(Phase.COLLATE, samples=len(samples) if type(samples) is list else 1)
        # Any other collate_fn might keep what it makes, and see it change with the next loan.
        if final and self._collates_in_slot:
            self._collating_into = self._arena
            self._arena.reset()
        try:
            batch = self._collate(samples)
        except (RuntimeError, ValueError) as error:
            # A collate_fn of the user's own may pad, and fail for another reason.
            if final and self.batched and type(samples) is list and not self._may_write_to_samples:
                _note_unequal_sizes(error, samples)
            raise
        finally:
            self._collating_into = None
        if self.checks:
            checking.inspect(batch, self.checks)
        return batch

    def backup(self, sample: Any) -> Any:
        """Return `sample` as it is before collation, in case it has to be collated again."""
        return walking.snapshot(sample, with_arrays=self._may_write_to_samples)

    def _stack(self, tensors: Any) -> torch.Tensor | None:
        return leaves.stack(tensors, self._collating_into) if self._collating_into else None

    def _allocate(self, size: int) -> torch.UntypedStorage:
        # A thread of the dataset's own may be collating too, and may keep the result.
        if self._collating_into is None or size == 0 or threading.get_ident() != self._thread:
            return torch.UntypedStorage(size)
        return torch.from_numpy(self._collating_into.allocate_ahead(size)).untyped_storage()


def _note_unequal_sizes(error: Exception, samples: list[Any]) -> None:
    differences = (walking.unequal_sizes(samples[0], other, "sample") for other in samples[1:])
    if difference := next(filter(None, differences), None):
        add_note(error, f"sturdyloader: {difference}.")
