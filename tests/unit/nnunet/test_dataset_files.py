"""What the loader and `scan` learn from dataset.json and the plans."""

import json

import pytest

from sturdyloader.nnunet import dataset_files
from sturdyloader.nnunet.dataset_files import DatasetFiles

pytestmark = pytest.mark.portable

DESCRIPTION = {"labels": {"background": 0, "all": [1, 3]}, "channel_names": {"0": "CT", "1": "PET"}}
PLANS = {
    "configurations": {
        "2d": {"data_identifier": "cases", "normalization_schemes": ["CTNormalization"]}
    }
}


def learnt(root, description, plans, encoding="utf-8"):
    for name, content in ("dataset.json", description), ("plans.json", plans):
        text = content if isinstance(content, str) else json.dumps(content)
        (root / name).write_text(text, encoding=encoding)
    dataset, folder = DatasetFiles(root), root / "cases"
    return dataset.labels_for_loader(), dataset.channels_for(folder), dataset.bound_for(folder)


def test_each_file_is_parsed_once_and_the_splits_only_on_demand(tmp_path, monkeypatch):
    def load_json(path, stock=dataset_files.load_json):
        parsed.append(path)
        return stock(path)

    parsed = []
    monkeypatch.setattr(dataset_files, "load_json", load_json)
    (tmp_path / "splits_final.json").write_text("[]")
    assert learnt(tmp_path, DESCRIPTION, PLANS) == ((0, 1, 3), 2, 1e5)
    assert parsed == [str(tmp_path / "dataset.json"), str(tmp_path / "plans.json")]


@pytest.mark.parametrize(
    ("description", "plans", "wanted"),
    [
        ("{", PLANS, ((), None, 1e5)),
        (DESCRIPTION | {"labels": 3}, PLANS, ((), 2, 1e5)),
        ({"labels": {"0": "background"}, "modality": {"0": "CT"}}, PLANS, ((), None, 1e5)),
        (DESCRIPTION, "[" * 100_000, ((0, 1, 3), 2, 1e12)),
        (DESCRIPTION, {"configurations": {"2d": None}}, ((0, 1, 3), 2, 1e12)),
    ],
    ids=["not JSON", "bad labels", "version 1", "nested plans", "bad configuration"],
)
def test_the_loader_goes_on_without_what_it_cannot_read(tmp_path, description, plans, wanted):
    assert learnt(tmp_path, description, plans) == wanted


def test_a_file_in_an_encoding_that_nnunet_refuses_is_still_understood(tmp_path):
    assert learnt(tmp_path, DESCRIPTION, PLANS, "utf-8-sig") == ((0, 1, 3), 2, 1e5)
    assert isinstance(DatasetFiles(tmp_path).description.nnunet_error, ValueError)
