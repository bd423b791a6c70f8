"""nnU-Net's export class by class, against the same call without the patch."""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import json
import logging
import pickle
import pkgutil
import sys
import tracemalloc
from pathlib import Path
from types import ModuleType, SimpleNamespace

import blosc2
import numpy as np
import pytest
import torch
from support import in_forked_trainer

from sturdyloader.nnunet.resampling import export, supported
from sturdyloader.nnunet.wrappers import patch
from sturdyloader.text import log

MODULE = "nnunetv2.inference.export_prediction"
CONVERT = "convert_predicted_logits_to_segmentation_with_correct_shape"
RELEASES = ["2.2.1", "2.4.2", "2.5.2", "2.6.2", "2.7.0", "2.8.0"]
TARGET = 9, 12, 11
GEOMETRIES = {
    "finer": {},
    "coarser": {"shape": (11, 15, 13)},
    "same": {"shape": TARGET},
    "thick": {"shape": (4, 7, 8), "spacing": [5, 1, 1]},
    "thick-middle": {"shape": (6, 17, 8), "spacing": [1, 5, 1]},
    "thick-last": {"shape": (6, 7, 3), "spacing": [1, 1, 5]},
    "only-thick": {"shape": (4, 12, 11), "spacing": [5, 1, 1]},
    "only-thick-cubic": {"shape": (4, 12, 11), "spacing": [5, 1, 1], "order": 3},
    "one-slice": {"shape": (1, 7, 8), "spacing": [5, 1, 1]},
    "thick-cubic": {"shape": (4, 7, 8), "spacing": [5, 1, 1], "order": 3},
    "thick-linear": {"shape": (4, 7, 8), "spacing": [5, 1, 1], "order_z": 1},
    "nearest": {"order": 0},
    "2d": {"shape": (9, 7, 8), "spacing": [0.2, 0.2]},
}


