"""Datasets made of the packages that people use, with workers killed on the way."""

import os
import time

import numpy as np
import pytest
import torch
from sources import Accident, Calling, kill, no_accident
from support import exact, in_forked_trainer, seed_everything, slow, take
from torch.utils.data import DataLoader as Stock

from sturdyloader import DataLoader, Policy, StatefulDataLoader, WorkerCrashed

os.environ.update(HF_HUB_OFFLINE="1", NO_ALBUMENTATIONS_UPDATE="1")  # they would go online
pytestmark = pytest.mark.xdist_group("datasets")  # so that only one process imports them
EXACT = Policy(on_replay_failure="raise")


class Images:
    def __init__(self, transform, accident=no_accident):
        self.transform, self.accident = transform, accident

    def __len__(self):
        return 20

    def __getitem__(self, index):
        image = self.transform(np.arange(768, dtype=np.float32).reshape(16, 16, 3) / 768)
        self.accident(index)
        return torch.tensor(np.array(image))


def monai_pipeline():
    from monai import transforms as t

    either = t.OneOf([t.RandFlip(0.5), t.RandShiftIntensity(0.1, prob=1)])
    return t.Compose(
        [t.RandGaussianNoise(1), either, t.RandRotate(0.3, prob=0.5)]
    ).set_random_state(1)


def albumentations_pipeline():
    import albumentations as a

    either = a.OneOf([a.HorizontalFlip(), a.GaussNoise()])
    steps = a.Compose([a.RandomCrop(9, 9), either, a.RandomBrightnessContrast()], seed=1)
    return lambda image: steps(image=image)["image"]


@pytest.mark.parametrize("pipeline", [monai_pipeline, albumentations_pipeline])
def test_augmentations_are_exact_after_kills_and_a_resume(pipeline, tmp_path):
    def run(kind, accident=no_accident):
        dataset = Images(pipeline(), accident)
        seed_everything()
        return kind(dataset, 2, num_workers=2)

    wanted = exact(list(run(Stock)))
    assert len({batch[-1] for batch in wanted[1]}) >= 5
    assert exact(list(run(DataLoader, Accident(tmp_path, kill, {7, 13})))) == wanted
    with run(StatefulDataLoader) as loader:
        first, state = take(loader, 5), loader.state_dict()
    with run(StatefulDataLoader) as loader:
        loader.load_state_dict(state)
        assert exact([*first, *loader]) == wanted


def test_a_lone_monai_transform_that_seldom_applies_is_exact_after_a_kill(tmp_path):
    from monai.transforms import RandShiftIntensity

    def epoch(kind, accident=no_accident):
        shift = RandShiftIntensity(1.0, prob=0.1).set_random_state(0)
        dataset = Calling(lambda index: accident(index) or float(shift(torch.zeros(1))), 120)
        seed_everything()
        return torch.cat(list(kind(dataset, 2, num_workers=1)))

    assert (wanted := epoch(Stock))[48:].any()
    assert torch.equal(epoch(DataLoader, Accident(tmp_path, kill, {47})), wanted)


def test_a_broken_volume_is_named_with_its_file_and_root_cause(tmp_path):
    import nibabel
    from monai.data import Dataset
    from monai.transforms import LoadImaged

    from sturdyloader import MonaiDataLoader

    paths = [tmp_path / f"patient{number}.nii.gz" for number in range(4)]
    for path in paths:
        nibabel.save(nibabel.Nifti1Image(np.random.rand(20, 20, 20), np.eye(4)), path)
    os.truncate(paths[2], 3000)
    dataset = Dataset([{"image": path} for path in paths], LoadImaged("image"))
    with MonaiDataLoader(dataset, num_workers=1, policy=Policy(on_error="skip")) as loader:
        assert len(list(loader)) == 3
    (skipped,) = loader.stats().skipped_samples
    assert "caused by EOFError" in skipped.cause
    assert str(paths[2]) in skipped.description


def test_a_crash_stops_the_trainer_through_monais_buffer_thread(tmp_path):
    from monai.data import ThreadBuffer

    def train():
        dataset = Images(np.copy, Accident(tmp_path, kill, {9}, times=None))
        try:
            return len(list(ThreadBuffer(DataLoader(dataset, num_workers=1))))
        except RuntimeError as error:
            return type(error).__name__, error.sample

    assert in_forked_trainer(train) == ("WorkerCrashed", 9)


