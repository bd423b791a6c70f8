"""`sturdyloader scan`, on folders in nnU-Net's layout and on any dataset."""

import json
import os
import pickle
import pty
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from support import environment, in_forked_trainer, needs, started, write_script

from sturdyloader.cli.main import main

IMAGE, LABEL = np.ones((2, 4, 5, 6), np.float32), np.ones((1, 4, 5, 6), np.int8)
LABELS = {"background": 0, "all": [1, 2], "core": 2, "ignore": 3}
PROPERTIES = {"class_locations": {(1, 2): [], 2: [], (-1, 0, 1, 2): []}}


def scan(folder, *arguments, **variables):
    """Return the exit status, the output and the report."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)

    def call():
        os.chdir(folder)
        result = CliRunner().invoke(
            main, ["scan", "--json", str(report), *arguments], env=variables, catch_exceptions=False
        )
        return result.exit_code, result.output

    status, output = in_forked_trainer(call)
    if not report.exists():
        return status, output, None
    return status, output, json.loads(report.read_text(), parse_constant=pytest.fail)


def kinds(report):
    return [(finding["sample"], finding["kind"]) for finding in report["findings"]]


def write_case(folder, key, form, image=IMAGE, label=LABEL):
    """Return the file that training would read the image from."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{key}.pkl").write_bytes(pickle.dumps(PROPERTIES))
    if form == "b2nd":
        import blosc2

        for name, array in ((key, image), (f"{key}_seg", label)):
            blosc2.asarray(array.copy(), urlpath=str(folder / f"{name}.b2nd"), mode="w")
    if form in ("npz", "unpacked"):
        arrays = {"data": image, "seg": label} if form == "npz" else {"data": IMAGE, "seg": LABEL}
        np.savez_compressed(folder / f"{key}.npz", **arrays)
    if form in ("npy", "unpacked"):
        np.save(folder / f"{key}.npy", image)
        np.save(folder / f"{key}_seg.npy", label)
    return folder / f"{key}.{'npy' if form == 'unpacked' else form}"


@pytest.fixture
def dataset(tmp_path):
    folder = tmp_path / "preprocessed" / "Dataset007_Small"
    folder.mkdir(parents=True)
    description = {"labels": LABELS, "regions_class_order": [1, 2], "channel_names": ["a", "b"]}
    (folder / "dataset.json").write_text(json.dumps(description | {"file_ending": ".nii.gz"}))
    return folder


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize(
    "form", [pytest.param("b2nd", marks=needs("blosc2")), "npz", "npy", "unpacked"]
)
def test_every_bad_case_is_listed_and_no_file_changes(tmp_path, dataset, form):
    cases = dataset / "nnUNetPlans_3d_fullres"

    def build():
        for key, label in (("good", 3), ("good_seg_too", -1)):
            write_case(cases, key, form, label=LABEL * label)
        write_case(cases, "channel", form, image=IMAGE[:1])
        write_case(cases, "label", form, label=LABEL * 4)
        write_case(cases, "large", form, image=IMAGE * 1e30)
        write_case(cases, "nan", form, image=IMAGE * np.nan)
        write_case(cases, "shape", form, label=LABEL[..., 1:])
        os.truncate(write_case(cases, "torn", form), 150)
        write_case(cases, "two", form, IMAGE * np.inf, LABEL * -2)
        write_case(cases, "unlisted", form)
        (cases / "unlisted.pkl").unlink()

    in_forked_trainer(build)
    before = snapshot(dataset)
    status, output, report = scan(tmp_path, "7", nnUNet_preprocessed=str(dataset.parent))
    assert kinds(report) == [
        ("channel", "shape mismatch"),
        ("label", "bad label"),
        ("large", "too large"),
        ("nan", "non-finite"),
        ("shape", "shape mismatch"),
        ("torn", "unreadable"),
        ("two", "non-finite"),
        ("two", "bad label"),
        ("unlisted", "unreadable"),
    ]
    assert (status, report["version"], report["samples"], report["complete"]) == (1, 1, 10, True)
    first = report["findings"][1]
    assert (first["value"], first["count"]) == (4, LABEL.size)
    assert first["file"].endswith({"b2nd": "_seg.b2nd", "npz": ".npz"}.get(form, "_seg.npy"))
    assert all(each["file"] in output for each in report["findings"])
    assert "8 of 10 samples are bad." in output
    assert snapshot(dataset) == before


