"""Running a loader's transforms, with a kernel for each that has one and is unedited."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from sturdyloader.nnunet.augmentation import replacements
from sturdyloader.nnunet.augmentation.crops import with_tensors
from sturdyloader.nnunet.augmentation.known import obstacle, stock_name
from sturdyloader.nnunet.augmentation.replacements import Unsupported
from sturdyloader.nnunet.augmentation.spatial import Spatial
from sturdyloader.nnunet.recognition import edit_in
from sturdyloader.text import log

_CONTAINERS = {  # and the attribute that holds what they contain
    "ComposeTransforms": "transforms",
    "RandomTransform": "transform",
    "OneOfTransform": "list_of_transforms",
}
_RESHAPING = ("Convert3DTo2DTransform", "Convert2DTo3DTransform")


class Pipeline:
    """It follows the loader's own tree of transforms for each sample, as that may change."""

    def __init__(self, stock: Any, axes: int) -> None:
        self.replaced: list[str] = []
        self.kept: dict[str, str] = {}  # by name: why
        self._replacements: list[Any] = []
        self._try(stock, axes)

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **sample: Any) -> Any:
        """Do what `stock` does. The sample may have a `Crop` for a tensor."""
        result = self._run(stock, *args, **sample)
        return with_tensors(result) if type(result) is dict else result

    def _run(self, stock: Any, /, *args: Any, **sample: Any) -> Any:
        name = None if args else stock_name(stock)
        if name in _CONTAINERS and not edit_in(stock, "__call__"):
            return self._with_kernels(stock, _CONTAINERS[name])(**sample)
        if name == _RESHAPING[0] and not edit_in(stock, "__call__"):
            return stock(**sample)
        faster = next((each for each in self._replacements if each.stock is stock), None)
        if name is None or faster is None:
            return stock(*args, **with_tensors(sample))
        if reason := obstacle(stock):
            log.say_once(f"fast augmentation leaves {name} unchanged from now on ({reason}).")
            return stock(**with_tensors(sample))
        return faster(**(sample if isinstance(faster, Spatial) else with_tensors(sample)))

    def _with_kernels(self, stock: Any, attribute: str) -> Any:
        container, inner = copy.copy(stock), getattr(stock, attribute)
        if attribute == "transform":
            setattr(container, attribute, functools.partial(self._run, inner))
        else:
            setattr(container, attribute, [functools.partial(self._run, each) for each in inner])
        return container

    def _try(self, stock: Any, axes: int) -> None:
        name, shown = stock_name(stock), getattr(stock, "__name__", type(stock).__name__)
        if name in _CONTAINERS:
            if edit := edit_in(stock, "__call__"):
                self.kept[f"all in {name}"] = edit
                return
            inner = getattr(stock, _CONTAINERS[name], ())
            for each in inner if isinstance(inner, list | tuple) else [inner]:
                self._try(each, axes)
        elif name not in _RESHAPING:
            try:
                self._replacements.append(replacements.replacement_for(stock, axes))
                self.replaced.append(shown)
            except Unsupported as error:
                self.kept[shown] = str(error)
            except Exception:
                self.kept[shown] = "its trial failed"
