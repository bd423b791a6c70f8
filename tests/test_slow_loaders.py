"""Why a loader is slow, on workloads whose cause is known, and prefetching that hides it."""

import gc
import json
import multiprocessing
import random
import signal
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import in_forked_trainer, run, write_script
from torch.utils import data

import sturdyloader
from sturdyloader import DataLoader, LoaderError, Policy
from sturdyloader.cli.main import main
from sturdyloader.events import summary


class Sleeping(data.Dataset):
    def __init__(self, length, seconds=lambda index: 0):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds(index))
        return index + random.random()


def now_and_then(index):
    return 0.25 * (index % 21 == 20)


class Pausing(data.IterableDataset):
    def __iter__(self):
        for index in range(50 + 9 * data.get_worker_info().id):
            time.sleep(0.25 * (index % 15 == 14))
            yield random.random()


class LazySampler:
    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def __iter__(self):
        for _ in range(90):
            time.sleep(self.seconds)
            yield int(torch.randint(42, ()))


def train(loader, epochs=1, step=0.01):
    """Return the batches, with the trainer's own draws, and the most results that were waiting."""
    torch.manual_seed(0)
    seen, most = [], 0
    for _ in range(epochs):
        for batch in (batches := iter(loader)):
            seen.append((batch.tolist(), torch.rand(()).item()))
            most = max(most, len(getattr(batches, "_open_tasks", ())))
            time.sleep(step)
    return seen, most


@pytest.mark.parametrize("kind", ["shuffled", "own generator", "stream"])
def test_slow_batches_deepen_the_prefetching_and_leave_the_bytes_alone(kind):
    def make(cls):
        if kind == "stream":
            return cls(Pausing(), num_workers=2)
        generator = torch.default_generator if kind == "own generator" else None
        dataset = Sleeping(126, now_and_then)
        return cls(dataset, shuffle=True, generator=generator, num_workers=2)

    seen, most = train(make(DataLoader))
    assert most > 4
    assert seen == train(make(data.DataLoader), step=0)[0]


@pytest.mark.parametrize("reason", ["chosen", "persistent", "lazy sampler", "shared value", "even"])
def test_the_depth_is_otherwise_torchs(reason):
    dataset = Sleeping(84, (lambda _: 0.03) if reason == "even" else now_and_then)
    dataset.stage = multiprocessing.Value("i") if reason == "shared value" else 0
    options = {
        "chosen": {"prefetch_factor": 2},
        "persistent": {"persistent_workers": True},
        "lazy sampler": {"sampler": LazySampler()},
    }.get(reason, {})
    with DataLoader(dataset, num_workers=2, **options) as loader:
        assert train(loader)[1] <= 4


@pytest.mark.parametrize(
    ("verdict", "remedy", "dataset", "options", "epochs"),
    [
        (
            "starting epochs",
            "persistent_workers=True",
            Sleeping(3),
            {"worker_init_fn": lambda _: time.sleep(0.2)},
            3,
        ),
        (
            "slow sampler",
            "ms for a batch",
            Sleeping(42),
            {"sampler": LazySampler(0.005), "batch_size": 6},
            1,
        ),
        (
            "slow sampler",
            "ms for a batch",
            Sleeping(42),
            {"sampler": LazySampler(0.005), "batch_size": 6, "num_workers": 0},
            1,
        ),
        (
            "slow samples",
            "prefetch_factor=",
            Sleeping(84, now_and_then),
            {"prefetch_factor": 2, "num_workers": 4},
            1,
        ),
        ("waiting on storage", "workers would end the wait", Sleeping(24, lambda _: 0.06), {}, 1),
        (
            "waiting on storage",
            "There are no workers",
            Sleeping(9, lambda _: 0.06),
            {"num_workers": 0},
            1,
        ),
    ],
)
def test_each_cause_gets_its_verdict_and_remedy(verdict, remedy, dataset, options, epochs):
    loader, began = DataLoader(dataset, **{"num_workers": 2} | options), time.monotonic()
    steps = len(train(loader, epochs)[0])
    elapsed, stats = time.monotonic() - began, loader.stats()
    assert (stats.verdict, remedy in stats.remedy) == (verdict, True), stats
    assert (elapsed - 0.01 * steps) / 2 < stats.wait_time < elapsed - 0.01 * steps
    assert sum(stats.waits.values()) == pytest.approx(stats.wait_time)


def test_the_number_of_workers_that_is_advised_ends_the_wait():
    slow = DataLoader(Sleeping(12, lambda _: 0.1), num_workers=1)
    train(slow, step=0.03)
    advised = int(slow.stats().remedy.split()[0])
    quick = DataLoader(Sleeping(60, lambda _: 0.1), policy=Policy(num_workers=advised))
    train(quick, step=0.03)
    assert (advised in (3, 4), quick.num_workers) == (True, advised)
    assert quick.stats().wait_share < slow.stats().wait_share / 3


def test_a_stream_is_not_given_more_workers_than_it_may_expect(caplog):
    assert DataLoader(Pausing(), policy=Policy(num_workers=3)).num_workers == 0
    assert "each worker would repeat a stream" in caplog.text
    loader = DataLoader(
        range(3), num_workers=2, persistent_workers=True, policy=Policy(num_workers=0)
    )
    assert (len(list(loader)), loader.stats().workers) == (3, ())


class Pause(torch.nn.Module):
    def forward(self, sample):
        time.sleep(self.seconds)
        return sample


