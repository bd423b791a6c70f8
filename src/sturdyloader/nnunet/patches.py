"""What `install()` rebinds in nnU-Net's modules. Nothing heavy is imported until it is used."""

import functools
import inspect
import multiprocessing
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sturdyloader.nnunet import wrappers
from sturdyloader.nnunet.substitution import StandIn, rebind
from sturdyloader.text.log import say_once

if TYPE_CHECKING:
    from sturdyloader.policy import Policy

GetPolicy = Callable[[], "Policy"]

_EXPORT = wrappers.EXPORTS[0]
_TRAINER = "nnunetv2.training.nnUNetTrainer.nnUNetTrainer"
_UNPACKING = "nnunetv2.training.dataloading.utils"

# Each module that opens a pool, with the module that has the pool's tasks.
_POOLS = {
    name: name
    for name in (
        "nnunetv2.experiment_planning.verify_dataset_integrity",
        "nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor",
        "nnunetv2.preprocessing.preprocessors.default_preprocessor",
        "nnunetv2.evaluation.evaluate_predictions",
        "nnunetv2.ensembling.ensemble",
        "nnunetv2.postprocessing.remove_connected_components",
        "nnunetv2.utilities.overlay_plots",
        _UNPACKING,
    )
} | {_TRAINER: _EXPORT, "nnunetv2.inference.predict_from_raw_data": _EXPORT}

_SHARED = "plans_manager", "dataset_json", "configuration_manager"
# Each iterator of a prediction, with the function that its processes run and its number of lists.
_READERS = {
    "preprocessing_iterator_fromfiles": ("preprocess_fromfiles_save_to_queue", 3),
    "preprocessing_iterator_fromnpy": ("preprocess_fromnpy_save_to_queue", 4),
}


def _left_alone(name: str, reason: str = "it differs from known releases") -> None:
    say_once(f"leaving the worker processes of {name} alone, as {reason}.")


def _patch_pools(module: ModuleType, policy: GetPolicy) -> None:
    name = module.__name__
    if isinstance(vars(module).get("multiprocessing"), StandIn):
        return
    if vars(module).get("multiprocessing") is not multiprocessing:
        _left_alone(name)
        return

    def start_workers(context: Any, *args: Any, **options: Any) -> Any:
        from sturdyloader.nnunet.pools.case_pool import CasePool

        options |= {"module": _POOLS[name], "is_in_training": name in (_TRAINER, _UNPACKING)}
        say_once("nnU-Net's worker pools are supervised, and a dead worker's case is done again.")
        return CasePool(*args, context=context, policy=policy(), **options)

    def get_context(method: str | None = None) -> Any:
        context = multiprocessing.get_context(method)
        if method == "spawn":
            return StandIn(context, Pool=functools.partial(start_workers, context))
        _left_alone(name)
        return context

    vars(module)["multiprocessing"] = StandIn(multiprocessing, get_context=get_context)


def _patch_listing(module: ModuleType, policy: GetPolicy) -> None:
    """Its tasks only match file names. Older releases do that without a pool."""

    def start_workers(*args: Any, **options: Any) -> Any:
        from sturdyloader.mp_pool.pool import Pool

        return Pool(*args, policy=policy(), **options)

    if vars(module).get("Pool") == multiprocessing.Pool:
        vars(module)["Pool"] = start_workers


def _patch_readers(module: ModuleType, policy: GetPolicy) -> None:
    for name, (worker, lists) in _READERS.items():
        stock = vars(module).get(name)
        if hasattr(stock, "runs_on_sturdyloader"):
            continue
        parameters, workers = _parameters(stock), _parameters(vars(module).get(worker))
        if (
            parameters[lists:] == (*_SHARED, "num_processes", "pin_memory", "verbose")
            and workers[lists:]
            == (*_SHARED, "target_queue", "done_event", "abort_event", "verbose")
            and parameters[:lists] == workers[:lists]
        ):
            rebind(stock, _reader(stock, module, worker, lists, policy))
        else:
            _left_alone(module.__name__)


def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters) if inspect.isfunction(function) else ()


def _reader(stock: Any, module: ModuleType, worker: str, lists: int, policy: GetPolicy) -> Any:
    @functools.wraps(stock)
    def iterator(*args: Any, **kwargs: Any) -> Any:
        from sturdyloader.nnunet.pools import reading

        bound = inspect.signature(stock).bind(*args, **kwargs)
        bound.apply_defaults()
        if reason := reading.obstacle(stock, bound.arguments["configuration_manager"]):
            _left_alone(module.__name__, reason)
            return stock(*args, **kwargs)
        return reading.read_in_order(getattr(module, worker), lists, bound.arguments, policy())

    vars(iterator)["runs_on_sturdyloader"] = True
    return iterator


def _patch_trainer(module: ModuleType, policy: GetPolicy) -> None:
    _patch_pools(module, policy)
    cls = vars(module).get("nnUNetTrainer")
    if cls is None or hasattr(stock := cls.__init__, "runs_on_sturdyloader"):
        return

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from sturdyloader.nnunet import trainer, validation

        stock(self, *args, **kwargs)
        validation.guard_of(self, policy)
        trainer.around(self, "run_training", trainer.with_errors_logged)
        if (seed := policy().seed) is not None:
            trainer.around(self, "on_epoch_start", functools.partial(trainer.seed_epoch, seed))

    vars(__init__)["runs_on_sturdyloader"] = True
    cls.__init__ = __init__


_PATCHES: dict[str, Callable[[ModuleType, GetPolicy], None]] = {
    **dict.fromkeys(_POOLS, _patch_pools),
    _TRAINER: _patch_trainer,
    "nnunetv2.inference.data_iterators": _patch_readers,
    "nnunetv2.utilities.utils": _patch_listing,
}


def patch_for(name: str, policy: GetPolicy) -> Callable[[ModuleType], None] | None:
    wrap = wrappers.patch_for(name, policy)

    def patch(module: ModuleType) -> None:
        if wrap:
            wrap(module)
        if name in _PATCHES:
            _PATCHES[name](module, policy)

    return patch if wrap or name in _PATCHES else None
