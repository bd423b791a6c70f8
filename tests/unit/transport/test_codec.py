"""Anything picklable comes out of a slot as it went in."""

import collections
import dataclasses
import enum
import gc
import pickle
import threading
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import Pair, Tagged
from support import STRINGS, exact, in_forked_trainer, needs

from sturdyloader import LoaderError
from sturdyloader.platform import Segment
from sturdyloader.transport import codec
from sturdyloader.transport.arena import Arena, SlotWriter
from sturdyloader.transport.ring import Ring

pytestmark = pytest.mark.portable

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(experimental|beta state|prototype stage|deprecated)"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
]


class Trip:
    def __init__(self, batch, allowance=1 << 40):
        self.ring = Ring(1)
        self.ring.record_need(0 if Segment.GROWS else 8 << 20)
        self.slot = self.ring.lend(0, idle=True, urgent=True)
        writer = SlotWriter(Segment(self.slot.segment.handle.duplicate()))
        writer.size = self.slot.size
        self.arena = Arena(writer, min(allowance, self.slot.allowance))
        self.encoded = codec.encode(batch, self.arena)
        lease = self.ring.publish(self.slot, writer.size, self.arena.used)
        self.batch = codec.decode(self.encoded, lease)

    def holds(self, address):
        mapping = self.slot.mapping
        return mapping is not None and 0 <= address - mapping.address < mapping.size


DTYPES = sorted(
    {
        value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype) and not name.startswith(("q", "bit"))
    }
    - {getattr(torch, f"{sign}int{bits}", None) for sign in ("", "u") for bits in range(1, 8)}
    - {getattr(torch, "float4_e2m1fn_x2", None)},
    key=str,
)
NUMPY_DTYPES = ["?", "u1", "i2", "f2", "f8", "c8", "M8[s]", "m8[D]", "U3", "S5", "i4,f4", "V3"]
SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 17, 40]), max_size=4).filter(
    lambda shape: np.prod(shape) < 100_000
)


def random_bytes(draw, count, highest=255):
    seed = draw(st.integers(0, 1000))
    return np.random.default_rng(seed).integers(0, highest, count, np.uint8, endpoint=True)


def some_view(draw, leaf, permute):
    leaf = permute(leaf, draw(st.permutations(range(leaf.ndim))))
    parts = st.sampled_from([slice(None), slice(None), slice(1, None), slice(None, None, 2)])
    return leaf[(*(draw(parts) for _ in range(leaf.ndim)), ...)]


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(SHAPES)
    count = int(np.prod(shape))
    raw = random_bytes(draw, (count + 1) * dtype.itemsize, 1 if dtype == torch.bool else 255)
    tensor = some_view(draw, torch.from_numpy(raw).view(dtype)[1:].reshape(shape), torch.permute)
    return tensor.expand(3, *tensor.shape) if draw(st.integers(0, 5)) == 0 else tensor


@st.composite
def arrays(draw):
    dtype, shape = np.dtype(draw(st.sampled_from(NUMPY_DTYPES))), draw(SHAPES)
    raw = random_bytes(draw, int(np.prod(shape)) * dtype.itemsize, 1 if dtype.kind == "b" else 255)
    return some_view(draw, raw.view(dtype).reshape(shape), np.transpose)


