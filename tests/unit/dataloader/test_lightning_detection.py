"""Telling from the stack that Lightning is loading a state."""

import pytest

from sturdyloader.dataloader.stateful.stateful_loader import is_called_by_lightning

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
    assert eval("ask()", {"__name__": module, "ask": lambda: is_called_by_lightning()}) == found
