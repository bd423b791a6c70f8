"""How fast batches arrive.

Synthetic batches have every byte checked on arrival. nnU-Net's own loader and augmentation are
timed too, so that a site can tell how many cores a GPU needs.
"""

import importlib.util
import itertools
import math
import os
import pkgutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sturdyloader.text.units import MIB, counted, number_text, size_text
from sturdyloader_stress.scenarios.data import ENDLESS, Pattern
from sturdyloader_stress.scenarios.stage import Failed, Options, Skipped, Stage, scenario

MOST_WORKERS = 32


_CASE, _PATCH = (200, 200, 200), (128, 128, 128)
_BATCH_SIZE, _CHANNELS, _LABELS = 2, 2, 3
_TRAINER_BYTES, _WORKER_BYTES = 800 * MIB, 600 * MIB


def doublings(most: int) -> list[int]:
    return sorted({most, *(1 << n for n in range(most.bit_length()))})


def measure(stage: Stage, batches: Iterator[Any], workers: int, seconds: int, fewest: int) -> None:
    """Add a point to the stage's throughput, once the workers have started."""
    for _ in itertools.islice(batches, 3 * workers):
        pass
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds or count < fewest:
        next(batches)
        count += 1
    stage.throughput.append({"workers": workers, "rate": count / elapsed})


