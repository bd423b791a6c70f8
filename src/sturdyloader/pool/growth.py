"""Deciding whether workers are growing towards the job's limit. This only decides."""

from dataclasses import dataclass

from sturdyloader.units import size_text

_LEAST = 64 << 20
_RISES = 3  # each by an eighth of the growth so far, so that one jump or a plateau says nothing


@dataclass
class Growth:
    """One worker's sizes since its first batch."""

    first_private: int
    first_resident: int
    grown: int = 0
    _resident_grown: int = 0
    _at_last_rise: int = 0
    _rises: int = 0
    _is_rising: bool = False

    def observe(self, private: int, resident: int) -> None:
        self.grown, self._resident_grown = (
            private - self.first_private,
            resident - self.first_resident,
        )
        self._is_rising = self.grown > max(
            self._at_last_rise * 9 // 8, self._at_last_rise + (1 << 20)
        )
        if self._is_rising:
            self._at_last_rise = self.grown
            self._rises += 1

    def warning(self, all_workers_grown: int, headroom: int) -> str | None:
        """Speak once the workers have used a quarter of the room that the job had."""
        if not self._is_rising or self._rises < _RISES or self.grown < _LEAST:
            return None
        if all_workers_grown < headroom / 3:
            return None
        cause = (
            "It keeps allocating, so the dataset probably leaks or fills a cache."
            if self._resident_grown > self.grown / 2
            else "It is copying pages that it shared with the trainer, as happens on reading a "
            "large Python list or dict. Keep such data in NumPy arrays."
        )
        return (
            f"has grown by {size_text(self.grown)} and is still growing, and the job has "
            f"{size_text(headroom)} left. {cause} Policy(max_worker_memory=...) replaces workers "
            "before the kernel kills one."
        )
