"""The wording of errors: what happened, to which sample, where, and what to do."""

import os
import re
from typing import Any, NamedTuple, cast

import psutil

from sturdyloader.bad_samples.checking import CARRY_ON
from sturdyloader.engine.supervisor import Decision, Reason
from sturdyloader.errors import LoaderError, WorkerCrashed, WorkerHung
from sturdyloader.events.types import LauncherDied, WorkerDied
from sturdyloader.launch.start_method import MAIN_GUARD
from sturdyloader.platform import error_number, explain_shortage, signals
from sturdyloader.platform.job_memory import Room
from sturdyloader.policy import Policy, spelt
from sturdyloader.protocol.messages import CannotGoOn
from sturdyloader.protocol.samples import SampleRef
from sturdyloader.protocol.status_page import Phase, Status
from sturdyloader.protocol.tasks import JobSpec, Workload
from sturdyloader.stats import Fault
from sturdyloader.text.private_text import joined
from sturdyloader.text.units import counted, size_text

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLATFORM = os.path.join(_PACKAGE, "platform")
_PROFILER = os.path.join(_PACKAGE, "worker", "profiling.py")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_CRASH = re.compile("^(Fatal Python error|Windows fatal exception)", re.MULTILINE)
_RARE_DRAW = "With other random draws it loads, so look at your augmentations."
_DEBUGGER = re.compile(r'[/\\](bdb|pydevd)\.py", line')


class Death(NamedTuple):
    event: WorkerDied
    code: int | None
    status: Status
    sample: SampleRef | None

    @property
    def from_outside(self) -> bool:
        return self.code == -signals.KILL and not (self.event.hung or self.event.out_of_memory)

    @property
    def may_have_dumped_core(self) -> bool:
        return signals.signal_name(self.code) is not None and self.code != -signals.KILL

    @property
    def lacks_main_guard(self) -> bool:
        return "bootstrapping phase" in self.event.stack  # as Python's own error puts it

    @property
    def worker(self) -> int:
        return cast(int, self.event.process and self.event.process.name)

    @property
    def fault(self) -> Fault:
        event, sample = self.event, self.sample and self.sample.sample
        pid = event.process and event.process.pid
        return Fault(event.time, self.worker, pid, event.cause, sample, event.stack)

    def leading_to(self, problem: str, advice: str) -> LoaderError:
        return self.error(f"worker {self.worker} {self.event.summary}, and {problem}", advice)

    def error(self, problem: str, advice: str) -> LoaderError:
        event, ref = self.event, self.sample or SampleRef("")
        message = f"{problem}\n  {event.process}{event.details}\n{advice}"
        facts = {"sample": ref.sample, "batch": ref.batch, "stack": event.stack}
        error = _error(message, event, self.code, event.out_of_memory, worker=self.worker, **facts)
        error.public_message = f"worker {self.worker} {event.without_data().summary}."
        return error


def _error(
    message: str, event: WorkerDied | LauncherDied, code: int | None, for_memory: bool, **facts: Any
) -> LoaderError:
    assert event.process is not None
    _, pid, host, rank = event.process
    facts["signal"] = None if event.hung else signals.signal_name(code)
    facts["exit_code"] = code if code is not None and code >= 0 else None
    kind = WorkerHung if event.hung else WorkerCrashed
    return kind(message, pid=pid, host=host, rank=rank, out_of_memory=for_memory, **facts)


def memory_advice(limit: int | None, worker_size: int, workload: Workload) -> str:
    machines = (
        f"no job limit is set, and the machine has {size_text(psutil.virtual_memory().total)}"
    )
    facts = f"the job's limit is {size_text(limit)}" if limit else machines
    return f"The kernel killed it for lack of memory {_memory_facts(facts, worker_size, workload)}"


def prevention_advice(room: Room, worker_size: int, workload: Workload) -> str:
    facts = f"the job's limit is {size_text(room.limit)}, from {room.origin}"
    return f"It was ended as memory was running out {_memory_facts(facts, worker_size, workload)}"


def _memory_facts(limit: str, worker_size: int, workload: Workload) -> str:
    size = f"; the worker had reached {size_text(worker_size)}" if worker_size else ""
    return f"({limit}{size}).{workload.memory_advice}"


def exit_text(code: int | None) -> str:
    name = signals.signal_name(code)
    return name or ("exit status unknown" if code is None else f"exit code {code}")


def activity(phase: Phase, ref: SampleRef | None, workload: Workload) -> str:
    if ref is not None:
        verb = {Phase.COLLATE: "collating", Phase.WRITE: workload.writing}.get(phase, ref.verb)
        return joined([f"while {verb} ", ref.text])
    if phase is Phase.REPLAY:
        return "while loading earlier batches again"
    if phase <= Phase.START:
        return "while starting"
    return f"between {workload.tasks}"


