"""`sturdyloader.DataLoader`."""

import inspect
from typing import Any, TypeVar

import torch.utils.data

from sturdyloader import policy as policies
from sturdyloader.frontends.iterators import iterator_for
from sturdyloader.frontends.supervised import Supervised
from sturdyloader.policy import Policy

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(Supervised, torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, with supervised workers and a shared-memory ring.

    It takes all of torch's arguments, and `policy`.
    """

    __module__ = "sturdyloader"

    def __init__(self, *args: Any, policy: Policy | None = None, **kwargs: Any) -> None:
        self.policy = policies.resolve(policy)
        super().__init__(*args, **kwargs)

    def _get_iterator(self) -> Any:
        return iterator_for(self, self.policy)


def _publish_signature() -> None:
    # Frameworks rebuild a loader from its signature, and torch's differs from release to release.
    stock = inspect.signature(torch.utils.data.DataLoader.__init__)
    ours = inspect.signature(DataLoader.__init__).parameters["policy"]
    signature = stock.replace(parameters=[*stock.parameters.values(), ours])
    vars(DataLoader.__init__)["__signature__"] = signature


_publish_signature()
