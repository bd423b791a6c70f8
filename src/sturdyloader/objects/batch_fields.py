"""Finding the arrays in the field of a batch that a check names."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from sturdyloader.errors import LoaderError
from sturdyloader.objects import walking
from sturdyloader.torch_private import tensors as torch_tensors

Field = str | int | tuple[str | int, ...] | None
"""A key, position or attribute; a tuple of them for a nested part; or None for everything."""

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def select(batch: Any, field: Field) -> Any:
    part = batch
    for step in _steps(field):
        try:
            by_name = isinstance(step, str) and not isinstance(part, Mapping)
            if isinstance(part, torch.Tensor | np.ndarray):
                raise TypeError
            part = getattr(part, str(step)) if by_name else part[step]
        except (AttributeError, LookupError, TypeError):
            raise LoaderError(
                f"a check asks for the field {field!r}, which the batch does not have. "
                f"{_contents(part)}"
            ) from None
    return part


def name(field: Field) -> str:
    return "the data" if field is None else f"the field {field!r}"


def leaves(part: Any, field: Field, outer: tuple[int, ...] = ()) -> Iterator[tuple[Field, Any]]:
    """Yield each number, array and tensor in `part`, which lies at `field`, with its own field."""
    if isinstance(part, torch.Tensor | np.ndarray | np.generic | numbers.Number):
        yield field, part
        return
    for step, inner in () if id(part) in outer else _data_members(part):
        yield from leaves(
            inner, step if field is None else (*_steps(field), step), (*outer, id(part))
        )


def shape(found: Iterable[tuple[Field, Any]]) -> tuple[int, ...]:
    """Return the shape of the first of these leaves."""
    return next((tuple(np.shape(leaf)) for _, leaf in found), ())


def as_array(leaf: Any) -> npt.NDArray[Any]:
    if not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    tensor = leaf.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = torch_tensors.sparse_parts(tensor)[-1]
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    return tensor.as_subclass(torch.Tensor).numpy(force=True)


def _steps(field: Field) -> tuple[str | int, ...]:
    return () if field is None else field if isinstance(field, tuple) else (field,)


def _data_members(part: Any) -> list[tuple[Any, Any]]:
    """Leave out what only describes an image. A valid NIfTI header holds NaN, for one."""
    if _is_torchio_image(part):
        return [("data", part["data"])]
    return [each for each in walking.members(part) if not _is_monai_header(*each)]


def _is_torchio_image(part: Any) -> bool:
    # Collation makes a plain dict of it. Until it is loaded, it lacks the key "data".
    is_described = isinstance(part, dict) and all(key in part for key in ("path", "stem", "type"))
    return is_described and ("data" in part or hasattr(part, "load"))


def _is_monai_header(step: Any, part: Any) -> bool:
    return isinstance(part, dict) and (
        (isinstance(step, str) and step.endswith("_meta_dict"))
        or ("filename_or_obj" in part and "spatial_shape" in part)
    )


def _contents(part: Any) -> str:
    if steps := [step for step, _ in walking.members(part)]:
        return f"Choose from {', '.join(map(repr, steps[:20]))}."
    return f"There it is a {type(part).__name__}. To check a whole batch, give None as the field."
