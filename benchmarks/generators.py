"""The CPU time of a batch beside torch's, for datasets that own generators. And a digest's time."""

import itertools
import os
import random
import statistics
import timeit
from types import SimpleNamespace

import numpy as np
import torch
from monai import data, transforms

import sturdyloader
from sturdyloader.randomness.own_generators import OwnGenerators
from sturdyloader.recovery.digest import Digest


class Patient(torch.utils.data.Dataset):
    def __init__(self, number):
        self.shifts = [np.random.RandomState(10 * number + place) for place in range(5)]

    def __len__(self):
        return 80

    def __getitem__(self, index):
        return index + sum(shift.rand() for shift in self.shifts)


def monai_dataset():
    steps = [
        transforms.RandSpatialCrop((192, 192)),
        *(transforms.RandFlip(0.5, axis) for axis in range(2)),
        transforms.RandRotate90(0.5),
        transforms.RandScaleIntensity(0.1, prob=1),
        transforms.RandGaussianNoise(0.2),
    ]
    return data.Dataset([np.zeros((1, 256, 256), "f4")] * 4000, transforms.Compose(steps))


def milliseconds(kind, dataset, count):
    """Of all processes, with their start and end."""
    before, loader = sum(os.times()[:4]), kind(dataset, 8, True, num_workers=1)
    for _ in itertools.islice(loader, count):
        pass
    getattr(loader, "close", int)()
    return 1000 * (sum(os.times()[:4]) - before) / count


def compare(name, dataset, count):
    kinds = torch.utils.data.DataLoader, sturdyloader.DataLoader
    rounds = [[milliseconds(kind, dataset, count) for kind in kinds] for _ in range(5)]
    stock, ours = map(statistics.median, zip(*rounds, strict=True))
    generators = len(OwnGenerators({"dataset": dataset}).find())
    print(f"{name}, {generators:,} generators, {count:,} batches: {stock:.2f} ms, ours {ours:.2f}")


def search_time(count):
    records = [(f"{number}.jpg", number % 1000) for number in range(count)]
    parts = {"dataset": SimpleNamespace(records=records, own=random.Random())}
    search = min(timeit.repeat(lambda: OwnGenerators(parts).find(), number=1))
    digest = min(timeit.repeat(lambda: Digest.of(parts), number=1))
    print(f"{count:,} records: search {1000 * search:.2f} ms, digest {1000 * digest:.2f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare("MONAI", monai_dataset(), 100)
    for count in (250, 4000):
        compare("500 patients", torch.utils.data.ConcatDataset(map(Patient, range(500))), count)
    for count in (1000, 100_000, 10_000_000):
        search_time(count)
