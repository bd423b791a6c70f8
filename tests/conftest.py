import ctypes
import gc
import logging
import multiprocessing
import os
import sys
import threading
from pathlib import Path

# By default idle threads of OpenMP and OpenBLAS spin, which takes the cores from the workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import own_children, wait_until

from sturdyloader.engine.runtime import _runtimes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if sys.platform == "linux":
    # Most tests reach into workers by changing this process. `test_starting` has the other ways.
    multiprocessing.set_start_method("fork", force=True)


def pytest_ignore_collect(collection_path):
    """Elsewhere most files cannot even be imported, so their marker is looked for in the text."""
    if sys.platform == "linux" or not collection_path.match("test_*.py"):
        return None
    return "pytest.mark.portable" not in collection_path.read_text(encoding="utf-8") or None


@pytest.fixture(autouse=True, scope="session")
def _forks_are_cheap():
    """Move what the imports have allocated to huge pages, which makes a fork three times faster.

    Forks are most of the suite's work. A kernel that cannot do this refuses, which does no harm.
    """
    if sys.platform != "linux":
        return
    madvise, collapse = ctypes.CDLL(None).madvise, 25  # MADV_COLLAPSE, from Linux 6.1
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, mode, _, _, inode, *_ = line.split()
        if (mode, inode) == ("rw-p", "0"):
            start, end = (int(address, 16) for address in span.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), collapse)


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(monkeypatch):
    for name in list(os.environ):
        if name.startswith("STURDYLOADER_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("sturdyloader.text.log._written", set())
    monkeypatch.setattr("sturdyloader.dataloader.stateful.stateful_loader._restored", set())
    gc.freeze()  # so that the collection below visits only what this test made
    yield
    gc.collect()

    def leftovers():
        threads = [t.name for t in threading.enumerate() if t.name.startswith("sturdyloader")]
        return threads + [child.pid for child in own_children()]

    try:
        wait_until(lambda: not leftovers(), seconds=20)
    except TimeoutError:
        found = leftovers()
        for runtime in list(_runtimes.values()):  # or it would replace what is killed below
            runtime.close(0)
        children = own_children()
        for child in children:
            child.kill()
        psutil.wait_procs(children, timeout=5)  # or their zombies would fail every later test
        pytest.fail(f"left behind: {found}")


@pytest.fixture
def warnings_logged(caplog):
    """Returns a function that lists the loader's warnings so far."""
    caplog.set_level(logging.WARNING, "sturdyloader")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "sturdyloader"]
