"""A scan's report and `left_out.json` keep their formats. Release 0.3.0 wrote the fixtures."""

import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from support import TESTS, in_forked_trainer

from sturdyloader.cli.main import main
from sturdyloader.nnunet.left_out import LeftOut

STORED = TESTS / "fixtures/0.3.0"


def write_data_set(home):
    """Return a folder with a good case, three bad ones, and a split that names a missing one."""
    cases = home / "Dataset007_Small" / "nnUNetPlans_3d_fullres"
    cases.mkdir(parents=True)
    image, label = np.ones((1, 2, 3, 4), np.float32), np.ones((1, 2, 3, 4), np.int8)
    for key, data, seg in [
        ("good", image, label),
        ("label", image, label * 7),
        ("nan", image * np.nan, label),
        ("shape", image, label[..., 1:]),
    ]:
        np.savez(cases / f"{key}.npz", data=data, seg=seg)
        (cases / f"{key}.pkl").write_bytes(pickle.dumps({"class_locations": {1: []}}))
    description = {
        "labels": {"background": 0, "one": 1},
        "channel_names": {"0": "CT"},
        "file_ending": ".nii.gz",
    }
    (cases.parent / "dataset.json").write_text(json.dumps(description))
    split = {"train": ["good", "label", "nan"], "val": ["shape", "absent"]}
    (cases.parent / "splits_final.json").write_text(json.dumps([split]))
    return cases.parent


def test_a_scan_writes_the_report_that_the_release_wrote_of_the_same_folder(tmp_path):
    def facts(text):
        """Without the sentences, which may be reworded."""
        report = json.loads(text)
        for finding in report["findings"] + report["folder_findings"]:
            finding["message"] = type(finding["message"])
        return report | {"notes": [*map(type, report["notes"])]}

    path = tmp_path / "report.json"
    command = ["scan", str(write_data_set(tmp_path)), "--json", str(path)]
    assert in_forked_trainer(lambda: CliRunner().invoke(main, command).exit_code) == 1
    written = path.read_text().replace(str(tmp_path), "/data")
    assert facts(written) == facts((STORED / "scan.json").read_text())


@pytest.fixture
def trainer(tmp_path):
    return SimpleNamespace(output_folder=tmp_path, dataset_json={"file_ending": ".nii.gz"})


def test_a_validation_lists_its_cases_as_the_release_did(trainer, tmp_path):
    stored = json.loads((STORED / "left_out.json").read_text())
    with (files := LeftOut(trainer, 0, 1)):
        for key, cause in stored["cases"].items():
            files.add(key, cause)
    assert json.loads((tmp_path / "validation/left_out.json").read_text()) == stored


def test_a_stored_list_stays_with_its_summary_until_a_validation_finishes(trainer, tmp_path):
    (folder := tmp_path / "validation").mkdir()
    (folder / "summary.json").write_text("{}")
    shutil.copy(STORED / "left_out.json", folder)
    with pytest.raises(ZeroDivisionError), (files := LeftOut(trainer, 0, 1)):
        files.add("case9", "it is bad")
        raise ZeroDivisionError
    assert (folder / "left_out.json").read_bytes() == (STORED / "left_out.json").read_bytes()
    with LeftOut(trainer, 0, 1):
        pass
    assert not (folder / "left_out.json").exists()
