"""`sturdyloader.StatefulDataLoader`."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from sturdyloader.dataloader.iterators import uses_threads
from sturdyloader.dataloader.loader import DataLoader
from sturdyloader.dataloader.stateful import layouts, lightning, places, state_format
from sturdyloader.dataloader.stateful.in_process import (
    ResumableInProcess,
    present_position,
    restore_between_epochs,
)
from sturdyloader.dataloader.stateful.lightning import FitLoop
from sturdyloader.dataloader.stateful.point import ResumePoint
from sturdyloader.dataloader.stateful.resumable import ResumableWorkers
from sturdyloader.dataloader.stateful.samplers import Samplers
from sturdyloader.dataloader.stateful.state_format import State
from sturdyloader.errors import LoaderError
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.randomness import rng
from sturdyloader.text.log import warn_once
from sturdyloader.torch_private import base_iterators as torch_iterators

_T_co = TypeVar("_T_co", covariant=True)

_restored: set[int] = set()  # states of the global generators that some loader has gone back to


@dataclass
class _Pending:
    """A state that the next iteration goes on from."""

    state: State
    ends_epoch: bool = False  # the trainer takes no more batches from the state's epoch
    facts: dict[str, Any] = field(default_factory=dict)  # about Lightning's validation
    is_new_dataset: bool = False  # Lightning has made another for this epoch
    is_new_loader: bool = False

    @property
    def is_over(self) -> bool:
        return self.ends_epoch or self.state["epoch"] is None


class StatefulDataLoader(DataLoader[_T_co]):
    """A `DataLoader` that another process can resume, from `state_dict()`, in mid-epoch.

    Resuming also puts the global generators of Python, NumPy and torch back to where they were.
    """

    __module__ = "sturdyloader"

    _resume_point: ResumePoint | None = None
    _pending: _Pending | None = None
    _beginning_at: State | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the latest iterator has delivered."""
        loop = FitLoop.calling(self)
        is_ahead = loop is not None and loop.holds_a_batch
        state = self._pending.state if self._pending else self._present_state(is_ahead=is_ahead)
        stored = state_format.to_stored(state)
        return loop.complete(stored) if loop else stored

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iteration go on from there. An empty state changes nothing."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        state = state_format.from_stored(state_dict)
        if loop := FitLoop.calling(self):
            self._load_for_lightning(loop, loop.note_loaded(state_dict, self))
        else:
            layouts.adapt(state, self, any_rank=False)
            self._prepare_resume(_Pending(state))

    def __iter__(self) -> Any:
        if (loop := FitLoop.calling(self)) and (resume := loop.resume_for(self)):
            self._load_for_lightning(loop, resume)
        if self._pending is not None:
            return _Deferred(self, loop)
        return self._begin_epoch()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resume_point"}

    def _begin_epoch(self) -> Any:
        self._resume_point = point = self._resume_point or ResumePoint(self)
        try:
            iterator = super().__iter__()
        except BaseException as error:  # the samplers have begun the epoch, and we have not
            point.is_lost = not isinstance(error, Exception)
            raise
        point.is_lost = False
        return iterator

    def _prepare_resume(self, pending: _Pending) -> None:
        torch_iterators.drop_persistent_iterator(self)
        state = pending.state
        if (
            not self.num_workers
            and pending.is_over
            and state["workers"]
            and not pending.is_new_dataset
        ):
            position, point = (
                places.import_position(state["workers"]["places"][0]),
                ResumePoint(self),
            )
            point.runner, point.positions = restore_between_epochs(self, position), [position]
            self._resume_point = point
        _restored.discard(_identity(state))
        self._pending = pending

    def _load_for_lightning(self, loop: FitLoop, resume: lightning.Resume) -> None:
        stored = loop.own_state(resume.stored)
        try:
            if stored is None and layouts.of(self)["sampler.rank"] is None:
                raise LoaderError(
                    f"the checkpoint has no loader state for rank {loop.rank}. Resume with as many "
                    "ranks as saved it, or from an epoch's end."
                )
            state = state_format.from_stored(stored or resume.stored)
            layouts.adapt(state, self, any_rank=stored is None)
        except LoaderError as error:
            if resume.is_loaded:
                raise
            warn_once(f"the loader begins a new epoch without the checkpoint's state, as {error}")
            return
        pending = _Pending(state, not resume.is_loaded, resume.stored.get(lightning.KEY, {}))
        with contextlib.suppress(TypeError):  # it stops at len() rather than at the end
            epoch = state["epoch"]
            pending.ends_epoch |= epoch is not None and epoch["delivered"] >= len(self)
        pending.is_new_loader = resume.first_loader is not self
        pending.is_new_dataset = resume.first_loader.dataset is not self.dataset
        if pending.is_new_loader:
            Samplers(self).drop_all_but_shared(state["samplers"], Samplers(resume.first_loader))
        self._prepare_resume(pending)

    def _get_iterator(self) -> Any:
        if self.num_workers and uses_threads(self):
            raise ValueError("StatefulDataLoader cannot save thread workers. Use processes.")
        self.check_worker_number_rationality()
        point, saved = ResumePoint(self), self._beginning_at
        iterator: Any
        if self.num_workers:
            iterator = ResumableWorkers(self, point, saved)
        else:
            earlier = self._resume_point.runner if self._resume_point else None
            iterator = ResumableInProcess(self, point, saved, earlier)
        self._resume_point = point
        return iterator

    def _present_state(self, *, is_ahead: bool) -> State:
        """If the trainer `is_ahead`, it has yet to use the last batch."""
        point = self._resume_point or ResumePoint(self)
        if point.is_lost:
            raise LoaderError(
                "an interrupt arrived while the loader was starting an epoch, or loading a batch "
                "that cannot be undone, so its place is not known. Use an earlier state, or a "
                "signal handler that only sets a flag."
            )
        earlier = point.before_last_batch if is_ahead else None
        snapshot = earlier or point.before_batch or point.snapshot()
        samplers, positions, random = point.samplers.capture(), snapshot.positions, snapshot.random
        if random and random.of_globals:
            samplers["global"] = rng.unpack(random.of_globals)
        if point.runner is not None and not (earlier and not random):
            positions = [present_position(positions[0], point.runner, random)]
        is_stream = isinstance(self.dataset, IterableDataset)
        if self.num_workers and not (snapshot.epoch or self.persistent_workers):
            positions = []
        stored = [places.export_position(each, is_stream=is_stream) for each in positions]
        return {
            "layout": layouts.of(self),
            "samplers": samplers,
            "own": places.export_states(random.own if random else point.own.capture()),
            "workers": {"seeds": point.seeds, "places": stored} if stored else None,
            "epoch": snapshot.epoch,
        }

    def _resume(self, loop: FitLoop | None) -> Any:
        if (pending := self._pending) is None:  # another iterator has already resumed
            return iter(self)
        state, present = copy.deepcopy(pending.state), rng.capture()
        now, is_over = state["samplers"], pending.is_over
        # Loaders that were saved together share one state, and only the first goes back to it.
        is_first = now["global"] is not None and _identity(state) not in _restored
        now["global"] = now["global"] if is_first else rng.unpack(present)
        if is_over:
            now["epochs"] = _later_epochs(now["epochs"], Samplers(self).capture()["epochs"])
            state["own"] = None if pending.is_new_dataset else state["own"]
            if pending.is_new_loader or not (self.persistent_workers and state["workers"]):
                state["workers"] = state["epoch"] = None
        reloads = loop is not None and loop.would_have_reloaded() and is_over
        try:
            if loop and is_first:
                loop.start_validation_workers(pending.facts)
            ResumePoint(self).own.restore(places.import_states(state["own"] or {}))
            if state["epoch"] is not None:  # persistent workers finish what was prefetched
                iterator = self._begin_at(state)
            if is_over:
                Samplers(self).restore(now)
            rng.set_global_state(now["global"])
            if loop and is_first:
                loop.draw_as_validation(pending.facts)
            if is_over:
                state["samplers"] = Samplers(self).capture()
                iterator = self._begin_at(state if state["epoch"] is None else None)
            if reloads:  # Lightning then begins the epoch twice
                iterator = self._begin_epoch()
        except BaseException:
            rng.restore(present)
            raise
        _restored.add(_identity(pending.state))
        self._pending = None
        return iterator

    def _begin_at(self, state: State | None) -> Any:
        self._beginning_at = state if state and (state["epoch"] or state["workers"]) else None
        try:
            return super().__iter__()
        finally:
            self._beginning_at = None


class _Deferred:
    """Resumes at the first batch. Until then a framework may still seed, or call `set_epoch`."""

    def __init__(self, loader: StatefulDataLoader[Any], loop: FitLoop | None) -> None:
        self._loader, self._loop = loader, loop
        self._iterator: Any = None

    def __iter__(self) -> "_Deferred":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator, self._loop = self._loader._resume(self._loop), None
        return self._iterator.__next__()  # `next` would let an interrupt in as it returns


def _later_epochs(saved: dict[str, int], present: dict[str, int]) -> dict[str, int]:
    """Between epochs, the trainer may already have called `set_epoch` for the next one."""
    return {name: max(epoch, present.get(name, epoch)) for name, epoch in saved.items()}


def _identity(state: State) -> int:
    return fingerprint(state["samplers"]["global"], 0)
