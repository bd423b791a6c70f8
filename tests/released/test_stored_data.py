"""What users stored with a release still opens. Each release's own code wrote its fixtures."""

import functools
import io
import json
import lzma

import numpy as np
import pytest
import stored_states
import torch
from click.testing import CliRunner
from support import TESTS, all_pairs

from sturdyloader.cli.main import main
from sturdyloader.objects.checksum import fingerprint
from sturdyloader.protocol.tasks import Signal
from sturdyloader.randomness.rng import derive

FIXTURES = TESTS / "fixtures"


@functools.cache
def states(release):
    content = lzma.decompress((FIXTURES / release / "states.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=True)


@all_pairs(
    release=["0.2.1", "0.3.0"],
    kind=stored_states.KINDS,
    workers=stored_states.WORKERS,
    moment=stored_states.MOMENTS,
    others_are_slow=True,
)
def test_a_stored_state_goes_on_with_the_bytes_of_the_run_that_saved_it(
    release, kind, workers, moment
):
    name = f"{kind}, {workers}, {moment}"
    stored_states.seed(99)
    with stored_states.stateful_loader(name) as loader:
        loader.load_state_dict(states(release)[name]["state"])
        assert stored_states.digests(loader, loader) == states(release)[name]["rest"]


def test_a_stored_run_log_gives_the_report_that_its_release_made_of_it(tmp_path):
    def facts(path):
        report = json.loads(path.read_text())
        (run,) = report["runs"]
        return report["format"], report["version"], run | dict.fromkeys(["name", "path", "advice"])

    command = ["report", str(FIXTURES / "0.3.0/logs"), "--json", str(tmp_path / "report.json")]
    assert CliRunner().invoke(main, command).exit_code == 0
    then = facts(FIXTURES / "0.3.0/report.json")
    assert without_new_keys(facts(tmp_path / "report.json"), then) == then


def without_new_keys(now, then):
    if isinstance(then, dict):
        return {key: without_new_keys(now[key], value) for key, value in then.items()}
    if isinstance(then, list | tuple):
        return type(then)(without_new_keys(*pair) for pair in zip(now, then, strict=True))
    return now


@pytest.mark.parametrize(
    ("value", "checksum"),
    [
        ("text", 206919669),
        (b"x", 4239843852),
        (7, 450215437),
        (1.5, 2174179665),
        (None, 515561560),
        ([1, (2, "a")], 1322388384),
        ({"a": {1, 2}}, 1091086768),
        (np.arange(5000, dtype=np.int32), 1580918067),
        (torch.arange(6.0).view(2, 3), 3742952555),
        (torch.ones(3, dtype=torch.bfloat16), 3357773112),
        (Signal.END, 3068166109),
        (Signal.NOTHING, 803810919),
    ],
)
def test_the_checksums_that_states_hold(value, checksum):
    assert fingerprint(value, 5) == checksum


def test_the_seeds_that_states_depend_on():
    seeds = derive(0), derive(1, 2, 3), derive(2**100, 1, 1 << 16)
    assert seeds == (3948308845846928943, 3249313114888634144, 4386327641727498853)
