"""A later torch may rename any private name. That has to be a clear error, or harmless."""

import importlib
import inspect
import re
import sys

import pytest
import torch
from support import ROOT, in_forked_trainer

MODULES = ["_utils.collate", "_utils.fetch", "_utils.worker", "_utils.pin_memory", "dataloader"]
SOURCES = {
    name: inspect.getsource(importlib.import_module(f"torch.utils.data.{name}")) for name in MODULES
}
OURS = "".join(path.read_text() for path in (ROOT / "src/sturdyloader/torch_private").glob("*.py"))
NAMES = sorted(
    name
    for name in {*re.findall(r"(?:\.|def )(_[A-Za-z]\w*)", OURS), "dataset_iter", "ended"}
    if any(re.search(rf"(self\.|def |^class |^){name}\b", text, re.M) for text in SOURCES.values())
)


def rename_in_torch(name):
    for module_name, text in SOURCES.items():
        module = sys.modules[f"torch.utils.data.{module_name}"]
        vars(module).pop(name, None)
        exec(re.sub(rf"\b{name}\b", f"{name}_moved", text), vars(module))
        for public in set(vars(module)) & {"DataLoader", "get_worker_info", "default_collate"}:
            setattr(torch.utils.data, public, getattr(module, public))
    for module_name in [each for each in sys.modules if each.startswith("sturdyloader")]:
        del sys.modules[module_name]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 4, 2) if info else range(4))


def outcome(name, installed):
    rename_in_torch(name)
    import sturdyloader

    seen = []
    try:
        if installed:
            sturdyloader.install()
        kind = torch.utils.data.DataLoader if installed else sturdyloader.DataLoader
        for dataset in (range(4), Stream()):
            for options in ({}, {"num_workers": 2, "persistent_workers": True}):
                loader = kind(dataset, 1, **options)
                seen += [[int(batch) for batch in loader] for _ in range(2)]
                assert type(iter(loader)).__module__.startswith("sturdyloader")
    except sturdyloader.LoaderError as error:
        return str(error)
    return seen


def test_the_names_are_found():
    assert {"_get_iterator", "_sampler_iter", "_worker_info", "_iterator", "_reset"} <= set(NAMES)


@pytest.mark.parametrize(
    ("name", "installed"),
    [
        *((name, False) for name in NAMES),
        *((name, True) for name in ("_get_iterator", "_BaseDataLoaderIter", "_sampler_iter")),
    ],
)
def test_a_renamed_name_never_gives_wrong_batches(name, installed):
    result = in_forked_trainer(lambda: outcome(name, installed))
    if isinstance(result, str):
        assert f"does not work with torch {torch.__version__}, in which" in result
        assert "Upgrade sturdyloader, or install an older torch" in result
    else:
        assert result == [[0, 1, 2, 3]] * 8


def test_without_a_change_all_is_well():
    assert in_forked_trainer(lambda: outcome("no_such_name", False)) == [[0, 1, 2, 3]] * 8
