"""The trainer's end of one worker process."""

from dataclasses import dataclass, field

from sturdyloader.platform.channel import Channel
from sturdyloader.platform.stacks import StackLog
from sturdyloader.pool.growth import Growth
from sturdyloader.pool.hangs import HangDetector
from sturdyloader.pool.supervisor import Seat
from sturdyloader.processes.status import Status, StatusPage


@dataclass(eq=False)
class WorkerHandle:
    key: int
    seat: Seat
    channel: Channel
    page: StatusPage
    stacks: StackLog
    vigil: HangDetector
    pid: int | None = None
    memory: int = 0  # as last seen
    growth: Growth | None = None
    known_slots: set[int] = field(default_factory=set)
    resigned: bool = False
    hang: tuple[str, Status] | None = None  # its cause and place, if we are ending it for one
    kill_at: float | None = None  # unless it has ended by then
    abandon_at: float | None = None  # unless killing it has worked by then

    def close(self) -> None:
        self.channel.close()
        self.stacks.close()
