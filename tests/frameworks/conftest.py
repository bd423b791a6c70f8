import functools
import os
import shutil
import sys

import pytest
import threadpoolctl
import torch

from sturdyloader import Policy, install

# nnU-Net reads this when it is imported. Each of its pools would fork eight workers.
os.environ["nnUNet_def_n_proc"] = "1"  # noqa: SIM112


def pytest_collection_modifyitems(items):
    for item in items:
        if "frameworks" in item.path.parts:  # their own warnings are not ours to fix
            item.add_marker(pytest.mark.filterwarnings("ignore"))
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(autouse=True)
def _one_thread():
    """OpenMP hangs in the forks of a process that has used its threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@functools.lru_cache(1)
def _thread_pools(modules_imported, search=threadpoolctl.ThreadpoolController.__init__):
    search(controller := object.__new__(threadpoolctl.ThreadpoolController))
    return controller.lib_controllers


@pytest.fixture(autouse=True)
def _thread_pools_are_searched_only_after_imports(monkeypatch):
    """nnU-Net searches for them before each batch, which takes longer than a small batch does."""

    def __init__(self):
        self.lib_controllers = list(_thread_pools(len(sys.modules)))

    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "__init__", __init__)


@pytest.fixture(scope="session")
def pristine(tmp_path_factory, worker_id):
    """nnU-Net's three folders, with one data set that it has preprocessed. Built once."""
    from filelock import FileLock  # only now, as other systems have neither
    from nnunet_data import build

    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "nnunet"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            build(folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "nnunet")


@pytest.fixture
def nnunet(folder):
    """Runs a function in that folder, under `install()`."""
    from nnunet_data import in_nnunet

    def call(function, **settings):
        return in_nnunet(folder, lambda: install(Policy(**settings)) or function())

    return call