def test_a_data_set_is_found_by_id_name_or_folder(tmp_path, dataset):
    for configuration in ("2d", "3d_fullres"):
        write_case(dataset / f"nnUNetPlans_{configuration}", "a_seg", "npz")
    home = {"nnUNet_preprocessed": str(dataset.parent)}
    for target, samples in [
        ("007", 2),
        (dataset.name, 2),
        (f"{dataset}/", 2),
        (str(dataset / "nnUNetPlans_2d"), 1),
    ]:
        status, output, report = scan(tmp_path, target, **home)
        assert (status, report["samples"], report["findings"]) == (0, samples, [])
        assert "Labels were not checked" not in output
        assert report["notes"] == output.splitlines()[1:]
        assert "no plans and no fingerprint" in output
        assert "no gt_segmentations" in output


def test_version_one_keeps_its_labels_in_the_image(tmp_path, dataset):
    (dataset / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "one"}}))
    cases = dataset / "nnUNetData_plans_v2.1_stage0"
    cases.mkdir()
    for key, label in (("good", 1), ("bad", 2)):
        np.savez(cases / f"{key}.npz", data=np.vstack([IMAGE * 9, LABEL * label]))
        (cases / f"{key}.pkl").write_bytes(pickle.dumps({}))
    report = scan(tmp_path, str(dataset))[2]
    assert (kinds(report), report["folder_findings"]) == ([("bad", "bad label")], [])


def test_a_fault_of_the_folder_is_reported_apart_from_the_samples(tmp_path, dataset):
    for configuration, keys in (("2d", "abc"), ("3d_fullres", "a")):
        for key in keys:
            write_case(dataset / f"nnUNetPlans_{configuration}", key, "npz")
    status, output, report = scan(tmp_path, str(dataset))
    assert (status, report["good"], report["samples"], report["findings"]) == (1, False, 4, [])
    (finding,) = report["folder_findings"]
    assert (finding["kind"], finding["value"], finding["count"]) == ("missing", ["b", "c"], 2)
    assert "The folder is not ready for training." in output


def test_escape_codes_are_spelt_out_wherever_they_come_from(tmp_path, dataset, module):
    code = "\x1b]0;title\x07"
    cases = dataset / f"{code}_2d"
    write_case(cases, f"case{code}", "npz", image=IMAGE * np.nan)
    (cases / f"stray{code}").touch()
    (dataset.parent / f"other{code}").mkdir()
    for arguments in (["7"], ["8"], ["site_data:coloured"], ["7", "--json", f"{code}/report"]):
        _, output, report = scan(tmp_path, *arguments, nnUNet_preprocessed=str(dataset.parent))
        assert r"\x1b]0;title\x07" in output
        assert output.replace("\n", "").isprintable()
        assert report is None or kinds(report) == [(f"case{code}", "non-finite")]


DATASETS = """
    import numpy as np
    import sources

    def sample(index):
        {1: sources.segfault, 3: sources.block, 4: sources.exit_0}.get(index, int)()
        return {
            "image": np.full((3, 8, 8), np.nan if index == 5 else 1 / (index - 2)),
            "label": np.full((8, 7 if index == 6 else 8), 9 if index == 7 else 255),
        }

    def indexed():
        return sources.Calling(sample, 9)

    def raising():
        return map(sample, [0, 2, 5])

    def generator():
        return (sample(index) for index in [5, 2, 0])

    def crashing():
        return sources.Shards((5,), lambda index: index == 2 and sources.segfault())

    def pairs():
        return [(np.zeros((3, 8, 8)), np.zeros((8, side))) for side in (8, 9)]

    def usual():
        image = np.zeros((8, 9, 3))
        return [{"image": image, "label": label} for label in (1, np.zeros(4), np.zeros((8, 9)))]

    def odd():
        shapes = [((3, 32, 32), (2, 4)), ((10, 32, 32), (9, 32, 32))]
        samples = [{"image": np.zeros(a), "label": np.zeros(b)} for a, b in shapes]
        return [{"image": 0}, *samples]

    def crops():
        def crop(label=1, side=8):
            return {"image": np.zeros((1, 8, 8)), "label": np.full((1, 8, side), label)}

        return [[crop(), crop()], [crop(), crop(2), crop(2)], [[crop()], [crop(side=9)]]]

    class Uncounted(list):
        def __len__(self):
            raise RuntimeError("no index")

    def coloured():
        raise ValueError("\\x1b]0;title\\x07")

    def number():
        return 3

    def broken():
        raise KeyError("no such site")
"""


