"""Helpers for all tests: exact comparison, waiting, and trainers in processes of their own."""

import collections
import contextlib
import importlib.util
import itertools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest
import script_server
import torch

from sturdyloader.platform import IS_LINUX

TESTS = Path(__file__).parent
ROOT = TESTS.parent
WINDOWS = sys.platform == "win32"

# macOS's default stands for the other POSIX systems too. Linux's is forkserver from Python 3.14.
DEFAULT_START = multiprocessing.get_all_start_methods()[0] if IS_LINUX else "spawn"

linux_only = pytest.mark.skipif(not IS_LINUX, reason="needs what only Linux has")
windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")
needs_in_order = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6's in_order")

# Strings of any length came with NumPy 2.
STRINGS = "U" if np.__version__.startswith("1.") else "T"


def needs(*packages):
    """For packages that only `make test` installs. It does not import them."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def slow(*values, **options):
    """A case of a parametrized test that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def all_pairs(*, others_are_slow=False, **parameters):
    """Parametrize with few cases, in which each value meets each value of the other parameters."""
    cases, others = _cover(parameters, 2)
    if others_are_slow:
        cases += [slow(*case) for case in others]
    return pytest.mark.parametrize(list(parameters), cases, ids=_case_name)


def each_value(**parameters):
    """Parametrize with few cases, in which each value occurs. The other combinations are `slow`."""
    cases, others = _cover(parameters, 1)
    cases += [slow(*case) for case in others]
    return pytest.mark.parametrize(list(parameters), cases, ids=_case_name)


def _cover(parameters, size):
    """Split all cases into the rest and a few that hold every combination of `size` values."""
    columns = [list(values) for values in parameters.values()]
    others = {
        row: set(itertools.combinations(enumerate(row), size))
        for row in itertools.product(*(range(len(values)) for values in columns))
    }
    missing, chosen, uses = set().union(*others.values()), [], collections.Counter()

    def merit(row):
        return len(others[row] & missing), -sum(uses[value] for value in enumerate(row))

    while missing:
        chosen.append(row := max(others, key=merit))
        missing -= others.pop(row)
        uses.update(enumerate(row))
    return (
        [tuple(map(list.__getitem__, columns, row)) for row in rows] for rows in (chosen, others)
    )


def _case_name(value):
    """None leaves the name to pytest, which would only number a front end."""
    return getattr(value, "name", None)


def exact(value):
    """Turn a batch into plain data that is equal only for equal types, strides and bytes."""
    if isinstance(value, torch.Tensor):
        data = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        content = data.reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, tuple(value.shape), value.stride(), content
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.shape, value.strides, content
    if isinstance(value, Mapping):
        return type(value), [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    return type(value), value


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def wait_until(condition, seconds=60):
    """For states of other processes, which offer no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(0.005)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def own_children():
    """This process's descendants, apart from the helpers that last for the whole run."""
    helpers = {
        script_server.server_pid(),
        getattr(multiprocessing.resource_tracker._resource_tracker, "_pid", None),
        multiprocessing.forkserver._forkserver._forkserver_pid,
    }
    return [each for each in psutil.Process().children(recursive=True) if each.pid not in helpers]


def worker_pids(loader, count):
    wait_until(lambda: len(loader.stats().workers) == count)
    return [worker.pid for worker in loader.stats().workers]


def kill_worker(loader, worker, number=9):
    """Kill that worker from outside, and wait until the loader has noticed."""
    stats = wait_until(
        lambda: (now := loader.stats()) and worker in [w.worker for w in now.workers] and now
    )
    os.kill(next(w.pid for w in stats.workers if w.worker == worker), number)
    wait_until(lambda: loader.stats().restarts > stats.restarts)


def take(loader, count):
    return list(itertools.islice(loader, count))


def is_ring(mapped_file):
    """A memfd, or else a temporary file, which the system calls `#` and a number."""
    return bool(re.search(r"/memfd:sturdyloader" if IS_LINUX else r"/#\d+", mapped_file))


def ring_mappings(pid="self"):
    return sum(map(is_ring, Path(f"/proc/{pid}/maps").read_text().splitlines()))


def own_memory():
    """With what it shares with the test runner, of which its forks will take a growing part."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def in_forked_trainer(function, *, daemon=False, seconds=120):
    """Return `function()`, run in a process and session of its own. It may change limits."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def main():
        os.setsid()
        torch.set_num_threads(1)  # OpenMP hangs in a fork of a process that has used it
        try:
            writer.send((True, function()))
        except BaseException:
            writer.send((False, traceback.format_exc()))

    process = context.Process(target=main, daemon=daemon)
    process.start()
    writer.close()
    try:
        assert reader.poll(seconds), "the trainer did not finish"
        succeeded, value = reader.recv()
        process.join(30)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        reader.close()
    assert succeeded, value
    return value


def environment(**extra):
    paths = [str(TESTS), *filter(None, [extra.pop("PYTHONPATH", None)])]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PATH": path, **extra}


def write_script(folder, source, name="train.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return str(path)


@contextlib.contextmanager
def started(command, **options):
    """A command in a process group of its own, which is gone afterwards."""
    options = {"env": environment(), "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    if WINDOWS:
        options["creationflags"] = subprocess.CREATE_NO_WINDOW  # which is a console of its own
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                process.kill() if WINDOWS else os.killpg(process.pid, signal.SIGKILL)


def run(command, *, expect=0, seconds=170, **options):
    with started(command, **options) as process:
        out, err = process.communicate(timeout=seconds)
    assert process.returncode == expect, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_script(folder, source, *arguments, **options):
    return run([sys.executable, write_script(folder, source), *arguments], **options)


def run_forked_script(folder, source, *arguments, expect=0, cwd=None):
    """Like `run_script` but faster, for a script that may find torch imported already."""
    if sys.platform != "linux":
        return run_script(folder, source, *arguments, expect=expect, cwd=cwd)
    with forked_script(folder, source, *arguments, cwd=cwd) as script:
        out, err = script.communicate()
    assert script.returncode == expect, f"exit status {script.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(arguments, script.returncode, out, err)


def forked_script(folder, source, *arguments, cwd=None):
    path = write_script(folder, source)
    return script_server.forked(path, *arguments, env=environment(), cwd=cwd)


def example(page, language="python", number=0):
    """A block of code from the manual."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)[number]


def with_small_dev_shm(command, size="64m"):
    """As in a container."""
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "-Urm", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no private mounts")
    return [*prefix, *command]


_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def on_loopback(command):
    """torchrun's store listens on every interface, so give it a network that has only one."""
    prefix = ["unshare", "-Urn", sys.executable, "-c", _RAISE_LOOPBACK]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no private network namespace")
    return [*prefix, *command]