def _worker_counts(options: Options, batch_bytes: int) -> list[int]:
    # Two batches in flight and one in the making for each worker, and a few with the trainer.
    most = min(options.cpus, MOST_WORKERS, (options.memory // batch_bytes - 4) // 3)
    if most < 1:
        raise Skipped(f"it needs {size_text(7 * batch_bytes)} of memory to spare.")
    return sorted({1, most}) if options.quick else doublings(most)


def _sweep(stage: Stage, batch_size: int, elements: int) -> str:
    pattern = Pattern(ENDLESS, elements, seed=stage.options.seed)
    for workers in _worker_counts(stage.options, 4 * batch_size * elements):
        loader = stage.loader(pattern, batch_size, num_workers=workers)
        measure(stage, pattern.checked(loader, batch_size), workers, stage.scaled(1), 2 * workers)
    best = max(stage.throughput, key=lambda point: point["rate"])
    rates = number_text(best["rate"]), number_text(best["rate"] * 4 * batch_size * elements / MIB)
    return f"{rates[0]} batches/s ({rates[1]} MiB/s) with {counted(int(best['workers']), 'worker')}"


@scenario(90)
def throughput_volumes(stage: Stage) -> str:
    """Batches of nnU-Net's size, 64 MiB, for a range of worker counts."""
    return _sweep(stage, 2, 4 * 128**3)


@scenario(90)
def throughput_images(stage: Stage) -> str:
    """Batches of 64 images, 37 MiB."""
    return _sweep(stage, 64, 3 * 224**2)


@scenario(90)
def throughput_tiny(stage: Stage) -> str:
    """Batches of 8 KiB."""
    return _sweep(stage, 8, 256)


@dataclass
class _Files:
    """Each is dropped from the page cache before it is read, where the system allows that."""

    paths: list[Path]

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> int:
        with open(self.paths[index % len(self.paths)], "rb") as file:
            if advise := getattr(os, "posix_fadvise", None):
                advise(file.fileno(), 0, 0, vars(os)["POSIX_FADV_DONTNEED"])
            return zlib.crc32(file.read())


@scenario(300, needs="path")
def throughput_storage(stage: Stage) -> str:
    """Files of 1 MiB in the folder of --path, written once and read by a range of workers."""
    draws = np.random.default_rng(stage.options.seed)
    with tempfile.TemporaryDirectory(prefix="sturdyloader-stress-", dir=stage.options.path) as name:
        paths, checksums = [Path(name, str(n)) for n in range(stage.scaled(64))], []
        for path in paths:
            with open(path, "wb") as file:
                checksums.append(zlib.crc32(content := draws.bytes(MIB)))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

        def checked(found: Any, path: Path, wanted: int) -> None:
            if found != wanted:
                raise Failed(f"{path} was read with other bytes than were written.")

        for workers in _worker_counts(stage.options, MIB):
            found = stage.loader(_Files(paths), None, num_workers=workers)
            reads = map(checked, found, itertools.cycle(paths), itertools.cycle(checksums))
            measure(stage, reads, workers, stage.scaled(1), 2 * workers)
            del found, reads  # its workers end before the folder goes
    best = max(stage.throughput, key=lambda point: point["rate"])
    return f"{number_text(best['rate'])} MiB/s with {counted(int(best['workers']), 'worker')}"


def _nnunet(name: str) -> Any:
    return pkgutil.resolve_name(f"nnunetv2.{name}")


def _write_case(path: Path, seed: int) -> None:
    """A smooth image with noise, which compresses like a real one, and nested balls as labels."""
    draws = torch.Generator().manual_seed(seed)
    coarse = torch.randn(1, _CHANNELS, 12, 12, 12, generator=draws)
    image = torch.nn.functional.interpolate(coarse, _CASE, mode="trilinear")[0]
    image += 0.1 * torch.randn(image.shape, generator=draws)
    x, y, z = np.ix_(*(np.linspace(-1, 1, side, dtype=np.float32) ** 2 for side in _CASE))
    labels = np.ceil((_LABELS - 1) * (1 - x - y - z)).clip(0).astype(np.int16)[None]
    places = {n: np.argwhere(labels[:, ::4, ::4, ::4] == n) * 4 for n in range(1, _LABELS)}
    files = _nnunet("training.dataloading.nnunet_dataset")
    store = files.nnUNetDatasetBlosc2
    layout = getattr(files, "comp_blosc2_params", None) or store.comp_blosc2_params
    blocks, chunks = layout(tuple(image.shape), _PATCH, 4)
    label_blocks, label_chunks = layout(labels.shape, _PATCH, 2)
    contents = image.numpy(), labels, {"class_locations": places}
    try:
        store.save_case(*contents, str(path), chunks, blocks, label_chunks, label_blocks)
    except (OSError, RuntimeError) as error:  # blosc2's errors do not give the cause
        raise Skipped(
            f"it cannot write a case of {size_text(contents[0].nbytes)} ({error}). Check the free "
            "space in TMPDIR, and `ulimit -f`."
        ) from None


def _source(folder: Path, seed: int) -> Any:
    """The training loader of a 3d_fullres configuration, as nnUNetTrainer sets it up."""
    loader = _nnunet("training.dataloading.data_loader:nnUNetDataLoader")
    trainer = _nnunet("training.nnUNetTrainer.nnUNetTrainer:nnUNetTrainer")
    enlarge = _nnunet("training.data_augmentation.compute_initial_patch_size:get_patch_size")
    names = {"background": 0} | {str(n): n for n in range(1, _LABELS)}
    labels = _nnunet("utilities.label_handling.label_handling:LabelManager")(names, None)
    angles, scales = (-math.pi / 6, math.pi / 6), [[0.5**level] * 3 for level in range(5)]
    transforms = trainer.get_training_transforms(
        _PATCH, angles, scales, (0, 1, 2), False, [False] * _CHANNELS
    )
    pkgutil.resolve_name("blosc2").set_nthreads(1)  # its threads would not survive a fork
    _write_case(folder / "case", seed)
    cases = _nnunet("training.dataloading.nnunet_dataset:nnUNetDatasetBlosc2")(str(folder))
    drawn = enlarge(_PATCH, angles, angles, angles, (0.85, 1.25))
    return loader(cases, _BATCH_SIZE, drawn, _PATCH, labels, 0.33, transforms=transforms)


def _check(batch: dict[str, Any]) -> None:
    """The bytes are random, so only the shape and a part of the values can be checked."""
    if (shape := tuple(batch["data"].shape)) != (_BATCH_SIZE, _CHANNELS, *_PATCH):
        raise Failed(f"a batch has the shape {shape}.")
    if not batch["data"][..., ::8, ::8, :].isfinite().all():
        raise Failed("a batch has values that are not finite.")


@scenario(300)
def throughput_nnunet(stage: Stage) -> str:
    """nnU-Net's augmented 3d batches, for a range of worker counts."""
    if importlib.util.find_spec("nnunetv2") is None:
        raise Skipped("nnU-Net is not installed. To get it: pip install nnunetv2")
    fitting = (stage.options.memory - _TRAINER_BYTES) // _WORKER_BYTES
    if fitting < 1:
        raise Skipped(f"it needs {size_text(_TRAINER_BYTES + _WORKER_BYTES)} of memory to spare.")
    # Importing nnU-Net makes torch's compiler create a folder, by default in TMPDIR.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(stage.scratch / "inductor")
    try:
        source = _source(stage.scratch, stage.options.seed)
    except (ImportError, AttributeError, TypeError) as error:
        raise Skipped(f"it needs a working nnU-Net 2.6 or later ({error}).") from None
    cores = min(stage.options.cpus, MOST_WORKERS)
    for workers in doublings(min(cores, fitting)):
        with stage.augmenter(source, workers) as augmenter:
            batches = map(_check, augmenter)
            # A batch with a rotation takes many times as long, so a few would mislead.
            measure(stage, batches, workers, stage.scaled(2), stage.scaled(6) * workers)
    rates = ", ".join(
        f"{number_text(each['rate'])} with {each['workers']}" for each in stage.throughput
    )
    return f"batches/s by workers: {rates}" + " (no memory for more)" * (fitting < cores)
