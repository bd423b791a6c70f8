"""What `scan` says of a folder that nnU-Net has preprocessed, after one thing in it has changed."""

import json
import pickle
import shutil

import blosc2
import nibabel
import numpy as np
import pytest
from nnunet_data import dataset_of, read, rewrite

from sturdyloader.bad_samples.findings import ScanUsageError
from sturdyloader.nnunet.scan import installed
from sturdyloader.nnunet.scan.target import Cases

CASES = [f"case{number}" for number in range(5)]
FULL, FLAT = "nnUNetPlans_3d_fullres", "nnUNetPlans_2d"
PLANS, SPLITS, DESCRIPTION = "nnUNetPlans.json", "splits_final.json", "dataset.json"
LABELS = {"background": 0, "middle": 1, "bright": 2}
REGIONS = {"background": 0, "all": [1, 2], "bright": 2}


@pytest.fixture
def root(folder, monkeypatch):
    monkeypatch.setenv("nnUNet_results", str(folder / "results"))
    return dataset_of(folder)


def scan(root, *configurations):
    """Return a line for each finding, and the notes."""
    target = Cases(str(root), None, configurations)
    findings = target.overview.findings + [each for case in target for each in case]
    lines = [f"{each.file.rpartition('/')[2]}: {each.kind}: {each.message}" for each in findings]
    return lines, target.overview.notes


def assert_found(root, *beginnings, configurations=()):
    lines, _ = scan(root, *configurations)
    assert len(lines) == len(beginnings), lines
    assert [line[: len(text)] for line, text in zip(lines, beginnings, strict=True)] == [
        *beginnings
    ]


def edit(file, *keys, **values):
    """Set values in a JSON or pkl file, under these keys. None removes one."""

    def change(root):
        path, form = root / file, pickle if file.endswith(".pkl") else json
        part = content = form.loads(path.read_bytes())
        for key in keys:
            part = part[key]
        part.update(values)
        for key in [key for key, value in values.items() if value is None]:
            del part[key]
        dumped = form.dumps(content)
        path.write_bytes(dumped if form is pickle else dumped.encode())

    return change


def configured(*keys, **values):
    return edit(PLANS, "configurations", "3d_fullres", *keys, **values)


def write(file, text):
    return lambda root: (root / file).write_text(text)


