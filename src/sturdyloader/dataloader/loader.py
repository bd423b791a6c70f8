"""`sturdyloader.DataLoader`."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch.utils.data

from sturdyloader import policy as policies
from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.checking import Check
from sturdyloader.dataloader import construction
from sturdyloader.dataloader.iterators import iterator_for
from sturdyloader.engine.runtime import Supervised, settings_of
from sturdyloader.policy import Policy
from sturdyloader.torch_private.base_iterators import require_known_behaviour

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(Supervised, torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, with supervised workers and a shared-memory ring.

    It takes all of torch's arguments, and `policy` and `checks`.
    """

    __module__ = "sturdyloader"

    if TYPE_CHECKING:
        # As in torch 2.14. At run time the arguments are those of the installed release.
        def __init__(
            self,
            dataset: torch.utils.data.Dataset[_T_co],
            batch_size: int | None = 1,
            shuffle: bool | None = None,
            sampler: torch.utils.data.Sampler[Any] | Iterable[Any] | None = None,
            batch_sampler: torch.utils.data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
            num_workers: int = 0,
            collate_fn: Callable[[list[Any]], Any] | None = None,
            pin_memory: bool = False,
            drop_last: bool = False,
            timeout: float = 0,
            worker_init_fn: Callable[[int], None] | None = None,
            multiprocessing_context: Any = None,
            generator: torch.Generator | None = None,
            *,
            prefetch_factor: int | None = None,
            persistent_workers: bool = False,
            pin_memory_device: str = "",
            in_order: bool = True,
            policy: Policy | None = None,
            checks: Iterable[Check] | None = None,
        ) -> None: ...

    else:

        def __init__(
            self,
            *args: Any,
            policy: Policy | None = None,
            checks: Iterable[Check] | None = None,
            **kwargs: Any,
        ) -> None:
            require_known_behaviour()
            self.policy = policies.resolve(policy)
            self.checks = checking.resolve(checks)
            super().__init__(*args, **kwargs)
            construction.note(self, kwargs, self.policy)

    def _get_iterator(self) -> Any:
        return iterator_for(self, *settings_of(self))


def _publish_signature() -> None:
    # Frameworks rebuild a loader from its signature, and torch's differs from release to release.
    stock = inspect.signature(torch.utils.data.DataLoader.__init__)
    ours = inspect.signature(DataLoader.__init__).parameters
    signature = stock.replace(
        parameters=[*stock.parameters.values(), ours["policy"], ours["checks"]]
    )
    vars(DataLoader.__init__)["__signature__"] = signature


_publish_signature()
