"""Programs as people write them for a GPU, which know nothing of sturdyloader.

Usage: gpu_programs.py NAME DEVICE [FOLDER]. With a folder, a worker is killed once.
"""

import gc
import hashlib
import os
import sys

import torch
from sources import Accident, kill, no_accident
from torch.utils import data

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Samples(data.Dataset):
    def __init__(self, accident, change=None, **held):
        self.accident, self.change = accident, change
        vars(self).update(held)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        sample = torch.rand(64, 512) + index
        self.accident(index)
        return self.change(self, sample) if self.change else sample


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(data.get_worker_info().id, 48, 2))


def load(dataset, **options):
    return data.DataLoader(dataset, **{"batch_size": 4, "num_workers": 2} | options)


def show(tensor):
    digest = hashlib.sha1(tensor.detach().cpu().contiguous().numpy()).hexdigest()
    print(tensor.device, tensor.is_pinned(), digest[:12])


def show_epochs(loader, epochs=2):
    for _ in range(epochs):
        for batch in loader:
            show(batch)


def fit(model, loader, device):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            model(batch.to(device, non_blocking=True)).tanh().mean().backward()
            optimizer.step()
    for weights in model.parameters():
        show(weights)


def network(device):
    return torch.nn.Sequential(torch.nn.Linear(512, 8), torch.nn.Dropout()).to(device)


def pinned(tensor, device):
    return tensor if device == "cpu" else tensor.pin_memory()


def add_offset(dataset, sample):
    return sample.to(dataset.offset.device) + dataset.offset


def add_noise_on_device(dataset, sample):
    return sample.to(dataset.device) + torch.rand(512, device=dataset.device)


def through_device(dataset, sample):
    return (sample.to(dataset.device) * 2).cpu()


def collect_garbage(dataset, sample):
    gc.collect()
    return sample


@program
def training(device, accident):
    fit(network(device), load(Samples(accident), shuffle=True, pin_memory=True), device)


@program
def training_on_a_stream(device, accident):
    loader = load(Stream(Samples(accident)), pin_memory=True, persistent_workers=True)
    fit(network(device), loader, device)


@program
def compiled_model(device, accident):
    fit(torch.compile(network(device)), load(Samples(accident), pin_memory=True), device)


@program
def process_group(device, accident):
    backend = "gloo" if device == "cpu" else "nccl"
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = torch.nn.parallel.DistributedDataParallel(network(device))
    fit(model, load(Samples(accident), shuffle=True, pin_memory=True), device)
    torch.distributed.destroy_process_group()


@program
def forked_workers_hold_what_they_cannot_use(device, accident):
    held = {
        "model": network(device),
        "noise": torch.Generator(device),
        "weights": torch.ones(100_000, device=device),
        "staging": pinned(torch.ones(1 << 20), device),
    }
    samples = Samples(accident, collect_garbage, **held)
    show_epochs(load(samples, pin_memory=True))
    show_epochs(load(Stream(samples), pin_memory=True))


@program
def forked_workers_read_pinned_memory(device, accident):
    offset = pinned(torch.arange(512.0), device)
    show_epochs(load(Samples(accident, add_offset, offset=offset)))


@program
def forked_workers_use_the_device_first(device, accident):
    show_epochs(load(Samples(accident, through_device, device=device)), 1)


@program
def forked_workers_come_too_late(device, accident):
    network(device)
    try:
        show_epochs(load(Samples(no_accident, through_device, device=device)), 1)
    except RuntimeError as error:
        print("Cannot re-initialize CUDA in forked subprocess" in str(error))


@program
def spawned_workers_share_a_tensor_on_the_device(device, accident):
    offset = torch.arange(512.0, device=device)
    samples = Samples(accident, add_offset, offset=offset)
    loader = load(samples, multiprocessing_context="spawn", persistent_workers=True)
    show_epochs(loader, 1)
    offset += 1
    show(offset)
    show_epochs(loader, 1)


@program
def spawned_workers_draw_on_the_device(device, accident):
    samples = Samples(accident, add_noise_on_device, device=device)
    show_epochs(load(samples, multiprocessing_context="spawn"), 1)


@program
def a_stream_draws_on_the_device(device, accident):
    stream = Stream(Samples(accident, add_noise_on_device, device=device))
    show_epochs(load(stream, multiprocessing_context="forkserver"), 1)


def add_own_noise(dataset, sample):
    if dataset.noise is None:
        dataset.noise = torch.Generator(dataset.device).manual_seed(data.get_worker_info().seed)
    return sample + torch.rand(512, device=dataset.device, generator=dataset.noise).cpu()


@program
def workers_have_their_own_generator_on_the_device(device, accident):
    samples = Samples(accident, add_own_noise, device=device, noise=None)
    show_epochs(load(samples, multiprocessing_context="spawn"), 1)


@program
def the_default_device(device, accident):
    torch.set_default_device(device)
    order = torch.Generator(device).manual_seed(1)
    show_epochs(load(Samples(no_accident), num_workers=0, shuffle=True, generator=order))
    spawning = {"multiprocessing_context": "spawn", "shuffle": True, "generator": order}
    show_epochs(load(Samples(accident), **spawning), 1)


class Arrays(Samples):
    def __getitem__(self, index):
        self.accident(index)
        return torch.full((64, 512), float(index), device="cpu")


@program
def the_default_device_with_forked_workers(device, accident):
    torch.set_default_device(device)
    order = torch.Generator(device).manual_seed(1)
    show_epochs(load(Arrays(accident), shuffle=True, generator=order, pin_memory=True))


@program
def garbage_on_the_device(device, accident):
    gc.disable()
    cycle = [torch.ones(1000, device=device)]
    cycle.append(cycle)
    del cycle
    show_epochs(load(Samples(accident), pin_memory=True))


if __name__ == "__main__":
    name, device, *folder = sys.argv[1:]
    torch.manual_seed(0)
    torch.multiprocessing.set_start_method("fork")
    PROGRAMS[name](device, Accident(*folder, kill, {29}) if folder else no_accident)
