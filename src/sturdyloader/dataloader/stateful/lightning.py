"""What Lightning does around a loader's state, and what has to be made up for.

It saves only the state of rank 0, and loads none at an epoch's end. It reads a stream one batch
ahead, may throw a loaded loader away, and skips a validation that was due. Only the stack shows
that it is the caller. This uses its private names.
"""

import contextlib
import inspect
import itertools
import pickle
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sturdyloader.text.log import warn_once
from sturdyloader.torch_private import base_iterators as torch_iterators
from sturdyloader.torch_private.foreign import store_of_ranks

KEY = "lightning"
"""In a stored state: the other ranks' states, and facts about the validation."""

_PACKAGES = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_UNLOADED = "_combined_loader_states_to_load"
_RESUMES = "_sturdyloader_resumes"
_PATIENCE = 60.0  # seconds

_saves: Counter[tuple[int, int]] = Counter()  # by step and loader
_has_waited_in_vain = False


@dataclass
class Resume:
    """A checkpoint's state for one of the training loaders. It holds until a batch is trained."""

    stored: Any
    is_loaded: bool  # by Lightning itself, so it is from mid-epoch
    step: int
    first_loader: Any = None


class FitLoop:
    def __init__(self, loop: Any, place: int) -> None:
        self._loop, self._place, self._trainer = loop, place, loop.trainer

    @classmethod
    def calling(cls, loader: Any) -> "FitLoop | None":
        """Return the loop that trains with `loader`, if that is the caller."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
                loop = frame.f_locals.get("self")
                loaders = _stateful_loaders(loop) if hasattr(loop, _UNLOADED) else []
                if loader in loaders:
                    return cls(loop, loaders.index(loader))
        return None

    @property
    def rank(self) -> int:
        return int(self._trainer.global_rank)

    # Saving.

    @property
    def holds_a_batch(self) -> bool:
        """It reads ahead in a loader that has no length."""
        return bool(getattr(self._loop._data_fetcher, "batches", None))

    def complete(self, stored: dict[str, Any]) -> dict[str, Any]:
        epochs, validation = self._loop.epoch_loop, self._validation_loaders()
        batches = epochs.batch_progress.total
        is_due = batches.completed < batches.processed and bool(validation)
        facts = {
            "validation due": is_due
            and bool(epochs._should_check_val_fx(self._loop._data_fetcher)),
            "validation started": [torch_iterators.has_persistent_iterator(e) for e in validation],
        }
        return stored | {KEY: facts | {"other ranks": self._gather(stored)}}

    def _gather(self, stored: Any) -> list[Any] | None:
        """A collective would hang if one rank saved alone, so the ranks meet in their store."""
        global _has_waited_in_vain
        ranks, store = self._trainer.world_size, store_of_ranks()
        if ranks == 1:
            return []
        if store is None or sys.exc_info()[1] is not None:  # this rank may be the only one to fail
            return None
        _saves[save := (self._trainer.global_step, self._place)] += 1
        keys = [f"sturdyloader {save} {_saves[save]} {rank}" for rank in range(ranks)]
        if self.rank:
            store.set(keys[self.rank], pickle.dumps(stored))
            return None
        deadline = time.monotonic() + (1 if _has_waited_in_vain else _PATIENCE)
        while not store.check(keys[1:]):
            if time.monotonic() > deadline:
                _has_waited_in_vain = True
                warn_once("a checkpoint lacks the other ranks' loaders. Save it on every rank.")
                return None
            time.sleep(0.002)
        states = [pickle.loads(store.get(key)) for key in keys[1:]]
        with contextlib.suppress(RuntimeError):  # not every kind of store can
            for key in keys[1:]:
                store.delete_key(key)
        return states

    # Resuming.

    def note_loaded(self, stored: Any, loader: Any) -> Resume:
        resume = self._resumes[self._place] = Resume(stored, True, self._step, loader)
        return resume

    def resume_for(self, loader: Any) -> Resume | None:
        states, resumes = getattr(self._loop, _UNLOADED), self._resumes
        if len(states) == len(_stateful_loaders(self._loop)) and states[self._place]:
            resumes[self._place] = Resume(states[self._place], False, self._step)
            setattr(self._loop, _UNLOADED, [*states[: self._place], {}, *states[self._place + 1 :]])
        if (resume := resumes.get(self._place)) is None or resume.step != self._step:
            resumes.pop(self._place, None)
            return None
        if resume.first_loader is None:
            resume.first_loader = loader
        return resume

    def own_state(self, stored: Any) -> Any:
        """Return this rank's part of a checkpoint's state, or None if it has none."""
        others = stored.get(KEY, {}).get("other ranks")
        if not self.rank:
            return stored
        return others[self.rank - 1] if len(others or ()) + 1 == self._trainer.world_size else None

    def would_have_reloaded(self) -> bool:
        """Call it at an epoch's start. Lightning counts anew from a resume, so this mends that."""
        every, epoch = self._trainer.reload_dataloaders_every_n_epochs, self._trainer.current_epoch
        if every:
            self._loop._last_train_dl_reload_epoch = epoch - epoch % every
        return bool(every) and epoch % every == 0

    def start_validation_workers(self, facts: dict[str, Any]) -> None:
        """Persistent ones draw a seed only the first time, which was before the checkpoint."""
        started = facts.get("validation started", ())
        for loader, was in zip(self._validation_loaders(any(started)), started, strict=False):
            if was and not torch_iterators.has_persistent_iterator(loader):
                iter(loader)

    def draw_as_validation(self, facts: dict[str, Any]) -> None:
        """The loaders of a skipped validation would have drawn from the global generators."""
        if facts.get("validation due"):
            loaders = self._validation_loaders(True)
            for loader, count in zip(loaders, self._trainer.num_val_batches, strict=False):
                for _ in itertools.islice(loader, count if count < sys.maxsize else None):
                    pass

    def _validation_loaders(self, sets_up: bool = False) -> list[Any]:
        loop, trainer = self._loop.epoch_loop.val_loop, self._trainer
        if sets_up and loop._combined_loader is None and trainer.enable_validation:
            trainer.validating = True
            loop.setup_data()
            trainer.training = True
        return list(getattr(loop._combined_loader, "flattened", ()))

    @property
    def _resumes(self) -> dict[int, Resume]:
        resumes: dict[int, Resume] = vars(self._loop).setdefault(_RESUMES, {})
        return resumes

    @property
    def _step(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.total.processed)


def _stateful_loaders(loop: Any) -> list[Any]:
    loaders = getattr(loop._combined_loader, "flattened", ())
    return [each for each in loaders if hasattr(each, "load_state_dict")]