PLAIN = st.none() | st.integers() | st.text() | st.binary() | st.just("long" * 10_000)
BATCHES = st.recursive(
    tensors() | arrays() | PLAIN,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text(max_size=3), inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


def check_same(actual, original):
    assert type(actual) is type(original)
    if isinstance(original, torch.Tensor):
        (*described, strides, content), (*expected, old_strides, old) = map(
            exact, (actual, original)
        )
        assert (described, content) == (expected, old)
        if torch.empty_like(original).stride() == old_strides:
            assert strides == old_strides
        assert actual.untyped_storage().nbytes() <= len(content)
    elif isinstance(original, np.ndarray):
        through_stock = pickle.loads(pickle.dumps(original, 4))
        assert exact(actual)[:3] == exact(original)[:3]
        assert actual.tobytes() == original.tobytes()
        assert actual.size == 0 or actual.strides == through_stock.strides
        assert actual.flags.writeable
    elif isinstance(original, dict):
        assert list(actual) == list(original)
        check_same(list(actual.values()), list(original.values()))
    elif isinstance(original, list | tuple):
        for pair in zip(actual, original, strict=True):
            check_same(*pair)
    else:
        assert actual == original


@given(BATCHES, st.sampled_from([1 << 40, 1 << 40, 70_000, 0]))
@settings(max_examples=500)
def test_any_batch_survives_the_trip_whatever_room_the_slot_has(batch, allowance):
    trip = Trip(batch, allowance)
    check_same(trip.batch, batch)
    assert trip.arena.used <= allowance
    ends = [0]
    for offset, size in sorted(trip.encoded[1]):
        assert offset % 64 == 0
        assert offset >= ends[-1]
        ends.append(offset + size)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_leaves_of_every_dtype_are_writable_views_with_their_own_storage(dtype):
    leaves = [torch.ones(1 << 17, dtype=torch.uint8).view(dtype) for _ in range(2)]
    trip = Trip(leaves)
    assert exact(trip.batch) == exact(leaves)
    for leaf in trip.batch:
        assert trip.holds(leaf.data_ptr())
        assert (leaf.untyped_storage().nbytes(), leaf.storage_offset()) == (1 << 17, 0)
    trip.batch[0].view(torch.uint8).zero_()
    assert exact(trip.batch[1]) == exact(leaves[1])


def test_small_leaves_hold_no_slot():
    trip = Trip({"image": torch.rand(100_000), "labels": torch.arange(500)})
    labels = trip.batch["labels"]
    del trip.batch
    assert trip.slot.lease() is None
    assert labels.tolist() == list(range(500))


def test_only_the_slice_of_a_large_tensor_travels():
    whole = torch.arange(25_000_000, dtype=torch.int32)
    for view in (whole[1000:1256], whole[::100_000], whole[7:263].as_subclass(Tagged)):
        trip = Trip(view)
        assert torch.equal(trip.batch, view)
        assert trip.arena.wanted + len(trip.encoded[0]) < 2048


ALIASES = {
    "channels": lambda x: (x, x[:, :3]),
    "shifted": lambda x: (x[..., :-1], x[..., 1:]),
    "crops": lambda x: (x[1:3, 0, 1:3], x[2:4, 0, 2:4]),
    "other dtype": lambda x: (x[1, 1, 1:], x.view(torch.uint8)[1, 1, 5:], x[1].double()),
    "subclass": lambda x: (x[2], x[2].t().as_subclass(Tagged), x[3]),
}


@pytest.mark.parametrize("width", [4, 5000])
@pytest.mark.parametrize("name", ALIASES)
def test_a_write_shows_in_every_view_of_the_same_memory(name, width):
    views = ALIASES[name](torch.rand(4, 4, width))
    received = Trip(views).batch
    for batch in views, received:
        batch[0].mul_(3)
    assert [(type(t), t.tolist()) for t in received] == [(type(t), t.tolist()) for t in views]


def test_crops_that_do_not_meet_travel_without_what_lies_between():
    whole = torch.rand(1000, 1000)
    trip = Trip(crops := [whole[:, :2], whole[:, 500:502]])
    assert all(map(torch.equal, trip.batch, crops))
    assert trip.arena.wanted < 20_000


def test_subclasses_and_attributes_survive_without_a_copy():
    tagged, plain = torch.rand(200, 200).as_subclass(Tagged), torch.rand(3)
    tagged.origin, plain.note = {"file": "a.nii", "affine": torch.eye(4)}, "kept"
    parameter = torch.nn.Parameter(torch.rand(200, 200))
    trip = Trip([tagged, plain, parameter])
    assert exact(trip.batch) == exact([tagged, plain, parameter])
    assert exact(trip.batch[0].origin) == exact(tagged.origin)
    assert (trip.batch[1].note, trip.batch[2].requires_grad) == ("kept", True)
    assert trip.holds(trip.batch[0].data_ptr())


def check_meta_tensor():
    from monai.data import MetaTensor

    image = MetaTensor(torch.rand(1, 40, 40, 40), torch.eye(4).double() * 2, meta={"name": "a"})
    image.push_applied_operation({"class": "Flip"})
    copy = Trip(image).batch
    assert type(copy) is MetaTensor
    assert torch.equal(copy, image)
    assert torch.equal(copy.affine, image.affine)
    assert (copy.meta["name"], copy.applied_operations) == ("a", [{"class": "Flip"}])


@needs("monai")
@pytest.mark.slow
def test_monai_meta_tensors_keep_their_metadata():
    in_forked_trainer(check_meta_tensor)  # importing MONAI here would slow every later fork


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda dense: dense.to_sparse_bsr((2, 2)),
        lambda dense: dense.to_sparse_bsc((2, 2)),
        lambda dense: torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,)),
    ],
    ids=range(6),
)
def test_sparse_layouts(convert):
    sparse = convert(torch.rand(300, 300).round())
    trip = Trip(sparse)
    assert trip.batch.layout == sparse.layout
    assert not sparse.is_sparse or trip.batch.is_coalesced() == sparse.is_coalesced()
    assert torch.equal(trip.batch.to_dense(), sparse.to_dense())
    del trip.batch
    assert trip.slot.lease is None or trip.slot.lease() is None