class Decode(Pause):
    seconds = 0.012


class Crop(Pause):
    seconds = 0.002


def normalise(sample):
    time.sleep(0.006)
    return sample


class Steps:
    def __init__(self):
        self.transforms = [Decode(), Crop(), normalise]

    def __call__(self, sample):
        """Returns the seconds that each has really taken."""
        times = [time.perf_counter()]
        for step in self.transforms:
            step(sample)
            times.append(time.perf_counter())
        return np.diff(times)


class Transformed(Sleeping):
    def __getitem__(self, index):
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0) or not data.get_worker_info()
        return Steps()(index)


def test_the_profile_gives_each_transforms_share_in_stats_and_report(tmp_path):
    def trainer():
        loader = DataLoader(Transformed(800), 2, num_workers=4, policy=Policy(log_dir=tmp_path))
        seconds = torch.cat(list(loader)).sum(0).numpy()
        summary.LEAST_WAIT = 0
        return seconds / seconds.sum(), loader.stats(), summary.text()

    real, stats, last_words = in_forked_trainer(trainer)
    shares = {each.name: each.share for each in stats.transforms if each.file == __file__}
    found = [shares[name] for name in ("Decode", "Crop", "normalise")]
    assert found == pytest.approx(real, abs=0.05)
    assert "Transformed (test_slow_loaders.py:" in last_words and "goes to: Decode" in last_words
    page, document = tmp_path / "page.html", tmp_path / "report.json"
    command = ["report", str(tmp_path), "--html", str(page), "--json", str(document)]
    assert "normalise" in CliRunner().invoke(main, command).output
    assert "<td>Decode</td>" in page.read_text()
    (process,) = json.loads(document.read_text())["runs"][0]["waiting"]["processes"]
    assert process["loaders"][0]["transforms"][0]["line"] == Pause.forward.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("profile", "workers", "step", "is_sampled"),
    [("auto", 2, 0.04, False), ("off", 1, 0, False), ("on", 2, 0.04, True), ("on", 0, 0, True)],
)
def test_by_default_it_samples_only_while_the_trainer_waits(profile, workers, step, is_sampled):
    def trainer():
        loader = DataLoader(Transformed(35), num_workers=workers, policy=Policy(profile=profile))
        train(loader, step=step)
        return [each.name for each in loader.stats().transforms]

    assert ("Decode" in in_forked_trainer(trainer)) == is_sampled


class Releasing:
    """Its sample is how many of its objects have outlived their last use."""

    class Temporary:
        pass

    def __len__(self):
        return 30

    def __getitem__(self, index):
        used = []
        for _ in range(4):
            temporary = self.Temporary()
            used.append(weakref.ref(temporary))
            time.sleep(0.003)
        del temporary
        return sum(each() is not None and bool(self) for each in used)  # `self` is in a cell


class Decoding(data.Dataset):
    """A sample is how many arrays of earlier ones are still alive."""

    def __init__(self):
        self.arrays = []

    def __len__(self):
        return 30

    def __getitem__(self, index):
        gc.set_threshold(10**9)  # large arrays take few objects, so the collector comes late
        array = np.zeros(9)
        self.arrays.append(weakref.ref(array))
        time.sleep(0.02)
        return sum(each() is not None for each in self.arrays[:-1])


def test_the_profile_leaves_no_variables_of_a_sample_to_the_collector():
    loader = DataLoader(Decoding(), None, num_workers=1, policy=Policy(profile="on"))
    assert max(loader) <= 1  # the one that it is looking at
    assert loader.stats().transforms


def test_the_profile_keeps_no_object_of_a_sample_alive():
    """Dropping it later, from the profile's thread, could crash the worker."""
    loader = DataLoader(Releasing(), None, num_workers=1, policy=Policy(profile="on"))
    assert list(loader) == [0] * 30
    assert "Releasing.__getitem__" in [each.name for each in loader.stats().transforms]


def test_a_stock_loader_and_its_iterator_have_stats_under_install():
    def trainer():
        with pytest.raises(LoaderError, match="has not been supervised"):
            sturdyloader.stats_of(data.DataLoader(range(4)))
        sturdyloader.install(Policy(num_workers=1))
        next(batches := iter(loader := data.DataLoader(range(4))))
        return [(len(s.workers), s.batches) for s in map(sturdyloader.stats_of, (loader, batches))]

    assert in_forked_trainer(trainer) == [(1, 1)] * 2


@pytest.mark.slow
def test_a_script_is_run_seeded_and_told_at_its_end_why_it_waited(tmp_path):
    script = """
        import random, time, numpy, torch
        from sturdyloader.events import summary
        summary.LEAST_WAIT = 0
        class Slow:
            def __len__(self): return 20
            def __getitem__(self, index): return time.sleep(0.1) or index
        list(torch.utils.data.DataLoader(Slow()))
        print(random.random(), numpy.random.rand(), torch.rand(()), hash("a"))
    """
    command = [sys.executable, "-m", "sturdyloader", "run", "--seed"]
    first, again, other = (run([*command, seed, write_script(tmp_path, script)]) for seed in "778")
    assert first.stdout == again.stdout and first.stdout.startswith(str(random.Random(7).random()))
    assert not set(first.stdout.split()) & set(other.stdout.split())
    assert "this run waited for data" in first.stderr and "There are no workers" in first.stderr
