"""Choosing the indices that may replace bad samples."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

from sturdyloader.protocol.samples import Indices

_PER_BATCH = 16
_REMEMBERED = 4096  # indices


class Replacements:
    """Wraps a sampler's iterator, and adds to each batch some indices from its other batches.

    No index is made up: one that the sampler has not yielded might belong to another split or rank.
    So that the first batch has some too, it reads a few indices ahead at the start.
    """

    def __init__(self, sampler: Iterator[Any], batched: bool, seed: int) -> None:
        self._sampler = sampler
        self._batched = batched
        self._random = random.Random(seed)
        self._seen: deque[Any] = deque(maxlen=_REMEMBERED)
        self._ahead: deque[Indices | Exception] = deque()
        self._has_begun = False

    def __iter__(self) -> "Replacements":
        return self

    def __next__(self) -> Indices:
        if not self._has_begun:
            self._has_begun = True
            self._read_ahead()
        request = self._ahead.popleft() if self._ahead else self._read()
        if isinstance(request, Exception):
            raise request
        own = request.indices(self._batched)
        earlier = self._random.sample(range(len(self._seen)), min(len(self._seen), _PER_BATCH))
        replacements = [self._seen[place] for place in earlier]
        # A sample twice in one batch is the last resort.
        taken = {index for index in own if isinstance(index, int | str)}
        replacements.sort(key=lambda index: isinstance(index, int | str) and index in taken)
        return Indices(request.index, replacements)

    def _read_ahead(self) -> None:
        try:
            while len(self._ahead) < 2 or max(len(self._seen), len(self._ahead)) < _PER_BATCH:
                self._ahead.append(self._read())
        except Exception as error:  # the end or the sampler's error, to be raised in its turn
            self._ahead.append(error)

    def _read(self) -> Indices:
        index = next(self._sampler)
        is_fleeting = self._batched and (type(index) is list or isinstance(index, Iterator))
        request = Indices(list(index) if is_fleeting else index)
        self._seen.extend(request.indices(self._batched))
        return request
