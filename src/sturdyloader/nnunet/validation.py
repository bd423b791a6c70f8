"""The prediction that ends a training. It uses no loader, but gets the same checks."""

import contextlib
import functools
from collections.abc import Callable, Sized
from typing import Any

import torch.distributed

from sturdyloader.bad_samples import checking
from sturdyloader.bad_samples.budget import SkipBudget, over_budget
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.errors import BadBatch
from sturdyloader.events import bus
from sturdyloader.events.types import SampleSkipped
from sturdyloader.nnunet import source as sources
from sturdyloader.nnunet.left_out import LeftOut
from sturdyloader.nnunet.pools.case_pool import Stage, stage
from sturdyloader.nnunet.source import CaseCatalog
from sturdyloader.nnunet.substitution import substituted
from sturdyloader.nnunet.trainer import (
    ErrorsLogged,
    around,
    hook_of,
    log_writer,
    results_folder,
    warn,
)
from sturdyloader.platform.ranks import this_process
from sturdyloader.policy import Policy
from sturdyloader.transport import exceptions
from sturdyloader.transport.exceptions import PackedException

_METHOD = "perform_actual_validation"


def guard_of(trainer: Any, policy: Callable[[], Policy]) -> "Guard":
    """Put a guard in front of this trainer's final validation, unless it has one.

    By default only nnU-Net's own method is guarded, because an override may read no case, or run on
    one rank.
    """
    guard: Guard = hook_of(trainer, _METHOD) or Guard()
    guard.policy = policy
    around(trainer, _METHOD, guard, base=policy().on_error == "raise")
    return guard


class Guard:
    policy: Callable[[], Policy]

    def __init__(self) -> None:
        self._cases: dict[str, tuple[Any, CaseCatalog, int]] = {}
        self._skips: set[SkipBudget] = set()

    def learn(self, data: Any, catalog: CaseCatalog, skips: SkipBudget | None = None) -> None:
        """Note how to check these cases. A loader's `skips` name those that kill workers."""
        if hasattr(data, "load_case"):
            self._skips.update(filter(None, [skips]))
            for position, case in enumerate(catalog.cases):
                self._cases[case.sample] = data, catalog, position

    def __call__(self, trainer: Any, validate: Callable[[], Any]) -> Any:
        with ErrorsLogged(log_writer(trainer)):
            return self._validate(trainer, validate)

    def _validate(self, trainer: Any, validate: Callable[[], Any]) -> Any:
        policy, (training, validation) = self.policy(), trainer.do_split()
        problems = self._find_problems(trainer, policy, list(validation))
        causes = {key: problem.summary for key, problem in problems.items()}
        kept = [key for key in validation if key not in problems] if problems else validation
        self._record(trainer, policy, causes)
        files, refusal = LeftOut(trainer, *_place(trainer)), _refusal(problems, validation, policy)
        if refusal or (problems and not kept):
            files.list_without_summary(causes)
            if refusal:
                raise refusal
            warn(trainer, "no case is left for the final validation, so there is none.")
            return None
        leave_out = None if policy.on_error == "raise" else files.add
        this = Stage(log_writer(trainer), results_folder(trainer), leave_out)
        with files, stage(this), substituted(trainer, "do_split", lambda: (training, kept)):
            for key, cause in causes.items():
                warn(trainer, f"the final validation and its Dice leave out case {key!r}: {cause}.")
                if not _place(trainer)[0]:
                    files.add(key, cause)
            return validate()

    def _record(self, trainer: Any, policy: Policy, left_out: dict[str, str]) -> None:
        runtime = runtime_of(self)
        runtime.name, runtime.default_log_dir = "the final validation", results_folder(trainer)
        runtime.begin_epoch(policy)
        if (run_log := runtime.run_log) and not _place(trainer)[0]:
            for key, cause in left_out.items():
                event = SampleSkipped(
                    f"case {key!r}", cause, policy.on_error, False, process=this_process()
                )
                bus.call(functools.partial(run_log.write, event))

    def _find_problems(
        self, trainer: Any, policy: Policy, keys: list[str]
    ) -> dict[str, PackedException]:
        """Each rank reads its share, and may know of others that kill. All get the same answer."""
        if not self._cases.keys() >= set(keys):  # as under --val
            with contextlib.suppress(Exception):  # it is not built as known, and goes unchecked
                data, labels = trainer.get_tr_and_val_datasets()[1], trainer.label_manager
                allowed = sources.with_ignore_label(labels.all_labels, labels.has_ignore_label)
                self.learn(
                    data, sources.catalog_of(data, keys, allowed, checked=policy.nnunet_checks)
                )
        found = {
            key: each.poison[key] for each in self._skips for key in keys if key in each.poison
        }
        rank, ranks = _place(trainer)
        found = _from_all_ranks(trainer, found)
        # The ranks meet after each case. So none waits for more than the reading of one, which
        # nnU-Net's own barriers wait for too, together with up to twenty predictions.
        for start in range(rank, len(keys) + -len(keys) % ranks, ranks):
            own = {}
            for key in keys[start : start + 1]:
                if key in self._cases and key not in found:
                    try:
                        _check(key, *self._cases[key])
                    except Exception as error:
                        own[key] = exceptions.pack(error)
            found |= _from_all_ranks(trainer, own)
        return {key: found[key] for key in keys if key in found}


def _check(key: str, data: Any, catalog: CaseCatalog, position: int) -> None:
    """Only what the validation reads. It takes its labels from the ground truth."""
    try:
        case = data.load_case(key)
        try:
            image, label, *rest = case
            previous = rest[0] if len(rest) > 1 else None
            if previous is None and label.shape[0] > 1:  # before 2.6
                previous = label[1]
            catalog.check_whole(image, None, previous)
        except Exception:
            if catalog.has_bad_files(position, with_label=False):
                raise
    except BadBatch as error:
        checking.attach_sample(error, catalog.blame(position, error))
        raise
    except Exception as error:
        ref = catalog.blame(position, error)
        exceptions.add_note(error, f"sturdyloader: raised while loading {ref.text}.")
        raise


def _refusal(
    problems: dict[str, PackedException], keys: Sized, policy: Policy
) -> BaseException | None:
    """Return the error to raise in place of a validation, so that earlier results stay."""
    excess = over_budget(len(problems), len(problems), len(keys), policy)
    if not problems or (policy.on_error != "raise" and not excess):
        return None
    error = next(iter(problems.values())).rebuild()
    advice = (
        "`run --on-error skip` validates without them." if policy.on_error == "raise" else excess
    )
    names = ", ".join(map(repr, problems))
    exceptions.add_note(error, f"sturdyloader: these cases cannot be validated: {names}. {advice}")
    return exceptions.with_notes_shown(error)


def _place(trainer: Any) -> tuple[int, int]:
    if getattr(trainer, "is_ddp", False):
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _from_all_ranks(trainer: Any, own: dict[str, Any]) -> dict[str, Any]:
    parts = [own] * _place(trainer)[1]
    if len(parts) > 1:
        torch.distributed.all_gather_object(parts, own)
    return {key: value for part in parts for key, value in part.items()}
