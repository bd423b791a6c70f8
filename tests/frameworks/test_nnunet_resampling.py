"""nnU-Net's resampling, sampling and scores with our kernels, against its own functions."""
# ruff: noqa: F811

import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunet_data import cases_of, demo, in_nnunet, read, trainer_for
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling import default_resampling
from test_nnunet_export import assert_same, case, convert, load, module, ours, said  # noqa: F401

import sturdyloader
from sturdyloader.nnunet import runs_of_labels, writing
from sturdyloader.nnunet.resampling import volumes
from sturdyloader.nnunet.trials import are_equal

pytestmark = pytest.mark.xdist_group("kernels")

RESAMPLE = default_resampling.resample_data_or_seg
sides = st.sampled_from([1, 2, 3, 4, 6, 7, 12, 35])
shapes, seeds = st.tuples(sides, sides, sides), st.integers(0, 2**31)
axes = st.sampled_from([None, None, 0, 1, 2])
LABELS = [(0, 1), (-1, 0, 1, 2), (0, 255, 256, 300, 32767), (5,), tuple(range(12))]


def label_map(shape, labels, dtype, seed, run=1):
    draws = np.random.default_rng(seed)
    return draws.choice(labels, (1, *shape)).repeat(run, -1).astype(dtype)


def functions_run(call):
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def both(data, shape, is_seg, axis, order):
    arguments = data, shape, is_seg, axis, order, axis is not None
    return volumes.resample(RESAMPLE, *arguments), RESAMPLE(*arguments)


@settings(max_examples=120)
@given(shapes, shapes, axes, st.sampled_from(LABELS), st.sampled_from("bBhHilfd"), seeds)
def test_labels_are_equal_ties_included(old, new, axis, labels, dtype, seed):
    mine, stock = both(label_map(old, labels, dtype, seed), new, True, axis, 1)
    np.testing.assert_array_equal(mine, stock, strict=True)


