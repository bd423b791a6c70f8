"""The scenarios for devices, launchers, pools, memory and nnU-Net have to notice what is wrong."""

import dataclasses
import re
import sys

import pytest
import torch
from support import linux_only, needs
from test_stress import play

import sturdyloader
from sturdyloader_stress.scenarios import device, memory, pools
from sturdyloader_stress.scenarios.data import Pattern
from sturdyloader_stress.scenarios.stage import OURS, STOCK

pytestmark = linux_only  # the stand-ins reach only a fork


def with_loader(change):
    class Changed(sturdyloader.DataLoader):
        def __iter__(self):
            return iter(change(self, super().__iter__()))

    return dataclasses.replace(OURS, loader=Changed)


class LateDevice:
    """It reads a batch only when the next one comes, as a busy GPU does."""

    name = "a stand-in"

    def __init__(self, pattern):
        self.noise, self.queued, self.wrong = torch.from_numpy(pattern.noise), [], 0

    def compare(self, rows, windows):
        self.wrong_values()
        self.queued = list(zip(rows, windows, strict=True))

    def wrong_values(self):
        self.wrong += sum(int((row != self.noise[window]).sum()) for row, window in self.queued)
        self.queued = []
        return self.wrong


@pytest.fixture
def late_device(monkeypatch):
    def pin_memory(tensor, *_):
        (copy := tensor.clone()).was_pinned = True
        return copy

    monkeypatch.setattr(device, "Gpu", LateDevice)
    monkeypatch.setattr(device, "_ELEMENTS", 25_000)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: hasattr(tensor, "was_pinned"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))


def test_copies_arrive_intact_from_both_loaders_through_kills(late_device):
    result = play("pinned-copies")
    assert result["detail"] == "200 batches on a stand-in, through kills"
    assert result["status"] == "passed"


@pytest.mark.parametrize("pins", [True, False])
def test_a_batch_that_is_rewritten_before_its_copy_is_noticed(late_device, pins):
    def rewrites(loader, batches):
        for number, batch in enumerate(batches):
            yield batch
            batch["data"][0][0, :3] ^= number == 7 and loader.pin_memory == pins

    kind = "pinned" if pins else "unpinned"
    expected = f"3 values of the loader's {kind} batches were wrong on the device."
    assert play("pinned-copies", with_loader(rewrites))["detail"] == expected


def test_an_augmenter_that_does_not_pin_is_noticed(late_device):
    def augmenter(*arguments, pin_memory, **options):
        return OURS.augmenter(*arguments, **options)

    result = play("pinned-copies", dataclasses.replace(OURS, augmenter=augmenter))
    assert result["detail"] == "a batch of the augmenter is not in pinned memory."


def test_the_comparison_counts_wrong_values_with_the_cpu_as_its_device(monkeypatch):
    monkeypatch.setattr(device.gpu, "select", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(device, "_MATRIX_SIDE", 2)
    pattern = Pattern(2, 100, seed=0)
    rows, cpu = torch.stack([pattern[n]["data"][0] for n in (0, 1)]), device.Gpu(pattern)
    rows[1, :5] ^= 1
    cpu.compare(rows, [pattern.window(0), pattern.window(1)])
    assert cpu.wrong_values() == 5


def test_other_draws_after_a_launchers_death_are_noticed():
    def redraws(loader, batches):
        workers = set()
        for batch in batches:
            workers.add(int(batch["pid"][0]))
            yield batch | {"draws": batch["draws"] + (len(workers) > 2)}

    result = play("killed-launcher", with_loader(redraws))
    assert result["detail"] == "the random draws are not those of an undisturbed run."


@pytest.mark.parametrize("name", ["pool-kills", "pool-poison-task"])
def test_the_standard_pool_hangs(name, monkeypatch):
    monkeypatch.setattr(pools, "_PATIENCE", 0.5)
    assert play(name, STOCK)["detail"].startswith("it hung: task ")


def test_a_pool_that_mixes_up_results_is_noticed():
    class Reversing(sturdyloader.Pool):
        def imap(self, function, tasks):
            return super().imap(function, tasks[::-1])

    result = play("pool-kills", dataclasses.replace(OURS, pool=Reversing))
    assert result["detail"] == "the result of task 0 has wrong bytes."


@pytest.mark.slow
def test_a_loader_that_passes_the_memory_limit_is_noticed_and_stopped(monkeypatch):
    monkeypatch.setattr(memory, "_ROOM", 32 << 20)
    result = play("memory-pressure", STOCK)
    assert result["status"] == "failed"
    assert re.fullmatch(r"the job reached \S+ .iB, over its limit of \S+ .iB\.", result["detail"])


def test_without_nnunet_its_throughput_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "nnunetv2", None)
    result = play("throughput-nnunet")
    assert result["status"] == "skipped"
    assert "nnU-Net is not installed" in result["detail"]


@pytest.mark.slow
@needs("nnunetv2")
def test_nnunets_throughput_is_measured_for_as_many_workers_as_fit():
    result = play("throughput-nnunet", cpus=8, memory=2 << 30)
    assert [point["workers"] for point in result["throughput"]] == [1, 2]
    assert result["detail"].endswith("with 2 (no memory for more)")
