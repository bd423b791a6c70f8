"""Imports point one way only. `docs/architecture.md` has the same order."""

import ast
import graphlib
import importlib.util
import re

import pytest
from support import ROOT

pytestmark = pytest.mark.portable

SOURCE = ROOT / "src"

# A module may import those in earlier rows, and those in its own group.
LAYERS = [
    ["errors text policy stats import_hook"],
    ["platform"],
    ["torch_private"],
    ["objects shared_list"],
    ["randomness", "checks"],
    ["transport"],
    ["events"],
    ["protocol"],
    ["bad_samples", "memory"],
    ["worker.job"],
    ["recovery"],
    ["worker"],
    ["launch"],
    ["engine"],
    ["mp_pool", "dataloader"],
    ["nnunet"],
    ["integrations"],
    ["cli __main__"],
]

PLACES = {
    name: (row, group)
    for row, groups in enumerate(LAYERS)
    for group in groups
    for name in group.split()
}
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "sturdyloader").rglob("*.py")
}


def imports(source, package):
    """Our modules that `source` imports, by whichever statement and wherever in it."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else base for name in names}
    return {name for name in found if name.partition(".")[0] == "sturdyloader"}


def imports_of(module):
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return imports(path.read_text(), package) - {module}


def place(module):
    """The package's own names lead to every layer, so it stands beside the command line."""
    name = module.partition(".")[2] or "cli"
    return PLACES.get(name) or PLACES[name.partition(".")[0]]


def is_allowed(importer, imported):
    ours, theirs = place(importer), place(imported)
    return theirs[0] < ours[0] or theirs == ours


def test_no_module_imports_one_above_or_beside_it():
    pairs = [(module, other) for module in MODULES for other in imports_of(module)]
    assert len(pairs) > 300
    assert [pair for pair in pairs if not is_allowed(*pair)] == []


@pytest.mark.parametrize(
    "statement",
    [
        "from sturdyloader import mp_pool",
        "from sturdyloader import DataLoader",
        "import sturdyloader.cli.main",
        "from ..dataloader import loader",
        "def late():\n    from .. import integrations",
    ],
)
def test_every_way_of_breaking_the_rule_is_seen(statement):
    (imported,) = imports(statement, "sturdyloader.engine")
    assert not is_allowed("sturdyloader.engine.loop", imported)


def test_no_imports_go_round_in_a_circle():
    # A back end imports from the package that chooses it.
    graph = {module: imports_of(module) for module in MODULES if module != "sturdyloader.platform"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def matching(pattern):
    return {
        module.partition(".")[2]
        for module, path in MODULES.items()
        if re.search(pattern, path.read_text(), re.IGNORECASE)
    }


def test_only_the_platform_asks_which_system_it_is_on():
    asking = matching(r"sys\.platform|os\.name|IS_LINUX|import (resource|fcntl|_winapi|msvcrt)")
    assert {name.partition(".")[0] for name in asking} == {"platform"}


def test_nothing_below_its_package_knows_nnunet_except_for_its_setting():
    knowing = matching(r"nnu-?net|\bcases\b|\b(a|that|the|this|its|each) case\b")
    assert {name.partition(".")[0] for name in knowing} == {
        "policy",
        "nnunet",
        "integrations",
        "cli",
    }
