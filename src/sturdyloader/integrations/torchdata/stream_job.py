"""Loading from a stream, and taking its state when torchdata's worker would."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata.stateful_dataloader import incremental_state as keys
from torchdata.stateful_dataloader import worker as stock

from sturdyloader.dataloader.iterable_job import IterableJob
from sturdyloader.protocol.tasks import NewPass, Signal
from sturdyloader.text import log
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena


class FirstPass(NewPass):
    """Begins at the state that the loader was given, if any."""


class Fetch(NamedTuple):
    size: int
    wants_state: bool


class Ended:
    """Comes once before `Signal.END`, which cannot carry the last state."""


def state_from(pickled: bytes | None) -> Any:
    return None if pickled is None else pickle.loads(pickled)


class StreamJob(IterableJob):
    """A result is a batch and a pickled state. They meet in `encode`, after the replay's checksum.

    Each state is whole, because a new worker does not know what its predecessor has sent.
    """

    kind: int
    saved: Sequence[Any]  # each worker's state
    _pass_fetcher: Any = None  # kept until the last state has been taken
    _state: bytes | None = None
    _start_error: Exception | None = None

    def open(self, worker: int, salt: int) -> None:
        self._worker = worker
        super().open(worker, salt)

    def adopt(self, fetcher: Any) -> None:
        super().adopt(fetcher)
        self._pass_fetcher = fetcher

    def end_pass(self) -> None:
        super().end_pass()
        self._pass_fetcher = None

    def resume(self, state: Any) -> None:
        log.warn(
            f"{self.stream_name} cannot be replayed, so load_state_dict() is used. The states "
            "that torchdata saves from now on are only as good as the dataset's after a resume."
        )
        super().resume(state)

    def load(self, request: Any, arena: Arena) -> Any:
        self._state = self._start_error = None
        if isinstance(request, NewPass):
            try:
                self._begin_pass(request, arena)
            except Exception as error:  # the journal cannot record one from this request
                self._start_error = error
            return None
        batch = super().load(request.size, arena)
        if batch is Signal.END and self._pass_fetcher is not None:
            try:
                self._take_state()
            finally:
                self._pass_fetcher = None
            return Ended()
        if batch is not Signal.END and request.wants_state:
            self._take_state()
        return batch

    def encode(self, batch: Any, arena: Arena) -> codec.Encoded:
        if self._start_error is not None:
            raise self._start_error
        return super().encode((batch, self._state), arena)

    def _begin_pass(self, request: NewPass, arena: Arena) -> None:
        saved = self.saved[self._worker] if isinstance(request, FirstPass) else None
        if saved and (state := saved[keys._DATASET_STATE]) is not None:
            stock.try_to_deserialize(self.dataset, state)
        super().load(request, arena)
        if self._failure is not None:
            raise self._failure
        fetcher_state = saved and saved[keys._FETCHER_STATE]
        if fetcher_state and (state := fetcher_state[keys._DATASET_ITER_STATE]) is not None:
            stock.try_to_deserialize(self._iterator, state)
        self._take_state()

    def _take_state(self) -> None:
        state = stock._make_state_dict(self._worker, self.kind, self._pass_fetcher, self.dataset)
        self._state = codec.dumps(state)
