"""The pinning thread. Without a GPU, a copy stands in for `Tensor.pin_memory`."""

import threading
import warnings

import pytest
import threadpoolctl
import torch
from batchgenerators.dataloading import nondet_multi_threaded_augmenter
from front_ends import ENDLESS, MAP
from sources import Accident, Calling, Cases, Filled, add_noise, firsts, kill
from support import in_forked_trainer, wait_until

from sturdyloader import DataLoader, LoaderError, NonDetMultiThreadedAugmenter
from sturdyloader.engine import pinning
from sturdyloader.engine.runtime import runtime_of

StockAugmenter = nondet_multi_threaded_augmenter.NonDetMultiThreadedAugmenter
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA or ROCm")


@pytest.fixture
def pinned(monkeypatch):
    """Pretends that the caller uses GPU 3. Lists the thread and device of each pinned copy."""
    copies, local = [], threading.local()

    def pin(tensor, device=None):
        copy = tensor.clone()
        copy.pinned = True
        copies.append((threading.current_thread().name, local.device, torch.get_num_threads()))
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(local, "device", index))
    return copies


def test_a_background_thread_pins_for_the_callers_device_and_frees_the_slot(pinned, tmp_path):
    threads = torch.get_num_threads()
    dataset = Filled(200, accident=Accident(tmp_path, kill, {50}))
    batches = list(DataLoader(dataset, 2, num_workers=2, pin_memory=True))
    assert firsts(batches) == list(range(200))
    assert all(batch.pinned for batch in batches)
    assert set(pinned) == {("sturdyloader-pin", 3, 1)}
    assert torch.get_num_threads() == threads


def test_an_augmenter_pins_its_tensors(pinned):
    source = Cases(9, 2, infinite=True)
    with NonDetMultiThreadedAugmenter(source, add_noise, 2, pin_memory=True) as augmenter:
        assert all(next(augmenter)["noise"].pinned for _ in range(30))


def test_a_batch_that_cannot_be_pinned_raises_in_its_turn(pinned, monkeypatch):
    def pin(tensor, device=None):
        if tensor[0, 0] == 1:
            raise RuntimeError("out of pinned memory")
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    batches = iter(DataLoader(Filled(4), num_workers=2, pin_memory=True))
    assert firsts([next(batches)]) == [0]
    with pytest.raises(RuntimeError, match="out of pinned memory"):
        next(batches)
    assert firsts(batches) == [2, 3]


def test_a_failing_thread_is_an_error_and_not_a_hang(pinned, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: 1 / 0)
    with pytest.raises(LoaderError, match=r"pins memory failed \(ZeroDivisionError"):
        list(DataLoader(Filled(4), num_workers=1, pin_memory=True))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_an_accelerator_it_warns_as_torch_does():
    def warnings_from(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert firsts(kind(Filled(4), num_workers=1, pin_memory=True)) == [0, 1, 2, 3]
        return {str(each.message) for each in caught if "pin" in str(each.message)}

    assert warnings_from(DataLoader) == warnings_from(torch.utils.data.DataLoader)


@needs_gpu
def test_asynchronous_copies_arrive_intact(tmp_path):
    dataset = Filled(200, 1_000_000, Accident(tmp_path, kill, {50}))
    on_device, work = [], torch.ones(4096, 4096, device="cuda")
    for batch in DataLoader(dataset, 2, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        for _ in range(8):  # so that the copy starts when the loader has long moved on
            work @ work
        on_device.append(batch.cuda(non_blocking=True))
    assert firsts(on_device) == list(range(200))


@needs_gpu
def test_an_augmenter_pins_on_a_real_device():
    source = Cases(9, 2, infinite=True)
    with NonDetMultiThreadedAugmenter(source, add_noise, 2, pin_memory=True) as augmenter:
        assert all(next(augmenter)["noise"].is_pinned() for _ in range(30))


class Witness:
    def pin_memory(self):
        return torch.cuda.current_device(), torch.ones(9).pin_memory().is_pinned()


@needs_gpu
def test_each_rank_pins_for_its_own_device():
    for index in reversed(range(torch.cuda.device_count())):
        with torch.cuda.device(index):
            dataset = Calling(lambda _: Witness())
            loader = DataLoader(dataset, None, num_workers=1, pin_memory=True)
            assert list(loader) == [(index, True)] * 4


@needs_gpu
def test_a_device_that_the_thread_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", torch.cuda.device_count)
    with pytest.raises(LoaderError, match=r"pins memory failed \(.*invalid device"):
        list(DataLoader(Filled(4), num_workers=1, pin_memory=True))


def test_no_background_thread_lists_the_libraries(pinned, monkeypatch):
    """A fork at that moment would inherit the dynamic linker's lock, and hang."""

    def listing(self, stock=threadpoolctl.ThreadpoolController.__init__):
        threads.add(threading.current_thread())
        stock(self)

    threads = set()
    pinning._openmp_libraries.cache_clear()
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "__init__", listing)
    first, second = (DataLoader(Filled(8), num_workers=1, pin_memory=True) for _ in range(2))
    assert len(list(zip(first, second, strict=True))) == 8
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("kind", [StockAugmenter, NonDetMultiThreadedAugmenter])
def test_an_augmenter_asks_for_the_gpu_only_after_it_has_forked(kind, pinned, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: asked.append(1) or True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: asked.append(1) or 3)

    def first_batch():
        source = Cases(9, 1, infinite=True)
        return next(kind(source, lambda **_: {"asked": len(asked)}, 1, pin_memory=True)), asked

    batch, asked_by_then = in_forked_trainer(first_batch)
    assert batch == {"asked": 0}
    assert asked_by_then


def test_a_loader_chooses_its_device_only_after_it_has_forked(pinned, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: asked.append(1) or 3)
    dataset = Calling(lambda _: len(asked))
    assert list(DataLoader(dataset, None, num_workers=1, pin_memory=True)) == [0] * 4
    assert asked


@pytest.mark.parametrize("front", [MAP, ENDLESS], ids=repr)
def test_pinned_batches_count_towards_ring_memory(front, pinned):
    with front.make(samples=Filled(60, 1 << 19), ring_memory="9M") as loader:  # four batches
        loader.pin_memory, loader.prefetch_factor, loader.num_cached = True, 10, 18
        batches = front.batches(loader)
        (loop,) = runtime_of(loader)._loops
        for delivered in range(1, 30):
            next(batches)
            wait_until(lambda: not any(w.lent for w in loop.dispatcher.workers.channels.values()))
            assert len(pinned) - delivered <= 4
