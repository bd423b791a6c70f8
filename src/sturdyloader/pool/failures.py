"""The wording of faults: what happened, to which sample, where, and what to do."""

import os
import re
import socket
import textwrap
from dataclasses import dataclass

import torch.distributed

from sturdyloader.contract.messages import ReplayFailed
from sturdyloader.contract.samples import SampleRef, brief
from sturdyloader.errors import LoaderError, WorkerCrashed, WorkerHung
from sturdyloader.platform.signals import explain_ending, signal_name
from sturdyloader.policy import Policy
from sturdyloader.pool.supervisor import Decision, Reason
from sturdyloader.processes.status import Phase
from sturdyloader.units import counted, size_text

CARRY_ON = 'To train without it, use Policy(on_error="replace") or `run --on-error replace`.'
MAIN_GUARD = (
    "Under spawn and forkserver a script needs `if __name__ == '__main__':` around the code that "
    "loads data."
)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLATFORM = os.path.join(_PACKAGE, "platform")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')


@dataclass(frozen=True)
class Site:
    """Where in a job this process runs."""

    host: str
    rank: int | None

    @classmethod
    def here(cls) -> "Site":
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return cls(socket.gethostname(), torch.distributed.get_rank())
        ranks = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID"))
        return cls(socket.gethostname(), next((int(r) for r in ranks if r.isdecimal()), None))

    def of(self, worker: int | str, pid: int | None) -> str:
        parts = [f"worker {worker}" if isinstance(worker, int) else worker]
        parts += [f"pid {pid}"] if pid else []
        parts += [f"rank {self.rank}"] if self.rank is not None else []
        return f"{', '.join(parts)} on {self.host}"


@dataclass(frozen=True)
class MemoryKill:
    limit: int | None
    worker_size: int

    def __str__(self) -> str:
        limit = (
            f"the job's limit is {size_text(self.limit)}" if self.limit else "no job limit is set"
        )
        size = f"; the worker had reached {size_text(self.worker_size)}"
        return (
            f"The kernel killed it for lack of memory ({limit}{size if self.worker_size else ''}). "
            "Ask for more memory, or use fewer workers or smaller batches."
        )


@dataclass(frozen=True)
class Death:
    site: Site
    worker: int
    pid: int | None
    code: int | None
    phase: Phase
    ref: SampleRef | None
    stack: str
    hang: str | None = None  # why we killed it
    memory_kill: MemoryKill | None = None

    @property
    def cause(self) -> str:
        if self.hang:
            return self.hang
        return exit_text(self.code) + (", out of memory" if self.memory_kill else "")

    @property
    def summary(self) -> str:
        verb = "hung" if self.hang else "died"
        return f"{verb} ({self.cause}) {activity(self.phase, self.ref)}"

    def details(self) -> str:
        """The indented stack and any explanation of the cause, each after a line break."""
        text = "\n" + textwrap.indent(self.stack, "  ") if self.stack else ""
        if self.memory_kill:
            text += f"\n{self.memory_kill}"
        elif not self.hang and (
            hint := explain_ending(self.code, starting=self.phase <= Phase.START)
        ):
            text += f"\n{hint}"
        return text

    def error(self, first_line: str, advice: str) -> LoaderError:
        where = self.site.of(self.worker, self.pid)
        return (WorkerHung if self.hang else WorkerCrashed)(
            f"{first_line}\n  {where}{self.details()}\n{advice}",
            worker=self.worker,
            pid=self.pid,
            host=self.site.host,
            rank=self.site.rank,
            sample=self.ref.sample if self.ref else None,
            batch=self.ref.batch if self.ref else None,
            stack=self.stack,
            signal=None if self.hang else signal_name(self.code),
            exit_code=self.code if self.code is not None and self.code >= 0 else None,
            out_of_memory=self.memory_kill is not None,
        )


def exit_text(code: int | None) -> str:
    return signal_name(code) or ("exit status unknown" if code is None else f"exit code {code}")


def activity(phase: Phase, ref: SampleRef | None) -> str:
    if ref is not None:
        verb = {Phase.COLLATE: "collating", Phase.WRITE: "writing"}.get(phase, "loading")
        return f"while {verb} {ref.text}"
    if phase is Phase.REPLAY:
        return "while replaying its stream"
    return "while starting" if phase <= Phase.START else "between batches"


