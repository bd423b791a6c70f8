"""The errors that the loader itself raises. A dataset's own exceptions keep their types."""

from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any


class LoaderError(RuntimeError):
    """The loader cannot deliver a batch. The message names the cause and the remedy."""

    __module__ = "sturdyloader"
    public_message = ""  # for the run log, if there is one without arguments and values


@dataclass(eq=False, repr=False)
class _WorkerFault(LoaderError):
    message: InitVar[str]
    _: KW_ONLY
    worker: int | None = None
    pid: int | None = None
    host: str | None = None
    rank: int | None = None
    sample: Any = None
    batch: Any = None
    stack: str = ""
    signal: str | None = None
    exit_code: int | None = None
    out_of_memory: bool = False

    def __post_init__(self, message: str) -> None:
        super().__init__(message)


class WorkerCrashed(_WorkerFault):
    """Workers died, and replacing them did not help.

    Attributes are None where unknown: `signal` (a name such as "SIGSEGV") or `exit_code`,
    `out_of_memory`, `stack`, `sample`, `batch` (its indices), `worker`, `pid`, `host`, `rank`.
    """

    __module__ = "sturdyloader"


class WorkerHung(_WorkerFault):
    """Workers got stuck, or `timeout=` passed. It has the attributes of `WorkerCrashed`."""

    __module__ = "sturdyloader"


class BadBatch(LoaderError):
    """A check found bad data.

    Attributes are None where unknown: `sample`, `field`, `value` (the first that is wrong), `count`
    (how many are), `allowed`, and `problem`, which is the message without the sample's name.
    """

    __module__ = "sturdyloader"

    def __init__(
        self,
        message: str,
        *,
        sample: Any = None,
        field: Any = None,
        value: Any = None,
        count: int | None = None,
        allowed: Any = None,
    ) -> None:
        super().__init__(message)
        self.problem = message
        self.sample = sample
        self.field = field
        self.value = value
        self.count = count
        self.allowed = allowed
