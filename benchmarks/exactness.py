"""Draw a source, kills, resumes and epochs. Accept only torch's undisturbed bytes, or an error.

It prints the share that was exact for each kind of source. Those in `ALWAYS` have to be exact, and
those in `IF_REPLAYED` too unless the scenario allows no time for a replay.
"""

import argparse
import contextlib
import io
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from remembering import ALWAYS, IF_REPLAYED, KINDS, LIBRARIES, seed_native

from sturdyloader import LoaderError, Policy, StatefulDataLoader


class Scenario(NamedTuple):
    kind: str
    workers: int
    persistent: bool
    batch_size: int
    limits: list[int | None]  # the batches that are taken from each epoch
    events: dict[int, str]  # by step. The end of an epoch is a step too
    replays: bool
    method: str

    @classmethod
    def draw(cls, seed, kinds, method):
        draw = random.Random(seed)
        kind, workers = kinds[seed % len(kinds)], draw.choice([0, 1, 1, 2, 2])
        limits = [draw.choice([None, None, None, 3]) for _ in range(draw.randint(1, 4))]
        size = draw.choice([1, 2, 4])
        steps = sum((limit or 24 // size) + 1 for limit in limits)
        happenings = ["kill", "kill in a batch", "resume"] if workers else ["resume"]
        events = {draw.randrange(steps): draw.choice(happenings) for _ in range(draw.randint(1, 3))}
        persistent, replays = bool(workers) and draw.random() < 0.6, draw.random() < 0.7
        return cls(kind, workers, persistent, size, limits, events, replays, method)

    @property
    def must_be_exact(self):
        if self.kind in IF_REPLAYED:
            return self.replays and self.workers > 0
        return self.kind in ALWAYS


class Collate:
    """The worker that finds the mark is killed."""

    def __init__(self, mark):
        self.mark = str(mark)

    def __call__(self, samples):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.mark)
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.utils.data.default_collate(samples)


def new_loader(scenario, folder, seed, kind=torch.utils.data.DataLoader, **options):
    """As a new process would make it."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    seed_native(99)
    dataset = KINDS[scenario.kind](folder)
    if scenario.workers:
        options |= {"worker_init_fn": seed_native, "multiprocessing_context": scenario.method}
    return kind(
        dataset,
        scenario.batch_size,
        shuffle=not isinstance(dataset, torch.utils.data.IterableDataset),
        num_workers=scenario.workers,
        collate_fn=Collate(folder / "mark"),
        persistent_workers=scenario.persistent,
        **options,
    )


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(part) for key, part in batch.items()}
    return batch.tolist() if torch.is_tensor(batch) else [plain(part) for part in batch]


def undisturbed(scenario, folder):
    # torch's workers give the same bytes however they start, and forks start faster.
    loader = new_loader(scenario._replace(method="fork"), folder, 1)
    return [[plain(each) for each in itertools.islice(loader, n)] for n in scenario.limits]


def disturbed(scenario, folder, seen):
    """Fill `seen`, so that the batches before an error can be compared too."""
    policy = Policy(replay_timeout=300 if scenario.replays else 1e-6, max_restarts=99)
    loader, steps = (
        new_loader(scenario, folder, 1, StatefulDataLoader, policy=policy),
        itertools.count(),
    )

    def disturb(may_resume):
        """Return whether there is a new loader."""
        nonlocal loader
        event = scenario.events.get(step := next(steps))
        if event == "kill in a batch":
            (folder / "mark").touch()
        elif event == "kill" and (workers := loader.stats().workers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(workers[step % len(workers)].pid, signal.SIGKILL)
        elif event == "resume" and may_resume:
            torch.save(loader.state_dict(), file := io.BytesIO())
            loader.close()
            loader = new_loader(scenario, folder, 2 + step, StatefulDataLoader, policy=policy)
            loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            return True
        return False

    try:
        for limit in scenario.limits:
            seen.append(epoch := [])
            batches = iter(loader)
            while len(epoch) != limit and (batch := next(batches, None)) is not None:
                epoch.append(plain(batch))
                # A state from an epoch that is then left would go on with that epoch.
                if disturb(may_resume=len(epoch) != limit):
                    batches = iter(loader)
            del batches
            disturb(may_resume=len(epoch) != limit)
    finally:
        loader.close()
        (folder / "mark").unlink(missing_ok=True)


def outcome(scenario, folder):
    """Return "exact", "wrong" or the error's text."""
    wanted, seen = undisturbed(scenario, folder), []
    try:
        disturbed(scenario, folder, seen)
    except LoaderError as error:
        so_far = [*wanted[: len(seen) - 1], wanted[len(seen) - 1][: len(seen[-1])]]
        return str(error) if seen == so_far else "wrong"
    return "exact" if seen == wanted else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 1500), metavar=("FIRST", "END"))
    parser.add_argument("--method", default="fork")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--without-libraries", action="store_true")
    options = parser.parse_args()
    logging.getLogger("sturdyloader").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    kinds = [
        each for each in options.kinds if not (options.without_libraries and each in LIBRARIES)
    ]
    counts, failures = defaultdict(Counter), 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(*options.seeds):
            result = outcome(scenario := Scenario.draw(seed, kinds, options.method), Path(folder))
            counts[scenario.kind][result if result in ("exact", "wrong") else "error"] += 1
            if result == "wrong" or (result != "exact" and scenario.must_be_exact):
                failures += 1
                print(f"seed {seed}: {scenario}: {result}", flush=True)
    print(f"{'source':34}{'runs':>6}{'exact':>7}{'error':>7}{'wrong':>7}")
    for kind, count in (counts | {"all": sum(counts.values(), Counter())}).items():
        shares = "".join(f"{count[n] / count.total():7.0%}" for n in ("exact", "error", "wrong"))
        print(f"{kind:34}{count.total():6}{shares}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