@pytest.fixture
def module(tmp_path):
    write_script(tmp_path, DATASETS, "site_data.py")


def test_any_dataset_is_read_through_crashes_and_hangs(tmp_path, module):
    options = "--labels", "label", "0-2,255", "--timeout", "0.5"
    status, output, report = scan(tmp_path, "site_data:indexed", *options)
    assert kinds(report) == [
        (1, "crashing"),
        (2, "unreadable"),
        (3, "hanging"),
        (4, "crashing"),
        (5, "non-finite"),
        (6, "shape mismatch"),
        (7, "bad label"),
    ]
    assert (status, report["samples"]) == (1, 9)
    assert "sample 1: crashing: it kills the process (SIGSEGV)." in output
    assert "in block" in report["findings"][2]["stack"]
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize(
    ("arguments", "found", "complete"),
    [
        ("raising", [(1, "unreadable"), (2, "non-finite")], True),
        ("generator", [(0, "non-finite"), (1, "unreadable")], False),
        ("crashing", [(2, "crashing")], False),
        ("pairs --same-shape 0 1", [(1, "shape mismatch")], True),
        ("usual", [], True),
        ("crops --labels label 0-1", [(1, "bad label"), (2, "shape mismatch")], True),
        ("odd", [(2, "shape mismatch")], True),
        ("odd --labels label 0", [(0, "malformed"), (2, "shape mismatch")], True),
    ],
)
def test_streams_and_other_layouts(tmp_path, module, arguments, found, complete):
    status, output, report = scan(tmp_path, *f"site_data:{arguments}".split())
    assert (status, kinds(report), report["complete"]) == (bool(found), found, complete)
    assert ("cannot be read" in output) != complete
    assert ("Labels were not checked" in output) != ("--labels" in arguments)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("8", "Choose from: Dataset007_Small"),
        ("7", "holds no preprocessed cases"),
        ("7 --labels label 0", "are for module:callable"),
        ("nothing:here", "No module named 'nothing'"),
        ("site_data:absent", "no attribute 'absent'"),
        ("site_data:usual --configuration 2d", "is for nnU-Net"),
        ("site_data:Uncounted", "no index"),
        ("site_data:number", "of type int"),
        ("site_data:broken", "no such site"),
        ("site_data:usual --labels seg 0", "Choose from 'image', 'label'"),
        ("site_data:usual --labels label 3-1", "not a list like"),
        ("site_data:usual --timeout nan", "must be a number"),
        ("site_data:usual --workers 0", "--workers"),
        ("site_data:usual --json no/such/file", "cannot write"),
    ],
)
def test_a_wrong_call_exits_with_two_and_says_why(tmp_path, dataset, module, arguments, text):
    home = {"nnUNet_preprocessed": str(dataset.parent)}
    status, output, report = scan(tmp_path, *arguments.split(), **home)
    assert (status, report) == (2, None)
    assert text in output


@pytest.mark.parametrize("content", ["", "[]", '{"labels": 3}', '{"labels": {"one": "x"}}'])
def test_a_broken_dataset_json_is_named(tmp_path, dataset, content):
    write_case(dataset / "cases", "a", "npz")
    (dataset / "dataset.json").write_text(content)
    status, output, _ = scan(tmp_path, str(dataset))
    assert (status, "dataset.json" in output) == (2, True)


def test_a_terminal_gets_a_progress_bar(tmp_path, module):
    near, far = pty.openpty()
    command = ["sturdyloader", "scan", "site_data:usual"]
    options = {"stderr": far, "stdout": subprocess.DEVNULL, "env": environment(TERM="xterm")}
    with started(command, cwd=tmp_path, **options) as process:
        assert process.wait(150) == 0
    shown = os.read(near, 1 << 16)
    os.close(near)
    os.close(far)
    assert b"Scanning" in shown
    assert b"1/3" in shown
