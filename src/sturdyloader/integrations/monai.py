"""`sturdyloader.MonaiDataLoader`."""

from collections.abc import Iterable
from typing import Any

import monai.data

from sturdyloader.bad_samples.checking import Check
from sturdyloader.dataloader.loader import DataLoader
from sturdyloader.policy import Policy


class MonaiDataLoader(monai.data.DataLoader, DataLoader[Any]):  # type: ignore[misc]
    """MONAI's `DataLoader`, with its collation and seeding, on supervised workers."""

    __module__ = "sturdyloader"

    # Lightning passes on only the arguments that are named here or in torch's own signature.
    def __init__(
        self,
        dataset: Any,
        num_workers: int = 0,
        *,
        policy: Policy | None = None,
        checks: Iterable[Check] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, num_workers, policy=policy, checks=checks, **kwargs)
