"""Deciding whether workers are growing towards the job's limit. This only decides."""

from dataclasses import dataclass

_LEAST = 64 << 20
_RISES = 3  # each by an eighth of the growth so far, so that one jump or a plateau says nothing


@dataclass
class Growth:
    """One worker's sizes since its first batch."""

    first_private: int
    first_resident: int
    grown: int = 0
    allocates: bool = False  # or else it copies pages that it shared, and its RSS stays
    _at_last_rise: int = 0
    _rises: int = 0
    _is_rising: bool = False

    def observe(self, private: int, resident: int) -> None:
        self.grown, last = private - self.first_private, self._at_last_rise
        self.allocates = resident - self.first_resident > self.grown / 2
        self._is_rising = self.grown > max(last * 9 // 8, last + (1 << 20))
        if self._is_rising:
            self._at_last_rise = self.grown
            self._rises += 1

    def is_alarming(self, all_workers_grown: int, headroom: int) -> bool:
        """That is once the workers have used a quarter of the room that the job had."""
        is_steady = self._is_rising and self._rises >= _RISES and self.grown >= _LEAST
        return is_steady and all_workers_grown >= headroom / 3
