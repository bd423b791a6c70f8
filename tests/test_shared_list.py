"""`SharedList`."""

import collections.abc
import copy
import os
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import Tagged
from support import WINDOWS, linux_only, slow, wait_until

from sturdyloader import DataLoader, LoaderError, Policy, Pool, SharedList
from sturdyloader.platform.procinfo import private_memory

pytestmark = pytest.mark.portable

MIB = 1 << 20


@given(
    st.lists(st.none() | st.integers() | st.binary() | st.dictionaries(st.text(), st.text())),
    st.slices(9),
)
@settings(max_examples=40)
def test_it_reads_like_a_list(items, part):
    shared = SharedList(iter(items))
    assert isinstance(shared, collections.abc.Sequence) and len(shared) == len(items)
    assert shared == items and shared != [*items, 0] and shared[part] == items[part]
    assert list(reversed(shared)) == items[::-1]
    for index in range(-len(items), len(items)):
        assert (
            shared[index] == shared[np.int64(index)] == shared[torch.tensor(index)] == items[index]
        )
    for index in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            shared[index]


def test_it_cannot_be_changed_and_pickles_to_a_file(tmp_path):
    shared = SharedList([{"boxes": np.zeros(999)}])
    shared[0]["boxes"][:] = 1
    with pytest.raises(TypeError):
        shared[0] = None
    (tmp_path / "list").write_bytes(pickle.dumps(shared))
    assert copy.deepcopy(shared) is shared
    del shared
    loaded = pickle.loads((tmp_path / "list").read_bytes())
    assert type(loaded) is SharedList and not loaded[0]["boxes"].any()


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(LoaderError, match=r"item 2 cannot.*lock"):
        SharedList([0, 1, threading.Lock()])


def test_building_it_keeps_no_second_copy():
    tracemalloc.start()
    try:
        SharedList(bytes(100_000) for _ in range(300))
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


class Records:
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return weigh(self.records)


def weigh(records):
    """Return their total, what reading them adds, and which memory they lie in."""
    before = private_memory(os.getpid())
    total = sum(len(record["text"]) for record in records)
    identity = 0 if WINDOWS else os.fstat(records._segment.handle.fileno()).st_ino
    return total, private_memory(os.getpid()) - before, identity


@pytest.mark.parametrize("method", ["fork", "spawn", slow("clean")][WINDOWS:])
def test_workers_read_it_without_a_copy(method):
    records = SharedList({"text": str(n).zfill(1000)} for n in range(20_000))
    loader = DataLoader(Records(records), None, num_workers=2, policy=Policy(start_method=method))
    expected = weigh(records)[::2]  # first, as a page that one process alone maps counts as its own
    with loader:
        for total, added, identity in loader:
            assert (total, identity) == expected and added < 10 * MIB


@linux_only
def test_it_reaches_a_pools_tasks_and_leaves_nothing_behind():
    process = psutil.Process()
    with Pool(1) as pool:
        pool.apply(int)
        before = process.num_fds()
        records = SharedList([{"text": "abc"}])
        assert pool.apply(weigh, (records,))[::2] == weigh(records)[::2]
        inode = weigh(records)[2]
        del records
        wait_until(lambda: process.num_fds() == before)
        for pid in (os.getpid(), pool.stats().workers[0].pid):
            wait_until(lambda pid=pid: f" {inode} " not in Path(f"/proc/{pid}/maps").read_text())


@pytest.mark.parametrize(
    "rows_of",
    [list, lambda x: list(x.t()), lambda x: list(x.as_subclass(Tagged)), lambda x: list(x.numpy())],
    ids=["rows", "columns", "subclass", "numpy"],
)
def test_rows_of_one_tensor_take_only_their_own_room(rows_of):
    rows = rows_of(torch.randn(200, 200))
    shared = SharedList({"row": row} for row in rows)
    assert len(shared._memory) < 2 * 200 * 200 * 4
    assert [(type(each["row"]), each["row"].tolist()) for each in shared] == [
        (type(row), row.tolist()) for row in rows
    ]
