"""What it costs a worker to follow a dataset's own generators, and the trainer to digest it."""

import random
import time
import timeit
from types import SimpleNamespace

import numpy as np
import torch
from monai import data, transforms

from sturdyloader.randomness.own_generators import OwnGenerators
from sturdyloader.recovery.checkpoint import OwnRecord
from sturdyloader.recovery.digest import Digest


def monai_share(shape, batch_size, batches=200):
    steps = [
        transforms.RandSpatialCropd("image", [side * 3 // 4 for side in shape]),
        *(transforms.RandFlipd("image", 0.5, axis) for axis in range(len(shape))),
        transforms.RandRotate90d("image", 0.5),
        transforms.RandScaleIntensityd("image", 0.1, prob=1),
        transforms.RandShiftIntensityd("image", 0.1, prob=1),
        transforms.RandGaussianNoised("image", 0.2),
    ]
    dataset = data.Dataset([{"image": np.zeros((1, *shape), "f4")}], transforms.Compose(steps))
    record, loading, following = OwnRecord(OwnGenerators({"dataset": dataset}), {}), 0, 0
    for _ in range(batches):
        began = time.perf_counter()
        data.list_data_collate([dataset[0] for _ in range(batch_size)])
        loaded = time.perf_counter()
        record.update()
        loading, following = loading + loaded - began, following + time.perf_counter() - loaded
    work = f"MONAI, {batch_size} of {shape}, {1000 * loading / batches:.1f} ms a batch"
    print(f"{work}: {len(record.latest)} generators add {following / loading:.1%}")


def search_time(count):
    records = [(f"{number}.jpg", number % 1000) for number in range(count)]
    parts = {"dataset": SimpleNamespace(records=records, own=random.Random())}
    search = min(timeit.repeat(lambda: OwnGenerators(parts).find(), number=1))
    digest = min(timeit.repeat(lambda: Digest.of(parts), number=1))
    print(f"{count:,} records: search {1000 * search:.2f} ms, digest {1000 * digest:.2f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    monai_share((128, 128, 128), 2)
    monai_share((256, 256), 16)
    for count in (1000, 100_000, 10_000_000):
        search_time(count)
