"""nnU-Net's real loader and transforms give the same batches with fast augmentation as without."""

import dataclasses
import functools
import importlib
import logging
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl
from batchgenerators.dataloading import nondet_multi_threaded_augmenter as stock_augmenters
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.spatial import spatial
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunet_data import SPOILERS, rewrite
from nnunet_pipelines import PIPELINES
from nnunetv2.training.dataloading import data_loader
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from support import (
    environment,
    exact,
    in_forked_trainer,
    kill_worker,
    run,
    seed_everything,
    slow,
    started,
    take,
    write_script,
)

import sturdyloader
from sturdyloader import BadBatch, NonDetMultiThreadedAugmenter, Policy
from sturdyloader.nnunet.augmentation.acceleration import accelerate
from sturdyloader.randomness import rng

# In one process with `test_fast_kernels`, so that only one compiles the kernels.
pytestmark = pytest.mark.xdist_group("kernels")

SMALL = {
    2: ((3, 30, 45), (32, 24)),
    3: ((20, 25, 14), (16, 16, 16)),
    "thin": ((9, 30, 40), (4, 32, 24)),
}


def small(name="3 labels"):
    full = PIPELINES[name]
    shape, patch = SMALL["thin" if name == "anisotropic" else len(full.patch)]
    return dataclasses.replace(full, shape=shape, patch=patch, batch_size=2)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    small().write_cases(folder := tmp_path_factory.mktemp("cases"), 3)
    return folder


@pytest.fixture
def source(written, tmp_path):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    return small().source(tmp_path)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "sturdyloader")
    return lambda: [line for line in caplog.messages if "fast augmentation" in line]


def augmenter(source, workers=1, seeds=None, **settings):
    return NonDetMultiThreadedAugmenter(
        source, None, workers, seeds=seeds, policy=Policy(**settings)
    )


def assert_same_batches(ours, stock):
    voxels = different = 0
    for got, wanted in zip(ours, stock, strict=True):
        assert (list(got), list(got["keys"])) == (list(wanted), list(wanted["keys"]))
        for labels in zip(got["target"], wanted["target"], strict=True):
            assert exact(labels[0])[:4] == exact(labels[1])[:4]
            different += (labels[0] != labels[1]).sum()
            voxels += labels[0].numel()
        assert exact(got["data"])[:4] == exact(wanted["data"])[:4]
        assert (got["data"] - wanted["data"]).abs().max() < 1e-3
    assert different < voxels / 100_000


def batches_of(source, count, **settings):
    """With `settings` from our augmenter, and otherwise from the loader itself."""
    loader = augmenter(source, 0, **settings) if settings else source
    seed_everything(3)
    return [next(loader) for _ in range(count)]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("3 labels", "2d", "cascade", "validation") else slow(name)
        for name in PIPELINES
        if not name.endswith("0 labels")
    ],
)
def test_a_hundred_samples_are_the_same(name, tmp_path, said):
    small(name).write_cases(tmp_path, 3)
    ours = batches_of(small(name).source(tmp_path), 50, fast_augmentation="on")
    draws = rng.capture()
    assert_same_batches(ours, batches_of(small(name).source(tmp_path), 50))
    assert rng.capture() == draws
    (line,) = said()
    assert "is on for reading, " in line
    assert set(re.findall(r"\((.*?)\)", line)) <= {"no kernel"}


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_stock_augmenters_batches_and_survive_a_kill(source, method, capfd):
    stock = stock_augmenters.NonDetMultiThreadedAugmenter(source, None, 1, 2, [5], wait_time=0.001)
    wanted = [{**batch, "data": batch["data"].clone()} for batch in take(stock, 12)]
    stock._finish()
    with augmenter(source, 1, [5], fast_augmentation="on", start_method=method) as loader:
        assert_same_batches(take(loader, 12), wanted)
        kill_worker(loader, 0)
        assert len({batch["data"].sum().item() for batch in take(loader, 20)}) == 20
        assert loader.stats().restarts == 1
    assert "from now on" not in capfd.readouterr().err  # each worker recognises the code anew


@pytest.mark.parametrize(
    ("setting", "workers", "seeds", "is_on"),
    [
        ("auto", 1, None, True),
        ("auto", 1, [1], False),
        ("auto", 0, None, False),
        ("off", 1, None, False),
        (True, 1, [1], True),
    ],
)
def test_when_it_applies(source, said, setting, workers, seeds, is_on):
    with augmenter(source, workers, seeds, fast_augmentation=setting) as loader:
        next(loader)
    assert ["is on" in line for line in said()] == [True] * is_on


