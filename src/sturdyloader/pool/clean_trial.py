"""Trying a job in a clean interpreter, before workers that were to be forks start in one."""

import dataclasses
import time
from typing import Any

from sturdyloader.errors import LoaderError
from sturdyloader.platform import wait
from sturdyloader.policy import spelt
from sturdyloader.processes import module_state
from sturdyloader.processes.protocol import JobPayload
from sturdyloader.processes.spawners import FreshSpawner

_SECONDS = 300.0

_latest: tuple[object, module_state.State] = None, {}  # with all that it depends on


def require_same_state(payload: JobPayload, parts: dict[str, Any]) -> None:
    global _latest
    load, later = payload.load, module_state.imported_later(parts)
    conditions = payload.user_code, later, load.job.modules, load.settings, load.environment
    if (known := _latest)[0] != conditions:
        _latest = known = conditions, _clean_state(payload, later)
    if name := module_state.difference(known[1], parts):
        raise LoaderError(
            f"{name} has changed since it was imported, and its workers would not see that. Keep "
            "such settings in the dataset, or make them in worker_init_fn. If this one does not "
            f"concern the samples, set {spelt('start_method', 'clean')}."
        )


def _clean_state(payload: JobPayload, imported_later: list[str]) -> module_state.State:
    load = dataclasses.replace(payload.load, entry=module_state.report)
    spawner, deadline = FreshSpawner(payload._replace(load=load)), time.monotonic() + _SECONDS
    answers: list[Any] = []
    try:
        channel = spawner.start(0, "sturdyloader-trial")
        channel.send((load.job.modules, imported_later))
        while not (answers or channel.ended) and time.monotonic() < deadline:
            wait([channel], None, 0.1)
            channel.flush()
            answers = [message for message, _ in channel.take_arrived()]
        channel.close()
    except OSError as error:
        answers = [str(error)]
    finally:
        spawner.close()
    if not answers or isinstance(answers[0], str):
        raise LoaderError(f"it fails there too ({answers[0] if answers else 'no answer'}).")
    state: module_state.State = answers[0]
    return state