def passing(accident, key):
    return lambda row: accident(row[key]) or row


@pytest.mark.parametrize("resampled", [False, True])
def test_a_shuffled_webdataset_is_replayed_exactly(resampled, tmp_path):
    import webdataset

    shards = [str(tmp_path / f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(shards):
        with webdataset.TarWriter(path) as writer:
            for row in range(shard, 120, 4):
                writer.write({"__key__": str(row), "cls": row})
    accident = Accident(tmp_path, kill, {60, 61, 62, 63})
    rows = webdataset.WebDataset(shards, resampled=resampled, shardshuffle=not resampled and 4)
    rows = rows.decode().map(passing(accident, "cls")).shuffle(10).to_tuple("cls")
    rows = rows.with_epoch(60) if resampled else rows
    with DataLoader(rows, None, num_workers=2, policy=EXACT) as loader:
        seen = [number for (number,) in loader]
    assert loader.stats().restarts >= 1
    assert len(seen) == 120
    assert resampled or sorted(seen) == list(range(120))


def hugging_face_stream(accident):
    import datasets

    table = datasets.Dataset.from_dict({"id": range(200)})
    return table.to_iterable_dataset(4).shuffle(seed=1, buffer_size=16).map(passing(accident, "id"))


def test_a_shuffled_hugging_face_stream_is_exact(tmp_path):
    wanted = list(Stock(hugging_face_stream(no_accident), None, num_workers=2))
    stream = hugging_face_stream(Accident(tmp_path, kill, {wanted[n]["id"] for n in (50, 151)}))
    assert list(DataLoader(stream, None, num_workers=2, policy=EXACT)) == wanted


@pytest.fixture(scope="module")
def order():
    return [row["id"] for row in Stock(hugging_face_stream(no_accident), None, num_workers=1)]


@pytest.mark.parametrize("setting", ["auto", slow("reseed")])
def test_one_that_is_too_long_to_replay_loses_its_buffer_only_if_told_to(setting, tmp_path, order):
    stream = hugging_face_stream(Accident(tmp_path, kill, {order[150]}))
    # A stream that is still within its first moments is restored from its start, which is exact.
    stream = stream.map(lambda row: time.sleep(0.003) or row)
    policy = Policy(replay_timeout=1e-6, on_replay_failure=setting)
    with DataLoader(stream, None, num_workers=1, policy=policy) as loader:
        if setting == "auto":
            with pytest.raises(WorkerCrashed, match="a replay is out of reach"):
                list(loader)
            return
        seen = [row["id"] for row in loader]
    assert seen[:150] == order[:150]
    assert len(set(seen)) >= 200 - 2 * 16
    assert "shuffle buffer, may be lost" in loader.stats().inexact_recoveries[0].consequence


@pytest.mark.parametrize("workers", [slow(0), 1])
def test_it_resumes_after_a_long_epoch_that_was_set_in_shared_memory(workers):
    def loader():
        options = {"persistent_workers": bool(workers), "policy": Policy(replay_timeout=1e-6)}
        return StatefulDataLoader(
            hugging_face_stream(no_accident), 8, num_workers=workers, **options
        )

    def epoch(loader, number):
        loader.dataset.set_epoch(number)
        return exact(list(loader))

    with loader() as first, loader() as resumed:
        assert epoch(first, 0) != epoch(first, 1)
        resumed.load_state_dict(first.state_dict())
        assert [epoch(resumed, 2), epoch(resumed, 3)] == [epoch(first, 2), epoch(first, 3)]


@pytest.mark.parametrize("done", [0, 3])
def test_without_workers_a_resume_leaves_its_later_epochs_whole(done):
    first, resumed = (StatefulDataLoader(hugging_face_stream(no_accident), 8) for _ in range(2))
    wanted = list(first)
    if done:
        take(first, done)
    resumed.load_state_dict(first.state_dict())
    assert exact([*resumed, *resumed]) == exact(wanted[done:] + wanted)