def case(classes=5, shape=(6, 7, 8), spacing=(1, 1, 1), regions=False, target=TARGET, **options):
    """The arguments of an export. Rounding the logits makes many ties."""
    handling = importlib.import_module("nnunetv2.utilities.plans_handling.plans_handler")
    function = options.pop("function", None)
    configuration = {
        "architecture": {},
        "patch_size": [4] * len(spacing),
        "spacing": list(spacing),
        "resampling_fn_probabilities": function or "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": options
        if function
        else {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None} | options,
    }
    plans = {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    plans |= {"label_manager": "LabelManager", "image_reader_writer": "SimpleITKIO"}
    dataset = {"labels": {"background": 0} | {str(n): n for n in range(1, classes)}}
    if regions:
        dataset["labels"]["last"] = [1, classes]
        dataset["regions_class_order"] = list(range(classes, 0, -1))
    plans = handling.PlansManager(plans)
    draws = np.random.default_rng(classes)
    return SimpleNamespace(
        logits=(draws.standard_normal((classes, *shape)) * 2).round().astype(np.float16),
        plans=plans,
        configuration=handling.ConfigurationManager(configuration),
        labels=plans.get_label_manager(dataset),
        dataset=dataset | {"file_ending": ".nii.gz"},
        properties={
            "spacing": [1.0, 1.0, 1.0],
            "shape_after_cropping_and_before_resampling": target,
            "shape_before_cropping": [size + 3 for size in target],
            "bbox_used_for_cropping": [[1, size + 1] for size in target],
        },
    )


def convert(function, c, **options):
    arguments = c.logits, c.plans, c.configuration, c.labels, c.properties
    return function(*arguments, num_threads_torch=1, **options)


def assert_same(function, c):
    ours, stock = convert(function, c), convert(function.__wrapped__, c)
    np.testing.assert_array_equal(ours, stock, strict=True)


def spoil(logits):
    draws = np.random.default_rng(0)
    for value in np.nan, np.inf, -np.inf:
        logits.ravel()[draws.choice(logits.size, 6)] = value
    logits[:, 0, 0, 0] = -np.inf
    logits[2:, -1, -1, -1] = np.nan


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(log, "_written", set())
    caplog.set_level(logging.INFO, "sturdyloader")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "sturdyloader"]


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Execute the module anew, perhaps edited as in a fork, so that other tests keep theirs."""

    def load(*edits):
        source = inspect.getsource(importlib.import_module(MODULE))
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        (path := tmp_path / "export_prediction.py").write_text(source)
        spec = importlib.util.spec_from_file_location(MODULE, path)
        monkeypatch.setitem(sys.modules, MODULE, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def as_a_later_release(monkeypatch):
    """Its RECORD vouches for it, so only the trial can show a difference."""
    monkeypatch.setattr(supported, "edit_in", lambda *_, **__: None)


@pytest.fixture
def module(load, said):
    module = load()
    patch(module)
    yield module
    assert said() == []


@pytest.fixture
def ours(module):
    return getattr(module, CONVERT)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_voxels_are_the_same(ours, geometry, regions):
    c = case(regions=regions, **GEOMETRIES[geometry])
    assert_same(ours, c)
    spoil(c.logits)
    assert_same(ours, c)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_tensors_with_tiny_differences_and_any_strides_give_the_same(ours, dtype, regions):
    for shape in TARGET, (6, 7, 8):
        c = case(shape=shape, regions=regions)
        logits = torch.from_numpy(c.logits).double()
        for values in logits * 6e-8, logits * 1e-9 + 1:
            c.logits = values.to(dtype).permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
            assert_same(ours, c)


def test_random_shapes_and_spacings_give_the_same(ours):
    draws = np.random.default_rng(0)
    for _ in range(60):
        shape, target = draws.choice([1, 2, 3, 6, 7, 14, 21], (2, 3)).tolist()
        c = case(3, shape, draws.choice([1, 1, 4], 3).tolist(), target=target)
        c.properties["spacing"] = draws.choice([1, 1, 5], 3).tolist()
        assert_same(ours, c)


def test_more_than_255_classes_keep_their_labels(ours):
    c = case(260)
    c.logits[259, :3] = 20
    assert_same(ours, c)
    assert convert(ours, c).max() == 259


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (20, 24, 24)},
        {"shape": (8, 24, 24), "spacing": [5, 1, 1]},
        {"shape": (8, 48, 48), "spacing": [5, 1, 1]},
        {"shape": (32, 48, 48)},
        {"shape": (32, 48, 48), "function": "no_resampling_hack"},
        {"shape": (20, 24, 24), "regions": True},
    ],
    ids=["finer", "thick", "only-thick", "same", "no-resampling", "regions"],
)
def test_forty_classes_take_a_quarter_of_the_memory(ours, options):
    c, results = case(40, target=(32, 48, 48), **options), []
    convert(ours, case(40, **options | {"shape": TARGET}))  # imports and the self-check
    for function in ours, ours.__wrapped__:
        tracemalloc.start()
        try:
            results.append((convert(function, c), tracemalloc.get_traced_memory()[1]))
        finally:
            tracemalloc.stop()
    (segmentation, used), (expected, stock) = results
    np.testing.assert_array_equal(segmentation, expected, strict=True)
    assert used <= stock / 4


def test_probabilities_are_the_same(ours):
    both = (convert(f, case(), return_probabilities=True) for f in (ours, ours.__wrapped__))
    for mine, stock in zip(*both, strict=True):
        np.testing.assert_array_equal(mine, stock, strict=True)


def write_files(module, c, folder, dataset):
    folder.mkdir()
    c.properties["sitk_stuff"] = {
        "spacing": (1, 1, 1),
        "origin": (0, 0, 0),
        "direction": np.eye(3).ravel().tolist(),
    }
    module.export_prediction_from_logits(
        c.logits, c.properties, c.configuration, c.plans, dataset, str(folder / "case")
    )
    module.resample_and_save(
        c.logits, TARGET, str(folder / "next"), c.plans, c.configuration, c.properties, dataset, 1
    )
    return {path.name: read(path) for path in folder.iterdir()}


def read(path):
    if path.suffix == ".gz":
        return path.read_bytes()
    labels = np.load(path)["seg"] if path.suffix == ".npz" else blosc2.open(str(path), "r")[...]
    return labels.dtype, labels.tolist()


@pytest.mark.parametrize("regions", [False, True])
def test_the_files_are_the_same_and_made_class_by_class(load, said, regions, tmp_path):
    module, c = load(), case(regions=regions)
    Path(path := str(tmp_path / "dataset.json")).write_text(json.dumps(c.dataset))
    stock = write_files(module, c, tmp_path / "stock", path)
    patch(module)
    assert write_files(module, c, tmp_path / "ours", path) == stock
    with classes_counted() as counts:
        assert write_files(module, c, tmp_path / "again", c.dataset) == stock
    assert (len(stock), set(counts), said()) == (2, {1}, [])


@contextlib.contextmanager
def classes_counted():
    """Yield a list that gets the number of classes in each resampling. A patch would be an edit."""

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name == "resample_data_or_seg":
            counts.append(len(frame.f_locals["data"]))

    counts = []
    sys.setprofile(count)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def test_what_a_user_brings_is_called_once_with_all_classes(ours):
    seen = []

    def smallest(logits, *_):
        seen.append(len(logits))
        return -logits

    c = case(shape=TARGET)
    c.configuration = SimpleNamespace(
        spacing=[1, 1, 1], resampling_fn_probabilities=functools.partial(smallest)
    )
    assert_same(ours, c)

    c = case(regions=True)
    c.labels.inference_nonlin = smallest
    assert_same(ours, c)

    class Mine(type(c.labels)):
        def convert_logits_to_segmentation(self, logits):
            return smallest(logits).argmax(0)

    c = case()
    c.labels = Mine(c.dataset["labels"], None)
    assert_same(ours, c)

    c = case()
    c.labels.convert_logits_to_segmentation = lambda logits: smallest(logits).argmax(0)
    assert_same(ours, c)
    assert seen == [5] * 8


def test_resampling_with_torch_is_left_as_it_is(ours):
    c = case(19, spacing=[5, 1, 1], function="resample_torch_fornnunet", num_threads=1)
    assert_same(ours, c)


def test_bad_arguments_get_nnunets_own_error(ours):
    c, threads = case(), torch.get_num_threads()
    c.logits = c.logits[1:]
    with pytest.raises(AssertionError, match="unexpected number of channels"):
        convert(ours, c)
    torch.set_num_threads(threads)
    with pytest.raises(TypeError, match=CONVERT):
        ours(c.logits)


LABELLING = "segmentation = label_manager.convert_logits_to_segmentation(predicted_logits)"
SOFTMAX = (
    "segmentation = label_manager.convert_probabilities_to_segmentation("
    "label_manager.apply_inference_nonlin(predicted_logits))"
)


def check_softmax(function):
    """All classes are resampled at once only if the softmax's rounding may decide."""
    c = case(shape=TARGET)
    spoil(c.logits)
    assert_same(function, c)
    with classes_counted() as counts:
        convert(function, c)
    assert set(counts) == {1}
    c.logits = c.logits.astype(np.float32) * 1e-8
    assert_same(function, c)


