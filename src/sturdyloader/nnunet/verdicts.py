"""Whether a crop that fails a check is certainly wrong.

A trainer may add labels or channels as it loads a case, or repair values in a transform. So a fault
counts only if it outlasts the transforms, and is a value that is not finite or is in the files.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from sturdyloader.bad_samples import checking
from sturdyloader.errors import BadBatch
from sturdyloader.nnunet.source import CaseCatalog
from sturdyloader.objects.walking import ARRAYS


class Verdicts:
    def __init__(self, catalog: CaseCatalog) -> None:
        self._checks = catalog.checks
        self._has_bad_files = functools.cache(catalog.has_bad_files)

    def faults_in(self, image: Any, channels: Any) -> list[BadBatch]:
        """`channels` are the label and, in a cascade, the previous stage."""
        channels = channels if isinstance(channels, ARRAYS) else np.empty(0)
        crop = {"image": image, "label": channels[:1], "previous stage": channels[1:2]}
        faults = []
        for check in self._checks:
            try:
                checking.inspect(crop, [check])
            except BadBatch as fault:
                faults.append(fault)
        return faults

    def left_in(self, sample: Any, faults: list[BadBatch]) -> list[BadBatch]:
        """Return the faults of a crop that the transformed sample is not known to be rid of."""
        if not faults or not isinstance(sample, dict):
            return faults
        labels = sample.get("segmentation")
        labels = labels[0] if isinstance(labels, list) and labels else labels
        left = {fault.field for fault in self.faults_in(sample.get("image"), labels)}
        # Regions, and the masks of a previous stage, show a wrong label as background.
        left.add("previous stage")
        if not isinstance(labels, torch.Tensor) or labels.dtype == torch.bool:
            left.add("label")
        return [fault for fault in faults if fault.field in left]

    def is_certain(self, fault: BadBatch, position: int | None) -> bool:
        if isinstance(fault.value, float) and not math.isfinite(fault.value):
            return True
        return position is not None and self._has_bad_files(position)
