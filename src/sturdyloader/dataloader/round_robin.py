"""Which of a DataLoader's workers gets the next task: the one that torch would pick."""


class RoundRobin:
    def __init__(self, workers: int, window: int, *, ordered: bool) -> None:
        self.active = [True] * workers  # those whose stream has not ended
        self.loads = [0] * workers
        self.turn = 0
        self._window = window
        self._ordered = ordered

    def next_in_turn(self) -> int:
        worker, self.turn = self.turn, (self.turn + 1) % len(self.active)
        return worker

    def pick(self) -> int | None:
        for _ in self.active:
            worker = self.next_in_turn()
            if self.active[worker] and (
                self._ordered or self.loads[worker] < self._window // sum(self.active)
            ):
                return worker
        return None
