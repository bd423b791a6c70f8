"""Runs scripts in forks of one interpreter that has imported torch and nothing of the tests.

Importing torch takes seconds. A fork saves that, and still ends as a real interpreter does: it
prints the traceback, joins its threads, runs the exit hooks and clears its modules.
"""

import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO


@dataclasses.dataclass
class Script:
    connection: Connection
    pid: int
    stdin: IO[str]
    stdout: IO[str]
    stderr: IO[str]
    returncode: int | None = None

    def wait(self):
        if self.returncode is None:
            self.returncode = self.connection.recv()

    def communicate(self):
        """Return both outputs, once the script and all that it has started have closed them."""
        self.stdin.close()
        printed = self.stdout.read()
        self.wait()
        self.stderr.seek(0)
        return printed, self.stderr.read()


@contextlib.contextmanager
def forked(path, *arguments, env, cwd=None):
    """A script in a process group of its own, which is gone afterwards. One runs at a time."""
    server, connection = _server()
    (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe()
    with open(stdin, "w") as stdin, open(stdout) as stdout, tempfile.TemporaryFile("a+") as stderr:
        connection.send(([path, *arguments], env, cwd or os.getcwd()))
        for descriptor in its_input, its_output, stderr.fileno():
            reduction.send_handle(connection, descriptor, server)
        os.close(its_input)
        os.close(its_output)
        script = Script(connection, connection.recv(), stdin, stdout, stderr)
        try:
            yield script
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
            script.wait()


def server_pid():
    return _server()[0] if _server.cache_info().currsize else None


@functools.cache  # and no global, as a clean start is refused once a module's globals have changed
def _server():
    """Start it and return its pid and connection. It ends when this process does."""
    connection, its_end = multiprocessing.Pipe()
    folder = str(Path(__file__).parent)
    program = f"import sys; sys.path.insert(1, {folder!r}); "
    program += "exec(__import__('script_server').serve())"
    with its_end:
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-c", program],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, its_end.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
        )
    return pid, connection


def serve():
    """Return only in a fork, with the code of its script."""
    import torch  # noqa: F401

    gc.freeze()  # or each fork would spend a second on torch's objects when it ends
    connection = Connection(os.dup(0))
    while True:
        try:
            command, variables, folder = connection.recv()
        except EOFError:
            os._exit(0)
        descriptors = [reduction.recv_handle(connection) for _ in range(3)]
        if not (child := os.fork()):
            break
        for descriptor in descriptors:
            os.close(descriptor)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    os.setsid()
    with connection:
        connection.send(os.getpid())  # only now, so that its group exists
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    path = Path(command[0])
    sys.argv, sys.path[0] = command, str(path.parent)
    sys.modules["__main__"].__file__ = str(path)
    return compile(path.read_text(), path, "exec")
