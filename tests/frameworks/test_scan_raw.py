"""What `scan` says of raw data, after one common mistake."""

import dataclasses
import gzip
import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
from click.testing import CliRunner
from nnunet_data import dataset_of, demo, in_nnunet, truncate
from skimage import io
from test_nnunet_job import preprocess

from sturdyloader.cli.main import main
from sturdyloader.nnunet.raw_checks import truncation_of
from sturdyloader.nnunet.scan.target import Cases

IMAGE, LABEL = "imagesTr/case1_0000.nii.gz", "labelsTr/case1.nii.gz"


@pytest.fixture
def raw(folder, monkeypatch):
    for name in "raw", "preprocessed":
        monkeypatch.setenv(f"nnUNet_{name}", str(folder / name))
    return folder / "raw" / demo["DATASET"]


def scan(target, **options):
    """Return the faults and the notes, each as one text."""
    cases, faults = Cases(str(target), None, **options), []
    for index in range(len(cases)):
        found = [dataclasses.replace(each, sample=cases.name(index)) for each in cases[index]]
        faults += cases.sift(found)
    cases.compare()
    lines = [
        f"{each.sample}: {each.kind}: {each.message}" for each in cases.overview.findings + faults
    ]
    return "\n".join(lines), "\n".join(cases.overview.notes)


def saved(name, values=lambda same: same, affine=lambda same: same):
    def change(raw):
        image = nibabel.load(raw / name)
        nibabel.save(
            nibabel.Nifti1Image(values(np.asarray(image.dataobj)), affine(image.affine)), raw / name
        )

    return change


def described(**changes):
    def change(raw):
        path = raw / "dataset.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


FAULTS = {
    "case1: truncated": lambda raw: truncate(raw / IMAGE),
    "case1: truncated: the file is cut short": lambda raw: truncate(raw / LABEL),
    "case1: missing: the file": lambda raw: (raw / LABEL).unlink(),
    "case1: unreadable": lambda raw: (raw / IMAGE).write_bytes(b""),
    "case1: shape mismatch: the label map has the shape": saved(LABEL, lambda a: a[1:]),
    "case1: shape mismatch: the label map has 2 channels": saved(
        LABEL, lambda a: np.stack([a, a], -1)
    ),
    "case1: shape mismatch: it has 2 channels": saved(IMAGE, lambda a: np.stack([a, a], -1)),
    "case1: spacing mismatch": saved(LABEL, affine=lambda a: a @ np.diag([1, 1, 2, 1])),
    "case1: orientation mismatch": saved(LABEL, affine=lambda a: a @ np.diag([-1, 1, 1, 1])),
    "such as 0.5": saved(LABEL, lambda a: np.float32(a == 1) / 2),
    "such as 255": saved(LABEL, lambda a: np.uint8(a == 1) * 255),
    "case1: too large": saved(IMAGE, lambda a: np.where(a == a.max(), np.float32(-3e38), a)),
    "lack a channel's number": lambda raw: shutil.copy(raw / IMAGE, raw / "imagesTr/new.nii.gz"),
    '"numTraining" is 6': described(numTraining=6),
}
NOTES = {
    "same image: case0, case1": lambda raw: shutil.copy(
        raw / "imagesTr/case0_0000.nii.gz", raw / IMAGE
    ),
    "only background in: case1": saved(LABEL, np.zeros_like),
    "constant channel in: case1": saved(IMAGE, np.ones_like),
    "far from those of the other cases in: case1": saved(IMAGE, lambda a: a / 1000),
    "another origin than the image in: case1": saved(
        LABEL, affine=lambda a: a + 9 * np.eye(4, k=3)
    ),
    "No case has these labels: 3": described(labels={"background": 0, "a": 1, "b": 2, "c": 3}),
}


def test_healthy_data_passes_by_id_before_and_after_preprocessing(folder, raw):
    assert scan(1) == ("", "")
    shutil.rmtree(folder / "preprocessed")
    assert scan(1) == scan(raw) == ("", "")


@pytest.mark.parametrize("words", FAULTS)
def test_what_is_certainly_wrong_fails(raw, words):
    FAULTS[words](raw)
    faults, _ = scan(raw)
    assert words in faults and "\n" not in faults.replace("\n", "", 9 * ("unreadable" in words))


