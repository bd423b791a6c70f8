"""What a release has promised, as data that its own code writes.

`python tests/released/release.py FOLDER`, with that release installed, writes the fixtures that
`test_release.py` holds all later code to. Only public names are used here. A change to a dataset or
scenario would spoil the fixtures, so add new ones instead.
"""

import base64
import contextlib
import dataclasses
import hashlib
import inspect
import io
import itertools
import json
import logging
import lzma
import os
import pickle
import random
import re
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import sturdyloader
from sturdyloader import DataLoader, LoaderError, Policy, StatefulDataLoader, checks
from sturdyloader.commands.cli import main as command_line


def sample(index):
    draws = [random.getrandbits(30), np.random.randint(1 << 30), torch.randint(1 << 20, ()).item()]
    return torch.tensor([index, *draws])


class Drawing:
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 23

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(index)
        return sample(index)


class Stream(IterableDataset):
    """The second worker's shard is short."""

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        return (sample(100 * worker + step) for step in range(3 if worker else 15))


class StreamWithState(IterableDataset):
    passes = place = 0

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.place < (3 if worker else 15):
            self.place += 1
            yield sample(1000 * self.passes + 100 * worker + self.place)
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"place": np.array([self.passes, self.place]), "name": b"stream"}

    def load_state_dict(self, state):
        self.passes, self.place = state["place"].tolist()


class OwnGenerators:
    def __init__(self):
        self.python, self.torch = random.Random(1), torch.Generator().manual_seed(2)
        self.legacy, self.numpy = np.random.RandomState(3), np.random.default_rng(4)

    def __iter__(self):
        shift = torch.randint(23, (), generator=self.torch).item() + self.python.getrandbits(5)
        shift += int(self.numpy.bit_generator.random_raw() % 23)
        return iter(((self.legacy.permutation(23) + shift) % 23).tolist())


KINDS = {
    "shuffled": lambda: {"dataset": Drawing(), "shuffle": True},
    "own generators": lambda: {"dataset": Drawing(), "sampler": OwnGenerators()},
    "replacing": lambda: {
        "dataset": Drawing(bad=range(3, 23, 4)),
        "shuffle": True,
        "policy": Policy(on_error="replace"),
    },
    "stream": lambda: {"dataset": Stream()},
    "stream with state": lambda: {"dataset": StreamWithState()},
}
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
# Whole epochs, and then batches. After six batches the short shard of a stream has ended.
MOMENTS = {"early": (0, 2), "late in the second epoch": (1, 6), "between epochs": (1, 0)}
STATES = [", ".join(parts) for parts in itertools.product(KINDS, WORKERS, MOMENTS)]


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def stateful_loader(name):
    kind, workers, _ = name.split(", ")
    return StatefulDataLoader(batch_size=2, **KINDS[kind](), **WORKERS[workers])


def digests(*epochs):
    return [hashlib.sha256(batch.numpy().tobytes()).hexdigest()[:16] for e in epochs for batch in e]


def state_and_rest(name):
    """Return a state, and the batches of an undisturbed run from there to the next epoch's end."""
    epochs, batches = MOMENTS[name.rpartition(", ")[2]]
    seed(1)
    with stateful_loader(name) as loader:
        digests(*[loader] * epochs)
        iterator = iter(loader) if batches else loader
        for _ in range(batches):
            next(iterator)
        return {"state": loader.state_dict(), "rest": digests(iterator, loader)}


def picklable():
    policy = Policy(max_restarts=3, hang_timeout=7.5, on_error="skip", ring_memory="1G")
    every_check = [checks.Finite(None, 9e9), checks.Labels(None, range(9)), checks.SameShape(0, 0)]
    return {
        "policy": policy,
        "checks": every_check,
        "install": sturdyloader.install,
        "errors": [
            LoaderError("text"),
            sturdyloader.BadBatch("text", sample=1, field="data", value=2, count=3, allowed=(0,)),
            sturdyloader.WorkerCrashed("text", worker=1, sample=2, signal="SIGSEGV"),
            sturdyloader.WorkerHung("text", worker=1, stack="stack"),
        ],
        "loader": DataLoader(range(12), 3, num_workers=1, policy=policy, checks=every_check[:2]),
    }


def pickles(folder):
    with faulty(folder, {1: kill, 2: unreadable}, on_error="skip") as loader:
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        stats = loader.stats()
    saved = state_and_rest(name := "shuffled, workers, early")
    (pending := stateful_loader(name)).load_state_dict(saved["state"])
    values = picklable() | {"stats": stats, "resuming loader": (pending, saved["rest"])}
    return {name: base64.b64encode(pickle.dumps(each, 4)).decode() for name, each in values.items()}


