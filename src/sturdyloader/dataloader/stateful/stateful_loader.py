"""`sturdyloader.StatefulDataLoader`."""

import contextlib
import copy
import inspect
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from sturdyloader.dataloader.iterators import uses_threads
from sturdyloader.dataloader.loader import DataLoader
from sturdyloader.dataloader.stateful import layouts, places, state_format
from sturdyloader.dataloader.stateful.point import ResumePoint
from sturdyloader.dataloader.stateful.resumable import ResumableInProcess, ResumableWorkers
from sturdyloader.dataloader.stateful.samplers import Samplers
from sturdyloader.dataloader.stateful.state_format import State
from sturdyloader.errors import LoaderError
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.platform.ranks import this_process
from sturdyloader.randomness import rng
from sturdyloader.recovery import source_state
from sturdyloader.recovery.own_states import Restorer
from sturdyloader.text.log import warn_once
from sturdyloader.torch_private import base_iterators as torch_iterators

_T_co = TypeVar("_T_co", covariant=True)

_restored: set[int] = set()  # states of the global generators that some loader has gone back to


_UNLOADED = "_combined_loader_states_to_load"


class StatefulDataLoader(DataLoader[_T_co]):
    """A `DataLoader` that another process can resume, from `state_dict()`, in mid-epoch.

    Resuming also puts the global generators of Python, NumPy and torch back to where they were.
    """

    __module__ = "sturdyloader"

    _resume_point: ResumePoint | None = None
    _pending: State | None = None
    _beginning_at: State | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the latest iterator has delivered."""
        return state_format.to_stored(self._pending or self._present_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iteration go on from there. An empty state changes nothing."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        state = state_format.from_stored(state_dict)
        in_lightning = is_called_by_lightning()
        layouts.adapt(state, self, any_rank=in_lightning)
        if in_lightning and state["epoch"]:
            # It stops at len() rather than at the end, and resumes with the next epoch.
            with contextlib.suppress(TypeError):
                if state["epoch"]["delivered"] >= len(self):
                    state["epoch"] = None
        self._prepare_resume(state)

    def __iter__(self) -> Any:
        if self._pending is None and (stored := take_unloaded_state(self)):
            self._load_end_of_epoch(stored)
        if self._pending is not None:
            return _Deferred(self)
        self._resume_point = point = self._resume_point or ResumePoint(self)
        try:
            iterator = super().__iter__()
        except BaseException as error:  # the samplers have begun the epoch, and we have not
            point.is_lost = not isinstance(error, Exception)
            raise
        point.is_lost = False
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resume_point"}

    def _prepare_resume(self, state: State) -> None:
        if state["epoch"] is None and not self.persistent_workers:
            state["workers"] = None
        torch_iterators.drop_persistent_iterator(self)
        _restored.discard(_identity(state))
        self._pending = state

    def _load_end_of_epoch(self, stored: Any) -> None:
        if this_process().rank and layouts.of(self)["sampler.rank"] is None:
            return  # it is the state of rank 0, and nothing in it says which parts are shared
        try:
            state = state_format.from_stored(stored)
            layouts.adapt(state, self, any_rank=True)
        except LoaderError as error:  # nobody has asked for it, and no epoch is under way
            warn_once(f"the loader begins a new epoch without the checkpoint's state, as {error}")
            return
        if state["epoch"] and isinstance(self.dataset, IterableDataset):
            state["workers"] = None  # the epoch was cut short, so they are in mid-pass
        state["epoch"] = None
        self._prepare_resume(state)

    def _get_iterator(self) -> Any:
        if self.num_workers and uses_threads(self):
            raise ValueError("StatefulDataLoader cannot save thread workers. Use processes.")
        self.check_worker_number_rationality()
        kind = ResumableWorkers if self.num_workers else ResumableInProcess
        iterator = kind(self, point := ResumePoint(self), self._beginning_at)
        self._resume_point = point
        return iterator

    def _present_state(self) -> State:
        point = self._resume_point or ResumePoint(self)
        if point.is_lost:
            raise LoaderError(
                "an interrupt arrived while the loader was starting an epoch, or reading a stream "
                "without workers, so its place is not known. Use an earlier state, or a signal "
                "handler that only sets a flag."
            )
        snapshot, samplers = point.before_batch or point.snapshot(), point.samplers.capture()
        samplers["global"], own = snapshot.generators or (samplers["global"], point.own.capture())
        owns_stream = isinstance(self.dataset, IterableDataset) and not self.num_workers
        has_workers = snapshot.epoch or self.persistent_workers
        return {
            "layout": layouts.of(self),
            "samplers": samplers,
            "dataset": source_state.save(self.dataset) if owns_stream else (),
            "own": places.export_states(own),
            "workers": point.save_workers(snapshot) if has_workers else None,
            "epoch": snapshot.epoch,
        }

    def _resume(self) -> Any:
        if self._pending is None:  # another iterator has already resumed
            return iter(self)
        state, present = copy.deepcopy(self._pending), rng.get_global_state()
        now = state["samplers"]
        # Loaders that were saved together share one state, and only the first goes back to it.
        if now["global"] is None or _identity(state) in _restored:
            now["global"] = present
        own, saved = ResumePoint(self).own, places.import_states(state["own"] or {})
        # A dataset that has served another rank or other workers must not repeat its draws.
        must_reseed = state["own"] is None and bool(state["epoch"]) and not self.num_workers
        restorer = Restorer(own, saved, is_complete=not must_reseed, entropy=(_identity(state),))
        try:
            if state["epoch"] is None:
                now["epochs"] = _later_epochs(now["epochs"], Samplers(self).capture()["epochs"])
                Samplers(self).restore(now)
                source_state.restore(self.dataset, state["dataset"])
            self._beginning_at = state if state["epoch"] or state["workers"] else None
            iterator = super().__iter__()
        except BaseException:
            rng.set_global_state(present)
            raise
        finally:
            self._beginning_at = None
        if state["epoch"] is not None:
            rng.set_global_state(now["global"])
        if isinstance(iterator, ResumableInProcess):
            iterator.restorer = restorer
            own.restore(
                saved if state["epoch"] else {}
            )  # finding the place may have drawn from them
        _restored.add(_identity(self._pending))
        self._pending = None
        return iterator


class _Deferred:
    """Resumes at the first batch. Until then a framework may still seed, or call `set_epoch`."""

    def __init__(self, loader: StatefulDataLoader[Any]) -> None:
        self._loader = loader
        self._iterator: Any = None

    def __iter__(self) -> "_Deferred":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = self._loader._resume()
        return self._iterator.__next__()  # `next` would let an interrupt in as it returns


def _later_epochs(saved: dict[str, int], present: dict[str, int]) -> dict[str, int]:
    """Between epochs, the trainer may already have called `set_epoch` for the next one."""
    return {name: max(epoch, present.get(name, epoch)) for name, epoch in saved.items()}


def _identity(state: State) -> int:
    return fingerprint(state["samplers"]["global"], 0)


def is_called_by_lightning() -> bool:
    """Only the stack shows that."""
    return any(True for _ in _calling_loops())


def take_unloaded_state(loader: Any) -> Any:
    """Lightning saves a state at an epoch's end too, but loads only those from mid-epoch."""
    for loop in _calling_loops():
        if states := getattr(loop, _UNLOADED, None):
            loaders = getattr(loop._combined_loader, "flattened", ())
            saved = [each for each in loaders if hasattr(each, "load_state_dict")]
            if loader in saved and len(saved) == len(states):
                place = saved.index(loader)
                setattr(loop, _UNLOADED, [*states[:place], {}, *states[place + 1 :]])
                return states[place]
    return None


def _calling_loops() -> Iterator[Any]:
    loops = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).startswith(loops):
            yield frame.f_locals.get("self")
