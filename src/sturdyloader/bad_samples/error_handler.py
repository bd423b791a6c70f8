"""Where samples are loaded: deciding whether one that failed is retried, left out or raised."""

import time
from bdb import BdbQuit
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from sturdyloader.errors import BadBatch, LoaderError
from sturdyloader.events.types import Event, Notice
from sturdyloader.policy import Policy
from sturdyloader.protocol.samples import MOST_IN_A_ROW, SampleRef, Skip
from sturdyloader.protocol.status_page import Phase, StatusPage
from sturdyloader.randomness.own_generators import OwnGenerators, RandomState
from sturdyloader.text.private_text import joined
from sturdyloader.transport.exceptions import PackedException, summary

_LONGEST_PAUSE = 30.0


class ErrorHandler:
    """It covers one request at a time. The status page says which sample an error belongs to."""

    def __init__(self, policy: Policy, page: StatusPage, notify: Callable[[Event], None]) -> None:
        self.policy = policy
        self.carries_on = policy.on_error != "raise"
        self.notify = notify
        self.own = OwnGenerators({})  # those of the job that it is attached to
        self.failures_in_a_row = 0  # a reader resets it when the source yields a good batch
        self._page = page
        self.begin()

    def begin(
        self, excluded: Mapping[int, PackedException] | None = None, *, retries: bool = True
    ) -> None:
        """`excluded` holds the positions of samples that are known to kill workers."""
        self.excluded = excluded if excluded and self.carries_on else {}
        self.skips: list[Skip] = []
        self.retries_left = self.policy.retries * retries
        self._failures: dict[int | None, int] = {}

    def try_skip(self, error: Exception, *refs: SampleRef) -> bool:
        """Note that `refs` are left out for `error`, or return False if it is to be raised."""
        is_about_data = isinstance(error, BadBatch) or not isinstance(error, LoaderError | BdbQuit)
        if not (self.carries_on and is_about_data) or self._may_retry():
            return False
        self.skips += [Skip(ref, error) for ref in refs]
        return True

    def may_draw_again(self) -> bool:
        """Count a failure. After too many the source is broken, whatever `max_skipped` allows."""
        self.failures_in_a_row = (self.failures_in_a_row + 1) % MOST_IN_A_ROW
        return self.failures_in_a_row > 0

    def with_retries(self, load: Callable[[], Any], end: object) -> Any:
        """Return `load()`. If that is `end` after a failure, the failure is raised."""
        if not self.retries_left:
            return load()
        # A retry draws the same numbers, so it reads the same samples and gives the same bytes.
        before = RandomState.capture(self.own)
        failures = self._failures = Counter()
        latest: Exception | None = None
        while True:
            try:
                batch = load()
            except Exception as error:
                if latest is not None and isinstance(error.__cause__, StopIteration):
                    break
                if isinstance(error, BdbQuit) or not self._may_retry():
                    raise
                latest, position = error, self._page.read().position
                failures[position] += 1
                self.pause_before_retry(error, failures[position])
                before.restore(self.own)
            else:
                if latest is None or batch is not end:
                    return batch
                break
        raise latest  # it ended a generator, which no retry can bring back

    def pause_before_retry(self, error: Exception, retry: int) -> None:
        delay, retries = self.policy.retry_delay, self.policy.retries
        pause = min(delay * 2 ** min(retry - 1, 16), max(_LONGEST_PAUSE, delay))
        attempt = f". Retry {retry} of {retries} in {pause:g} s"
        self.notify(Notice(joined([summary(error), attempt]), "retry"))
        self.pause(pause)

    def pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._page.enter(Phase.IDLE)  # so that the pause is no hang, and close() ends it
            time.sleep(min(left, 0.02))

    def _may_retry(self) -> bool:
        return self._failures.get(self._page.read().position, 0) < self.retries_left
