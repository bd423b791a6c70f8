"""The wording of errors: what happened, to which sample, where, and what to do."""

from typing import Any, NamedTuple, cast

import psutil

from sturdyloader.contract.messages import CannotGoOn
from sturdyloader.contract.recovery import Recovery
from sturdyloader.contract.samples import SampleRef
from sturdyloader.errors import LoaderError, WorkerCrashed, WorkerHung
from sturdyloader.events.types import LauncherDied, WorkerDied, without_data
from sturdyloader.events.wording import death_details, death_summary, launcher_summary
from sturdyloader.platform import error_number, explain_shortage, signals
from sturdyloader.platform.job_memory import Room
from sturdyloader.policy import Policy, spelt
from sturdyloader.pool.ranks import this_process
from sturdyloader.pool.supervisor import Decision, Reason
from sturdyloader.private_text import joined
from sturdyloader.processes.status import Phase, Status
from sturdyloader.stats import Fault
from sturdyloader.units import counted, size_text

CARRY_ON = 'To train without it, use Policy(on_error="replace") or `run --on-error replace`.'
MAIN_GUARD = (
    "Under spawn and forkserver a script needs `if __name__ == '__main__':` around the code that "
    "loads data."
)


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
        return self.error(
            f"worker {self.worker} {death_summary(self.event)}, and {problem}", advice
        )

    def error(self, problem: str, advice: str) -> LoaderError:
        event, ref = self.event, self.sample or SampleRef("")
        message = f"{problem}\n  {event.process}{death_details(event)}\n{advice}"
        facts = {"sample": ref.sample, "batch": ref.batch, "stack": event.stack}
        error = _error(message, event, self.code, event.out_of_memory, worker=self.worker, **facts)
        error.public_message = f"worker {self.worker} {death_summary(without_data(event))}."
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


def memory_advice(limit: int | None, worker_size: int, recovery: Recovery) -> str:
    machines = (
        f"no job limit is set, and the machine has {size_text(psutil.virtual_memory().total)}"
    )
    facts = f"the job's limit is {size_text(limit)}" if limit else machines
    return f"The kernel killed it for lack of memory {_memory_facts(facts, worker_size, recovery)}"


def prevention_advice(room: Room, worker_size: int, recovery: Recovery) -> str:
    facts = f"the job's limit is {size_text(room.limit)}, from {room.origin}"
    return f"It was ended as memory was running out {_memory_facts(facts, worker_size, recovery)}"


def _memory_facts(limit: str, worker_size: int, recovery: Recovery) -> str:
    size = f"; the worker had reached {size_text(worker_size)}" if worker_size else ""
    advice = " Ask for more memory, or use fewer workers or smaller batches."
    return f"({limit}{size}).{'' if recovery.runs_calls else advice}"


def exit_text(code: int | None) -> str:
    name = signals.signal_name(code)
    return name or ("exit status unknown" if code is None else f"exit code {code}")


def activity(phase: Phase, ref: SampleRef | None, recovery: Recovery) -> str:
    if ref is not None:
        writing = "returning the result of" if recovery.runs_calls else "writing"
        verb = {Phase.COLLATE: "collating", Phase.WRITE: writing}.get(phase, ref.verb)
        return joined([f"while {verb} ", ref.text])
    if phase is Phase.REPLAY:
        return "while replaying its stream"
    if phase <= Phase.START:
        return "while starting"
    return "between tasks" if recovery.runs_calls else "between batches"


def death_error(
    decision: Decision, death: Death, policy: Policy, recovery: Recovery
) -> LoaderError:
    event, reason, summary = death.event, decision.reason, death_summary(death.event)
    workers, verb = counted(decision.deaths, "worker"), "hung" if event.hung else "crashed"
    slow = " If it is only slow, raise the setting hang_timeout or stall_timeout." * event.hung
    if reason is Reason.BAD_SAMPLE and death.sample:
        problem = f"{death.sample.text} {verb} {workers} in a row, loaded alone ({event.cause})."
        return death.error(problem, f"{recovery.remedy(death.sample)}{slow} {CARRY_ON}")
    if reason is Reason.TOO_LARGE and death.sample:
        problem = (
            f"{death.sample.text} needs more memory than the job has, even when it runs alone."
        )
        return death.error(problem, "Ask for more memory.")
    if reason is Reason.BAD_TASK and death.sample and recovery.runs_calls:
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
        where = "worker_init_fn, and at what the dataset does when it is imported or unpickled"
        return death.error(
            f"{workers} in a row {verb} while starting ({event.cause}).",
            f"Look at {'the initializer' if recovery.runs_calls else where}. {MAIN_GUARD}",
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
    lines = launcher_summary(event), for_memory, obstacle, advice
    error = _error("\n".join(filter(None, lines)), event, code, bool(for_memory))
    error.public_message = launcher_summary(event)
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
    text = f"{launcher_summary(event)} Its workers ended with it, and {problem}\n{advice}"
    return _error(text, event, code, False)


def terminated(path: str) -> LoaderError:
    return LoaderError(
        f"this process has ended its workers with SIGTERM, and {path} is not as it was when they "
        "started. Iterate again to start new ones."
    )


def fork_server_error() -> LoaderError:
    server = this_process()._replace(name="the fork server of multiprocessing", pid=None)
    text = f"{server}, died before it started a worker.\nIts own error is printed above. "
    return WorkerCrashed(text + MAIN_GUARD, host=server.host, rank=server.rank)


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
