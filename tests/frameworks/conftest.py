import shutil

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "frameworks" in item.path.parts:  # their own warnings are not ours to fix
            item.add_marker(pytest.mark.filterwarnings("ignore"))
            item.add_marker(pytest.mark.timeout(900))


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
