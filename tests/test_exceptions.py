"""The exception that the trainer sees is the worker's own."""

import dataclasses
import gc
import json
import socket
import subprocess
import sys
import threading
import traceback

import pytest
from sources import Calling, Noisy, NoisyTogether
from support import run_forked_script, wait_until
from torch.utils.data import IterableDataset, Subset

from sturdyloader import DataLoader, LoaderError


def raised_by(function, dataset=None, **arguments):
    loader = DataLoader(dataset or Calling(function), **{"num_workers": 1, **arguments})
    with loader, pytest.raises(Exception) as caught:
        list(loader)
    return caught.value


def throw(error):
    raise error


def full_text(error):
    return "".join(traceback.format_exception(error))


class Demanding(Exception):
    def __init__(self, path, line, *, reason):
        super().__init__(f"{path}:{line}: {reason}")
        self.path, self.line = path, line


class Slotted(OSError):
    __slots__ = ("detail",)

    def __init__(self, detail):
        super().__init__(5, "bad disk", "a.npy")
        self.detail = detail


@dataclasses.dataclass
class Record(Exception):
    case: str


def test_type_attributes_frames_and_sample(monkeypatch):
    def decode_volume(index):
        if index == 2:
            raise Demanding("a.nii", 7, reason="truncated")
        return index

    monkeypatch.setenv("RANK", "3")
    error = raised_by(decode_volume, batch_size=4)
    assert (type(error), str(error)) == (Demanding, "a.nii:7: truncated")
    assert (error.path, error.line) == ("a.nii", 7)
    frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert frames[-2:] == ["__getitem__", "decode_volume"]
    assert 'raise Demanding("a.nii", 7' in full_text(error)
    assert "while loading sample 2 in worker 0, pid" in error.__notes__[-1]
    assert f"rank 3 on {socket.gethostname()}" in error.__notes__[-1]


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (KeyError("image"), []),
        (FileNotFoundError(2, "No such file", "a.npy"), ["errno", "filename"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), ["object", "reason"]),
        (ImportError("no", name="cv2"), ["name"]),
        (AttributeError("no", name="shape"), ["name"]),
        (SyntaxError("bad", ("a.py", 1, 2, "x y")), ["lineno", "text"]),
        (json.JSONDecodeError("bad", "{", 1), ["pos", "doc"]),
        (subprocess.CalledProcessError(1, ["ffmpeg"], stderr=b"no"), ["cmd", "stderr"]),
        (Slotted([1, 2]), ["detail", "errno", "filename"]),
        (Record("case 7"), ["case"]),
        (MemoryError(), []),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_exceptions_arrive_whole(error, attributes):
    arrived = raised_by(lambda index: throw(error))
    assert (type(arrived), arrived.args, str(arrived)) == (type(error), error.args, str(error))
    assert [getattr(arrived, name) for name in attributes] == [
        getattr(error, n) for n in attributes
    ]


def test_a_local_class_with_a_lock():
    class Local(ValueError):
        def __init__(self):
            super().__init__("locked out")
            self.lock, self.case = threading.Lock(), 7

    error = raised_by(lambda index: throw(Local()))
    assert (type(error), str(error), error.case) == (Local, "locked out", 7)
    assert "lock" in error.lock


@pytest.mark.skipif(sys.version_info < (3, 11), reason="groups and notes came with 3.11")
def test_causes_notes_and_groups():
    def fail(index):
        try:
            try:
                {}["first"]
            except KeyError:
                raise Demanding("b.nii", 1, reason="second")  # noqa: B904
        except Demanding as cause:
            group = ExceptionGroup("several", [TypeError("one"), cause])  # noqa: F821
            group.add_note("my note")
            raise group from cause

    error = raised_by(fail)
    assert (error.message, error.__notes__[0]) == ("several", "my note")
    assert [type(member) for member in error.exceptions] == [TypeError, Demanding]
    assert error.__cause__.path == "b.nii"
    assert error.__cause__.__context__.args == ("first",)
    assert '{}["first"]' in full_text(error)


def test_a_class_that_cannot_be_rebuilt_still_gives_its_text_and_frames():
    def fail(index):
        raise type("BornInWorker", (Exception,), {"lock": threading.Lock()})("the\nreal reason")

    error = raised_by(fail)
    assert type(error) is LoaderError
    assert "BornInWorker: the\nreal reason" in str(error)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
    assert "sample 0" in error.__notes__[-1]


def fail_at_five(index):
    if index == 5:
        raise ValueError("five")


def test_the_sample_is_named_through_a_subset_and_the_batch_where_it_cannot_be():
    error = raised_by(None, Subset(Noisy(9, fail_at_five), [8, 7, 5, 1]), batch_size=4)
    assert "loading sample 2 " in error.__notes__[-1]
    error = raised_by(None, NoisyTogether(9, fail_at_five), batch_size=4)
    assert "loading sample 5 " in error.__notes__[-1]
    error = raised_by(int, batch_size=2, collate_fn=lambda samples: 1 / 0)
    assert "the batch of samples [0, 1]" in error.__notes__[-1]


PRINTING = """
    import itertools, traceback
    from sturdyloader import DataLoader
    from sturdyloader import Policy
    from sturdyloader import checks

    class Inverses:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return 1 / (index - 2)

    if __name__ == "__main__":
        for workers, on_error in itertools.product([0, 1], ["raise", "skip"]):
            policy, finite = Policy(on_error=on_error, max_skipped=0), [checks.Finite()]
            try:
                list(DataLoader(Inverses(), num_workers=workers, policy=policy, checks=finite))
            except ZeroDivisionError as error:
                text = traceback.format_exc()
                print(text.count("loading sample 2 "), text.count("allows no more"), end=" ")
                print(error.__context__, traceback.extract_tb(error.__traceback__)[-1].name)
"""


def test_every_python_prints_the_notes(tmp_path):
    """In a script, because pytest teaches Python 3.10 to print them."""
    lines = run_forked_script(tmp_path, PRINTING).stdout.splitlines()
    assert lines == ["1 0 None __getitem__", "1 1 None __getitem__"] * 2


def test_errors_in_worker_init_fn_and_in_iter():
    error = raised_by(int, worker_init_fn=lambda worker: 1 / 0)
    assert type(error) is ZeroDivisionError
    assert "while starting worker 0" in error.__notes__[-1]

    class Unopenable(IterableDataset):
        def __iter__(self):
            raise PermissionError("shard")

    assert type(raised_by(None, Unopenable())) is PermissionError


def test_an_unpicklable_batch_or_index_is_an_error_and_not_a_hang():
    error = raised_by(lambda index: {"handle": threading.Lock()}, batch_size=None)
    assert type(error) is LoaderError
    assert str(error).startswith("batch['handle'] cannot be sent")
    error = raised_by(int, sampler=[threading.Lock()])
    assert str(error).startswith("the sampler's index[0] cannot be sent")


def test_workers_end_with_the_exception_and_need_no_collection():
    loader = DataLoader(Calling(lambda index: 1 / 0), num_workers=1)
    gc.disable()
    try:
        try:
            list(loader)
        except ZeroDivisionError:
            assert len(loader.stats().workers) == 1
        wait_until(lambda: not loader.stats().workers)
    finally:
        gc.enable()
