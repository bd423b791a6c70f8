"""`Policy.fetch_threads`."""

import threading

import pytest
from sources import Accident, Calling, block, segfault
from torch.utils.data import Subset

from sturdyloader import DataLoader, Policy, WorkerCrashed, WorkerHung


def loader_of(function, count=24, **settings):
    policy = Policy(fetch_threads=4, start_method="fork", **settings)
    return DataLoader(Calling(function, count), 8, num_workers=2, policy=policy)


def numbers(loader):
    return [number for batch in loader for number in batch.tolist()]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_samples_are_fetched_at_once_and_come_in_order(on_error):
    barrier = threading.Barrier(4)

    def meet(index):
        barrier.wait(30)
        return index

    assert numbers(loader_of(meet, on_error=on_error)) == list(range(24))
    subset = Subset(Calling(meet, 24), range(23, 7, -1))
    loader = DataLoader(subset, 8, num_workers=1, policy=Policy(fetch_threads=4, on_error=on_error))
    assert numbers(loader) == list(range(23, 7, -1))


def test_the_first_bad_sample_in_order_is_raised_although_a_later_one_fails_sooner():
    later_has_failed = threading.Event()

    def load(index):
        if index == 11:
            later_has_failed.set()
        if index == 11 or (index == 9 and later_has_failed.wait(30)):
            raise KeyError(index)
        return index

    with pytest.raises(KeyError, match="loading sample 9 in") as caught:
        numbers(loader_of(load))
    assert caught.value.args == (9,)
    loader = loader_of(load, on_error="skip")
    assert numbers(loader) == [n for n in range(24) if n not in (9, 11)]
    assert [each.sample for each in loader.stats().skipped_samples] == [9, 11]


@pytest.mark.parametrize(("action", "kind"), [(segfault, WorkerCrashed), (block, WorkerHung)])
def test_a_crash_or_hang_names_its_sample_and_no_other(action, kind, tmp_path):
    accident, has_begun = Accident(tmp_path, action, {11}, None), threading.Event()

    def load(index):
        if index == 8:  # which is still being waited for when the other crashes
            has_begun.wait(0.2)
        accident(index)
        return index

    loader = loader_of(load, hang_timeout=0.6)
    with pytest.raises(kind) as caught:
        numbers(loader)
    assert caught.value.sample == 11 and "in load" in caught.value.stack
    assert {fault.sample for fault in loader.stats().faults} <= {None, 11}
    assert numbers(loader_of(load, hang_timeout=0.6, on_error="skip")) == [
        *range(11),
        *range(12, 24),
    ]