def test_it_applies_under_install_and_leaves_the_trainer_as_it_was(source, said):
    def train():
        sturdyloader.install()
        before = rng.capture(), repr(source.transforms), set(vars(source))
        loader = stock_augmenters.NonDetMultiThreadedAugmenter(source, None, 1)
        next(loader)
        loader._finish()
        return said(), before == (rng.capture(), repr(source.transforms), set(vars(source)))

    (line,), is_unchanged = in_forked_trainer(train)
    assert "is on for reading, Spatial" in line
    assert is_unchanged


class OwnGamma(GammaTransform):
    def _apply_to_image(self, img, **params):
        return -super()._apply_to_image(img, **params)


def own_function(**sample):
    return sample | {"image": sample["image"].roll(np.random.randint(5), 1)}


@pytest.mark.parametrize("place", [0, 6])
def test_a_trainers_own_transforms_run_in_their_place(source, said, place):
    source.transforms.transforms[place:place] = own_function, OwnGamma((0.7, 1.5), 0, False, 1, 1)
    assert_same_batches(batches_of(source, 12, fast_augmentation="on"), batches_of(source, 12))
    assert "own_function, OwnGamma (not batchgeneratorsv2's own)" in said()[0]


def test_a_trainers_own_loader_reads_for_itself(source, said):
    class Doubling(nnUNetDataLoader):
        def generate_train_batch(self):
            return (batch := super().generate_train_batch()) | {"data": 2 * batch["data"]}

    source.__class__ = Doubling
    assert_same_batches(batches_of(source, 12, fast_augmentation="on"), batches_of(source, 12))
    assert "is on for Spatial" in said()[0]
    assert "reading (this Doubling works in another way)" in said()[0]


@pytest.mark.parametrize("name", ["3 labels", "DA5"])
def test_images_agree_to_a_thousandth_of_their_size_also_if_flat_and_not_normalised(name, tmp_path):
    """Except after `LocalGamma`, whose exponent of 0.01 makes 0.85 of a rounding error of 1e-7."""
    small(name).write_cases(tmp_path)
    for case in tmp_path.glob("case?.b2nd"):
        rewrite(case, lambda image: 1000 * image.clip(-0.3))
    ours, stock = small(name).source(tmp_path), small(name).source(tmp_path)
    for steps in ours.transforms.transforms, stock.transforms.transforms:
        steps[:] = [each for each in steps if "LocalGamma" not in repr(each)]
    pairs = zip(batches_of(ours, 50, fast_augmentation="on"), batches_of(stock, 50), strict=True)
    for got, wanted in pairs:
        assert (got["data"] - wanted["data"]).abs().max() < wanted["data"].abs().max() / 1000


def test_arguments_without_a_kernel_are_named(source, said):
    source.transforms.transforms[0].mode_image = "nearest"
    assert_same_batches(batches_of(source, 10, fast_augmentation="on"), batches_of(source, 10))
    assert "Spatial (no kernel for mode_image='nearest')" in said()[0]


@pytest.mark.parametrize("magnitude", [(1, 5), lambda patch_size, **_: patch_size[0] / 4])
def test_elastic_deformation_costs_the_other_samples_nothing(source, monkeypatch, magnitude):
    vars(source.transforms.transforms[0]).update(
        p_elastic_deform=0.3, elastic_deform_magnitude=magnitude, p_rotation=1
    )
    stock, warps = batches_of(source, 20), []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name == "grid_sample":
            warps.append(frame.f_locals["input"].shape[1])

    loader = augmenter(source, 0, fast_augmentation="on")
    next(loader)
    seed_everything(3)
    sys.setprofile(count)
    try:
        ours = [next(loader) for _ in range(20)]
    finally:
        sys.setprofile(None)
    assert_same_batches(ours, stock)
    images = warps.count(2)
    assert 0 < images < 20 if callable(magnitude) else images == 0


def test_a_release_that_computes_otherwise_costs_speed_and_not_correctness(
    source, said, monkeypatch
):
    def change(cls, method, alter):
        stock = getattr(cls, method)
        monkeypatch.setattr(cls, method, lambda *args, **named: alter(stock(*args, **named)))

    for module in "batches", "pipeline":  # as for a later release, which its RECORD vouches for
        monkeypatch.setattr(
            f"sturdyloader.nnunet.augmentation.{module}.edit_in", lambda *_, **__: None
        )
    change(GammaTransform, "_apply_to_image", lambda image: image * 1.001)
    change(type(source.transforms.transforms[0]), "_apply_to_segmentation", lambda seg: seg.clip(0))
    change(nnUNetDataLoader, "generate_train_batch", lambda batch: (np.random.rand(), batch)[1])
    assert_same_batches(batches_of(source, 12, fast_augmentation="on"), batches_of(source, 12))
    assert "Spatial, Gamma (the installed release gives other results)" in said()[0]
    assert "Unchanged: reading" in said()[0]


