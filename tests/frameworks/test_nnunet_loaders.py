"""nnU-Net's real data loaders, labels and transforms, without a network."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import blosc2
import numpy as np
import pytest
import torch
from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
from nnunet_data import SPOILERS, cases_of, dataset_of, filled, read, rewrite, truncate, variables
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerDA5 import (
    nnUNetTrainerDA5,
)
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from sources import Accident, block, no_accident, segfault
from support import exact, in_forked_trainer, seed_everything, take, wait_until

from sturdyloader import (
    BadBatch,
    NonDetMultiThreadedAugmenter,
    Policy,
    WorkerCrashed,
    WorkerHung,
    install,
)
from sturdyloader.engine.runtime import runtime_of

PLAIN = {"background": 0, "middle": 1, "bright": 2}
LABEL_SETS = {
    "plain": (PLAIN, 2),
    "ignore": (PLAIN | {"ignore": 3}, 3),
    "regions": ({"background": 0, "all": [1, 2, 5], "core": [2, 5]}, 5),
}


class Unlucky(nnUNetDatasetBlosc2):
    accident = staticmethod(no_accident)

    def load_case(self, identifier):
        self.accident(str(identifier))
        return super().load_case(identifier)


def source_for(folder, labels=PLAIN, previous=None, accident=no_accident, size=2, **options):
    manager = LabelManager(labels, [1, 2] if "all" in labels else None)
    transforms = nnUNetTrainer.get_validation_transforms(
        [[1, 1, 1], [0.5, 0.5, 0.5]],
        previous is not None,
        manager.foreground_labels,
        manager.foreground_regions if manager.has_regions else None,
        manager.ignore_label,
    )
    dataset = Unlucky(str(cases_of(folder)), None, previous and str(previous))
    dataset.accident = accident
    patch = (26, 34, 34)  # larger than the cases, so that it is padded
    return nnUNetDataLoader(dataset, size, patch, patch, manager, transforms=transforms, **options)


def augmenter(source, workers=0, checks=None, **settings):
    """The same code loads without workers, and forks take most of a test's time."""
    policy = Policy(**{"fast_augmentation": "on"} | settings)
    return NonDetMultiThreadedAugmenter(source, None, workers, policy=policy, checks=checks)


def keys_in(loader, count=None):
    """Workers draw by chance, and so need more batches to show every case."""
    seed_everything()
    count = count or (40 if loader.num_processes else 12)
    with loader:
        return {str(key) for batch in take(loader, count) for key in batch["keys"]}


def error_from(loader, kind):
    with pytest.raises(kind) as caught:
        keys_in(loader, 10_000)
    return caught.value


ALL = {f"case{number}" for number in range(5)}


@pytest.mark.parametrize("name", LABEL_SETS)
def test_the_data_sets_own_labels_pass_and_others_do_not(folder, name):
    labels, highest = LABEL_SETS[name]
    path = cases_of(folder) / "case1_seg.b2nd"
    rewrite(path, filled(highest))
    source = source_for(folder, labels)
    source.get_bbox = lambda shape, *_: ([0, 0, 0], source.patch_size)  # no class is sampled
    assert keys_in(augmenter(source)) == ALL
    rewrite(path, filled(4))
    error = error_from(augmenter(source, 1), BadBatch)
    assert (error.sample, error.field, error.value) == ("case1", "label", 4)
    assert error.count == (read(path) == 4).sum()
    assert max(error.allowed) == highest


def test_a_cascades_previous_stage_is_checked_too(folder):
    previous = folder / "previous"
    previous.mkdir()
    for key in ALL:
        segmentation = read(cases_of(folder) / f"{key}_seg.b2nd")[0].clip(0)
        blosc2.asarray(segmentation, urlpath=str(previous / f"{key}.b2nd"))
    assert keys_in(augmenter(source_for(folder, previous=previous))) == ALL
    rewrite(previous / "case2.b2nd", filled(9))
    error = error_from(augmenter(source_for(folder, previous=previous)), BadBatch)
    assert (error.sample, error.field, error.value) == ("case2", "previous stage", 9)
    assert str(error).startswith(f"case 'case2' ({previous / 'case2.b2nd'}) failed")
    truncate(previous / "case2.b2nd")
    error = error_from(augmenter(source_for(folder, previous=previous)), Exception)
    assert f"cannot be read is {previous / 'case2.b2nd'}" in error.__notes__[0]


