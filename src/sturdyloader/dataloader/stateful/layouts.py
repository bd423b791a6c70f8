"""Whether a saved state fits a loader. The layout's keys are stored, and shown in errors."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import IterableDataset

from sturdyloader.dataloader.stateful.samplers import Samplers
from sturdyloader.dataloader.stateful.state_format import State, incomplete
from sturdyloader.errors import LoaderError
from sturdyloader.recovery import source_state
from sturdyloader.text.log import warn_once


def of(loader: Any) -> dict[str, Any]:
    is_stream = isinstance(loader.dataset, IterableDataset)
    batches = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    has_length = not is_stream and isinstance(loader.dataset, Sized)
    layout = {
        "kind of dataset": "iterable" if is_stream else "map-style",
        "len(dataset)": len(loader.dataset) if has_length else None,
        "batch_size": getattr(batches, "batch_size", None),
        "drop_last": getattr(batches, "drop_last", None),
        "sampler": None if is_stream else type(sampler).__name__,
        "batch_sampler": None if batches is None else type(batches).__name__,
        "generators": Samplers(loader).generator_names(),
        "in_order": getattr(loader, "in_order", True),
        "num_workers": loader.num_workers,
        "persistent_workers": loader.persistent_workers,
    }
    for name in ("num_replicas", "seed", "shuffle", "rank"):
        value = getattr(sampler, name, None)
        layout[f"sampler.{name}"] = value if isinstance(value, int) else None
    return layout


def adapt(state: State, loader: Any, *, any_rank: bool) -> None:
    """Drop from `state` what only its own workers and rank can use, or refuse it."""
    saved, present = state["layout"], of(loader)
    if missing := present.keys() - saved.keys():
        raise incomplete(", ".join(sorted(missing)))
    changed = {name for name, value in saved.items() if present.get(name) != value}
    tolerated = set()
    if present["kind of dataset"] == "map-style":
        # Each worker has its own state of a dataset that keeps one.
        if "num_workers" in changed and not (
            state["epoch"] and source_state.is_kept(loader.dataset)
        ):
            tolerated |= {"num_workers", "persistent_workers"}
        if any_rank and present["in_order"]:  # the state is that of rank 0
            tolerated.add("sampler.rank")
    if refused := sorted(changed - tolerated):
        details = "; ".join(f"{n} was {saved[n]!r} and is {present.get(n)!r}" for n in refused)
        raise LoaderError(
            f"this state was saved by a loader with other settings: {details}. Use the same ones "
            "and each rank's own state, or begin a new epoch without it."
        )
    if "sampler.rank" in changed:
        state["samplers"]["global"] = None
        if state["epoch"] is not None:
            state["epoch"]["cursor"]["checksum"] = None
    if changed:
        state["workers"], state["layout"], state["own"] = None, present, None
        warn_once(
            f"the loader resumes a state with another {' and '.join(sorted(changed))}. It delivers "
            "the remaining samples, with other random augmentations."
        )
