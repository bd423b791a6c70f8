"""The names that the manual shows. Taking one away needs an upgrade step in the changelog."""

import dataclasses
import inspect
import sys

import pytest
from support import run

import sturdyloader
from sturdyloader.cli.main import main

pytestmark = pytest.mark.portable


def fields(cls):
    return " ".join(sorted(field.name for field in dataclasses.fields(cls)))


def test_the_package():
    assert " ".join(sturdyloader.__all__) == (
        "BadBatch DataLoader LoaderError MultiThreadedAugmenter NonDetMultiThreadedAugmenter "
        "Policy Pool SharedList StatefulDataLoader Stats WorkerCrashed WorkerHung checks install "
        "reproduce stats_of"
    )
    checks = sturdyloader.checks
    assert {
        name: [*inspect.signature(getattr(checks, name)).parameters] for name in checks.__all__
    } == {
        "Finite": ["field", "bound"],
        "Labels": ["field", "allowed"],
        "SameShape": ["like", "field", "dims"],
    }


def test_classes():
    def added(cls, stock):
        return " ".join(name for name in dir(cls) if name[0] != "_" and not hasattr(stock, name))

    def arguments(function):
        return [*inspect.signature(function).parameters]

    for name in ("DataLoader", "MultiThreadedAugmenter", "NonDetMultiThreadedAugmenter"):
        ours = getattr(sturdyloader, name)
        stock = next(base for base in ours.__mro__[1:] if base.__name__ == name)
        assert added(ours, stock) == "checks close policy stats"
        assert arguments(ours.__init__) == [*arguments(stock.__init__), "policy", "checks"]
    stateful = added(sturdyloader.StatefulDataLoader, sturdyloader.DataLoader)
    assert stateful == "load_state_dict state_dict"
    assert arguments(sturdyloader.install) == ["policy"]
    for error in (sturdyloader.WorkerCrashed(""), sturdyloader.WorkerHung("")):
        assert " ".join(sorted(vars(error))) == (
            "batch exit_code host out_of_memory pid rank sample signal stack worker"
        )
    bad = sturdyloader.BadBatch("")
    assert " ".join(sorted(vars(bad))) == "allowed count field problem sample value"


def test_importing_and_asking_for_help_load_nothing_heavy():
    for command in ([], ["run"], ["report"], ["scan"], ["doctor"], ["stress"]):
        imports = run([sys.executable, "-X", "importtime", "-m", "sturdyloader", *command, "-h"])
        loaded = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
        assert loaded & {"click", "torch", "numpy", "batchgenerators", "rich"} == {"click"}


def test_settings_and_statistics():
    assert fields(sturdyloader.Policy) == (
        "fast_augmentation fetch_threads "
        "fresh_workers hang_timeout log_dir "
        "max_restarts max_skipped max_worker_memory memory_limit "
        "nnunet_checks num_workers "
        "on_error on_replay_failure profile replay_timeout restart_window retries retry_delay "
        "reuse_memory ring_memory seed stall_timeout stall_warning start_method stats_interval"
    )
    assert fields(sturdyloader.Stats) == (
        "batches batches_per_second faults inexact inexact_recoveries remedy restarts ring_fill "
        "ring_memory ring_slots skipped skipped_samples slowest_samples transforms verdict "
        "wait_share wait_time waits workers"
    )


def test_the_commands():
    flags = {
        name: " ".join(sorted(flag for each in command.params for flag in each.opts))
        for name, command in main.commands.items()
    }
    assert "--on-error" in flags.pop("run")  # the rest follow from Policy
    assert flags == {
        "scan": "--bound --configuration --json --labels --model --same-shape --timeout "
        "--workers target",
        "report": "--html --json folder",
        "doctor": "--html --json --wait",
        "stress": "--compare --dataset --html --json --list --only --path --quick --seed --soak "
        "--wait",
    }