@pytest.mark.skipif(torch.__version__ < "2.2", reason="torch 2.1 cannot send them either")
@pytest.mark.parametrize("layout", ["strided", "jagged"])
def test_nested_tensors(layout):
    rows, layout = [torch.rand(2, 5), torch.rand(9000, 5)], getattr(torch, layout)
    copy = Trip(torch.nested.nested_tensor(rows, layout=layout)).batch
    assert (copy.is_nested, copy.layout) == (True, layout)
    assert exact(list(copy.unbind())) == exact(rows)


def test_quantised_lazy_meta_and_mkldnn_tensors():
    dense, numbers = torch.rand(300, 300), torch.rand(300, dtype=torch.complex64)
    quantised = torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8)
    copies = Trip(
        [quantised, numbers.conj(), numbers.conj().imag, dense.to("meta"), dense.to_mkldnn()]
    ).batch
    assert torch.equal(copies[0].dequantize(), quantised.dequantize())
    assert torch.equal(copies[1], numbers.conj())
    assert torch.equal(copies[2], -numbers.imag)
    assert (copies[3].is_meta, copies[3].shape) == (True, dense.shape)
    assert copies[4].is_mkldnn
    assert torch.equal(copies[4].to_dense(), dense)


def test_unusual_arrays_come_back_as_from_the_stock_loaders():
    frozen = np.arange(50_000.0)
    frozen.flags.writeable = False
    batch = [
        np.arange(50_000, dtype=">i4"),
        np.array([{"a": 1}, None], dtype=object),
        np.ma.masked_less(np.arange(5), 2),
        np.arange(50_000)[::-1],
        np.broadcast_to(np.arange(3), (4, 3)),
        np.array(["a", "long one"], dtype=STRINGS),
        frozen,
    ]
    copies = Trip(batch).batch
    assert exact(copies) == exact(pickle.loads(pickle.dumps(batch, 4)))
    assert copies[2].mask.tolist() == [True, True, False, False, False]
    assert copies[-1].flags.writeable


def test_identity_cycles_and_local_classes():
    @dataclasses.dataclass
    class Local:
        tensor: torch.Tensor
        again: list

    Colour = enum.Enum("Colour", "RED")
    tensor = torch.rand(100_000)
    batch = Local(tensor, [tensor, Colour.RED])
    batch.again.append(batch)
    copy = Trip(batch).batch
    assert type(copy) is Local
    assert copy.again[0] is copy.tensor
    assert copy.again[1] is Colour.RED
    assert copy.again[2] is copy


def test_a_batch_in_cyclic_garbage_keeps_its_slot_until_it_is_freed():
    rescued = []

    class Phoenix:
        def __del__(self):
            rescued.append(self.batch)

    trip, phoenix = Trip(np.arange(100_000)), Phoenix()
    phoenix.batch, phoenix.cycle = trip.batch, phoenix
    del trip.batch, phoenix
    gc.collect()
    assert rescued
    assert trip.slot.lease() is not None


def test_what_cannot_be_pickled_is_named_by_its_path():
    batch = {
        "ok": torch.rand(3),
        "meta": [1, Pair(2, types.SimpleNamespace(lock=threading.Lock()))],
    }
    with pytest.raises(LoaderError, match=r"^batch\['meta'\]\[1\]\.right\.lock cannot be sent"):
        Trip(batch)


class Fragile:
    def __init__(self):
        self.content = 1

    def __setstate__(self, state):
        raise ValueError("not here")


def test_what_cannot_be_unpickled_is_an_error_with_its_cause():
    with pytest.raises(LoaderError, match=r"cannot be unpickled.*ValueError: not here"):
        Trip({"image": torch.rand(100_000), "meta": [1, Fragile()]})
