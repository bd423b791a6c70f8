"""Which installations count as a release, and which patches as an edit."""

import base64
import hashlib
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from nnunetv2.preprocessing.resampling import default_resampling
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from sturdyloader.nnunet.recognition import edit_in

RELEASED = Path(default_resampling.__file__).read_text()
EDITED = RELEASED.replace("do_separate_z = (np.max", "do_separate_z = 2 * (np.max")
DIFFERS = "get_do_separate_z differs from known releases"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put the module into a folder, with a RECORD if there is a `version`, and import it."""

    def install(text, version=None, recorded=None, is_direct=False):
        name = default_resampling.__name__
        path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True)
        path.write_bytes(text.encode())
        if version:
            (info := tmp_path / f"nnunetv2-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: nnunetv2\nVersion: {version}\n")
            digest = base64.urlsafe_b64encode(hashlib.sha256((recorded or text).encode()).digest())
            line = f"{path.relative_to(tmp_path)},sha256={digest.decode().rstrip('=')},{len(text)}"
            (info / "RECORD").write_text(line)
            if is_direct:
                (info / "direct_url.json").write_text('{"url": "file:///clone", "dir_info": {}}')
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return install


@pytest.mark.parametrize(
    ("text", "options", "edit"),
    [
        pytest.param(RELEASED, {}, None, id="clone"),
        pytest.param(RELEASED.replace("\n", "\r\n"), {}, None, id="crlf"),
        pytest.param(RELEASED.replace(":\n", ":  # why\n\n"), {}, None, id="comments"),
        pytest.param(RELEASED.replace("int(round(", "int(abs("), {}, None, id="other-function"),
        pytest.param(EDITED, {}, DIFFERS, id="edited-helper"),
        pytest.param(EDITED, {"version": "99.0"}, None, id="later-release"),
        pytest.param(EDITED, {"version": "99.0", "recorded": RELEASED}, DIFFERS, id="edited-there"),
        pytest.param(EDITED, {"version": "99.0", "is_direct": True}, DIFFERS, id="pip-install-dot"),
        pytest.param(EDITED, {"version": "2.8.1"}, DIFFERS, id="own-wheel"),
        pytest.param(EDITED, {"version": "99.0+lab"}, DIFFERS, id="own-version"),
        pytest.param(
            RELEASED.replace("import resize\n", "import rescale as resize\n"),
            {},
            "resize differs from known releases",
            id="edited-import",
        ),
        pytest.param(
            RELEASED + "\nif True: resize = print", {}, "resize is patched", id="bound-again"
        ),
    ],
)
def test_installations(install, text, options, edit):
    assert edit_in(install(text, **options).resample_data_or_seg_to_shape) == edit


def test_an_edit_counts_even_if_the_file_was_restored_after_the_import(install):
    Path((module := install(EDITED)).__file__).write_text(RELEASED)
    assert edit_in(module.resample_data_or_seg_to_shape) == "get_do_separate_z is patched"


def test_code_without_its_source_is_not_known(install):
    Path((module := install(RELEASED)).__file__).unlink()
    assert "cannot be read" in edit_in(module.resample_data_or_seg_to_shape)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (default_resampling, "resize", print),
        (default_resampling, "len", len),
        (default_resampling, "get_lowres_axis", default_resampling.get_do_separate_z),
        (default_resampling.get_lowres_axis, "__code__", (lambda spacing: [0]).__code__),
        (default_resampling.resample_data_or_seg, "__defaults__", (False, None, 1, False, 0, None)),
    ],
    ids=["import", "builtin", "another-of-its-own", "code", "default"],
)
def test_a_patch_counts_for_as_long_as_it_lasts(owner, name, value):
    function = default_resampling.resample_data_or_seg_to_shape
    assert edit_in(function) is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value, raising=False)
        assert edit_in(function).endswith(" is patched")
    assert edit_in(function) is None


def test_one_more_decorator_is_a_patch(monkeypatch):
    name = "convert_probabilities_to_segmentation"
    monkeypatch.setattr(LabelManager, name, torch.no_grad()(getattr(LabelManager, name)))
    edit = edit_in(LabelManager, "convert_logits_to_segmentation")
    assert edit == f"LabelManager.{name} is patched"
