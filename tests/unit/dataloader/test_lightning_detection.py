"""Telling from the stack that Lightning is loading a state."""

from types import SimpleNamespace

import pytest

from sturdyloader.dataloader.stateful.lightning import FitLoop

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("module", "found"),
    [
        ("lightning.pytorch.loops.fit_loop", True),
        ("pytorch_lightning.loops.fit_loop", True),
        ("lightning.fabric.fabric", False),
    ],
)
def test_only_its_training_loops_count_however_far_up_they_are(module, found):
    loader = SimpleNamespace(load_state_dict=None)
    loaders = SimpleNamespace(flattened=[[], loader])
    loop = SimpleNamespace(
        _combined_loader=loaders, _combined_loader_states_to_load=[], trainer=None
    )
    names = {"__name__": module, "self": loop, "ask": lambda: FitLoop.calling(loader)}
    assert (eval("ask()", names) is not None) == found
