"""What nnU-Net's export functions get in place of its three managers."""

import dataclasses
from typing import Any

from sturdyloader.nnunet.resampling import known, labelling
from sturdyloader.nnunet.resampling.resampling import Resampling


class StandIn:
    """Like `inner`, except for the given attributes."""

    def __init__(self, inner: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


@dataclasses.dataclass(frozen=True)
class _Probabilities:
    resampling: Resampling


class _LabelManager(StandIn):
    def apply_inference_nonlin(self, logits: Any) -> Any:
        if isinstance(logits, Resampling):
            return _Probabilities(logits)
        return self._inner.apply_inference_nonlin(logits)

    def convert_logits_to_segmentation(self, logits: Any) -> Any:
        if isinstance(logits, Resampling):
            if (segmentation := self._by_class(logits, softmax=False)) is not None:
                return segmentation
            logits = logits.whole()
        return self._inner.convert_logits_to_segmentation(logits)

    def convert_probabilities_to_segmentation(self, probabilities: Any) -> Any:
        if isinstance(probabilities, _Probabilities):
            resampling = probabilities.resampling
            if (segmentation := self._by_class(resampling, softmax=True)) is not None:
                return segmentation
            probabilities = self._inner.apply_inference_nonlin(resampling.whole())
        return self._inner.convert_probabilities_to_segmentation(probabilities)

    def _by_class(self, resampling: Resampling, softmax: bool) -> Any:
        manager, logits = self._inner, resampling.logits
        if not (known.is_stock_manager(manager) and known.are_plain_logits(logits, manager)):
            return None
        if manager.has_regions:
            return resampling.finish(labelling.regions(resampling.classes(), manager))
        softmax = softmax or labelling.applies_softmax(manager)
        segmentation = labelling.largest(resampling.classes(), len(logits), softmax)
        return None if segmentation is None else resampling.finish(segmentation)


def with_stand_ins(arguments: dict[str, Any], classes: int) -> dict[str, Any]:
    """Return the arguments of an export function, with stand-ins for the managers."""
    configuration, plans = arguments["configuration_manager"], arguments["plans_manager"]
    function = configuration.resampling_fn_probabilities

    def resample(logits: Any, new_shape: Any, *spacings: Any, **options: Any) -> Any:
        if options or len(logits) != classes:  # a fork that resamples a few classes by itself
            return function(logits, new_shape, *spacings, **options)
        return Resampling(function, logits, tuple(new_shape), spacings)

    def get_label_manager(*args: Any, **kwargs: Any) -> Any:
        return _LabelManager(plans.get_label_manager(*args, **kwargs))

    changed = {
        "configuration_manager": StandIn(configuration, resampling_fn_probabilities=resample)
    }
    if "label_manager" in arguments:
        changed["label_manager"] = _LabelManager(arguments["label_manager"])
    else:
        changed["plans_manager"] = StandIn(plans, get_label_manager=get_label_manager)
    return arguments | changed
