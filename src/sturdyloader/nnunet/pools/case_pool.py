"""A pool whose tasks are cases: each is named, and fails alone."""

import contextlib
import contextvars
import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from pathlib import Path
from types import TracebackType
from typing import Any, cast

from sturdyloader.engine.runtime import runtime_of, where_to_look_without_stats
from sturdyloader.events.types import TaskFailed
from sturdyloader.import_hook import patch_now_and_on_import
from sturdyloader.mp_pool.call_job import CallJob, call_text, function_name
from sturdyloader.mp_pool.feeder import Submission
from sturdyloader.mp_pool.pool import Pool
from sturdyloader.mp_pool.results import Collector
from sturdyloader.nnunet import trials, wrappers
from sturdyloader.platform.whole_files import remove_leftovers, stamp
from sturdyloader.policy import Policy, resolve
from sturdyloader.text.units import counted
from sturdyloader.transport import exceptions

# The names that nnU-Net gives the parameter which its output files begin with.
_STEMS = "output_filename_truncated", "output_file_truncated", "output_file", "output_fname"
_MOST_FILES_SHOWN = 4


_MOST_LISTED = 50
_SLOW_IMPORTS = "scipy.ndimage", "skimage.transform", "torch._dynamo"  # that nnU-Net makes
_NAMES = {
    "fingerprint_extractor": "fingerprint",
    "default_preprocessor": "preprocessing",
    "data_iterators": "reading",
    "export_prediction": "export",
    "evaluate_predictions": "evaluation",
}
_RESAMPLING = (
    *wrappers.EXPORTS,
    "nnunetv2.inference.data_iterators",
    "nnunetv2.preprocessing.preprocessors.default_preprocessor",
)


class Case(tuple[Any, ...]):
    """A task's arguments, with what is known of them."""

    name: str | None = None
    text: str = ""
    folder: Path | None = None  # of its results
    overwritten: tuple[str, Any] | None = None  # an input that it replaces, with its `stamp`


def describe(function: Callable[..., Any], args: Iterable[Any]) -> Case:
    case = Case(args)
    try:
        named = dict(inspect.signature(function).bind(*case).arguments)
    except (TypeError, ValueError):  # the call will say so
        named = {}
    stem = next((named[name] for name in _STEMS if isinstance(named.get(name), str)), None)
    files = [path for path in _paths(case) if path != stem][:_MOST_FILES_SHOWN]
    packed = named.get("npz_file")
    if start := packed.removesuffix(".npz") if isinstance(packed, str) else stem:
        case.folder = Path(start).absolute().parent
        if _is_same_file(named.get("segmentation_file"), start):
            case.overwritten = start, stamp(start)
    if path := stem or next((each for each in case if _is_path(each)), None):
        is_whole_name = path != stem or "output_fname" in named
        case.name = without_ending(path) if is_whole_name else Path(path).name
        case.text = f"{function_name(function)} for {case_text(case.name, files or [path])}"
    else:
        case.text = call_text(function, case, {})
    return case


def case_text(name: str, files: Iterable[str]) -> str:
    return f"case {name!r} ({', '.join(files)})"


def without_ending(path: str) -> str:
    return Path(path.removesuffix(".gz")).stem