def test_a_softmax_before_the_argmax_is_followed(load, said, as_a_later_release):
    patch(fork := load((LABELLING, SOFTMAX)))
    check_softmax(getattr(fork, CONVERT))
    assert said() == []


def with_bias(condition):
    return LABELLING, f"if {condition}: predicted_logits[0] += 1\n        {LABELLING}"


@pytest.mark.parametrize(
    "edit",
    [
        with_bias("True"),
        with_bias("isinstance(predicted_logits, np.ndarray)"),
        with_bias("min(properties_dict['shape_before_cropping']) > 9"),
        ("configuration_manager", "settings"),
    ],
    ids=["uses-logits", "asks-their-type", "only-when-large", "other-names"],
)
def test_a_release_that_works_in_another_way_is_left_alone_with_one_line(
    load, said, edit, as_a_later_release
):
    patch(fork := load(edit))
    for _ in range(2):
        assert_same(getattr(fork, CONVERT), case())
    (line,) = said()
    assert f"leaving nnU-Net's {CONVERT} alone" in line


def test_a_release_whose_resampling_mixes_classes_is_left_alone(
    load, said, monkeypatch, as_a_later_release
):
    resampling = importlib.import_module("nnunetv2.preprocessing.resampling.default_resampling")
    inner = resampling.resample_data_or_seg
    monkeypatch.setattr(
        resampling, "resample_data_or_seg", lambda data, *a, **k: inner(data[::-1], *a, **k)
    )
    patch(fork := load())
    assert_same(getattr(fork, CONVERT), case())
    assert len(said()) == 1