def remove(pattern):
    def change(root):
        for path in list(root.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return change


def encode(file, encoding):
    return lambda root: (root / file).write_text((root / file).read_text(), encoding=encoding)


def split(train, val):
    return write(SPLITS, json.dumps([{"train": train, "val": val}]))


def both(*changes):
    return lambda root: [change(root) for change in changes]


def as_npz(root):
    for path in root.glob("*/case?.b2nd"):
        label = path.with_name(f"{path.stem}_seg.b2nd")
        np.savez(path.with_suffix(".npz"), data=read(path), seg=read(label))
    remove("*/*.b2nd")(root)


def ignoring(key):
    locations = {1: [], 2: [], key: np.zeros((1, 4), int)}
    files = [f"{folder}/{case}.pkl" for folder in (FLAT, FULL) for case in CASES]
    changes = [edit(file, class_locations=locations) for file in files]
    return both(edit(DESCRIPTION, "labels", ignore=3), *changes)


def smaller_truth(root):
    image = nibabel.Nifti1Image(np.zeros((32, 32, 23), np.uint8), np.eye(4))
    nibabel.save(image, root / "gt_segmentations/case1.nii.gz")


def test_a_fresh_folder_is_good_and_nothing_is_left_unchecked(root):
    assert scan(root) == scan(root / FULL) == scan(root, "2d") == ([], [])


HEALTHY = {
    "regions": edit(DESCRIPTION, labels=REGIONS, regions_class_order=[1, 2]),
    "labels in quotes": edit(DESCRIPTION, labels={"background": "0", "a": "1", "b": "2"}),
    "modality": edit(DESCRIPTION, channel_names=None, modality={"0": "T1"}),
    "ignore label": ignoring((-1, 0, 1, 2)),
    "ignore label of 2.5": both(as_npz, ignoring((0, 1, 2))),
    "plans of 2.2": configured(
        architecture=None, UNet_class_name="PlainConvUNet", pool_op_kernel_sizes=[[2, 2, 2]]
    ),
    "inheritance": edit(PLANS, "configurations", big={"inherits_from": "2d", "batch_size": 9}),
    "one configuration": remove(FLAT),
    "a case left out on purpose": both(remove("*/case4*"), split(CASES[:3], CASES[3:4])),
    "other files": both(write("notes.json", "{"), write("._nnUNetPlans.json", "x")),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_folder_that_trains_is_good(root, name):
    HEALTHY[name](root)
    assert_found(root)


IN_PLANS = f"{PLANS}: invalid: in the configuration 3d_fullres, "
FAULTS = [
    (remove(f"{FULL}/case[34]*"), f"{FULL}: missing: it lacks 2 cases that another"),
    (remove(f"{FULL}/*"), f"{FULL}: missing: it holds no cases"),
    (both(remove(FLAT), edit(DESCRIPTION, numTraining=6)), f"{FULL}: missing: it holds 5 cases"),
    (
        both(remove(FLAT), remove("*/case4*"), edit(DESCRIPTION, numTraining=4)),
        f"{SPLITS}: missing: nnU-Net cannot make its 5 folds from 4 cases",
    ),
    (write(f"{FULL}/.DS_Store", ""), f"{FULL}: stray file"),
    (write(f"{FULL}/._case0.b2nd", ""), f"{FULL}: stray file"),
    (remove("gt_segmentations"), "gt_segmentations: missing"),
    (edit(DESCRIPTION, file_ending=".nrrd"), "gt_segmentations: missing: it has no .nrrd file"),
    (both(remove(FLAT), write("gt_segmentations/case1.nii.gz", "")), "case1.nii.gz: unreadable"),
    (
        both(remove(FLAT), smaller_truth),
        "case1.nii.gz: shape mismatch: the ground truth has the shape (23, 32, 32)",
    ),
    (remove(DESCRIPTION), "dataset.json: missing"),
    (remove("dataset_fingerprint.json"), "dataset_fingerprint.json: missing"),
    (remove(PLANS), "Dataset001_Anatomical: missing: it holds no plans"),
    (edit(DESCRIPTION, file_ending=None), "dataset.json: invalid: it names no file ending"),
    (edit(DESCRIPTION, channel_names=None), "dataset.json: invalid: it names no channels"),
    (
        encode(DESCRIPTION, "utf-8-sig"),
        "dataset.json: unreadable: nnU-Net cannot read it: it starts with a byte",
    ),
    (encode(PLANS, "utf-16"), f"{PLANS}: unreadable: nnU-Net cannot read it: it is not utf-8"),
    (
        write(SPLITS, "[{},]"),
        f"{SPLITS}: unreadable: nnU-Net cannot read it: it is not JSON at line 1",
    ),
    (write(SPLITS, '{"train": []}'), f"{SPLITS}: invalid: it is not a list of folds"),
    (split(CASES, []), f'{SPLITS}: invalid: fold 0 has no "val"'),
    (both(remove(FLAT), split(CASES, ["case4.nii.gz"])), f"{FULL}: missing: it lacks 1 case that"),
    (edit(PLANS, dataset_name="Dataset002_Old"), f'{PLANS}: invalid: "dataset_name" is'),
    (edit(PLANS, transpose_forward=[0, 1]), f'{PLANS}: invalid: "transpose_forward" must be'),
    (edit(PLANS, image_reader_writer="Mine"), f"{PLANS}: invalid: the installed nnU-Net has no"),
    (configured(batch_size="2"), f'{IN_PLANS}"batch_size" must be a whole number'),
    (configured(patch_size=[24, 32, 33]), f'{IN_PLANS}"patch_size" is [24, 32, 33], but'),
    (configured(inherits_from="3d"), f'{IN_PLANS}"3d" is not a configuration'),
    (configured(inherits_from="3d_fullres"), f'{IN_PLANS}"inherits_from" leads back'),
    (configured(next_stage="fine"), f'{IN_PLANS}the stage "fine" is not'),
    (configured(resampling_fn_probabilities="mine"), f"{IN_PLANS}the installed nnU-Net has no"),
    (configured("architecture", "arch_kwargs", features_per_stage=[4]), f'{IN_PLANS}"features_per'),
    (edit(f"{FULL}/case2.pkl", class_locations=None), 'case2.pkl: invalid: it has no "class_loc'),
    (edit(f"{FULL}/case2.pkl", class_locations={1: [[1, 2]]}), 'case2.pkl: invalid: its "class_'),
    (edit(f"{FULL}/case2.pkl", spacing=None), "case2.pkl: invalid: the validation after"),
    (
        edit(f"{FULL}/case2.pkl", sitk_stuff=None),
        "case2.pkl: invalid: it was not preprocessed with",
    ),
    (
        lambda root: rewrite(root / FULL / "case2_seg.b2nd", lambda label: label[0]),
        "case2_seg.b2nd: shape mismatch: the label has the shape (24, 32, 32)",
    ),
]


@pytest.mark.parametrize(("change", "text"), FAULTS, ids=[text[:70] for _, text in FAULTS])
def test_one_fault_gives_one_finding(root, change, text):
    change(root)
    assert_found(root, text)


def test_an_ignore_label_needs_its_locations_in_every_case(root):
    ignoring((0, 1, 2))(root)
    assert_found(root / FULL, *(f"{case}.pkl: invalid: it was preprocessed with" for case in CASES))


@pytest.mark.parametrize(
    ("labels", "order", "text"),
    [
        ({"0": "background", "1": "a", "2": "b"}, None, "the labels map numbers to names"),
        ({"Background": 0, "a": 1, "b": 2}, None, 'the labels lack "background": 0'),
        ({"background": 0, "ignore": 1, "b": 2}, None, '"ignore" is 1, but must be the number 3'),
        (LABELS | {"ignore": "3"}, None, '"ignore" is "3", but must be the number 3'),
        (REGIONS, None, "the labels define 2 regions"),
        (REGIONS, [1], "the labels define 2 regions"),
        (REGIONS | {"background": "0"}, [1, 2], "with regions, the labels must be numbers"),
    ],
)
def test_labels_that_nnunet_refuses(root, labels, order, text):
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    with pytest.raises((RuntimeError, AssertionError)):
        LabelManager(labels, order)
    edit(DESCRIPTION, labels=labels, regions_class_order=order)(root)
    assert scan(root)[0][0].startswith(f"dataset.json: invalid: {text}")


def test_labels_with_a_gap_have_no_output_in_the_network(root):
    edit(DESCRIPTION, "labels", other=5)(root)
    assert_found(root, "dataset.json: invalid: the labels [0, 1, 2, 5] are not 0 to 3")


def test_a_link_may_give_the_folder_its_name(root):
    moved = root.rename(root.with_name("Dataset009_Elsewhere"))
    root.symlink_to(moved)
    assert_found(root)


def test_only_the_configurations_that_are_named_count(root):
    remove(f"{FLAT}/*.b2nd")(root)
    assert_found(root, configurations=["3d_fullres"])
    remove(FLAT)(root)
    assert_found(root, f"{FLAT}: missing: 2d is not preprocessed", configurations=["2d"])
    with pytest.raises(ScanUsageError, match="Choose from: 2d, 3d_fullres"):
        Cases(str(root), None, ("3d",))


def test_without_nnunet_the_ground_truth_is_only_counted(root, monkeypatch):
    monkeypatch.setattr(installed, "has_nnunet", lambda: False)
    smaller_truth(root)
    assert scan(root) == ([], ["The ground truth was not read: nnunetv2 is not installed."])


@pytest.fixture
def predicted(root, folder):
    """Make 2d the first stage of a cascade, and return where its predictions belong."""
    cascade = {"inherits_from": "3d_fullres", "previous_stage": "2d"}
    edit(PLANS, "configurations", cascade=cascade)(root)
    edit(PLANS, "configurations", "2d", next_stage="cascade")(root)
    model = folder / "results" / root.name / "nnUNetTrainer__nnUNetPlans__2d"
    return model / "predicted_next_stage/cascade"


def test_a_cascade_that_was_not_begun_fails_only_if_it_is_named(root, predicted):
    note = "The previous stage of cascade was not checked: 2d has predicted nothing for it yet."
    assert scan(root) == ([], [note])
    assert_found(
        root, f"{root.name}: missing: cascade cannot be trained", configurations=["cascade"]
    )


def test_the_first_stage_needs_the_cases_of_the_next(root, predicted):
    remove(FULL)(root)
    assert_found(root, f"{FULL}: missing: the validation after the training of 2d reads")


@pytest.mark.parametrize("ending", [".b2nd", ".npz"])
def test_the_predictions_of_the_previous_stage_are_read(root, predicted, ending):
    def save(case, array):
        path = str(predicted / f"{case}{ending}")
        np.savez(path, seg=array) if ending == ".npz" else blosc2.asarray(
            array, urlpath=path, mode="w", cparams={"nthreads": 1}
        )

    if ending == ".npz":
        as_npz(root)
    predicted.mkdir(parents=True)
    good = np.ones((24, 32, 32), np.uint8)
    for case in CASES:
        save(case, good)
    assert scan(root) == ([], [])
    (predicted / f"case0{ending}").unlink()
    (predicted / f"case1{ending}").write_text("torn")
    save("case2", good * 3)
    save("case3", good[None])
    assert_found(
        root,
        "cascade: missing: 2d has no prediction for case0,",
        f"case1{ending}: unreadable",
        f"case2{ending}: bad label: the field 'previous stage' holds",
        f"case3{ending}: shape mismatch: the previous stage has the shape (1, 24, 32, 32)",
    )
    assert_found(root, configurations=["3d_fullres"])
