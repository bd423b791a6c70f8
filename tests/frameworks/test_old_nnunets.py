"""The real data loaders of earlier releases, called as their trainers call them."""

import importlib
import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import in_forked_trainer, take

import sturdyloader

pytestmark = pytest.mark.slow

RELEASES = ["nnunet-1.7.1", "nnunetv2-2.2.1", "nnunetv2-2.4.2", "nnunetv2-2.5.2", "nnunetv2-2.6.2"]
KEYS = ["a", "b", "c"]
PATCH = np.array([8, 12, 12])


def write_case(folder, key, release, image=0.5, label=1):
    data, seg = np.full((1, 6, 9, 9), image, np.float32), np.full((1, 6, 9, 9), label, np.int8)
    arrays = {"data": np.vstack([data, seg])} if "-1." in release else {"data": data, "seg": seg}
    np.savez(folder / f"{key}.npz", **arrays)
    (folder / f"{key}.pkl").write_bytes(pickle.dumps({"class_locations": {1: []}}))


class Trainer:
    classes = (1, 2)

    def __init__(self, release, folder, transform):
        self.release, self.folder, self.transform = release, str(folder), transform
        self.log_file = folder / "log.txt"

    def print_to_log_file(self):
        raise NotImplementedError

    def module(self, name):
        return importlib.import_module(f"{self.release.partition('-')[0]}.{name}")

    def start(self):
        """Return an augmenter that has started, with `transform` where this release has it."""
        import batchgenerators.dataloading.multi_threaded_augmenter as ordered
        import batchgenerators.dataloading.nondet_multi_threaded_augmenter as unordered

        if "-1." in self.release:
            loading = self.module("training.dataloading.dataset_loading")
            cases = loading.load_dataset(self.folder)
            source = loading.DataLoader3D(cases, PATCH, PATCH, 2, pad_mode="constant")
            augmenter = ordered.MultiThreadedAugmenter(
                source, self.transform, 1, 2, seeds=np.array([1])
            )
            augmenter.restart()
            return augmenter
        manager = self.module("utilities.label_handling.label_handling").LabelManager
        arguments = 2, PATCH, PATCH, manager({"background": 0, "one": 1, "two": 2}, None)
        datasets = self.module("training.dataloading.nnunet_dataset")
        options = {"transforms": self.transform} if self.release >= "nnunetv2-2.5" else {}
        if self.release >= "nnunetv2-2.6":
            loader = self.module("training.dataloading.data_loader").nnUNetDataLoader
            source = loader(datasets.nnUNetDatasetNumpy(self.folder), *arguments, **options)
        else:
            loader = self.module("training.dataloading.data_loader_3d").nnUNetDataLoader3D
            source = loader(datasets.nnUNetDataset(self.folder), *arguments, **options)
        if options:
            augmenter = unordered.NonDetMultiThreadedAugmenter(source, None, 1)
        else:
            package = "training.data_augmentation.custom_transforms"
            wrapper = self.module(f"{package}.limited_length_multithreaded_augmenter")
            augmenter = wrapper.LimitedLenWrapper(
                250, data_loader=source, transform=self.transform, num_processes=1
            )
        augmenter._start()
        return augmenter


def fussy(**batch):
    if (batch["image" if "image" in batch else "data"] == 42).any():
        raise ArithmeticError
    return batch


def draw(trainer, count=60):
    augmenter = trainer.start()
    try:
        return {str(key) for batch in take(augmenter, count) for key in batch["keys"]}
    finally:
        augmenter._finish()


@pytest.mark.parametrize("release", RELEASES)
def test_cases_are_named_checked_replaced_and_restarts_logged(release, tmp_path):
    home = Path(sys.prefix, "old", release)
    if not home.exists():
        pytest.skip(f"{release} is missing: `make test-slow` installs it")

    def main():
        for name in [name for name in sys.modules if name.startswith("nnunet")]:
            del sys.modules[name]
        sys.path.insert(0, str(home))
        sturdyloader.install()
        for key in KEYS:
            write_case(tmp_path, key, release)
        trainer = Trainer(release, tmp_path, fussy)
        assert trainer.module("training.dataloading").__file__.startswith(str(home))

        augmenter = trainer.start()
        augmenter.next()
        os.kill(augmenter._processes[0].pid, 9)
        assert {str(key) for batch in take(augmenter, 60) for key in batch["keys"]} == set(KEYS)
        augmenter._finish()
        assert "died (SIGKILL)" in trainer.log_file.read_text()

        named = re.escape(f"case 'b' ({tmp_path / 'b.npz'})")
        for spoilt, kind in [
            ({"label": 3}, sturdyloader.BadBatch),
            ({"image": np.inf}, sturdyloader.BadBatch),
            ({"image": 42}, ArithmeticError),
            (None, Exception),
        ]:
            write_case(tmp_path, "b", release, **spoilt or {})
            if spoilt is None:
                os.truncate(tmp_path / "b.npz", 100)
            sturdyloader.install(sturdyloader.Policy())
            with pytest.raises(kind, match=named):
                draw(trainer)
            sturdyloader.install(sturdyloader.Policy(on_error="replace"))
            assert draw(trainer) == {"a", "c"}

    in_forked_trainer(main)
