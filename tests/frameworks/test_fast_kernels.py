"""Each kernel against the installed transform, on awkward input, and against its arrays' limits."""

import copy
import ctypes
import mmap

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.nnunet.random_binary_operator import (
    ApplyRandomBinaryOperatorTransform,
)
from batchgeneratorsv2.transforms.nnunet.seg_to_onehot import MoveSegAsOneHotToDataTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.noise.median_filter import MedianFilterTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import (
    DownsampleSegForDSTransform,
)
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from hypothesis import given, settings
from hypothesis import strategies as st
from support import exact, in_forked_trainer, seed_everything

from sturdyloader.nnunet.augmentation.crops import Crop
from sturdyloader.randomness import rng

# Importing the kernels compiles them, so the tests do that, in one process, and not the collection.
pytestmark = pytest.mark.xdist_group("kernels")

seeds = st.integers(0, 2**31)
IMAGES = ["noise", "noise", "constant", "large", "tiny", "nan", "inf", "strided"]
LABELS = [(0,), (0, 1), (-1, 0, 1, 2), (-32768, -7, 300, 32767), tuple(range(100))]


def shapes(axes, least=1):
    return st.tuples(*[st.integers(least, 19)] * axes)


def sample_of(shape, kind, labels, seed):
    draws = np.random.default_rng(seed)
    image = draws.standard_normal((3, *shape), np.float32)
    image = image * {"constant": 0, "large": 1e4, "tiny": 1e-9}.get(kind, 1) + 2.5 * (
        kind == "constant"
    )
    if kind in ("nan", "inf"):
        image.flat[draws.integers(image.size, size=2)] = float(kind), -float(kind)
    image = torch.from_numpy(np.asfortranarray(image) if kind == "strided" else image)
    return {
        "image": image,
        "segmentation": torch.from_numpy(draws.choice(np.int16(labels), (2, *shape))),
    }


def outcome(transform, sample, seed):
    seed_everything(seed)
    try:
        return copy.deepcopy(transform)(**copy.deepcopy(sample)), rng.capture()
    except Exception as error:
        return type(error), None


def assert_same(stock, ours, sample, seed):
    (wanted, their_draws), (got, our_draws) = (
        outcome(stock, sample, seed),
        outcome(ours, sample, seed),
    )
    assert our_draws == their_draws
    if our_draws is None:
        assert got is wanted
        return
    is_finite = wanted["image"].isfinite()
    assert torch.equal(got["image"].isfinite(), is_finite)
    largest = max(1, sample["image"].nan_to_num(0, 0, 0).abs().max())
    images = (each["image"][is_finite] for each in (got, wanted))
    torch.testing.assert_close(*images, rtol=0, atol=5e-5 * largest)
    torch.testing.assert_close(got["segmentation"], wanted["segmentation"], rtol=0, atol=0)


@pytest.mark.parametrize("axes", [2, 3])
@settings(max_examples=150)
@given(data=st.data(), kind=st.sampled_from(IMAGES), labels=st.sampled_from(LABELS), seed=seeds)
def test_warping(axes, data, kind, labels, seed):
    from sturdyloader.nnunet.augmentation.spatial import Spatial

    def one_of(*values):
        return data.draw(st.sampled_from(values))

    stock = SpatialTransform(
        data.draw(shapes(axes)),  # often larger than the image
        patch_center_dist_from_border=0,
        random_crop=one_of(False, True),
        p_rotation=one_of(1, 0),
        p_scaling=one_of(1, 0),
        scaling=one_of((0.4, 2.5), 2, 0.5),
        p_synchronize_scaling_across_axes=0.5,
        mode_seg=one_of("bilinear", "bilinear", "nearest"),
        border_mode_seg=one_of("constant", "zeros"),
        padding_value_seg=one_of(-1, 7),
        seg_tiebreak=one_of("nearest", "lowest"),
    )
    ours = Spatial(stock, transposes=False, pads_labels=True)
    assert_same(stock, ours, sample_of(data.draw(shapes(axes)), kind, labels, seed), seed)


