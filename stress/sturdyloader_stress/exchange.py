"""How the ranks of a job from srun or torchrun reach rank 0 and post their records to it."""

import contextlib
import json
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore

from sturdyloader.platform import slurm


@dataclass(frozen=True)
class Place:
    """This rank, and where it reaches rank 0."""

    rank: int = 0
    size: int = 1
    address: str = ""
    port: int = 0
    launcher_has_store: bool = False

    @classmethod
    def here(cls) -> "Place":
        variables = os.environ
        if int(variables.get("WORLD_SIZE") or 1) > 1 and "RANK" in variables:
            if not variables.get("MASTER_ADDR"):
                raise ValueError("WORLD_SIZE is set, so MASTER_ADDR must name the host of rank 0.")
            address, port = variables["MASTER_ADDR"], int(variables.get("MASTER_PORT") or 29500)
            shared = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return cls(int(variables["RANK"]), int(variables["WORLD_SIZE"]), address, port, shared)
        if (size := slurm.tasks().total) > 1 and "RANK" not in variables:
            step = 64 * (slurm.number("JOB_ID") or 0) + (slurm.number("STEP_ID") or 0)
            port = int(variables.get("MASTER_PORT") or 20000 + step % 10000)
            address = variables.get("MASTER_ADDR") or slurm.address_of_first_node()
            return cls(slurm.number("PROCID") or 0, size, address, port)
        return cls()

    def connect(self, purpose: str, seconds: float, *, serve: bool = False) -> Store:
        store = TCPStore(
            self.address, self.port, None, serve, timedelta(seconds=seconds), wait_for_workers=False
        )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return PrefixStore(f"sturdyloader/{attempt}/{purpose}", store)


def host_name() -> str:
    # NODE_NAME is what the Kubernetes example sets, as a pod's own name does not tell its node.
    return slurm.node_name() or os.environ.get("NODE_NAME") or socket.gethostname()


class Exchange:
    """Each rank posts its record as it grows, as JSON, and rank 0 collects them.

    A lost connection ends the posting but not the checks. `trouble` then says why.
    """

    def __init__(self, place: Place, patience: float) -> None:
        self.place = place
        self.trouble = ""
        self._patience = patience
        self._store: Store | None = None
        if place.size > 1:
            with self._reaching():
                serve = place.rank == 0 and not place.launcher_has_store
                self._store = place.connect("reports", patience, serve=serve)

    def post(self, record: dict[str, Any]) -> None:
        if self._store is not None:
            with self._reaching():
                self._store.set(f"record/{self.place.rank}", json.dumps(record))

    def meet(self, name: str) -> bool:
        """Wait for the other ranks. All get the same answer to whether every one has come."""
        if (store := self._store) is None:
            return False
        with self._reaching():
            store.add(f"{name}/count", 1)
            self._wait_for(lambda: store.add(f"{name}/count", 0) == self.place.size)
            verdict = "all" if store.add(f"{name}/count", 0) == self.place.size else "some"
            return store.compare_set(f"{name}/verdict", "", verdict) == b"all"
        return False

    def collect(self) -> dict[int, dict[str, Any]]:
        """On rank 0: return what the others have posted, once they finish or fall silent."""
        records: dict[int, dict[str, Any]] = {}
        if self._store is not None:
            with self._reaching():
                others = range(1, self.place.size)
                self._wait_for(
                    lambda: all(self._records().get(rank, {}).get("finished") for rank in others)
                )
                records = self._records()
        return records

    def _wait_for(self, is_done: Any) -> None:
        seen, deadline = None, 0.0
        while not is_done():
            if (now := self._records()) != seen:
                seen, deadline = now, time.monotonic() + self._patience
            elif time.monotonic() > deadline:
                return
            time.sleep(0.1 + self.place.size / 200)

    def _records(self) -> dict[int, dict[str, Any]]:
        assert self._store is not None
        # A read that does not wait for its key. torch 2.1's stores have no `check`.
        records = {
            rank: json.loads(self._store.compare_set(f"record/{rank}", "", "null"))
            for rank in range(self.place.size)
        }
        return {rank: record for rank, record in records.items() if record is not None}

    @contextlib.contextmanager
    def _reaching(self) -> Any:
        try:
            yield
        except (RuntimeError, OSError) as error:
            self._store = None
            self.trouble = (
                f"rank {self.place.rank} cannot use {self.place.address}:{self.place.port} "
                f"({str(error).splitlines()[0]}). Set MASTER_ADDR and MASTER_PORT to an address of "
                "rank 0 that all nodes reach."
            )
