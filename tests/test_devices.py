"""GPUs in workers, and batches that are on a device or on their way to one."""

import pytest
import torch
from front_ends import MAP, ORDERED, front_ends
from sources import Accident, Calling, Filled, Noisy, firsts, kill, no_accident
from support import exact, in_forked_trainer, linux_only, run_forked_script

from sturdyloader import DataLoader, reproduce

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA or ROCm")


@linux_only
@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build of torch bars forks")
@pytest.mark.slow
def test_spawned_workers_may_use_cuda_after_the_script_has_looked_for_it(tmp_path):
    source = """
        import torch, sturdyloader
        torch.cuda.is_available()

        def is_barred(samples):
            return torch.cuda._is_in_bad_fork()

        if __name__ == "__main__":
            print(*sturdyloader.DataLoader(
                [0], num_workers=1, collate_fn=is_barred, multiprocessing_context="spawn"
            ))
    """
    assert run_forked_script(tmp_path, source).stdout == "False\n"


class OnDevice(Filled):
    device = "cuda"

    def __getitem__(self, index):
        return super().__getitem__(index).to(self.device)


@needs_cuda
def test_cuda_batches_arrive_on_their_device(tmp_path):
    torch.zeros(1, device="cuda")
    dataset = OnDevice(40, accident=Accident(tmp_path, kill, {9}))
    batches = list(DataLoader(dataset, 2, num_workers=2, multiprocessing_context="spawn"))
    assert all(batch.is_cuda for batch in batches)
    assert firsts(batches) == list(range(40))


@linux_only
def test_a_batch_keeps_a_device_that_needs_no_hardware():
    backend = pytest.importorskip("torch._lazy.ts_backend")

    def train():
        backend.init()
        (dataset := OnDevice(6)).device = "lazy"
        batches = list(DataLoader(dataset, None, num_workers=1))
        return {each.device.type for each in batches}, firsts(each.cpu()[None] for each in batches)

    assert in_forked_trainer(train) == ({"lazy"}, list(range(6)))


@linux_only
def test_with_mps_no_batch_lies_in_the_ring(monkeypatch):
    def is_shared(batch):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if line.split()[1][3] == "s"]
        return any(int(a, 16) <= batch.data_ptr() < int(b, 16) for a, b in spans)

    assert any(map(is_shared, DataLoader(Filled(20), 2, num_workers=1)))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert not any(map(is_shared, DataLoader(Filled(20), 2, num_workers=1)))


@pytest.mark.portable
@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
def test_asynchronous_copies_to_mps_arrive_intact():
    on_device, work = [], torch.ones(2048, 2048, device="mps")
    for batch in DataLoader(Filled(100, 500_000), 2, num_workers=2):
        work @ work  # so that the copy starts when the loader has moved on
        on_device.append(batch.to("mps", non_blocking=True))
    assert firsts(each.cpu() for each in on_device) == list(range(100))


@linux_only
def test_a_tensor_on_a_device_keeps_its_class_and_attributes():
    backend = pytest.importorskip("torch._lazy.ts_backend")

    def load(device):
        def sample(index):
            boxes, marked = torch.ones(2).to(device).as_subclass(Boxes), torch.ones(2).to(device)
            boxes.canvas = marked.canvas = 8
            return boxes, marked, torch.nn.Parameter(torch.ones(2, device=device))

        (batch,) = DataLoader(Calling(sample, 1), num_workers=1, collate_fn=lambda each: each[0])
        assert {each.device.type for each in batch} == {device}
        return [(type(t), vars(t), t.requires_grad, t.detach().cpu().tolist()) for t in batch]

    on_cpu, on_device = in_forked_trainer(lambda: (backend.init(), load("cpu"), load("lazy"))[1:])
    assert on_device == on_cpu
    assert [kind for kind, *_ in on_cpu] == [Boxes, torch.Tensor, torch.nn.Parameter]


class Boxes(torch.Tensor):
    pass


class CudaGenerator(torch.Generator):
    """In a fork of a process that has used CUDA, each call to the driver fails."""

    device = torch.device("cuda", 0)

    def get_state(self, *_):
        raise RuntimeError("CUDA error: initialization error")

    set_state = manual_seed = get_state


@front_ends(MAP, ORDERED)
def test_workers_leave_the_trainers_cuda_generator_alone(front, tmp_path):
    samples = Filled(24, accident=Accident(tmp_path, kill, {9}))
    samples.noise = CudaGenerator()
    assert front.check(front.make(samples=samples)).restarts == 1


class DrawsOnDevice(Noisy):
    """A generator of the CPU stands in for CUDA's, which starts with the first sample."""

    def __getitem__(self, index):
        if not torch.cuda.default_generators:
            torch.cuda.default_generators = (torch.Generator().manual_seed(torch.initial_seed()),)
            torch.cuda.is_initialized = lambda: True
        draw = torch.rand(3, generator=torch.cuda.default_generators[0]) if index % 7 == 1 else 0
        self.accident(index)
        return torch.zeros(3) + draw


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu has the real one")
@pytest.mark.parametrize("place", [1, 15, 36, 57])
def test_a_replacement_goes_on_with_the_draws_on_its_device(place, tmp_path):
    def load(kind, accident):
        torch.manual_seed(0)
        return exact(list(kind(DrawsOnDevice(80, accident), 2, num_workers=1)))

    accident = Accident(tmp_path, kill, {place})
    assert load(DataLoader, accident) == load(torch.utils.data.DataLoader, no_accident)
    assert accident.count == 1


def test_reproducing_a_batch_leaves_the_trainers_generator_on_the_device_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (dropout := torch.Generator(),))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", dropout.manual_seed)
    loader = DataLoader(Calling(lambda _: 1 / 0), num_workers=1)
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    before = dropout.get_state()
    with pytest.raises(ZeroDivisionError):
        reproduce(loader, caught.value)
    assert dropout.get_state().equal(before)
