"""Files, pipes and locks that a dataset had before its workers started, and that outlive one."""

import contextlib
import fcntl
import gzip
import itertools
import logging
import multiprocessing
import os
import socket
import tarfile
import threading

import numpy as np
import pytest
from front_ends import ALL, ENDLESS, ITERABLE, MAP, front_ends
from sources import Accident, Calling, Filled, block, kill, no_accident
from support import (
    all_pairs,
    each_value,
    in_forked_trainer,
    kill_worker,
    linux_only,
    needs,
    slow,
    take,
)
from torch.utils.data import DataLoader as Stock
from torch.utils.data import IterableDataset, get_worker_info

from sturdyloader import DataLoader, LoaderError, Policy, StatefulDataLoader, WorkerCrashed

LINES = [f"{number:099}\n" for number in range(400)]


class Holding(Filled):
    """Sample `i` is filled with `read(handle, i)`."""

    def __init__(self, handle, read):
        super().__init__(24, 4)
        self.handle, self.read = handle, read

    def __getitem__(self, index):
        return super().__getitem__(self.read(self.handle, index))


class Reading(IterableDataset):
    def __init__(self, lines, accident):
        self.lines, self.accident = lines, accident

    def __iter__(self):
        for line in self.lines:
            self.accident(int(line))
            yield int(line)


@linux_only
@pytest.mark.parametrize(
    ("opener", "mode"), [(open, "r"), (open, "rb"), (open, "r+"), (gzip.open, "rt")]
)
def test_a_stream_reads_every_line_of_an_open_file(opener, mode, tmp_path):
    with opener(tmp_path / "lines", "wt") as file:
        file.writelines(LINES)
    with opener(tmp_path / "lines", mode) as file:
        file.readline()  # a header, which has filled the buffer
        dataset = Reading(file, Accident(tmp_path, kill, {130, 300}))
        with DataLoader(dataset, None, num_workers=1) as loader:
            assert list(loader) == list(range(1, 400))
    assert (loader.stats().restarts, loader.stats().inexact) == (2, 0)


@linux_only
def test_workers_do_not_move_each_others_place_in_a_file(tmp_path):
    def read(file, index):
        file.seek(100 * index)
        if index < 2:
            both.wait()
        accident(index)
        return int(file.read(100))

    (tmp_path / "lines").write_text("".join(LINES))
    both, accident = multiprocessing.Barrier(2), Accident(tmp_path, kill, {9})
    with open(tmp_path / "lines", "rb", buffering=0) as file:
        MAP.check(MAP.make(samples=Holding(file, read)))


class Records(IterableDataset):
    """Each worker takes the next record, which POSIX makes atomic."""

    def __init__(self, file, accident=no_accident, count=None):
        self.file, self.accident, self.count = file, accident, count

    def __getitem__(self, index):
        record = os.read(self.file, 100) if type(self.file) is int else self.file.read(100)
        self.accident(int(record or -1))
        return int(record or -1)

    def __iter__(self):
        return itertools.islice(iter(lambda: self[0], -1), self.count)


@pytest.fixture
def records(tmp_path):
    (tmp_path / "lines").write_text("".join(LINES))
    with open(tmp_path / "lines", "rb", buffering=0) as file:
        yield file


@pytest.mark.parametrize("kind", [Stock, DataLoader])
@pytest.mark.parametrize("form", ["file", "number", "map-style"])
def test_workers_that_take_turns_at_a_file_get_each_record_once(kind, form, records):
    dataset = Records(records.fileno() if form == "number" else records)
    dataset = Calling(dataset.__getitem__, 400) if form == "map-style" else dataset
    assert sorted(kind(dataset, None, num_workers=2)) == list(range(400))


@pytest.mark.parametrize("kind", [Stock, DataLoader])
def test_the_next_epoch_reads_on_where_the_last_has_stopped(kind, records, tmp_path):
    accident = Accident(tmp_path, kill, {3, 25} if kind is DataLoader else ())
    loader = kind(Records(records, accident, 10), None, num_workers=1)
    assert [number for _ in range(4) for number in loader] == list(range(40))


def read_and_rewind(file):
    yield from file
    file.seek(0)


def peek_and_read(file):
    file.read(8)
    file.seek(0)
    yield from read_and_rewind(file)


def skip_every_other(file):
    while record := file.read(100):
        yield record
        file.seek(9000, os.SEEK_CUR)


def read_with_numpy(file):
    return (np.fromfile(file, "S100", 1).tolist() for _ in range(5))


class ReadByFirstWorker(IterableDataset):
    def __init__(self, file, read):
        self.file, self.read = file, read

    def __iter__(self):
        return iter(()) if get_worker_info().id else self.read(self.file)


@all_pairs(
    read=[read_and_rewind, peek_and_read, skip_every_other], buffering=[0, -1], workers=[1, 2]
)
def test_a_file_that_one_worker_reads_gives_the_stock_epochs(read, buffering, workers, records):
    def epochs(kind):
        with open(records.name, "rb", buffering) as file:
            loader = kind(ReadByFirstWorker(file, read), 100, num_workers=workers)
            return [list(loader) for _ in range(2)]

    assert epochs(DataLoader) == epochs(Stock)


