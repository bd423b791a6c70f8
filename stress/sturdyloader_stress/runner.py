"""One call of `doctor` or `stress` on one rank, and running each scenario of it."""

import dataclasses
import faulthandler
import json
import signal
import tempfile
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl
import torch

from sturdyloader.cli import output
from sturdyloader_stress import isolation, machine, report, views
from sturdyloader_stress.doctor import facts as gathered
from sturdyloader_stress.doctor.findings import judge
from sturdyloader_stress.exchange import Exchange, Place, host_name
from sturdyloader_stress.report import Record
from sturdyloader_stress.scenarios.faults import distributed_kills
from sturdyloader_stress.scenarios.stage import (
    OURS,
    STOCK,
    Failed,
    Kit,
    Options,
    Scenario,
    Skipped,
    Stage,
)

_LONGEST_DETAIL = 400
_LOOK_SECONDS = 0.3  # for how busy the node is without us
_MOST_STARTS = 21  # in one quick scenario: `leaks` itself, its 16 workers and 4 replacements


class Session:
    def __init__(self, command: str, place: Place, patience: float) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `scancel` cleans up too
        self._command = command
        self._place = place
        self._exchange = Exchange(place, patience)
        self._facts = facts = gathered.gather()
        self._record: report.Record = {
            "host": host_name(),
            "finished": False,
            "facts": facts,
            "recommended_workers": gathered.recommended_workers(facts),
            "findings": [dataclasses.asdict(finding) for finding in judge(facts)],
            "results": [],
        }
        self._exchange.post(self._record)

    def stress(self, scenarios: Sequence[Scenario], *, compare: bool, **choices: Any) -> None:
        facts, kits = self._facts, (OURS, STOCK)[: 1 + compare]
        available = psutil.virtual_memory().available // facts["local_ranks"]
        spare = min(gathered.memory(facts), available) // 2
        options = Options(gathered.cpus(facts), spare, place=self._place, **choices)
        self._record["busy_share"] = psutil.cpu_percent(_LOOK_SECONDS) / 100
        is_shared = self._place.size > 1  # then all ranks write to one terminal or log
        prefix = f"{host_name()} (rank {self._place.rank}): " if is_shared else ""
        with output.ProgressBar("", len(scenarios) * len(kits), hidden=is_shared) as bar:
            for scenario in scenarios:
                for kit in kits:
                    bar.describe(f"{scenario.name} ({kit.name})")
                    needs_all = scenario is distributed_kills and self._place.size > 1
                    if needs_all and not self._exchange.meet(kit.name):
                        result = _result(scenario, kit, "skipped", "a rank is missing.")
                    else:
                        result = run(scenario, kit, options)
                    self._record["results"].append(result)
                    if best := report.best_workers(self._record):
                        self._record |= {"recommended_workers": best, "is_measured": True}
                    self._exchange.post(self._record)
                    bar.say(views.result_line(result, prefix))
                    bar.advance()

    def conclude(self, json_file: Path | None, html_file: Path | None) -> int:
        """Return the exit status. Rank 0 speaks for the job, as torchrun ends it at a failure."""
        self._record["finished"] = True
        self._exchange.post(self._record)
        if self._place.rank == 0:
            records = self._exchange.collect() | {0: self._record}
            merged = report.build(self._command, records, self._place.size)
        else:
            merged = report.build(self._command, {0: self._record}, 1)
        if self._exchange.trouble:
            output.say(f"sturdyloader: {self._exchange.trouble}", stderr=True)
        elif self._place.rank > 0:
            return 0
        views.show(merged)
        if self._place.rank > 0:
            return 1
        if json_file:
            output.write_file(json_file, json.dumps(merged, indent=2) + "\n")
        if html_file:
            output.write_file(html_file, views.render(merged))
        return int(merged["verdict"] != "pass")


def _result(scenario: Scenario, kit: Kit, status: str, detail: str, **more: Any) -> Record:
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
        return _result(scenario, kit, "failed", f"it cannot be started: {error}.")
    status, detail, throughput = outcome.value or ("failed", f"it {outcome.trouble}.", [])
    if outcome.value is None and outcome.signal is not None and outcome.signal == scenario.ends_by:
        status, detail = "passed", "nothing was left behind"
    if status == "passed" and outcome.leftovers:
        status, detail = "failed", f"it left things behind: {', '.join(outcome.leftovers)}."
    seconds = round(outcome.seconds, 2)
    return _result(scenario, kit, status, detail, seconds=seconds, throughput=throughput)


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
