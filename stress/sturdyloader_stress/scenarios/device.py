"""Batches on their way to the GPU, while the loader goes on to reuse their memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sturdyloader.text.units import MIB
from sturdyloader_stress.doctor import gpu
from sturdyloader_stress.scenarios.data import Pattern, Source
from sturdyloader_stress.scenarios.faults import kill_along
from sturdyloader_stress.scenarios.stage import Failed, Skipped, Stage, scenario

_ELEMENTS = 1 << 20
_MATRIX_SIDE = 2048


class Gpu:
    """All that needs a device. Its work is queued, and only `wrong_values` waits for it."""

    def __init__(self, pattern: Pattern) -> None:
        if (device := gpu.select()) is None:
            raise Skipped("there is no GPU.")
        self.name = torch.cuda.get_device_name(device)
        self._device = device
        self._noise = torch.from_numpy(pattern.noise).to(device)
        self._work = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, device=device)
        self._wrong = torch.zeros((), dtype=torch.int64, device=device)

    def compare(self, rows: torch.Tensor, windows: list[slice]) -> None:
        for _ in range(8):  # so that the copy starts late, when its source may have been reused
            self._work @ self._work
        for row, window in zip(rows.to(self._device, non_blocking=True), windows, strict=True):
            self._wrong += (row != self._noise[window]).sum()

    def wrong_values(self) -> int:
        return int(self._wrong.item())


@scenario(120)
def pinned_copies(stage: Stage) -> str:
    """Batches go to the GPU asynchronously, pinned or not, and are compared there."""
    if stage.options.memory < 400 * MIB:
        raise Skipped("it needs 400 MiB of memory to spare.")
    count, seed = stage.scaled(50), stage.options.seed
    pattern = Pattern(4 * count, _ELEMENTS, seed=seed)
    source = Source(Pattern(1 << 60, _ELEMENTS, seed=seed))  # with the same noise
    device = Gpu(pattern)

    def copied(batches: Iterable[Any], what: str, pins: bool) -> Iterator[Any]:
        for batch in batches:
            # Older releases of batchgenerators do not pin tensors that are in a list.
            witness = batch["data"][0] if what == "loader" else batch["index"]
            if pins and not witness.is_pinned():
                raise Failed(f"a batch of the {what} is not in pinned memory.")
            device.compare(batch["data"][0], [pattern.window(n) for n in batch["index"].tolist()])
            yield batch

    def run(batches: Iterable[Any], what: str, pins: bool) -> None:
        batches = copied(batches, what, pins)
        if stage.kit.has_policy:  # the stock loaders stay a control for the device
            kill_along(stage, batches, stage.random.sample(range(count - 20), stage.restarts(2)))
        else:
            sum(1 for _ in batches)
        if wrong := device.wrong_values():
            kind = "pinned" if pins else "unpinned"
            raise Failed(f"{wrong} values of the {what}'s {kind} batches were wrong on the device.")

    for pins in (True, False):
        run(pattern.checked(stage.loader(pattern, 4, pin_memory=pins), 4), "loader", pins)
        with stage.augmenter(source, pin_memory=pins) as augmenter:
            run(itertools.islice(source.checked(augmenter), count), "augmenter", pins)
    return f"{4 * count} batches on {device.name}" + ", through kills" * stage.kit.has_policy