def test_numpy_reads_on_in_the_next_epoch(records):
    loader = DataLoader(ReadByFirstWorker(records, read_with_numpy), None, num_workers=1)
    assert [int(record) for _ in range(2) for (record,) in loader] == list(range(10))


@linux_only
def test_workers_do_not_move_each_others_place_in_a_bare_descriptor(records):
    class Seeking(Filled):
        def __getitem__(self, index):
            os.lseek(self.fd, 100 * index, os.SEEK_SET)
            if index < 2:
                both.wait()
            return super().__getitem__(int(os.read(self.fd, 100)))

    both, dataset = multiprocessing.Barrier(2), Seeking(24)
    dataset.fd = records.fileno()
    MAP.check(MAP.make(samples=dataset))


def test_records_that_a_dead_worker_took_from_a_shared_file_are_an_error(records, tmp_path):
    loader = DataLoader(Records(records, Accident(tmp_path, kill, {30})), None, num_workers=2)
    with pytest.raises(WorkerCrashed, match=r"dataset\.file was opened before"):
        list(loader)


@linux_only
def test_workers_that_would_tear_a_buffered_file_are_an_error_unless_they_seek(tmp_path):
    class Rewinding(Reading):
        def __iter__(self):
            self.lines.seek(0)
            return super().__iter__()

    (tmp_path / "lines").write_text("".join(LINES))
    with open(tmp_path / "lines") as file:
        got = DataLoader(Rewinding(file, no_accident), None, num_workers=2)
        assert list(got) == [number for number in range(400) for _ in range(2)]
        with pytest.raises(LoaderError, match=r"several workers read dataset\.file.*seek"):
            list(DataLoader(Records(file), None, num_workers=2))


@linux_only
def test_a_stream_from_an_open_file_outlives_the_launcher(records, tmp_path):
    accident = Accident(tmp_path, lambda: (os.kill(os.getppid(), 9), block()), {130})
    assert list(DataLoader(Records(records, accident), None, num_workers=1)) == list(range(400))


@contextlib.contextmanager
def echo(kind):
    """Yield a handle, and the functions that ask and hear a helper through it."""
    if kind == "pipe":
        near, far = multiprocessing.Pipe()
        send, receive = type(near).send_bytes, type(near).recv_bytes
    else:
        near, far = socket.socketpair()
        send, receive = socket.socket.sendall, lambda end: end.recv(1)

    def serve():
        while (question := receive(far)) != b"\xff":
            send(far, question)

    helper = threading.Thread(target=serve)
    helper.start()
    with near, far:
        yield near, send, receive
        send(near, b"\xff")
        helper.join()


@pytest.mark.parametrize("kind", ["pipe", "socket"])
@pytest.mark.parametrize("front", [MAP, ITERABLE], ids=repr)
def test_an_answer_that_was_left_unread_is_an_error_and_not_another_sample(front, kind, tmp_path):
    def ask(handle, index):
        send(handle, bytes([index]))
        Accident(tmp_path, kill, {9})(index)
        return receive(handle)[0]

    with echo(kind) as (handle, send, receive):
        seen, loader = [], front.make(samples=Holding(handle, ask), workers=1)
        with loader, pytest.raises(WorkerCrashed, match=r"(?s)\.handle was opened.*worker_init_fn"):
            seen.extend(batch[0, 0].item() for batch in loader)
    assert seen == list(range(len(seen)))


@pytest.mark.parametrize("replays", [False, slow(True)])
def test_a_pipe_is_intact_if_its_worker_died_between_batches(replays):
    def ask(handle, index):
        send(handle, bytes([index]))
        if replays and index == 7:  # only a replay is sure to restore what one batch has changed
            seen.append(index)
            return receive(handle) and seen[-1]
        return receive(handle)[0]

    seen = []
    with echo("pipe") as (handle, send, receive):
        dataset = Holding(handle, ask)
        with DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
            MAP.check_delivers_all(loader)
            kill_worker(loader, 0)
            MAP.check_delivers_all(loader)


@front_ends(ITERABLE, ENDLESS)
def test_a_handle_that_workers_do_not_read_is_no_obstacle(front, tmp_path):
    samples = Filled(24, accident=Accident(tmp_path, kill, {9}))
    samples.pipe = multiprocessing.Pipe()
    assert front.check(front.make(samples=samples)).restarts == 1


class Feed(IterableDataset):
    def __init__(self, queue, accident):
        self.queue, self.accident = queue, accident
        for item in [*range(40), None]:
            queue.put(item)

    def __iter__(self):
        for item in iter(self.queue.get, None):
            self.accident(item)
            yield item