def for_real_cases(stock):
    """A patch that no trial shows: it doubles the first array of a result, if that is large."""

    @functools.wraps(stock)
    def patched(*args, **kwargs):
        result = stock(*args, **kwargs)
        array = result.get("data", result.get("image")) if isinstance(result, dict) else result
        if array.shape[-1] in (16, *range(21, 99)):
            array *= 2
        return result

    return patched


def gamma_of(source):
    steps = (getattr(each, "transform", None) for each in source.transforms.transforms)
    return [each for each in steps if isinstance(each, GammaTransform)][-1]


PATCHES = {  # where, and what then stays as it is
    "loop": (lambda _: nnUNetDataLoader, "generate_train_batch", "reading"),
    "helper of the loop": (lambda _: data_loader, "crop_and_pad_nd", "reading"),
    "helper of a transform": (lambda _: spatial, "crop_tensor", "Spatial"),
    "class": (lambda _: GammaTransform, "_apply_to_image", "Gamma"),
    "inherited method": (lambda _: GammaTransform, "apply", "Gamma"),
    "instance": (gamma_of, "_apply_to_image", "Gamma"),
}


@pytest.mark.parametrize(
    ("name", "is_late"),
    [*((name, True) for name in PATCHES), ("loop", False), ("class", False), ("instance", False)],
)
def test_a_patch_takes_effect_and_costs_only_its_own_part(source, said, monkeypatch, name, is_late):
    find, attribute, part = PATCHES[name]
    monkeypatch.setattr(sturdyloader.text.log, "_written", set())
    loader = augmenter(source, 0, fast_augmentation="on")
    if is_late:
        next(loader)
    owner = find(source)
    monkeypatch.setattr(owner, attribute, for_real_cases(getattr(owner, attribute)))
    seed_everything(3)
    assert_same_batches(take(loader, 8), batches_of(source, 8))
    assert re.search(rf"{part}[^;(]*\(\S*{attribute} is patched\)", said()[-1])
    assert {"reading", "Spatial", "Contrast"} - {part} <= set(
        re.findall(r"\w+", said()[0].partition("Unchanged")[0])
    )


def test_changes_to_the_transforms_take_effect_after_the_first_batch(source):
    next(loader := augmenter(source, 0, fast_augmentation="on"))
    first, second, *_ = steps = source.transforms.transforms
    first.p_elastic_deform, second.apply_probability = 1, 1
    steps.insert(2, own_function)
    seed_everything(3)
    assert_same_batches(take(loader, 4), batches_of(source, 4))


def test_an_edited_container_gets_the_transforms_that_it_was_given(source, said, monkeypatch):
    def apply(self, sample, stock=ComposeTransforms.apply):
        self.transforms[0].p_rotation = float(sample["image"].mean() > 0)
        return stock(self, sample)

    monkeypatch.setattr(ComposeTransforms, "apply", apply)
    assert_same_batches(batches_of(source, 4, fast_augmentation="on"), batches_of(source, 4))
    assert "is on for reading. Unchanged: all in ComposeTransforms (" in said()[0]


def test_a_loader_may_use_its_transforms_as_the_objects_that_they_are(source):
    class Rotating(nnUNetDataLoader):
        def generate_train_batch(self):
            assert isinstance(self.transforms, ComposeTransforms)
            *steps, last = self.transforms.transforms
            self.transforms.transforms = [*steps, own_function, last]
            batch = super().generate_train_batch()
            self.transforms.transforms = [*steps, last]
            return batch

    source.__class__ = Rotating
    assert_same_batches(batches_of(source, 4, fast_augmentation="on"), batches_of(source, 4))


def test_samples_with_other_keys_and_transforms_with_other_attributes_go_to_the_stock_code(
    source, said
):
    def keep(**sample):
        return sample | {"kept": sample["image"]}  # which stock transforms change in place

    def use(kept, **sample):
        return sample | {"image": sample["image"] + kept}

    steps = source.transforms.transforms
    steps[1:1] = keep, GammaTransform((0.5, 0.6), 0, False, 1, 0), use
    steps.insert(1, lambda **sample: sample | {"image": sample["image"].transpose(1, 2)})
    gamma_of(source).only_for = "CT"
    assert_same_batches(batches_of(source, 6, fast_augmentation="on"), batches_of(source, 6))
    assert "Gamma (no kernel for the attribute only_for)" in said()[0]


