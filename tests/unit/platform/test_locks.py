"""A signal handler that raises never leaves one of the loader's locks taken."""

import signal
import sys

import pytest

from sturdyloader.platform import locks


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="elsewhere they are Python's own")
@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_handler_that_raises_leaves_the_lock_free(kind):
    def interrupt(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(100):
            lock = getattr(locks, kind)()
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    with lock:
                        pass
            assert repr(lock).startswith("<unlocked")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