def test_an_edit_that_no_trial_shows_takes_effect(load, said):
    is_large = "getattr(predicted_logits, 'size', 0) > 5000"
    patch(fork := load(with_bias(is_large)))
    assert_same(getattr(fork, CONVERT), case())
    assert f"as {CONVERT} differs from known releases" in said()[0]


@pytest.mark.parametrize(
    "name",
    [
        "nnunetv2.preprocessing.resampling.default_resampling:resample_data_or_seg",
        "nnunetv2.utilities.label_handling.label_handling:LabelManager.convert_probabilities_to_segmentation",
    ],
    ids=["resampling", "labels"],
)
def test_a_patch_after_the_first_export_takes_effect(load, said, monkeypatch, name):
    patch(module := load())
    assert_same(getattr(module, CONVERT), case())

    @functools.wraps(stock := pkgutil.resolve_name(name))
    def reversing(*args, **kwargs):
        return stock(*(each[::-1] if np.ndim(each) == 4 else each for each in args), **kwargs)

    monkeypatch.setattr(name.replace(":", "."), reversing)
    assert_same(getattr(module, CONVERT), case())
    assert f"{stock.__name__} is patched" in said()[0]


def test_an_edit_to_one_function_leaves_the_other_class_by_class(load, said):
    patch(fork := load(("    if dataset_class is None or", "    if not dataset_class or")))
    convert(getattr(fork, CONVERT), case())
    with classes_counted() as counts:
        convert(getattr(fork, CONVERT), case())
    assert (set(counts), said()) == ({1}, [])


def test_earlier_importers_get_the_patch_once_and_can_pickle(load, monkeypatch):
    module, importer = load(), ModuleType("importer")
    monkeypatch.setitem(sys.modules, "importer", importer)
    stock = importer.alias = getattr(module, CONVERT)
    importer.save, importer.export = module.resample_and_save, module.export_prediction_from_logits
    patch(module)
    patch(module)
    assert importer.alias.__wrapped__ is stock
    assert inspect.signature(importer.alias) == inspect.signature(stock)
    for function in importer.alias, importer.save, importer.export:
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_function_from_another_package_is_not_wrapped(load):
    """TotalSegmentator puts its own there, and pickles them by their names in its package."""
    module = load()
    setattr(module, CONVERT, convert)
    patch(module)
    assert getattr(module, CONVERT) is convert


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_earlier_releases_give_the_same_voxels_class_by_class(release, tmp_path):
    home = Path(sys.prefix, "old", f"nnunetv2-{release}")
    if not home.exists():
        pytest.skip(f"{home.name} is missing: `make test-slow` installs it")
    importlib.import_module(MODULE)  # so that the libraries below it are imported only once

    def main():
        # The export asks for eight, and OpenMP hangs in this fork if an earlier test has used it.
        torch.set_num_threads = lambda _: None
        for name in [name for name in sys.modules if name.startswith("nnunet")]:
            del sys.modules[name]
        sys.path.insert(0, str(home))
        module = importlib.import_module(MODULE)
        assert module.__file__.startswith(str(home))
        stock = write_files(module, case(), tmp_path / "stock", case().dataset)
        export._checked.clear()
        patch(module)
        assert write_files(module, case(), tmp_path / "ours", case().dataset) == stock
        function = getattr(module, CONVERT)
        for geometry, regions in itertools.product(GEOMETRIES.values(), [False, True]):
            c = case(regions=regions, **geometry)
            if release == "2.4.2" and geometry is GEOMETRIES["thick-middle"]:
                for each in function, function.__wrapped__:  # it mixes up the axes
                    with pytest.raises(IndexError):
                        convert(each, c)
                continue
            assert_same(function, c)
            spoil(c.logits)
            assert_same(function, c)
        check_softmax(function)
        assert all(export._checked.values())

    in_forked_trainer(main)
