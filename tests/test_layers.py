"""Imports point down only."""

import re

from support import ROOT

LAYERS = ["platform", "transport", "processes", "engine", "frontends", "commands"]
SOURCE = ROOT / "src/sturdyloader"


def test_no_layer_imports_one_above_it():
    upward = []
    for path in SOURCE.rglob("*.py"):
        top = path.relative_to(SOURCE).parts[0]
        if top not in ("__init__.py", "__main__.py"):
            above = LAYERS[LAYERS.index(top) + 1 :] if top in LAYERS else LAYERS
            imported = re.findall(r"(?:from|import) sturdyloader\.(\w+)", path.read_text())
            upward += [(path.name, name) for name in imported if name in above]
    assert upward == []


def test_only_the_platform_asks_which_system_it_is_on():
    asking = r"sys\.platform|os\.name|IS_LINUX|import (resource|fcntl|_winapi|msvcrt)"
    found = [path for path in SOURCE.rglob("*.py") if re.search(asking, path.read_text())]
    assert {path.relative_to(SOURCE).parts[0] for path in found} == {"platform"}
