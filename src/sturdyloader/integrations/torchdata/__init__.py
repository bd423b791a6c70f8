"""torchdata's `StatefulDataLoader`.

Its own iterator keeps running in the trainer, so it alone makes and reads the states. Only the
processes and queues under it are replaced, in `supervised_iterator`.
"""

from typing import Any

import torchdata
from torch.utils.data import IterableDataset

from sturdyloader.recovery import source_state

_KNOWN_RELEASE = "0.11."  # `StreamJob` has to save and load at the same moments as its workers do


def obstacle(loader: Any) -> str | None:
    if not getattr(torchdata, "__version__", "").startswith(_KNOWN_RELEASE):
        return f"only torchdata {_KNOWN_RELEASE}x is known"
    if not isinstance(loader.dataset, IterableDataset) and source_state.is_kept(loader.dataset):
        return (
            "its map-style dataset has a state_dict(), which only torchdata's own workers pass on"
        )
    return None
