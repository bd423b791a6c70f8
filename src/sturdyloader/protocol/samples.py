"""Naming what a worker was loading."""

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sturdyloader.objects.brief import brief
from sturdyloader.platform.ranks import ProcessRef
from sturdyloader.protocol.sample_files import Length, files_of
from sturdyloader.text.private_text import PrivateText, joined, public
from sturdyloader.transport import codec
from sturdyloader.transport.exceptions import PackedException

_MOST_NAMED = 64

MOST_IN_A_ROW = 1000
"""Failures in a row after which a source counts as broken."""


class Indices(NamedTuple):
    """What a sampler yielded, and indices that may stand in for bad samples.

    A position counts through the samples first, and then through the replacements.
    """

    index: Any
    replacements: Sequence[Any] = ()

    @classmethod
    def of(cls, request: Any) -> "Indices":
        return request if isinstance(request, Indices) else cls(request)

    def indices(self, batched: bool) -> list[Any]:
        """Return nothing for an object that only the dataset's `__getitems__` understands."""
        try:
            return list(self.index) if batched else [self.index]
        except TypeError:
            return []

    def plain_indices(self, batched: bool) -> list[Any]:
        return [_plain(index) for index in self.indices(batched)]

    def candidates(self, batched: bool) -> list[Any]:
        """Return the index at each position."""
        return [*self.indices(batched), *self.replacements]


@dataclass(frozen=True)
class SampleRef:
    """`sample` and `batch` are dataset indices or the names of samples, where known."""

    text: str
    sample: Any = None
    batch: Any = None
    verb: str = "loading"

    @property
    def key(self) -> Hashable:
        """Equal for the same sample, whichever batch it is in."""
        if self.sample is None:
            return (self.text,)
        return key_of(self.sample)

    def note(self, where: ProcessRef) -> str:
        """For an exception that this raised."""
        return f"sturdyloader: raised while {self.verb} {self.text} in {where}."

    def with_files(self, dataset: Any, length: Length = len) -> "SampleRef":
        if not (files := files_of(dataset, self.sample, length)):
            return self
        return replace(self, text=PrivateText(f"{self.text} ({files})", public(self.text)))

    @classmethod
    def of_sample(cls, index: Any, batch: Any = None) -> "SampleRef":
        return cls(_named("sample", _plain(index)), _plain(index), batch)

    @classmethod
    def of_indices(cls, request: Indices, batched: bool, position: int | None) -> "SampleRef":
        indices = request.plain_indices(batched)
        candidates = request.candidates(batched)
        if position is not None and position < len(candidates):
            return cls.of_sample(candidates[position], indices if batched else None)
        if not batched:
            return cls.of_sample(request.index)
        if not indices:
            return cls(_named("the batch", request.index), None, request.index)
        return cls(_named("the batch of samples", indices), None, indices)

    @classmethod
    def of_several(cls, refs: Sequence["SampleRef"]) -> "SampleRef":
        if len(refs) == 1:
            return refs[0]
        text = joined(["the batch with ", joined((ref.text for ref in refs), " and ")])
        return cls(text, None, [ref.sample for ref in refs])


class Skip(NamedTuple):
    """A sample that was left out, and why. Without an `error`, it is back."""

    ref: SampleRef
    error: BaseException | PackedException | None


def names_of_batch(indices: Any) -> str:
    """For the run log. An augmenter's keys come in an array, and are shown as they are."""
    if isinstance(indices, np.ndarray) and indices.dtype.kind == "U":
        return ", ".join(indices[:_MOST_NAMED].tolist())
    request = Indices.of(indices)
    samples = request.plain_indices(not isinstance(request.index, str)) or [_plain(request.index)]
    names = (public(_named("", each)).strip() for each in samples[:_MOST_NAMED])
    return ", ".join(names) + ", ..." * (len(samples) > _MOST_NAMED)


def key_of(sample: Any) -> Hashable:
    return sample if isinstance(sample, int | str) else codec.dumps(sample)


def _named(kind: str, index: Any) -> str:
    """An index other than numbers may be a name or a URL, so the run log gets its checksum."""
    text = f"{kind} {brief(index)}"
    if all(type(each) is int for each in (index if type(index) in (list, tuple) else [index])):
        return text
    return PrivateText(text, f"{kind} #{zlib.crc32(ascii(text).encode()):08x}")


def _plain(index: Any) -> Any:
    is_array = issubclass(type(index), np.generic | np.ndarray | torch.Tensor)
    return index.item() if is_array and index.shape == () else index