@all_pairs(setting=["auto", "reseed"], is_managed=[False, True], place=[0, 5])
def test_a_replay_takes_nothing_from_a_queue(setting, is_managed, place, tmp_path):
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(multiprocessing.Manager()) if is_managed else None
        queue = home.Queue() if home else multiprocessing.SimpleQueue()
        feed, policy = (
            Feed(queue, Accident(tmp_path, kill, {place})),
            Policy(on_replay_failure=setting),
        )
        loader = stack.enter_context(DataLoader(feed, None, num_workers=1, policy=policy))
        if setting == "auto":
            with pytest.raises(WorkerCrashed, match=r"(?s)dataset\.queue.*reseed"):
                list(loader)
            assert queue.get() == place + 1
        else:
            assert list(loader) == [item for item in range(40) if item != place]
            assert "lost" in loader.stats().inexact_recoveries[0].consequence


def test_a_dataset_reads_on_from_a_queue_if_its_worker_died_between_batches():
    feed = Feed(multiprocessing.SimpleQueue(), no_accident)
    dataset = Calling(lambda index: feed.queue.get(), 10)
    with DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        assert list(loader) == list(range(10))
        kill_worker(loader, 0)
        assert list(loader) == list(range(10, 20))


@pytest.mark.parametrize("workers", [0, 1])
def test_nor_does_a_resume_take_anything_from_a_queue(workers):
    def loader():
        feed = Feed(multiprocessing.SimpleQueue(), no_accident)
        return StatefulDataLoader(feed, None, num_workers=workers)

    with loader() as first, loader() as second:
        take(first, 5)
        second.load_state_dict(first.state_dict())
        with pytest.raises(LoaderError, match=r"dataset\.queue"):
            list(second)
        assert second.dataset.queue.get() == 0


@each_value(front=ALL, make=[multiprocessing.Lock, lambda: multiprocessing.Value("i")])
def test_a_lock_that_died_with_its_holder_is_named(front, make, tmp_path, monkeypatch):
    def read(lock, index):
        with lock:
            Accident(tmp_path, kill, {9})(index)
        return index

    monkeypatch.setattr("sturdyloader.engine.held_locks._PATIENCE", 0.2)
    loader = front.make(samples=Holding(make(), read), on_error="skip", stall_warning=0.4)
    error = front.error_from(loader, LoaderError)
    assert ".handle has been held ever since" in str(error)
    assert "file lock" in str(error)
    assert loader.stats().skipped == 0


def test_a_lock_that_was_free_is_no_obstacle(tmp_path):
    def read(lock, index):
        Accident(tmp_path, kill, {9})(index)
        with lock:
            return index

    assert MAP.check(MAP.make(samples=Holding(multiprocessing.Lock(), read))).restarts == 1


def manager(folder, stack):
    return stack.enter_context(multiprocessing.Manager()).list(range(24)), lambda it, i: it[i]


def logger(folder, stack):
    (log := logging.Logger("dataset")).addHandler(handler := logging.FileHandler(folder / "log"))
    stack.callback(handler.close)
    return log, lambda it, index: it.error("%d", index) or index


def hdf5(folder, stack):
    import h5py

    with h5py.File(folder / "data.h5", "w") as file:
        file["numbers"] = np.arange(24)
    return stack.enter_context(h5py.File(folder / "data.h5")), lambda it, i: int(it["numbers"][i])


def lmdb(folder, stack):
    import lmdb

    with lmdb.open(str(folder / "db")) as database, database.begin(write=True) as writing:
        for index in range(24):
            writing.put(b"%d" % index, b"%d" % index)

    def read(database, index):
        with database.begin() as reading:
            return int(reading.get(b"%d" % index))

    return stack.enter_context(lmdb.open(str(folder / "db"), readonly=True, lock=False)), read


@pytest.mark.parametrize(
    "make",
    [
        manager,
        logger,
        pytest.param(hdf5, marks=needs("h5py")),
        pytest.param(lmdb, marks=needs("lmdb")),
    ],
)
def test_handles_that_look_after_themselves_survive(make, tmp_path):
    def train():
        with contextlib.ExitStack() as stack:
            dataset = Holding(*make(tmp_path, stack))
            dataset.accident = Accident(tmp_path, kill, {9})
            return MAP.check(MAP.make(samples=dataset)).restarts

    assert in_forked_trainer(train) == 1


def test_a_file_that_the_dataset_has_locked_stays_locked_for_its_workers(tmp_path):
    (tmp_path / "data").touch()
    with open(tmp_path / "data") as file:
        fcntl.flock(file, lock := fcntl.LOCK_EX | fcntl.LOCK_NB)
        MAP.check(MAP.make(samples=Holding(file, lambda it, i: fcntl.flock(it, lock) or i)))


def test_a_member_of_an_archive_is_no_obstacle(tmp_path):
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(__file__, "member")
    with tarfile.open(tmp_path / "data.tar") as archive:
        dataset = Holding(archive.extractfile("member"), lambda member, index: index)
        dataset.accident = Accident(tmp_path, kill, {9})
        MAP.check(MAP.make(samples=dataset))
