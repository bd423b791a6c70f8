"""What the memory watch sees of the workers and may do to them. The engine provides it."""

from collections import deque
from collections.abc import Mapping
from typing import Protocol

from sturdyloader.memory.sizes import Growth, Sizes
from sturdyloader.platform.cgroups import OomWatch
from sturdyloader.platform.job_memory import Room
from sturdyloader.platform.ranks import ProcessRef
from sturdyloader.protocol.status_page import StatusPage
from sturdyloader.protocol.tasks import Task


class Seat(Protocol):
    index: int
    answered: int
    running: deque[Task]


class Worker(Protocol):
    process: ProcessRef
    page: StatusPage
    memory: int
    sizes: Sizes
    growth: Growth | None
    retires_for: Room | None
    lacked: Room | None
    is_blameless: bool
    abandon_at: float | None

    @property
    def seat(self) -> Seat: ...


class Workers(Protocol):
    pids: dict[int, int]
    oom: OomWatch

    @property
    def running(self) -> Mapping[int, Worker]: ...

    @property
    def launcher(self) -> ProcessRef: ...

    def retire(self, seat: int, room: Room) -> None: ...

    def kill_for_memory(self, seat: int, room: Room) -> None: ...