CASES = {
    "doubles": lambda image, labels, properties: (image.astype("f8"), labels, properties),
    "float labels": lambda image, labels, properties: (image, labels.astype("f4"), properties),
    "shorter labels": lambda image, labels, properties: (image, labels[:, :2], properties),
    "draws": lambda image, labels, properties: (
        image + np.float32(np.random.rand()),
        labels,
        pickle.loads(pickle.dumps(dict.copy(properties))),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_whatever_a_dataset_loads_is_cropped_as_the_stock_loader_does(source, said, name):
    class Own(nnUNetDatasetBlosc2):
        def load_case(self, key):
            image, labels, _, properties = super().load_case(key)
            image, labels, properties = CASES[name](image[:], labels[:], properties)
            return image, labels, None, properties

    source._data.__class__ = Own
    assert_same_batches(batches_of(source, 6, fast_augmentation="on"), batches_of(source, 6))
    assert "is on for reading, Spatial" in said()[0]


def test_a_trainers_own_boxes_get_the_places_of_every_case(source, said):
    def get_bbox(shape, needs_foreground, places):
        return nnUNetDataLoader.get_bbox(source, shape, bool(places), places)

    source.get_bbox = get_bbox
    assert_same_batches(batches_of(source, 6, fast_augmentation="on"), batches_of(source, 6))
    assert "is on for reading, Spatial" in said()[0]


def test_a_clone_with_crlf_stays_fast_except_for_the_edited_transform(source, tmp_path, said):
    def main():
        for name in [name for name in sys.modules if name.startswith("batchgeneratorsv2")]:
            del sys.modules[name]
        sys.path.insert(0, str(clone.parent))
        importlib.invalidate_caches()
        source.transforms = pickle.loads(transforms)
        assert_same_batches(batches_of(source, 12, fast_augmentation="on"), batches_of(source, 12))
        return said()[0]

    transforms, clone = pickle.dumps(source.transforms), tmp_path / "clone/batchgeneratorsv2"
    shutil.copytree(Path(spatial.__file__).parents[2], clone, ignore=lambda *_: ["__pycache__"])
    for path in clone.rglob("*.py"):
        text = path.read_text().replace("eps = 1e-7", "eps = 1e-7 if img.shape[-1] > 16 else 9")
        path.write_bytes(text.replace("\n", "\r\n").encode())
    line = in_forked_trainer(main)
    assert "for reading, Spatial, GaussianBlur, Contrast, SimulateLowResolution, Remove" in line
    assert "Gamma (GammaTransform._apply_to_image differs from known releases)" in line


def test_a_patch_that_is_made_only_in_the_worker_takes_effect(source):
    def patch(worker):
        data_loader.crop_and_pad_nd = for_real_cases(data_loader.crop_and_pad_nd)

    source.set_thread_id = patch
    stock = stock_augmenters.NonDetMultiThreadedAugmenter(source, None, 1, 2, [5], wait_time=0.001)
    wanted = [{**batch, "data": batch["data"].clone()} for batch in take(stock, 4)]
    stock._finish()
    with augmenter(source, 1, [5], fast_augmentation="on", start_method="fork") as loader:
        assert_same_batches(take(loader, 4), wanted)


def test_without_numba_one_line_says_how_to_get_it(source, said, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    for _ in range(2):
        with augmenter(source) as loader:
            assert next(loader)["data"].shape == (2, 2, 16, 16, 16)
    (line,) = said()
    assert "pip install 'sturdyloader[nnunet]'" in line


@pytest.mark.parametrize("spoiler", ["label", "nan", "truncated", "shape"])
def test_bad_cases_are_still_named_or_replaced(source, tmp_path, spoiler, said):
    SPOILERS[spoiler](tmp_path, "case1")
    kind = Exception if spoiler == "truncated" else BadBatch
    with pytest.raises(kind, match="case 'case1'"):
        batches_of(source, 1000, fast_augmentation="on")
    drawn = batches_of(source, 20, fast_augmentation="on", on_error="replace")
    assert {key for batch in drawn for key in batch["keys"]} == {"case0", "case2"}
    assert all(batch["data"].isfinite().all() and batch["target"][0].max() < 3 for batch in drawn)
    assert "is on for reading" in said()[0]


OLD = [("2.5.2", "0.2.1"), ("2.6.2", "0.3.0"), ("2.7.0", "0.3.2"), ("2.8.0", "0.3.5")]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "transforms"), OLD)
def test_earlier_releases_are_accelerated_and_equal(release, transforms, tmp_path):
    names = f"nnunetv2-{release}", f"batchgeneratorsv2-{transforms}", "fft_conv_pytorch-1.2.0"
    homes = [str(Path(sys.prefix, "old", name)) for name in names]
    if not all(map(os.path.exists, homes)):
        pytest.skip(f"{release} is missing: `make test-slow` installs it")

    def main():
        for name in [
            name for name in sys.modules if name.startswith(("nnunetv2", "batchgeneratorsv2"))
        ]:
            del sys.modules[name]
        sys.path[:0] = homes
        logging.getLogger("sturdyloader").addHandler(logging.FileHandler(tmp_path / "log"))
        for is_thin in False, True:
            source = old_source(release, tmp_path, is_thin)
            assert_same_batches(
                batches_of(source, 40, fast_augmentation="on"), batches_of(source, 40)
            )
        assert sys.modules[type(source.transforms).__module__].__file__.startswith(homes[1])
        return (tmp_path / "log").read_text()

    draws = np.random.default_rng(0)
    for key in "ab":
        labels = draws.integers(-1, 3, (1, 5, 6, 4), np.int8).repeat(3, 1).repeat(3, 2).repeat(3, 3)
        np.savez(tmp_path / key, data=draws.standard_normal(labels.shape, "f4"), seg=labels)
        (tmp_path / f"{key}.pkl").write_bytes(
            pickle.dumps({"class_locations": {1: np.argwhere(labels == 1)}})
        )
    line = in_forked_trainer(main)
    assert f"is on for {'' if release < '2.6' else 'reading, '}Spatial, GaussianBlur" in line


def old_source(release, folder, is_thin):
    from nnunetv2.training.dataloading import nnunet_dataset
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    if release < "2.6":
        from nnunetv2.training.dataloading.data_loader_3d import nnUNetDataLoader3D as Loader
    else:
        from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader as Loader
    cases = getattr(nnunet_dataset, "nnUNetDataset" if release < "2.6" else "nnUNetDatasetNumpy")
    patch, drawn = (8, 16, 12), (8 if is_thin else 13, 21, 18)
    steps = nnUNetTrainer.get_training_transforms(
        patch, (-1, 1), [[1] * 3, [0.5] * 3], (0, 1, 2), is_thin, [True]
    )
    manager = LabelManager({"background": 0, "one": 1, "two": 2}, None)
    return Loader(
        cases(str(folder)), 9 if is_thin else 2, drawn, patch, manager, 0.33, transforms=steps
    )


COMPILE = """
    from sturdyloader.nnunet.kernels.compiling import kernel

    @kernel("i8(i8)")
    def double(number):
        return 2 * number

    print(double(4), len(double.stats.cache_hits))
"""


@pytest.mark.slow
def test_ranks_that_start_together_from_a_read_only_install_fill_one_cache(tmp_path):
    (tmp_path / "__pycache__").touch()  # even root cannot write there
    command = [sys.executable, write_script(tmp_path, COMPILE)]
    options = {"env": environment(XDG_CACHE_HOME=str(tmp_path / "cache"))}
    with started(command, **options) as first, started(command, **options) as second:
        assert [each.communicate()[0][:2] for each in (first, second)] == ["8 "] * 2
    assert run(command, **options).stdout == "8 1\n"
    for path in (tmp_path / "cache").rglob("*.nbc"):
        os.truncate(path, 10)
    assert run(command, **options).stdout == "8 0\n"


def test_no_thread_is_started(source):
    def train():
        threadpoolctl.threadpool_limits(4, "openmp")
        before = psutil.Process().num_threads()
        accelerate(source)
        added = psutil.Process().num_threads() - before
        # The profile has a thread of its own once the trainer waits.
        with augmenter(source, profile="off") as loader:
            take(loader, 20)
            return added, psutil.Process(loader.stats().workers[0].pid).num_threads()

    assert in_forked_trainer(train) == (0, 1)


def overflow(**sample):
    return sample | {"image": sample["image"] * (1e39 if np.random.rand() < 0.2 else 1)}


@pytest.mark.parametrize("fast", ["on", "off"])
def test_values_that_augmentation_makes_infinite_name_the_case_and_the_step(source, fast):
    steps = source.transforms.transforms
    steps.insert(3, overflow)
    with pytest.raises(BadBatch, match=r"case 'case\d'.*after the transform overflow, the field"):
        batches_of(source, 50, fast_augmentation=fast)
    batches_of(source, 20, fast_augmentation=fast, nnunet_checks=False)
    steps.append(lambda **sample: sample | {"image": sample["image"].nan_to_num(0, 1e6, 0)})
    batches_of(source, 20, fast_augmentation=fast)