def surface():
    """Return one line for each thing that a program may rely on."""
    lines = [f"__all__ {name}" for name in sturdyloader.__all__]

    def parameters(name, function, stock=None):
        inherited = inspect.signature(stock).parameters if stock else ()
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            if each.name not in inherited:
                where = "keyword" if each.kind is each.KEYWORD_ONLY else place
                lines.append(f"{name}({where}: {each.replace(annotation=each.empty)})")

    things = {name: getattr(sturdyloader, name) for name in sturdyloader.__all__}
    things |= {f"checks.{name}": getattr(checks, name) for name in things.pop("checks").__all__}
    for name, thing in things.items():
        if not isinstance(thing, type):
            parameters(name, thing)
            continue
        lines.append(f"{name} pickles as {thing.__module__}.{thing.__qualname__}")
        stock = next(cls for cls in thing.__mro__ if not cls.__module__.startswith("sturdyloader"))
        lines.append(f"{name} is a {stock.__name__}")
        if thing.__init__ is not stock.__init__:
            parameters(name, thing.__init__, name.endswith("DataLoader") and stock.__init__)
        for member in dir(thing):
            if member[0] != "_" and not hasattr(stock, member):
                lines.append(f"{name}.{member}")
                if inspect.isfunction(method := getattr(thing, member)):
                    parameters(f"{name}.{member}", method)
    lines += [f"Policy().{name} = {value!r}" for name, value in vars(Policy()).items()]
    for command in command_line.commands.values():
        for each in command.params:
            flags = *each.opts, *each.secondary_opts
            values = 0 if getattr(each, "is_flag", False) else each.nargs
            lines += [f"{command.name} {flag} takes {values}" for flag in flags]
    return lines


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def abort():
    os.abort()


def block():
    threading.Event().wait()


def unreadable():
    raise OSError("unreadable")


HOARD = []


def leak():
    HOARD.append(b"x" * (200 << 20))


@dataclasses.dataclass
class Faulty:
    """Each fault happens `times` times in all processes together."""

    folder: Path
    faults: dict
    times: int

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index in self.faults and len(list(self.folder.glob(f"{index}-*"))) < self.times:
            os.close(tempfile.mkstemp(prefix=f"{index}-", dir=self.folder)[0])
            self.faults[index]()
        return index


class Unrepeatable(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return ((self.samples[index], os.urandom(8)) for index in range(8))


def faulty(folder, faults, times=1, workers=1, wrap=lambda samples: samples, **settings):
    policy = Policy(retry_delay=0.01, start_method="fork", **settings)
    return DataLoader(wrap(Faulty(folder, faults, times)), num_workers=workers, policy=policy)


INCIDENTS = {
    "kill": {"faults": {3: kill}},
    "abort": {"faults": {3: abort}},
    "exit": {"faults": {3: lambda: os._exit(3)}},
    "flood": {"faults": dict.fromkeys(range(8), kill)},
    "hang": {"faults": {3: block}, "stall_warning": 0.7, "hang_timeout": 1.4},
    "retry": {"faults": {3: unreadable}, "times": 2, "retries": 2},
    "retry without workers": {"faults": {3: unreadable}, "retries": 1, "workers": 0},
    "exception": {"faults": {3: unreadable}},
    "skip": {"faults": {3: unreadable, 5: unreadable}, "on_error": "skip"},
    "skip without workers": {"faults": {3: unreadable}, "on_error": "skip", "workers": 0},
    "too many skips": {"faults": {3: unreadable}, "on_error": "skip", "max_skipped": 0},
    "poison": {"faults": {3: abort}, "times": 99},
    "replaced poison": {"faults": {3: kill}, "times": 99, "on_error": "replace"},
    "no restarts": {"faults": {3: kill}, "max_restarts": 0},
    "memory": {"faults": {3: leak}, "max_worker_memory": "150M"},
    "replay fails": {"faults": {3: kill}, "wrap": Unrepeatable},
    "reseed": {"faults": {3: kill}, "wrap": Unrepeatable, "on_replay_failure": "reseed"},
}


@contextlib.contextmanager
def log_lines():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("sturdyloader").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("sturdyloader").removeHandler(handler)


def messages(incident, folder):
    """Return the log and the error, without what differs from run to run."""
    with log_lines() as lines, faulty(folder, **INCIDENTS[incident]) as loader:
        try:
            list(loader)
        except Exception as error:
            lines += [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    for pattern, substitute in [
        (rf"pid \d+(, rank \d+)? on {re.escape(socket.gethostname())}", "pid N on HOST"),
        (r'\n  File "[^"]*threading.py.*', ""),
        (r'File ".*", line \d+', "File F"),
        (r"for [\d.]+ s\.", "for N s."),
        (r"has [\d.]+ MiB", "has N MiB"),
    ]:
        lines = [re.sub(pattern, substitute, line) for line in lines]
    return lines


def write_fixtures(target):
    def scratch():
        return Path(stack.enter_context(tempfile.TemporaryDirectory()))

    target.mkdir()
    torch.save({name: state_and_rest(name) for name in STATES}, file := io.BytesIO())
    (target / "states.pt.xz").write_bytes(lzma.compress(file.getvalue()))
    with contextlib.ExitStack() as stack:
        for name, content in {
            "surface": surface(),
            "pickles": pickles(scratch()),
            "messages": {incident: messages(incident, scratch()) for incident in INCIDENTS},
        }.items():
            (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    import release  # so that pickles name this module as the tests import it

    release.write_fixtures(Path(sys.argv[1]))