def death_error(decision: Decision, death: Death, policy: Policy, spec: JobSpec) -> LoaderError:
    event, reason, summary = death.event, decision.reason, death.event.summary
    workers, verb = counted(decision.deaths, "worker"), "hung" if event.hung else "crashed"
    slow = " If it is only slow, raise the setting hang_timeout or stall_timeout." * event.hung
    if reason is Reason.BAD_SAMPLE and death.sample:
        problem = f"{death.sample.text} {verb} {workers} in a row, loaded alone ({event.cause})."
        needs_draws = decision.task is not None and decision.task.has_own_draws
        remedy = _RARE_DRAW if needs_draws else spec.recovery.remedy(death.sample)
        return death.error(problem, f"{remedy}{slow} {CARRY_ON}")
    if reason is Reason.TOO_LARGE and death.sample:
        problem = (
            f"{death.sample.text} needs more memory than the job has, even when it runs alone."
        )
        return death.error(problem, "Ask for more memory.")
    if reason is Reason.BAD_ITEM and death.sample:
        problem = f"{death.sample.text} {verb} {workers} in a row ({event.cause})."
        return death.error(problem, f"To reproduce it, run it without a pool, in a debugger.{slow}")
    if reason is Reason.BAD_TASK:
        advice = (
            "Each sample of the batch loads alone, so look at collate_fn, at the size of the "
            "batch, and at random augmentations."
            if decision.task and decision.task.samples
            else "To reproduce it, iterate over the source without workers in a debugger."
        )
        return death.error(f"{workers} in a row {verb}. The last {summary}.", advice + slow)
    if reason is Reason.CANNOT_START:
        return death.error(
            f"{workers} in a row {verb} while starting ({event.cause}).",
            f"Look at {spec.workload.start_up}. {MAIN_GUARD}",
        )
    if reason is Reason.NO_PROGRESS:
        return death.error(
            f"{workers} in a row ended without a batch. The last {summary}.",
            "Replacing them does not help, so remove the cause above.",
        )
    return death.error(
        f"worker {death.worker} {summary}. That makes {counted(decision.deaths, 'failure')} in "
        f"{policy.restart_window:g} s, and {spelt('max_restarts', policy.max_restarts)} allows no "
        "more restarts.",
        f"Remove the cause, or raise max_restarts to carry on through it.{slow}"
        + (f" {MAIN_GUARD}" if death.status.phase <= Phase.START and death.code == 1 else ""),
    )


def launcher_error(
    event: LauncherDied, code: int | None, for_memory: str, obstacle: str
) -> LoaderError:
    advice = "Iterate again to start new workers."
    if not event.hung and signals.signal_name(code) is None:
        advice = f"Its own error is printed above. {MAIN_GUARD}"
    lines = event.summary, for_memory, obstacle, advice
    error = _error("\n".join(filter(None, lines)), event, code, bool(for_memory))
    error.public_message = event.summary
    return error


def too_many_launchers(policy: Policy) -> str:
    return (
        f"{spelt('max_restarts', policy.max_restarts)} allows no more new ones in "
        f"{policy.restart_window:g} s."
    )


def changed_job(path: str) -> str:
    return (
        f"A new one would deliver other data, because {path} has changed in the trainer since the "
        "workers started."
    )


def after_launcher(event: LauncherDied, code: int | None, problem: str, advice: str) -> LoaderError:
    text = f"{event.summary} Its workers ended with it, and {problem}\n{advice}"
    return _error(text, event, code, False)


def terminated(path: str) -> LoaderError:
    return LoaderError(
        f"this process has ended its workers with SIGTERM, and {path} is not as it was when they "
        "started. Iterate again to start new ones."
    )


def mapping_error(size: int, cause: OSError) -> LoaderError:
    explanation = explain_shortage(error_number(cause))
    return LoaderError(f"the trainer cannot map a batch of {size_text(size)}. {explanation}")


def unexpected(cause: BaseException) -> LoaderError:
    reason = f"{type(cause).__name__}: {cause}"
    if isinstance(cause, OSError | MemoryError):
        reason = explain_shortage(error_number(cause))
    error = LoaderError(f"the thread that supervises the workers failed. {reason}")
    error.__cause__ = cause
    return error


def takeover_error(message: CannotGoOn, death: Death | None) -> LoaderError:
    problem, advice = f"{message.problem}.", message.advice
    if death is not None and message.retried is None:
        return death.leading_to(problem, advice)
    if message.retried is None:
        return LoaderError(f"a worker cannot go on where another left off, as {problem}\n{advice}")
    error = LoaderError(f"a worker cannot retry after the error above, as {problem}\n{advice}")
    error.__cause__ = message.retried.rebuild()
    return error


def shows_crash(dump: str) -> bool:
    return bool(_CRASH.search(dump))


def shows_debugger(stack: str) -> bool:
    return bool(_DEBUGGER.search(stack))


def tidy_stack(dump: str) -> str:
    """Turn faulthandler's dump into the worker's own frames, outermost first."""
    if "most recent call first" not in dump:
        return _tidy_traceback(dump)
    stacks = []
    for thread in dump.split("\n\n"):
        frames = [match for line in thread.splitlines() if (match := _DUMPED_FRAME.match(line))]
        # Below our entry point lie the frames of the trainer that the launcher was forked from.
        ours = [n for n, frame in enumerate(frames) if frame[1].startswith(_PACKAGE)]
        if ours and all(frames[n][1].startswith((_PLATFORM, _PROFILER)) for n in ours):
            continue  # a helper thread of ours
        is_main = bool(ours)
        if ours:
            frames = frames[: ours[0] or next((n for n in ours if frames[n][3] == "main"), 0) + 1]
        if frames and (is_main or thread.lstrip().startswith("Current")):
            lines = [f'File "{frame[1]}", line {frame[2]}, in {frame[3]}' for frame in frames]
            stacks.append((not is_main, "\n".join(reversed(lines))))
    return "\nIn another thread:\n".join(text for _, text in sorted(set(stacks)))


def _tidy_traceback(text: str) -> str:
    entries = re.split(r'\n(?=  File ")', text.strip())
    kept = [entry for entry in entries[1:-1] if _PACKAGE not in entry] + entries[-1:]
    return "\n".join(line.removeprefix("  ") for line in "\n".join(kept).splitlines())
