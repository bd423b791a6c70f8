"""Saving, restoring, finding and watching random generators."""

import pickle
import random
import types

import numpy as np
import pytest
import torch

from sturdyloader.randomness import rng, watch
from sturdyloader.randomness.watch import Watcher

pytestmark = pytest.mark.portable

KINDS = {
    "python": (random.Random, lambda generator: generator.gauss(0, 1)),
    "legacy": (np.random.RandomState, lambda generator: generator.standard_normal()),
    "numpy": (np.random.default_rng, lambda generator: generator.random()),
    "torch": (torch.Generator, lambda generator: torch.randn(1, generator=generator).item()),
}
GLOBAL_DRAWS = [
    lambda: random.gauss(0, 1),
    np.random.standard_normal,
    lambda: torch.randn(1).item(),
]


@pytest.mark.parametrize(("make", "draw"), KINDS.values(), ids=KINDS)
def test_a_state_repeats_the_draws_and_a_seed_decides_them(make, draw):
    first, second = make(), make()
    draw(first)  # which leaves a cached gaussian in most
    rng.set_state(second, rng.get_state(first))
    assert [draw(first), draw(first)] == [draw(second), draw(second)]
    draws = [(rng.reseed(first, seed), draw(first))[1] for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]


def test_an_objects_generators_are_found_except_the_systems_entropy():
    owned = {name: make() for name, (make, _) in KINDS.items()}
    owner = types.SimpleNamespace(entropy=random.SystemRandom(), seed=1, **owned)
    assert rng.generators_of(owner) == owned
    assert rng.generators_of(None) == {}


@pytest.mark.parametrize("draw", GLOBAL_DRAWS, ids=["python", "numpy", "torch"])
def test_the_watcher_sees_every_draw_also_of_a_cached_gaussian(draw):
    rng.seed_all(0)
    watcher = Watcher()
    assert [watcher.has_moved(), watcher.has_moved()] == [True, False]
    state, draws = rng.capture(), []
    for _ in range(4):
        draws.append(draw())
        assert watcher.has_moved()
    rng.restore(state)
    assert [draw() for _ in range(4)] == draws


@pytest.mark.parametrize(
    "make", [np.random.RandomState, lambda seed: np.random.RandomState(np.random.PCG64(seed))]
)
def test_a_cached_state_is_the_generators_own_after_any_draws(make):
    generator, cache, choose = make(1), watch.StateCache(), random.Random(0)
    draws = generator.rand, generator.randn, lambda: generator.rand(200), lambda: None
    for _ in range(300):
        choose.choice(draws)()
        np.testing.assert_equal(pickle.loads(cache.pickled(generator)), rng.get_state(generator))