@settings(max_examples=120)
@given(shapes, shapes, axes, st.sampled_from([1, 3]), st.sampled_from("efdh"), seeds)
def test_images_differ_in_the_last_bit_at_most(old, new, axis, order, dtype, seed):
    image = np.random.default_rng(seed).standard_normal((2, *old)) * 100
    image[:, :, : old[1] // 2] = 0  # as outside a mask
    image = image.astype(dtype)[..., ::-1]
    if seed % 5 == 0 and dtype != "h":
        image[0, 0, 0, 0] = [np.nan, np.inf][seed % 2]
    mine, stock = both(image, new, False, axis, order)
    tolerance = {"rtol": 1.2e-7, "atol": 1e-12} if order == 3 else {"rtol": 0}
    np.testing.assert_allclose(mine, stock, strict=True, **tolerance)


@pytest.mark.parametrize("odd", [0.5, np.nan, 70_000])
def test_unusual_labels_are_left_to_nnunet(odd):
    labels = label_map((4, 5, 6), (0, 1, odd), "f4", 0)
    mine, stock = both(labels, (7, 7, 7), True, None, 1)
    np.testing.assert_array_equal(mine, stock, strict=True)


@pytest.mark.parametrize(("is_seg", "order"), [(True, 1), (False, 1), (False, 3)])
def test_the_kernels_do_the_work(is_seg, order):
    data = label_map((4, 5, 6), (0, 1), "f4", 0)
    call = functools.partial(volumes.resample, RESAMPLE, data, (7, 7, 7), is_seg, None, order)
    call()
    assert "zoom" not in functions_run(call)


def test_an_edited_helper_takes_effect(monkeypatch, said):
    monkeypatch.setattr(
        default_resampling, "resize_segmentation", lambda _, shape, *a, **k: np.ones(shape)
    )
    assert both(label_map((4, 5, 6), (0, 2), "i2", 0), (7, 7, 7), True, None, 1)[0].all()
    assert "resize_segmentation is patched" in said()[0]


@settings(max_examples=40)
@given(shapes, st.sampled_from(LABELS), st.sampled_from("hlf"), seeds, st.sampled_from([1, 9]))
def test_locations_scores_and_masks_are_equal(shape, labels, dtype, seed, run):
    maps = [label_map(shape, labels, dtype, seed + n, run).transpose(0, 3, 1, 2) for n in (0, 1)]
    wanted = [*labels[:4], 77, (labels[-1], labels[0]), [-1, *labels]]
    sample = DefaultPreprocessor._sample_foreground_locations
    for options in {}, {"min_num_samples": 5, "seed": 3}:
        mine = runs_of_labels.sample_locations(sample, maps[0], wanted, **options)
        assert are_equal(mine, sample(maps[0], wanted, **options))
    reader = SimpleNamespace(read_seg=lambda name: (maps[name], {}))
    for ignored in None, labels[0]:
        arguments = 0, 1, reader, wanted[:-1], ignored
        mine = runs_of_labels.compute_metrics(compute_metrics, *arguments)
        assert are_equal(mine, compute_metrics(*arguments))
    image = np.concatenate(maps) * (maps[0] == labels[-1])
    mine = runs_of_labels.nonzero_mask(create_nonzero_mask, image)
    assert are_equal(mine, create_nonzero_mask(image))


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_export_by_cell_keeps_near_ties(ours, regions, dtype):
    """Classes lead by a few steps of their type, at sizes where its rounding changes."""
    draws = np.random.default_rng(0)
    for base in 0, 6e-5, 1, -2, 1024, 60_000:
        for spacing in [1, 1, 1], [5, 1, 1]:
            c = case(4, spacing=spacing, regions=regions, target=(12, 21, 11))
            steps = draws.integers(-3, 4, c.logits.shape) * np.spacing(np.array(base, dtype))
            c.logits = (base + steps).astype(dtype)
            assert_same(ours, c)
            pairs = (convert(f, c, return_probabilities=True) for f in (ours, ours.__wrapped__))
            assert all(map(are_equal, *pairs))
    convert(ours, c := case(regions=regions))  # its self-check has NaN, which goes by class
    assert not {"_regions", "_largest"} & functions_run(lambda: convert(ours, c))


def test_compressed_arrays_load_as_numpys_do(tmp_path):
    arrays = {"a": np.random.default_rng(0).random((3, 50, 60), "f4").T, "b": np.zeros(0, "u1")}
    writing.savez_compressed(path := str(tmp_path / "case.npz"), **arrays)
    assert are_equal(dict(np.load(path)), arrays)


@pytest.mark.slow
def test_a_trained_networks_logits_give_the_same_voxels(folder, ours):
    def logits():
        trainer = trainer_for(0, name="nnUNetTrainerShort")
        trainer.initialize()
        trainer.set_deep_supervision_enabled(False)
        image, labels = (
            torch.from_numpy(read(cases_of(folder) / f"case0{end}.b2nd"))[None]
            for end in ("", "_seg")
        )
        labels, optimizer = (
            labels[0].long().clamp(0),
            torch.optim.Adam(trainer.network.parameters(), 0.03),
        )
        for _ in range(40):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(out := trainer.network(image), labels).backward()
            optimizer.step()
        assert (out.argmax(1) == labels).float().mean() > 0.7
        return out[0].detach().half().numpy()

    trained = in_nnunet(folder, logits)
    for spacing in [1, 1, 1], [5, 1, 1]:
        c = case(3, spacing=spacing, target=(48, 75, 64))
        c.logits = trained
        assert_same(ours, c)


@pytest.mark.parametrize("spacing", [[1.3, 1.7, 2.9], [7, 1.5, 1.5], [1.5, 1.5]])
def test_a_whole_case_is_preprocessed_alike_under_install(folder, spacing):
    def main():
        trainer, raw = trainer_for(0), folder / "raw" / demo["DATASET"]
        trainer.configuration_manager.configuration["spacing"] = spacing
        files = [str(raw / "imagesTr/case1_0000.nii.gz")], str(raw / "labelsTr/case1.nii.gz")
        managers = trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json
        run = functools.partial(DefaultPreprocessor(False).run_case, *files, *managers)
        stock = run()
        sturdyloader.install()
        return stock, run(), functions_run(run)

    stock, mine, names = in_nnunet(folder, main)
    np.testing.assert_allclose(mine[0], stock[0], 1.2e-7, 1e-12, strict=True)
    assert are_equal(mine[1], stock[1])
    assert are_equal(mine[2], stock[2])
    assert {"_cubic", "_labels", "_locations", "_filled"} <= names


@pytest.mark.slow
def test_no_kernel_leaves_its_arrays_under_numbas_bounds_checks(tmp_path):
    files = [
        __file__,
        __file__.replace("resampling", "export"),
        __file__.replace("nnunet_resampling", "fast_kernels"),
    ]
    command = [sys.executable, "-m", "pytest", "-qm", "not slow", *files]
    variables = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=variables, check=True)