@pytest.mark.parametrize("name", ["case1.b2nd", "case1_seg.b2nd", "case1.pkl"])
def test_the_file_that_cannot_be_read_is_named(folder, name):
    truncate(path := cases_of(folder) / name)
    assert str(path) in error_from(augmenter(source_for(folder)), Exception).__notes__[0]
    loader = augmenter(source_for(folder), on_error="replace")
    assert keys_in(loader) == ALL - {"case1"}
    assert loader.stats().skipped_samples[0].description == f"case 'case1' ({path})"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_case_comes_back_with_its_file(folder, workers, warnings_logged):
    away = (path := cases_of(folder) / "case1.b2nd").with_name("away")
    with augmenter(
        source_for(folder), workers, on_error="replace", fast_augmentation="auto"
    ) as loader:
        path.rename(away)
        wait_until(lambda: next(loader) and loader.stats().skipped)
        away.rename(path)
        wait_until(lambda: "case1" in next(loader)["keys"] and not loader.stats().skipped, 30)
    assert any("can be read again" in line for line in warnings_logged())


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_outage_of_the_whole_storage_is_waited_out(folder, comes_back, warnings_logged):
    cases, away = cases_of(folder), folder / "away"
    patience = 60 if comes_back else 1
    with augmenter(source_for(folder), 1, on_error="replace", stall_timeout=patience) as loader:
        take(loader, 10)
        cases.rename(away)
        with ThreadPoolExecutor(1) as trainer:
            batches = trainer.submit(take, loader, 60)
            wait_until(lambda: any("storage seems to be away" in t for t in warnings_logged()))
            if comes_back:
                away.rename(cases)
                assert {key for batch in batches.result()[20:] for key in batch["keys"]} == ALL
                assert loader.stats().skipped == 0
            else:
                assert f"cannot be read is {cases}" in batches.exception().__notes__[0]


def test_a_run_stops_once_more_than_half_of_the_cases_are_out(folder):
    for key in ("case0", "case1"):
        SPOILERS["nan"](cases_of(folder), key)
    assert len(keys_in(augmenter(source_for(folder), on_error="replace"))) == 3
    SPOILERS["nan"](cases_of(folder), "case2")
    error = error_from(augmenter(source_for(folder), 1, on_error="replace"), BadBatch)
    assert "3 of 5 samples, which is more than half" in error.__notes__[-1]


@pytest.mark.parametrize(("workers", "fast"), [(0, "off"), (1, "on")])
@pytest.mark.parametrize("spoiler", ["label", "nan", "huge", "shape"])
def test_a_bad_case_is_named_and_one_switch_turns_that_off(folder, spoiler, workers, fast):
    SPOILERS[spoiler](cases_of(folder), "case3")
    error = error_from(augmenter(source_for(folder), workers, fast_augmentation=fast), BadBatch)
    assert error.sample == "case3"
    assert str(cases_of(folder) / "case3.b2nd") in str(error)
    assert (
        keys_in(augmenter(source_for(folder), fast_augmentation=fast, nnunet_checks=False)) == ALL
    )


def test_a_case_with_other_channels_is_blamed_and_not_its_neighbours(folder):
    SPOILERS["channels"](cases_of(folder), "case3")
    loader = augmenter(source_for(folder), on_error="replace")
    assert keys_in(loader) == ALL - {"case3"}
    assert [each.sample for each in loader.stats().skipped_samples] == ["case3"]


class Enriched(nnUNetDatasetBlosc2):
    """It adds a channel, a label of its own, and values that no normalisation leaves."""

    def load_case(self, identifier):
        image, labels, previous, properties = super().load_case(identifier)
        image = np.concatenate([image[:], 1e6 * image[:]])
        return image, np.where(labels[:] == 0, 99, labels[:]), previous, properties


def repair(image, segmentation):
    return {"image": image.nan_to_num(), "segmentation": segmentation.clip(max=2)}


@pytest.mark.parametrize("fast", ["on", "off"])
@pytest.mark.parametrize("name", ["dataset", "transform", "fewer labels", "preprocessor"])
def test_data_that_a_trainers_own_code_makes_or_repairs_passes_as_on_stock(folder, name, fast):
    source = source_for(folder, {"background": 0, "one": 1} if name == "fewer labels" else PLAIN)
    if name == "dataset":
        source._data.__class__ = Enriched
    elif name == "transform":
        SPOILERS["nan"](cases_of(folder), "case1")
        SPOILERS["label"](cases_of(folder), "case2")
        source.transforms.transforms.insert(0, repair)
    elif name == "preprocessor":
        plans = dataset_of(folder) / "nnUNetPlans.json"
        plans.write_text(plans.read_text().replace("DefaultPreprocessor", "OwnPreprocessor"))
        for key in ALL:
            SPOILERS["channels"](cases_of(folder), key)
        SPOILERS["huge"](cases_of(folder), "case3")

    runs = []
    for loader in source, augmenter(source, fast_augmentation=fast):
        seed_everything()
        runs.append(take(loader, 8))
    assert {key for batch in runs[0] for key in batch["keys"]} == ALL
    assert exact(runs[0]) == exact(runs[1])


def test_a_nan_that_a_trainers_own_code_makes_still_stops_the_run(folder):
    source = source_for(folder)
    load = source._data.load_case
    source._data.load_case = lambda key: (load(key)[0][:] * np.float32("nan"), *load(key)[1:])
    assert "such as nan" in str(error_from(augmenter(source), BadBatch))