def _paths(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        yield from filter(_is_path, value if isinstance(value, list) else [value])


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(os.path.dirname(value))


def _is_same_file(first: Any, second: str) -> bool:
    try:
        return isinstance(first, str) and os.path.samefile(first, second)
    except OSError:
        return False


@dataclasses.dataclass
class Stage:
    """What a preprocessing, prediction or final validation tells the pools that it opens."""

    echo: Callable[[str], None] | None
    log_dir: str | None
    leave_out: Callable[[str, str], None] | None  # if given, it gets failed exports, with the cause
    is_in_training: bool = True


_stage: contextvars.ContextVar[Stage | None] = contextvars.ContextVar("stage", default=None)


@contextlib.contextmanager
def stage(current: Stage) -> Iterator[None]:
    token = _stage.set(current)
    try:
        yield
    finally:
        _stage.reset(token)


def logged_in(folder: str | None) -> contextlib.AbstractContextManager[None]:
    """Pools that are opened meanwhile keep their run log there, unless the policy names a place."""
    return stage(_stage.get() or Stage(None, folder, None, is_in_training=False))


def logged_prediction(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    results = [*args[2:], kwargs.get("output_folder_or_list_of_truncated_output_files")][0]
    with logged_in(os.path.abspath(results) if isinstance(results, str) else None):
        return stock(*args, **kwargs)


@dataclasses.dataclass(eq=False)
class CaseJob(CallJob):
    policy: Policy | None = None

    def open(self, worker: int, salt: int) -> None:
        # `install()` does not reach a spawned process.
        patch_now_and_on_import(lambda name: wrappers.patch_for(name, lambda: resolve(self.policy)))
        super().open(worker, salt)

    def call(self, function: Callable[..., Any], args: Any, keywords: Mapping[str, Any]) -> Any:
        if args.overwritten and stamp(args.overwritten[0]) != args.overwritten[1]:
            return None  # its worker died after the result had its name
        return super().call(function, args, keywords)


class CasePool(Pool):
    """`module` defines the tasks. The pool is named after it in the run log."""

    def __init__(
        self, *args: Any, module: str, is_in_training: bool = False, **options: Any
    ) -> None:
        self._stage = _stage.get()
        self._resamples = module in _RESAMPLING
        self._is_in_training = is_in_training or bool(self._stage and self._stage.is_in_training)
        self._folders: set[Path] = set()
        self._given_policy = options.get("policy")
        self._left_out: dict[str, str] = {}
        self._failed: list[tuple[str, BaseException]] = []
        runtime = runtime_of(self)
        runtime.name = (
            f"{_NAMES.get(short := module.rpartition('.')[2], short)} {runtime.name.split()[-1]}"
        )
        runtime.log.where_to_look = where_to_look_without_stats()
        if self._stage is not None:
            runtime.log.echo, runtime.default_log_dir = self._stage.echo, self._stage.log_dir
        super().__init__(*args, **options)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        try:
            if isinstance(error, Exception):  # nnU-Net gives up at the first failure
                self.close()
                self._feeder.wait()
            self._list_failures(error)
        finally:
            self.terminate()

    def terminate(self) -> None:
        super().terminate()
        while self._folders and os.getpid() == self._owner:
            remove_leftovers(self._folders.pop())

    def _list_failures(self, raised: BaseException | None) -> None:
        """Each case's error gets the list, as nnU-Net may raise it only after the pool's end."""
        if failed := sorted(name for name, _ in self._failed):
            names = ", ".join(failed[:_MOST_LISTED]) + ", ..." * (len(failed) > _MOST_LISTED)
            is_finished = not self._feeder.failure and isinstance(raised, Exception | None)
            note = f"sturdyloader: {counted(len(failed), 'case')} could not be done: {names}."
            errors = {id(error): error for _, error in [*self._failed, ("", raised)] if error}
            for error in errors.values():
                exceptions.add_note(error, note + " The others are finished." * is_finished)

    def _make_job(self, *args: Any) -> CallJob:
        loaded = [name for name in _SLOW_IMPORTS if name in sys.modules]
        if self._resamples and (kernels := trials.resizing_kernels()):
            loaded.append(kernels.__name__)  # compiled here, once, and not by each worker
        return CaseJob(*args, modules=loaded, policy=self._given_policy)  # type: ignore[misc]

    @staticmethod
    def _name_call(function: Any, args: Any, keywords: Any) -> str:
        return cast(Case, args).text

    def _settle_policy(self, policy: Policy, context: BaseContext) -> Policy:
        """Unlike a spawned `Pool`'s, these workers share a launcher's import of torch."""
        changes: dict[str, Any] = {
            "start_method": context.get_start_method(),
            "reuse_memory": False,
        }
        changes["ring_memory"] = None  # the user's limit is meant for a training's batches
        changes["hang_timeout"] = None if self._is_in_training else policy.hang_timeout
        return dataclasses.replace(policy, **changes)

    def _submit(self, submission: Submission, items: Iterable[Any], chunksize: int) -> None:
        function, is_spread = submission.function, submission.is_spread
        cases = [
            item if isinstance(item, Case) else describe(function, item if is_spread else [item])
            for item in items
        ]
        self._folders.update(case.folder for case in cases if case.folder)
        is_export = getattr(function, "__module__", None) in wrappers.EXPORTS
        leave_out = self._stage.leave_out if self._stage and is_export else None
        watcher = _Watcher(self, submission.collector, cases, leave_out)
        # nnU-Net never reads a tensor again once it has handed it to a task.
        named = Submission(function, submission.keywords, True, watcher, writes_back=False)
        super()._submit(named, cases, 1)


class _Watcher(Collector):
    """Sees each outcome before nnU-Net does. It does not keep the arguments, which are large."""

    def __init__(
        self,
        pool: CasePool,
        inner: Collector,
        cases: list[Case],
        leave_out: Callable[[str, str], None] | None,
    ) -> None:
        self._failed = pool._failed
        self._emit = pool._runtime.events.emit
        self._inner, self._leave_out, self._left_out = inner, leave_out, pool._left_out
        self._cases = [(case.name, case.text) for case in cases]

    def add(self, start: int, values: list[Any]) -> None:
        self._pass_on(start, values)

    def fail(self, start: int, count: int, error: BaseException) -> None:
        name, text = self._cases[start]
        cause = exceptions.summary(error)
        self._emit(TaskFailed(text, cause))
        if self._leave_out is not None and name is not None:
            self._left_out.setdefault(name, cause)
            self._pass_on(start, [None])
        else:
            self._failed.append((text if name is None else repr(name), error))
            self._inner.fail(start, count, error)

    def _pass_on(self, start: int, values: list[Any]) -> None:
        """A cascade exports each case twice, and the one that fails may be the first to end."""
        name = self._cases[start][0]
        try:
            if self._leave_out is not None and name in self._left_out:
                self._leave_out(name, self._left_out[name])
        except OSError as error:  # the summary would count this case
            self._inner.fail(start, 1, error)
        else:
            self._inner.add(start, values)

    def set_length(self, length: int) -> None:
        self._inner.set_length(length)

    def abandon(self, error: BaseException, *, calls_back: bool) -> None:
        self._inner.abandon(error, calls_back=calls_back)
