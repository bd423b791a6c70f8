"""`sturdyloader run`."""

import signal
import sys
import venv

import pytest
from support import environment, run, started, write_script

import sturdyloader

RUN = ["sturdyloader", "run"]

RANK = """
    import os, sys, torch
    from torch.utils.data import DataLoader
    from sources import Accident, Filled, firsts, kill

    def train(rank):
        dataset = Filled(20, 9, Accident(sys.argv[1], kill, {5 + rank}))
        assert firsts(DataLoader(dataset, 2, num_workers=2)) == list(range(20))
        os.write(1, f"rank {rank} done\\n".encode())

    if __name__ == "__main__":
        if "RANK" in os.environ:
            train(int(os.environ["RANK"]))
        else:
            torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        [sys.executable],
        ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    ],
    ids=["spawn", "torchrun"],
)
def test_it_reaches_every_rank(launcher, tmp_path):
    done = run([*RUN, "--", *launcher, write_script(tmp_path, RANK), str(tmp_path)])
    assert sorted(done.stdout.splitlines()) == ["rank 0 done", "rank 1 done"]
    assert done.stderr.count("sturdyloader: active") == done.stderr.count("died (SIGKILL)") == 2
    assert ("rank 1 on" in done.stderr) == (launcher[0] == "torchrun")


def test_a_python_that_loads_no_data_imports_next_to_nothing():
    program = [sys.executable, "-c", "import sys; print(*sys.modules); print(sys.path)"]
    plain, wrapped = run(program), run([*RUN, "--", *program])
    (before, path_before), (after, path_after) = (
        each.stdout.splitlines() for each in (plain, wrapped)
    )
    added = {name.partition(".")[0] for name in set(after.split()) - set(before.split())}
    assert added - sys.stdlib_module_names == {"sturdyloader", "sitecustomize"}
    assert not added & {"logging", "multiprocessing", "dataclasses"}
    assert (path_after, wrapped.stderr) == (path_before, "")


def test_an_existing_sitecustomize_still_runs_once_even_under_two_runs(tmp_path):
    write_script(tmp_path, "MINE = 1; import os; os.write(1, b'custom ')", "sitecustomize.py")
    program = "import sitecustomize, sys; print(sitecustomize.MINE, sys.meta_path[0].__module__)"
    command = [*RUN, *RUN, sys.executable, "-c", program]
    done = run(command, env=environment(PYTHONPATH=str(tmp_path)))
    assert done.stdout == "custom custom custom 1 sturdyloader.import_hook\n"


def test_an_environment_without_sturdyloader_says_so_when_it_matters(tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "torch/utils/data").mkdir(parents=True)
    python = [*RUN, str(tmp_path / "bare/bin/python"), "-c"]
    assert run([*python, "pass"]).stderr == ""
    assert "not active" in run([*python, "import torch.utils.data"], cwd=tmp_path).stderr


def test_the_exit_status_and_arguments_pass_through():
    done = run([*RUN, "sh", "-c", 'echo "$@"; exit 7', "sh", "--help", "--", "a b"], expect=7)
    assert done.stdout == "--help -- a b\n"
    assert "cannot run 'no-such-thing'" in run([*RUN, "no-such-thing"], expect=127).stderr
    assert "COMMAND" in run(RUN, expect=2).stderr
    run([sys.executable, "-m", "sturdyloader", "run", "--", "true"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    with started([*RUN, "sh", "-c", "echo ready; exec sleep 100"]) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(30) == -number


def test_flags_become_the_policy():
    program = [sys.executable, "-c", "import sturdyloader; print(sturdyloader.Policy())"]
    flags = ["--hang-timeout", "2.5", "--ring-memory=1G", "--fresh-workers", "--stall-timeout=none"]
    variables = environment(STURDYLOADER_MAX_RESTARTS="4", STURDYLOADER_HANG_TIMEOUT="9")
    expected = sturdyloader.Policy(
        hang_timeout=2.5,
        ring_memory=1 << 30,
        fresh_workers=True,
        stall_timeout=None,
        max_restarts=4,
    )
    assert run([*RUN, *flags, "--", *program], env=variables).stdout == f"{expected}\n"


def test_a_wrong_flag_or_variable_stops_it_before_the_command_starts():
    done = run([*RUN, "--hang-timeout=soon", "echo", "ran"], expect=2)
    assert "--hang-timeout must be a number of seconds above 0" in done.stderr
    done = run([*RUN, "echo", "ran"], expect=2, env=environment(STURDYLOADER_MAX_RESTARTS="-1"))
    assert "STURDYLOADER_MAX_RESTARTS must be a whole number" in done.stderr
    assert done.stdout == ""
