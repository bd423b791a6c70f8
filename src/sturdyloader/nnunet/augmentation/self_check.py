"""Comparing our code with the installed release on small inputs, before it is used."""

import contextlib
import copy
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import threadpoolctl
import torch

from sturdyloader.nnunet.augmentation import batches
from sturdyloader.nnunet.augmentation.crops import Sample, with_tensors
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.nnunet.substitution import substituted
from sturdyloader.objects import walking
from sturdyloader.randomness import rng
from sturdyloader.transport.arena import Arena

_TIES = 0.002  # the share of labels that may differ


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """The trainer's generators stay as they are, and torch starts no threads."""
    generators = rng.get_global_state()
    torch.get_num_threads()  # it sets its own number at first use
    openmp = threadpoolctl.ThreadpoolController().select(user_api="openmp")
    try:
        with openmp.limit(limits=1), torch.device("cpu"), torch.no_grad():
            yield
    finally:
        rng.set_global_state(generators)


def variant(stock: Any, **changes: Any) -> Any:
    """Return a copy, with other values for those of the attributes that it has."""
    other = copy.deepcopy(stock)
    vars(other).update({name: value for name, value in changes.items() if name in vars(other)})
    return other


def small_sample(channels: int, shape: tuple[int, ...], labels: list[int]) -> Sample:
    draws = np.random.default_rng(0)
    return {
        "image": torch.from_numpy(draws.standard_normal((channels, *shape), np.float32)),
        "segmentation": torch.from_numpy(draws.choice(np.array(labels, np.int16), (2, *shape))),
    }


def transforms_agree(stock: Any, sample: Sample, wrap: Callable[[Any], Any], seeds: int) -> bool:
    def call(make: Callable[[Any], Any]) -> Callable[[], Any]:
        return lambda: make(copy.deepcopy(stock))(**walking.snapshot(sample))

    return _agree(call(lambda same: same), call(wrap), seeds)


def loop_of(source: Any) -> batches.Loop | None:
    """Return the way in which `batches.draw` gives what the source's own method does, if any."""
    cases = {}
    for count, key in enumerate("abc"):
        sample = small_sample(2, (3 + 4 * count, 7, 9), [-1, 0, 1, 2])
        image, labels = sample["image"].numpy(), sample["segmentation"].numpy()
        places = {label: np.argwhere(labels[:1] == label) for label in (1, 2)}
        places[getattr(source, "annotated_classes_key", None)] = places[1]  # type: ignore[index]
        previous = labels[1].astype(np.uint8) if count else labels[1]
        cases[key] = image, labels[:1], previous, {"class_locations": places}
    has_own_boxes = edit_in(source, "get_bbox")

    def stand_in() -> Any:
        """None of the user's code runs in it: that may count its calls, or know only real cases."""
        small, size = copy.copy(source), np.array([1 if source.patch_size_was_2d else 6, 8, 6])
        small._data = SimpleNamespace(load_case=lambda key: walking.snapshot(cases[key]))
        small.batch_size, small.get_indices = 3, lambda: np.random.permutation(list(cases))
        small.get_do_oversample = lambda _: np.random.rand() < 0.5
        if has_own_boxes:
            small.get_bbox = lambda *_: (start := np.random.randint(-2, 2, 3), start + size)
        small.patch_size, small.need_to_pad = size, size // 2
        small.data_shape = small.seg_shape = small.batch_size, 2, *size
        small.transforms = _noisy
        return small

    def ours(loop: batches.Loop) -> Sample:
        return batches.draw(stand_in(), loop, not has_own_boxes, Arena())

    def stock() -> Any:
        return stand_in().generate_train_batch()

    loops = (batches.Loop(*each) for each in itertools.product(batches.Order, (True, False)))
    # Lifting its limit again would start the threads of every BLAS library.
    module = sys.modules[type(source).__module__]
    with substituted(module, "threadpool_limits", lambda **_: contextlib.nullcontext()):
        return next(
            (each for each in loops if _agree(stock, functools.partial(ours, each), 4)), None
        )


def _noisy(**sample: Any) -> Sample:
    sample = with_tensors(sample)
    image, labels = sample.pop("image"), sample.pop("segmentation")
    noise = np.random.rand() + torch.rand(()) + len(sample)
    return {"image": image + noise, "segmentation": [labels, labels[:1] > 0]}


def _agree(stock: Callable[[], Any], ours: Callable[[], Any], seeds: int) -> bool:
    def outcome(call: Callable[[], Any], seed: int) -> tuple[Any, bytes]:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reach the GPUs too
        return call(), rng.capture()

    try:
        return all(_is_close(outcome(stock, seed), outcome(ours, seed)) for seed in range(seeds))
    except Exception:  # this release works in another way
        return False


def _is_close(stock: Any, ours: Any) -> bool:
    if type(stock) is not type(ours):
        return False
    if (items := walking.items(stock)) is not None:
        parts, others = dict(items), dict(walking.members(ours))
        return parts.keys() == others.keys() and all(_is_close(parts[k], others[k]) for k in parts)
    if not isinstance(stock, torch.Tensor):
        return bool(np.all(stock == ours))
    if (stock.shape, stock.dtype) != (ours.shape, ours.dtype):
        return False
    if stock.is_floating_point():
        return torch.allclose(stock, ours, rtol=0, atol=1e-4)
    return bool((stock != ours).sum() <= _TIES * stock.numel())
