"""The offsets of `SpatialTransform`'s elastic deformation: smoothed noise of a given magnitude."""

import math
from collections.abc import Sequence

import torch

_LEAST_GAIN = 1e-8  # of a wave that is kept. Less is lost in float32


def offsets(patch: Sequence[int], scales: list[float], magnitudes: list[float]) -> torch.Tensor:
    """Return a field for each axis. The noise is the same draw as the transform's."""
    fields = torch.normal(0, 1, (len(patch), *patch))
    for field, scale, side, magnitude in zip(fields, scales, patch, magnitudes, strict=True):
        smooth = _blurred(field, scale * side)
        low, high = torch.aminmax(smooth)
        torch.div(smooth, torch.maximum(-low, high) / max(magnitude, 1e-8), out=field)
    return fields


def _blurred(noise: torch.Tensor, sigma: float) -> torch.Tensor:
    """A wide Gaussian leaves few waves, so two thin products are quicker than an FFT."""
    bases = [_waves(length, sigma) for length in noise.shape]
    for waves, _ in bases:
        noise = torch.tensordot(noise, waves, ([0], [1]))
    for waves, gains in bases:
        noise = torch.tensordot(noise, waves * gains[:, None], ([0], [0]))
    return noise


def _waves(length: int, sigma: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the cosines and sines that a periodic Gaussian lets through, and their gains."""
    cycles = torch.arange(length // 2 + 1, dtype=torch.float64)
    gains = torch.exp(-2 * (math.pi * sigma * cycles / length) ** 2)
    cycles, gains = cycles[gains > _LEAST_GAIN], gains[gains > _LEAST_GAIN]
    gains *= torch.where(2 * cycles % length == 0, 1, 2) / length
    angles = 2 * math.pi / length * cycles[:, None] * torch.arange(length)
    return torch.cat([angles.cos(), angles.sin()]).float(), gains.repeat(2).float()
