import dataclasses
import math
import pickle

import numpy as np
import pytest
from support import ROOT

import sturdyloader
from sturdyloader import Policy
from sturdyloader.policy import SETTINGS

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_restarts", -1),
        ("max_restarts", 1.5),
        ("max_restarts", True),
        ("max_restarts", None),
        ("max_restarts", math.inf),
        ("hang_timeout", 0),
        ("hang_timeout", math.nan),
        ("hang_timeout", "2 fortnights"),
        ("restart_window", [1]),
        ("ring_memory", 0),
        ("ring_memory", "4 gigs"),
        ("ring_memory", "1.2.3G"),
        ("start_method", "thread"),
        ("on_replay_failure", "skip"),
        ("fresh_workers", "maybe"),
    ],
)
def test_a_wrong_value_is_named_with_what_is_allowed(name, value, monkeypatch):
    with pytest.raises(ValueError, match=rf"^Policy\.{name} must be .+, not "):
        Policy(**{name: value})
    monkeypatch.setenv(f"STURDYLOADER_{name.upper()}", str(value))
    with pytest.raises(ValueError, match=rf"variable STURDYLOADER_{name.upper()} must be .+, not "):
        sturdyloader.DataLoader([1])


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("ring_memory", "1.5 GiB", 3 << 29),
        ("ring_memory", "512m", 512 << 20),
        ("ring_memory", "1e6", 1_000_000),
        ("max_restarts", " 0 ", 0),
        ("stall_timeout", "None", None),
        ("hang_timeout", "", None),
        ("fresh_workers", "Yes", True),
        ("start_method", "SPAWN", "spawn"),
    ],
)
def test_variables_are_read_as_people_write_them(name, text, value, monkeypatch):
    monkeypatch.setenv(f"STURDYLOADER_{name.upper()}", text)
    assert getattr(Policy(), name) == value


def test_arguments_beat_variables_which_beat_defaults(monkeypatch):
    monkeypatch.setenv("STURDYLOADER_HANG_TIMEOUT", "9")
    monkeypatch.setenv("STURDYLOADER_MAX_RESTARTS", "3")
    policy = Policy(hang_timeout=None, replay_timeout=np.int64(4))
    assert (policy.hang_timeout, policy.max_restarts, policy.restart_window) == (None, 3, 600)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.max_restarts = 1


def test_other_mistakes():
    with pytest.raises(TypeError, match=r"policy must be a sturdyloader\.Policy"):
        sturdyloader.DataLoader([1], policy={"hang_timeout": 1})
    with pytest.raises(ValueError, match="not fresh"):
        Policy(fresh_workers=True, start_method="fork")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("HANG_TIMOUT", "HANG_TIMEOUT"),
        ("ON-ERROR", "ON_ERROR"),
        ("LOGDIR", "LOG_DIR"),
        ("DISABLED", "DISABLE"),
        ("MEM_LIMIT", "MEMORY_LIMIT"),
    ],
)
def test_a_mistyped_variable_is_an_error(name, meant, monkeypatch):
    monkeypatch.setenv(f"STURDYLOADER_{name}", "1")
    with pytest.raises(ValueError, match=f"Rename it to STURDYLOADER_{meant},"):
        Policy()


@pytest.mark.parametrize("name", ["HOME", "ROOT", "VERSION", "DIR", "SERVICE_HOST", "PORT_80_TCP"])
def test_a_variable_of_the_site_is_only_mentioned(name, monkeypatch, warnings_logged):
    monkeypatch.setenv(f"STURDYLOADER_{name}", "1")
    assert Policy() == Policy()
    (warning,) = warnings_logged()
    assert f"STURDYLOADER_{name} is not a setting" in warning


def test_by_default_a_stall_is_logged_after_a_minute_and_ended_well_within_ten():
    policy = Policy()
    assert (policy.stall_warning, policy.stall_timeout, policy.hang_timeout) == (60, 300, None)


def test_the_manual_has_every_setting_and_public_name():
    manual = (ROOT / "docs/reference.md").read_text()
    assert list(SETTINGS) == [field.name for field in dataclasses.fields(Policy)]
    for name in (*SETTINGS, *sturdyloader.__all__):
        assert f"`{name}" in manual
    assert all(hasattr(sturdyloader, name) for name in sturdyloader.__all__)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("500ms", 0.5),
        (" 2 Min ", 120),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("1-00:01:00", 86_460),
    ],
)
def test_times_as_people_type_them(text, seconds):
    assert Policy(hang_timeout=text).hang_timeout == seconds


@pytest.mark.parametrize("text", ["4G", "4gb", "4Gi", "4 GiB", "4096Mi", "4096M", "4294967296"])
def test_sizes_as_kubernetes_and_slurm_spell_them(text):
    assert Policy(memory_limit=text).memory_limit == 4 << 30


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hang_timeout", "5:00"),
        ("hang_timeout", "2 months"),
        ("hang_timeout", "1h30"),
        ("memory_limit", "64000"),
    ],
)
def test_an_ambiguous_quantity_is_refused(name, text):
    with pytest.raises(ValueError, match="such as"):
        Policy(**{name: text})


def test_one_in_a_checkpoint_from_before_a_setting_existed_gets_its_default():
    stored = Policy(retries=2)
    del vars(stored)["fetch_threads"]
    assert pickle.loads(pickle.dumps(stored)) == Policy(retries=2)