@pytest.mark.parametrize("words", NOTES)
def test_what_is_suspect_is_noted(raw, words):
    NOTES[words](raw)
    faults, notes = scan(raw)
    assert (faults, words in notes, notes.count("\n")) == ("", True, 0)


def test_nan_is_found_in_a_format_whose_reader_keeps_it(raw):
    described(overwrite_image_reader_writer="NibabelIOWithReorient")(raw)
    saved(IMAGE, lambda a: np.where(a == a.max(), np.float32("nan"), a))(raw)
    assert scan(raw)[0].startswith("case1: non-finite")


def test_pictures_pass_and_a_label_in_colour_does_not(tmp_path):
    draws = np.random.default_rng(0)
    for name, shape, top in ("imagesTr/a_0000", (9, 8, 3), 255), ("labelsTr/a", (9, 8), 2):
        (path := tmp_path / f"{name}.png").parent.mkdir()
        io.imsave(path, draws.integers(0, top, shape, "u1"))
    labels = {"background": 0, "road": 1}
    content = {"channel_names": dict(enumerate("RGB")), "labels": labels, "file_ending": ".png"}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    assert scan(tmp_path) == ("", "")
    io.imsave(path, draws.integers(0, 2, (9, 8, 3), "u1"))
    assert "the label map has 3 channels" in scan(tmp_path)[0]


def test_images_to_predict_are_checked_against_the_model(folder, raw, tmp_path):
    (model := tmp_path / "model/fold_0").mkdir(parents=True)
    shutil.copy(dataset_of(folder) / "nnUNetPlans.json", model.parent / "plans.json")
    shutil.copy(raw / "dataset.json", model.parent)
    described(channel_names={"0": "T1", "1": "T2"})(model.parent)
    for number in 0, 2, 3, 4:
        image = raw / f"imagesTr/case{number}_0000.nii.gz"
        shutil.copy(image, raw / f"imagesTr/case{number}_0001.nii.gz")
    arguments = ["scan", str(raw / "imagesTr"), "--model", str(model), "--workers", "1"]
    output = in_nnunet(folder, lambda: CliRunner().invoke(main, arguments).output)
    assert "case1: missing: it has 1 channel, but dataset.json names 2" in output
    assert "1 of 5 samples is bad" in output


def test_changes_since_the_preprocessing_and_a_leak_are_found(folder, raw, nnunet):
    nnunet(preprocess)
    (raw / "imagesTr/case2_0000.nii.gz").touch()
    assert scan(1)[0] == "" and "newer than those in nnUNetPlans_2d: case2" in scan(1)[1]
    saved(LABEL, np.flip)(raw)
    plans = json.loads((path := dataset_of(folder) / "nnUNetPlans.json").read_text())
    plans["configurations"]["2d"] |= {"spacing": [1, 1], "batch_size": 3}
    path.write_text(json.dumps(plans))
    fold = {"train": [f"case{number}" for number in range(5)], "val": ["case4"]}
    path.with_name("splits_final.json").write_text(json.dumps([fold]))
    faults, _ = scan(1)
    assert 'fold 0 has case4 in both "train" and "val"' in faults
    assert "2d was preprocessed with another spacing." in faults
    assert faults.count("the raw files of case1 have changed") == 2


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".gipl"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f8"])
def test_a_file_counts_as_cut_short_only_if_voxels_are_missing(tmp_path, ending, dtype):
    values, path = np.random.default_rng(0).integers(1, 99, (9, 20, 30)), tmp_path / f"a{ending}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values.astype(dtype)), str(path))
    whole = path.read_bytes()
    forms = [whole, whole + bytes(8)]
    if ending.endswith(".gz"):
        plain = gzip.decompress(whole)
        forms += [whole[:-4], gzip.compress(plain[:999]) + gzip.compress(plain[999:])]
    for form in forms:
        path.write_bytes(form)
        assert truncation_of(str(path)) is None
    path.write_bytes(whole[:-40])
    assert "cut short" in truncation_of(str(path))