def verdict_error(verdict: Decision, death: Death, policy: Policy, *, is_case: bool) -> LoaderError:
    workers, ref = counted(verdict.deaths, "worker"), death.ref
    verb = "hung" if death.hang else "crashed"
    slow = (
        " If it is only slow, raise Policy's hang_timeout or stall_timeout." if death.hang else ""
    )
    if verdict.reason is Reason.BAD_SAMPLE and ref:
        remedy = (
            "Preprocess that case again, or remove it."
            if is_case
            else f"To reproduce it, load dataset[{brief(ref.sample)}] in a debugger."
        )
        return death.error(
            f"{ref.text} {verb} {workers} in a row, loaded alone ({death.cause}).",
            f"{remedy}{slow} {CARRY_ON}",
        )
    if verdict.reason is Reason.BAD_TASK:
        probed = verdict.task is not None and verdict.task.samples > 0
        return death.error(
            f"{workers} in a row {verb}. The last {death.summary}.",
            (
                "Each sample of the batch loads alone, so look at collate_fn, at the size of the "
                "batch, and at random augmentations."
                if probed
                else "To reproduce it, iterate over the source without workers in a debugger."
            )
            + slow,
        )
    if verdict.reason is Reason.CANNOT_START:
        return death.error(
            f"{workers} in a row {verb} while starting ({death.cause}).",
            "Look at worker_init_fn, and at what the dataset does when it is imported or "
            f"unpickled. {MAIN_GUARD}",
        )
    if verdict.reason is Reason.NO_PROGRESS:
        return death.error(
            f"{workers} in a row ended without a batch. The last {death.summary}.",
            "Replacing them does not help, so remove the cause above.",
        )
    return death.error(
        f"worker {death.worker} {death.summary}. That makes {counted(verdict.deaths, 'failure')} "
        f"in {policy.restart_window:g} s, and Policy(max_restarts={policy.max_restarts}) allows "
        "no more restarts.",
        f"Remove the cause, or raise max_restarts to carry on through it.{slow}"
        + (f" {MAIN_GUARD}" if death.phase is Phase.BOOT and death.code == 1 else ""),
    )


def fork_server_error() -> LoaderError:
    site = Site.here()
    return WorkerCrashed(
        f"{site.of('the fork server of multiprocessing', None)}, died before it started a worker.\n"
        f"Its own error is printed above. {MAIN_GUARD}",
        host=site.host,
        rank=site.rank,
    )


def replay_error(message: ReplayFailed, death: Death | None) -> LoaderError:
    problem = f"its stream cannot be restored: {message.reason}."
    advice = (
        "Give the source state_dict() and load_state_dict(), or set "
        'Policy(on_replay_failure="reseed") to begin that worker\'s pass again with a new seed, '
        "which may repeat samples."
    )
    if death is not None and message.retried is None:
        return death.error(f"worker {death.worker} {death.summary}, and {problem}", advice)
    if message.retried is None:
        return LoaderError(f"a worker cannot go on where another left off, as {problem}\n{advice}")
    error = LoaderError(f"a worker cannot retry after the error above, as {problem}\n{advice}")
    error.__cause__ = message.retried.rebuild()
    return error


def tidy_stack(dump: str) -> str:
    """Turn faulthandler's dump into the worker's own frames, outermost first."""
    if "most recent call first" not in dump:
        return _tidy_traceback(dump)
    stacks = []
    for thread in dump.split("\n\n"):
        frames = [match for line in thread.splitlines() if (match := _DUMPED_FRAME.match(line))]
        # Below our entry point lie the frames of the trainer that the launcher was forked from.
        ours = [n for n, frame in enumerate(frames) if frame[1].startswith(_PACKAGE)]
        if ours and all(frames[n][1].startswith(_PLATFORM) for n in ours):
            continue  # a helper thread of ours
        is_main = bool(ours)
        if ours:
            frames = frames[: ours[0] or next((n for n in ours if frames[n][3] == "main"), 0) + 1]
        if frames and (is_main or thread.lstrip().startswith("Current")):
            lines = [f'File "{frame[1]}", line {frame[2]}, in {frame[3]}' for frame in frames]
            stacks.append((not is_main, "\n".join(reversed(lines))))
    return "\nIn another thread:\n".join(text for _, text in sorted(stacks))


def _tidy_traceback(text: str) -> str:
    entries = re.split(r'\n(?=  File ")', text.strip())
    kept = [entry for entry in entries[1:-1] if _PACKAGE not in entry] + entries[-1:]
    return "\n".join(line.removeprefix("  ") for line in "\n".join(kept).splitlines())
