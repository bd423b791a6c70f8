"""Wherever a cause is shown, it is the real one."""

import gc
import multiprocessing
import os

import pytest
import torch
from front_ends import ALL, MAP
from sources import Calling
from support import each_value, run_forked_script

from sturdyloader import DataLoader, Policy

with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def impatient_torch(monkeypatch):
    """After a StopIteration torch waits five seconds for a worker that it has not told to end."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    yield
    gc.collect()
    for child in multiprocessing.active_children():  # torch 2.1 does not reap that worker
        if not child.name.startswith("sturdyloader"):
            child.join(5)


class Listed:
    def __init__(self, load):
        self.load, self.records = (
            load,
            [{"image": f"scans/p{n}.nii.gz", "age": n} for n in range(4)],
        )

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.load() if index == 2 else index


def wrapped(text):
    try:
        raise EOFError(text)
    except EOFError as error:
        raise RuntimeError("applying a transform") from error


def skipped_from(dataset, workers):
    with DataLoader(dataset, num_workers=workers, policy=Policy(on_error="skip")) as loader:
        list(loader)
    return loader.stats().skipped_samples[0]


@with_and_without_workers
def test_the_root_of_a_chain_and_the_file_are_shown(workers, warnings_logged):
    skipped = skipped_from(Listed(lambda: wrapped("cut short")), workers)
    assert skipped.cause == "RuntimeError: applying a transform, caused by EOFError: cut short"
    assert "scans/p2.nii.gz" in skipped.description
    assert skipped.cause in warnings_logged()[-1]
    assert "scans/p2.nii.gz" in warnings_logged()[-1]


@with_and_without_workers
def test_a_long_message_is_cut_and_stays_text(workers):
    cause = skipped_from(
        Listed(lambda: wrapped("\x1b[2J" + "x" * 99_999 + " in a.png")), workers
    ).cause
    assert len(cause) < 400
    assert cause.isprintable()
    assert cause.endswith("in a.png")


def test_a_crash_names_the_file():
    with (
        DataLoader(Listed(os.abort), num_workers=1) as loader,
        pytest.raises(RuntimeError) as caught,
    ):
        list(loader)
    assert "scans/p2.nii.gz" in str(caught.value).splitlines()[0]


@with_and_without_workers
def test_samples_of_unequal_size_give_both_sizes(workers):
    dataset = Calling(lambda index: {"image": torch.zeros(3, 20_000 + index)})
    with (
        DataLoader(dataset, 2, num_workers=workers) as loader,
        pytest.raises(RuntimeError) as caught,
    ):
        list(loader)
    assert "[3, 20000]" in str(caught.value)
    assert "[3, 20001]" in str(caught.value)


@with_and_without_workers
def test_a_stop_iteration_from_a_sample_is_an_error_and_not_a_short_epoch(workers, impatient_torch):
    dataset = Listed(iter(()).__next__)
    assert len(list(torch.utils.data.DataLoader(dataset, num_workers=workers))) == 2
    with pytest.raises(RuntimeError, match="raised StopIteration") as caught:
        list(DataLoader(dataset, num_workers=workers))
    assert type(caught.value.__cause__) is StopIteration
    assert ("sample 2" if workers else "samples [2]") in caught.value.__notes__[-1]
    with DataLoader(dataset, num_workers=workers, policy=Policy(on_error="skip")) as loader:
        assert len(list(loader)) == len(dataset) - 1


@with_and_without_workers
def test_a_dataset_without_a_length_may_end_its_epoch_with_stop_iteration(workers, impatient_torch):
    class Open:
        def __getitem__(self, index):
            return next(iter(range(index, 3)))

    for kind in torch.utils.data.DataLoader, DataLoader:
        assert list(kind(Open(), None, sampler=range(9), num_workers=workers)) == [0, 1, 2]


@each_value(front=ALL, depth=[400, 10**6])
def test_a_deep_traceback_arrives_whole(front, depth):
    def descend(levels):
        return descend(levels - 1) if levels else 1 / 0

    loader = front.make(lambda index: descend(depth))
    front.error_from(loader, ZeroDivisionError if depth == 400 else RecursionError)
    assert loader.stats().restarts == 0


def test_a_long_chain_arrives_too():
    def fail(index):
        error = EOFError("the root")
        for _ in range(1100):
            cause, error = error, ValueError("again")
            error.__cause__ = cause
        raise error

    loader = MAP.make(fail)
    MAP.error_from(loader, ValueError)
    assert loader.stats().restarts == 0


@pytest.mark.slow
def test_no_summary_follows_the_trainers_traceback(tmp_path):
    source = """
        import sys, threading, time
        from front_ends import MAP
        from sources import Accident, kill
        from sturdyloader.events import log_lines as text

        def save_checkpoint():
            threading.main_thread().join()
            text._SUMMARY_INTERVAL = 0
            time.sleep(0.6)  # for some of the loader's periodic rounds

        if __name__ == "__main__":
            batches = iter(MAP.make(Accident(sys.argv[1], kill, range(8)), start_method="fork"))
            for _ in range(12):
                next(batches)
            threading.Thread(target=save_checkpoint).start()
            raise ValueError("the trainer's own")
    """
    output = run_forked_script(tmp_path, source, str(tmp_path), expect=1).stderr
    assert "will be summarised" in output
    assert output.endswith("ValueError: the trainer's own\n")
