"""Running one scenario on one kit."""

import faulthandler
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from sturdyloader_stress import isolation, machine
from sturdyloader_stress.report import Record
from sturdyloader_stress.scenarios.stage import Failed, Kit, Options, Scenario, Skipped, Stage

_LONGEST_DETAIL = 400
_MOST_STARTS = 15  # in one quick scenario


def result(scenario: Scenario, kit: Kit, status: str, detail: str, **more: Any) -> Record:
    record = {"scenario": scenario.name, "loader": kit.name, "status": status}
    return record | {"detail": detail[:_LONGEST_DETAIL], "seconds": 0, "throughput": []} | more


def run(scenario: Scenario, kit: Kit, options: Options) -> Record:
    # Before the fork: afterwards this would start threads, and `small-shm` must have none.
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    try:
        with tempfile.TemporaryDirectory(prefix="sturdyloader-stress-") as scratch:
            stage = Stage(kit, options, Path(scratch))
            starting = round(stage.scaled(_MOST_STARTS) * isolation.start_seconds())
            seconds = scenario.seconds(options) + starting
            outcome = isolation.call(lambda: _play(scenario, stage), seconds)
    except OSError as error:
        return result(scenario, kit, "failed", f"it cannot be started: {error}.")
    status, detail, throughput = outcome.value or ("failed", f"it {outcome.trouble}.", [])
    if outcome.value is None and outcome.signal is not None and outcome.signal == scenario.ends_by:
        status, detail = "passed", "nothing was left behind"
    if status == "passed" and outcome.leftovers:
        status, detail = "failed", f"it left things behind: {', '.join(outcome.leftovers)}."
    seconds = round(outcome.seconds, 2)
    return result(scenario, kit, status, detail, seconds=seconds, throughput=throughput)


def _play(scenario: Scenario, stage: Stage) -> tuple[str, str, list[dict[str, float]]]:
    machine.crash_quietly()  # the crashes are meant
    faulthandler.disable()
    warnings.simplefilter("ignore")
    try:
        status, detail = "passed", scenario.play(stage)
    except Skipped as reason:
        status, detail = "skipped", str(reason)
    except Failed as fault:
        status, detail = "failed", str(fault)
    except Exception as error:
        lines = traceback.format_exception_only(error)[0].strip().splitlines()
        # torch puts a worker's whole traceback into the message, and so the cause comes last.
        status, detail = "failed", lines[-1] if "Original Traceback" in str(error) else lines[0]
    return status, detail, stage.throughput