def test_large_values_are_valid_where_nothing_normalises_them(folder):
    SPOILERS["huge"](cases_of(folder), "case3")
    plans = dataset_of(folder) / "nnUNetPlans.json"
    plans.write_text(plans.read_text().replace("ZScoreNormalization", "NoNormalization"))
    assert keys_in(augmenter(source_for(folder))) == ALL
    rewrite(cases_of(folder) / "case3.b2nd", filled(1e30))
    assert error_from(augmenter(source_for(folder)), BadBatch).sample == "case3"


def fail():
    raise OSError("stale handle")


def test_an_exception_names_the_case_and_its_file(folder, tmp_path):
    source = source_for(folder, accident=Accident(tmp_path, fail, {"case2"}, None))
    (note,) = error_from(augmenter(source, 1), OSError).__notes__
    assert f"case 'case2' ({cases_of(folder) / 'case2.b2nd'}" in note


@pytest.mark.parametrize(("action", "kind"), [(segfault, WorkerCrashed), (block, WorkerHung)])
def test_a_case_that_always_kills_is_named(folder, tmp_path, action, kind, warnings_logged):
    source = source_for(folder, accident=Accident(tmp_path, action, {"case2"}, None))
    error = error_from(augmenter(source, 1, hang_timeout=0.75, start_method="fork"), kind)
    assert error.sample == "case2"
    assert "3 workers in a row, loaded alone" in str(error)
    assert "load_case" in error.stack
    file = str(cases_of(folder) / "case2.b2nd")
    assert file in str(error)
    assert file in warnings_logged()[0]


def test_a_case_that_kills_once_is_not_blamed(folder, tmp_path):
    loader = augmenter(source_for(folder, accident=Accident(tmp_path, segfault, {"case2"})), 1)
    assert keys_in(loader, 60) == ALL
    assert [fault.sample for fault in loader.stats().faults] == ["case2"]


@pytest.mark.parametrize(("on_error", "workers"), [("skip", 1), ("replace", 2)])
def test_carrying_on_draws_full_batches_from_the_good_cases(folder, tmp_path, on_error, workers):
    SPOILERS["nan"](cases_of(folder), "case0")
    SPOILERS["truncated"](cases_of(folder), "case1")
    accident = Accident(tmp_path, segfault, {"case2"}, None)
    odds = [0.3, 0.3, 0.2, 0.1, 0.1]
    source = source_for(folder, accident=accident, size=12, sampling_probabilities=odds)
    with augmenter(
        source, workers, on_error=on_error, max_skipped=None, start_method="fork"
    ) as loader:
        batches = take(loader, 15)
    assert {str(key) for batch in batches for key in batch["keys"]} == {"case3", "case4"}
    assert all(len(batch["data"]) == 12 and batch["data"].isfinite().all() for batch in batches)
    assert {each.sample for each in loader.stats().skipped_samples} == {"case0", "case1", "case2"}


def test_when_no_case_is_good_the_real_error_comes(folder):
    for key in ALL:
        SPOILERS["nan"](cases_of(folder), key)
    loader = augmenter(source_for(folder), on_error="replace", max_skipped=None)
    assert error_from(loader, BadBatch).sample in ALL


def test_the_users_own_checks_name_cases_too(folder):
    loader = augmenter(source_for(folder), checks=[lambda batch: "case4" not in batch["keys"]])
    assert str(error_from(loader, BadBatch)).startswith("case 'case4' (")


def test_without_workers_the_batches_and_the_source_are_as_without_sturdyloader(folder):
    def main():
        source = source_for(folder)
        before = dict(vars(source)), dict(vars(source._data))
        runs = []
        for prepare in (lambda: None, install):
            prepare()
            seed_everything()
            runs.append(exact(take(SingleThreadedAugmenter(source, None), 5)))
        assert runs[0] == runs[1]
        for old, new in zip(before, (vars(source), vars(source._data)), strict=True):
            assert old.keys() == new.keys()
            assert all(old[name] is new[name] for name in old)

    in_forked_trainer(main)


@pytest.mark.parametrize(
    ("configuration", "cls", "workers"),
    [("2d", nnUNetTrainer, "0"), ("3d_fullres", nnUNetTrainerDA5, "1")],
)
def test_a_trainers_own_loaders_raise_no_false_alarm(folder, configuration, cls, workers):
    def main():
        os.environ.update(variables(folder, nnUNet_n_proc_DA=workers))
        install()
        plans, description = (
            json.loads((dataset_of(folder) / name).read_text())
            for name in ("nnUNetPlans.json", "dataset.json")
        )
        plans["continue_training"] = False
        trainer = cls(plans, configuration, 0, description, torch.device("cpu"))
        trainer._set_batch_size_and_oversample()
        loaders = trainer.get_dataloaders()
        assert all(len(take(loader, 15)) == 15 for loader in loaders)
        return [runtime_of(loader).stats().batches for loader in loaders]

    assert in_forked_trainer(main) == [16, 16]


@pytest.mark.slow
def test_clean_workers_get_the_same_knowledge(folder):
    SPOILERS["label"](cases_of(folder), "case3")
    source = source_for(folder)
    source._data = nnUNetDatasetBlosc2(str(cases_of(folder)))
    assert error_from(augmenter(source, 1, start_method="clean"), BadBatch).sample == "case3"