TRANSFORMS = {
    "blur": lambda axes: GaussianBlurTransform((0.2, 2), p_per_channel=0.7),
    "blur together": lambda axes: GaussianBlurTransform((0.5, 1), True, True, 0.7),
    "median": lambda axes: MedianFilterTransform((1, 6), 0.5, 0.7),
    "low resolution": lambda axes: SimulateLowResolutionTransform((0.2, 1.2), False, False, None),
    "low resolution in plane": lambda axes: SimulateLowResolutionTransform(
        (0.5, 1), False, True, (0,), (2,)
    ),
    "contrast": lambda axes: ContrastTransform((0.5, 2), True, False, 0.7),
    "contrast unclipped": lambda axes: ContrastTransform((0.5, 2), False, True, 0.7),
    "gamma": lambda axes: GammaTransform((0.5, 3), 0.5, False, 0.7, 0.5),
    "mask": lambda axes: MaskImageTransform([0, 2], 1, 0.5),
    "remove": lambda axes: RemoveLabelTansform(-1, 0),
    "remove in one channel": lambda axes: RemoveLabelTansform(32767, -5, 1),
    "regions": lambda axes: ConvertSegmentationToRegionsTransform([(1, 2, 300), 0, (-7,)], 1),
    "one-hot": lambda axes: MoveSegAsOneHotToDataTransform(1, [1, 2, 300]),
    "downsample": lambda axes: DownsampleSegForDSTransform([1, [1, 0.5, 0.5][-axes:]]),
    "downsample oddly": lambda axes: DownsampleSegForDSTransform([[1 / 3] * axes]),
    "morphology": lambda axes: ApplyRandomBinaryOperatorTransform([-2, -1], strel_size=(1, 5)),
}


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_others(name, axes):
    from sturdyloader.nnunet.augmentation.pipeline import replacement_for

    @settings(max_examples=25)
    @given(shapes(axes), st.sampled_from(IMAGES), st.sampled_from(LABELS), seeds)
    def compare(shape, kind, labels, seed):
        sample = sample_of(shape, kind, labels, seed)
        if name == "morphology":
            sample["image"] = (sample["image"] > [2.5, 0, -2.5][seed % 3]).float()
        assert_same(stock, ours, sample, seed)

    stock = TRANSFORMS[name](axes)
    ours = replacement_for(stock, axes)
    compare()


@given(
    shapes(3),
    st.tuples(*[st.integers(-9, 9)] * 3),
    shapes(3),
    st.tuples(*[st.integers(-9, 20)] * 3),
)
def test_any_box_of_a_crop(shape, origin, size, start):
    def cut(array, start, size, fill):
        padded = np.pad(array, [(0, 0), *[(40, 40)] * 3], constant_values=fill)
        return padded[(..., *(slice(40 + a, 40 + a + n) for a, n in zip(start, size, strict=True)))]

    case = np.arange(2 * np.prod(shape), dtype=np.int32).reshape(2, *shape)
    crop = Crop([case[:1], case[1]], np.array(origin), np.array(size), (2, *size), np.int16, -1)
    box = crop.read(np.array(start), np.array(start) + 7, padding=-5)
    assert exact(box) == exact(
        cut(cut(case, origin, size, -1), start, [7] * 3, -5).astype(np.int16)
    )
    assert not np.shares_memory(box, case)


def fenced(draws, shape, dtype):
    """Return an array that begins or ends at a page which may not be touched."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in memory[:page], memory[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    start = page + draws.choice([0, room - size])
    array = memory[start : start + size].view(dtype).reshape(shape)
    array[...] = draws.integers(-2, 3, shape)
    return array


def test_no_kernel_leaves_its_arrays_whatever_it_is_given():
    from sturdyloader.nnunet.kernels import filters, pointwise, warping

    def abuse():
        draws = np.random.default_rng(0)

        def array(axes, dtype):
            return fenced(draws, draws.integers(0, 7, axes), dtype)

        for _ in range(750):
            frame = draws.choice([-(2**40), -3, 0, 0, 1, 5, 6, 9, 2**31], (2, 3))
            grid = draws.choice([np.nan, np.inf, -1e30, *[0, 0.3, -1, 1] * 9], (3, 5)).astype("f4")
            where = frame, grid, array(3, "f4"), bool(draws.integers(2))
            warping.warp_image(array(4, "f4"), *where, array(4, "f4"))
            warping.warp_labels(
                array(4, "i2"), *where, draws.integers(4), -1, array(1, "i2"), array(4, "i2")
            )
            filters.blur(array(3, "f4"), array(1, "f4"), array(1, "f4"), array(1, "f4"))
            filters.resize_linearly(array(3, "f4"), array(3, "f4"))
            filters.median(array(3, "i4"), array(3, "i4"))
            filters.dilate(array(3, "?"), array(3, "?"))
            pointwise.fill_outside(array(1, "f4"), array(1, "i2"), 0)
            pointwise.mean_and_deviation(array(1, "f4"))
        return "survived"

    assert in_forked_trainer(abuse) == "survived"
