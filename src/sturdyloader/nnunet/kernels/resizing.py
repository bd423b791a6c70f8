"""Resizing a volume as `scipy.ndimage.zoom` does with `grid_mode=True, mode="nearest"`.

Linear interpolation has scipy's operations in scipy's order, so that ties stay ties. All values
must be finite. A *cell* is the eight voxels around a point. Logits come as the bits of float16 or
float32, since numba has no float16.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int16, int32, int64, uint32

from sturdyloader.nnunet.kernels.compiling import helper, kernel

_MIXED = -(2**15)
LOWEST_LABEL = _MIXED + 1

_BLOCK = 2048  # voxels whose classes are ranked together, in the first-level cache
_PADDING = 12  # that scipy adds before it fits a spline
_POLE = 3**0.5 - 2
_LANES = 32  # lines that are fitted together, as vector code

_VOLUME = "i2[:, :, ::1]"
_BITS = "i2", "i4"


@helper
def _place(index: int, old: int, new: int) -> Any:
    return (index + 0.5) * (old / new) - 0.5


@helper
def _axis(old: int, new: int) -> Any:
    """Return each point's lower, upper and nearest voxel, and the weights of the first two."""
    voxels, weights = np.empty((new, 3), np.uint32), np.empty((new, 2))
    for index in range(new):
        place = _place(index, old, new)
        low = np.floor(place)
        weights[index, 0] = 1 - (place - low)
        weights[index, 1] = 1 - weights[index, 0]
        voxels[index, 0] = min(max(low, 0), old - 1)
        voxels[index, 1] = min(max(low + (weights[index, 1] > 0), 0), old - 1)
        voxels[index, 2] = min(max(np.floor(place + 0.5), 0), old - 1)
    return voxels, weights


@helper
def _axes(old: Any, new: Any) -> Any:
    return _axis(old[-3], new[0]), _axis(old[-2], new[1]), _axis(old[-1], new[2])


@helper
def _point(axis: Any, index: int) -> Any:
    voxels, weights = axis
    return (voxels[index, 0], voxels[index, 1]), (weights[index, 0], weights[index, 1])


@helper
def _cell(axes: Any, z: int, y: int, x: int) -> Any:
    return _point(axes[0], z), _point(axes[1], y), _point(axes[2], x)


@helper
def _corners(volume: Any, cell: Any) -> Any:
    (k, _), (j, _), (i, _) = cell
    return (
        *(volume[k[0], j[0], i[0]], volume[k[0], j[0], i[1]]),
        *(volume[k[0], j[1], i[0]], volume[k[0], j[1], i[1]]),
        *(volume[k[1], j[0], i[0]], volume[k[1], j[0], i[1]]),
        *(volume[k[1], j[1], i[0]], volume[k[1], j[1], i[1]]),
    )


@helper
def _weighted(value: Any, corner: int, cell: Any) -> Any:
    (_, z), (_, y), (_, x) = cell
    value = float64(value) * (z[1] if corner & 4 else z[0])
    return value * (y[1] if corner & 2 else y[0]) * (x[1] if corner & 1 else x[0])


@kernel("void(f8[:, :, ::1], f8[:, :, ::1])")
def interpolate_linearly(values: Any, out: Any) -> None:
    if values.size == 0:
        return
    along_z, along_y, (voxels, weights) = _axes(values.shape, out.shape)
    lines = np.empty((4, values.shape[2]))
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            (k, by_z), (j, by_y) = _point(along_z, z), _point(along_y, y)
            for line in range(4):
                source = values[k[line >> 1], j[line & 1]]
                first, second = by_z[line >> 1], by_y[line & 1]
                for x in range(len(source)):
                    lines[line, x] = source[x] * first * second
            for x in range(out.shape[2]):
                total = 0.0
                for line in range(4):
                    total += lines[line, voxels[x, 0]] * weights[x, 0]
                    total += lines[line, voxels[x, 1]] * weights[x, 1]
                out[z, y, x] = total


@kernel("void(f8[:, :], f8[:, :])")
def interpolate_cubically(values: Any, out: Any) -> None:
    """Fit a cubic spline to each column, and sample it."""
    old, new = len(values), len(out)
    if old == 0:
        return
    size, columns = old + 2 * _PADDING, min(values.shape[1], out.shape[1])
    spline, row = np.zeros((size, _LANES)), np.empty(_LANES)
    for first in range(0, columns, _LANES):
        lanes = uint32(min(_LANES, columns - first))
        for at in range(size):
            source = values[min(max(at - _PADDING, 0), old - 1), first:]
            for lane in range(lanes):
                spline[at, lane] = 6 * source[lane]
        row[:], power = 0, _POLE  # the line is taken to be reflected at its start
        for at in range(min(size, 40)):
            for lane in range(_LANES):
                row[lane] += power * spline[at, lane]
            power *= _POLE
        for lane in range(_LANES):
            spline[0, lane] += row[lane]
        for at in range(1, size):
            before, here = spline[at - 1], spline[at]
            for lane in range(len(here)):
                here[lane] += _POLE * before[lane]
        for lane in range(_LANES):
            spline[size - 1, lane] *= _POLE / (_POLE - 1)
        for at in range(size - 2, -1, -1):
            after, here = spline[at + 1], spline[at]
            for lane in range(len(here)):
                here[lane] = _POLE * (after[lane] - here[lane])
        for index in range(new):
            place = _place(index, old, new) + _PADDING
            at = int(place)
            near, far = place - at, 1 - (place - at)
            w0, w1 = far * far * far / 6, (near * near * (near - 2) * 3 + 4) / 6
            w2, w3 = (far * far * (far - 2) * 3 + 4) / 6, near * near * near / 6
            a, b, c, d = spline[at - 1], spline[at], spline[at + 1], spline[at + 2]
            for lane in range(len(row)):
                row[lane] = w0 * a[lane] + w1 * b[lane] + w2 * c[lane] + w3 * d[lane]
            target = out[index, first:]
            for lane in range(lanes):
                target[lane] = row[lane]


@kernel(f"void({_VOLUME}, {_VOLUME})")
def _copy_uniform_cells(labels: Any, out: Any) -> None:
    """Where a cell's voxels differ, `out` gets `_MIXED`."""
    if labels.size == 0:
        return
    along_z, along_y, (voxels, _) = _axes(labels.shape, out.shape)
    line = np.empty(labels.shape[2], np.int16)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            k, j = _point(along_z, z)[0], _point(along_y, y)[0]
            a, b = labels[k[0], j[0]], labels[k[0], j[1]]
            c, d = labels[k[1], j[0]], labels[k[1], j[1]]
            for x in range(len(line)):
                is_uniform = (a[x] == b[x]) & (a[x] == c[x]) & (a[x] == d[x])
                line[x] = a[x] if is_uniform else int16(_MIXED)
            for x in range(out.shape[2]):
                left, right = line[voxels[x, 0]], line[voxels[x, 1]]
                out[z, y, x] = left if left == right else int16(_MIXED)


@helper
def _next_above(labels: Any, label: int) -> Any:
    found = 2**15
    for corner in range(8):
        found = min(found, labels[corner] if labels[corner] > label else 2**15)
    return found


@kernel(f"void({_VOLUME}, b1, {_VOLUME})")
def resize_labels(labels: Any, needs_half: bool, out: Any) -> None:
    """The label with the most weight wins: at a tie the nearest voxel's, or else the lowest.

    With `needs_half`, the highest label that has half of the weight wins, or else 0.
    """
    if labels.size == 0:
        return
    _copy_uniform_cells(labels, out)
    axes = _axes(labels.shape, out.shape)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                if out[z, y, x] != _MIXED:
                    continue
                cell = _cell(axes, z, y, x)
                votes = _corners(labels, cell)
                nearest = labels[axes[0][0][z, 2], axes[1][0][y, 2], axes[2][0][x, 2]]
                winner, best, label = 0, 0.0, _next_above(votes, _MIXED)
                while label < 2**15:
                    score = 0.0
                    for corner in range(8):
                        score += _weighted(votes[corner] == label, corner, cell)
                    if needs_half:
                        winner = label if score >= 0.5 else winner
                    elif score > best or (score == best and label == nearest):
                        winner, best = label, score
                    label = _next_above(votes, label)
                out[z, y, x] = winner


@helper
def _value(bits: Any, is_half: bool) -> Any:
    if not is_half:
        return np.int32(bits).view(np.float32)
    size = int32(bits & 0x7FFF)
    normal = np.int32((size << 13) + (112 << 23)).view(np.float32)
    value = normal if size >= 0x400 else float32(size) * float32(2.0**-24)
    return -value if bits < 0 else value


@helper
def _rounded(value: float, is_half: bool) -> Any:
    """Round to the logits' own type, in which nnU-Net keeps them once they are resized."""
    if not is_half:
        return float64(float32(value))
    exponent: Any = max(np.float64(value).view(np.int64) >> 52 & 0x7FF, 1023 - 14)
    large = np.int64((exponent + 42) << 52 | 1 << 51).view(np.float64)
    return value + large - large


@helper
def _logit(volume: Any, cell: Any, is_half: bool) -> Any:
    total, corners = 0.0, _corners(volume, cell)
    for corner in range(8):
        total += _weighted(_value(corners[corner], is_half), corner, cell)
    return _rounded(total, is_half)


@kernel([f"b1(Array({bits}, 2, 'C', readonly=True), f8, i2[::1], f4[::1])" for bits in _BITS])
def rank_classes(logits: Any, gap: float, winners: Any, seconds: Any) -> bool:
    """Find each voxel's best class and second best logit. Return whether all logits are finite.

    A winner is stored as `~class` unless its lead is above `gap` however it is rounded.
    """
    most, is_half = np.iinfo(logits.dtype).max, logits.itemsize == 2
    bests, nexts = np.empty(_BLOCK, logits.dtype), np.empty(_BLOCK, logits.dtype)
    largest, count = (
        np.zeros(_BLOCK, logits.dtype),
        min(logits.shape[1], len(winners), len(seconds)),
    )
    for first in range(0, count, _BLOCK):
        block, others = winners[first : min(first + _BLOCK, count)], seconds[first:]
        bests[:], nexts[:], block[:] = ~most, ~most, 0
        for label in range(len(logits)):
            line = logits[label, first:]
            for at in range(len(block)):
                # These integers have the order of the floats.
                key = logits.dtype.type(line[at] ^ most if line[at] < 0 else line[at])
                largest[at] = max(largest[at], logits.dtype.type(line[at] & most))
                block[at] = int16(label) if key > bests[at] else block[at]
                nexts[at] = max(nexts[at], min(key, bests[at]))
                bests[at] = max(key, bests[at])
        for at in range(len(block)):
            best = _value(bests[at] ^ most if bests[at] < 0 else bests[at], is_half)
            others[at] = second = _value(nexts[at] ^ most if nexts[at] < 0 else nexts[at], is_half)
            rounding = float64(abs(best)) * 2.0**-10 + float64(abs(second)) * 2.0**-10 + 2.0**-22
            block[at] = block[at] if float64(best) - second > rounding + gap else ~block[at]
    return bool(largest.max() < (0x7C00 if is_half else 0x7F800000))


@helper
def _best_class(logits: Any, cell: Any, leaders: Any, tries_all: bool, is_half: bool) -> Any:
    """Return the first with the largest logit, that logit, and its lead over earlier ones."""
    winner, best, lead = 0, -np.inf, np.inf
    label = 0 if tries_all else _next_above(leaders, -1)
    while label < len(logits):
        logit = _logit(logits[label], cell, is_half)
        if logit > best:
            winner, best, lead = label, logit, logit - best
        label = label + 1 if tries_all else _next_above(leaders, label)
    return winner, best, lead


_LOGITS = [f"Array({bits}, 4, 'A', readonly=True)" for bits in _BITS]


@kernel([f"b1({logits}, {_VOLUME}, f4[:, :, ::1], f8, {_VOLUME})" for logits in _LOGITS])
def choose_classes(logits: Any, winners: Any, seconds: Any, gap: float, out: Any) -> bool:
    """Give each point the first class with the largest logit, using what `rank_classes` found.

    Return False if an earlier class is somewhere less than `gap` behind.
    """
    if winners.size == 0 or not logits.shape[1:] == winners.shape == seconds.shape:
        return False
    _copy_uniform_cells(winners, out)
    axes, is_half = _axes(winners.shape, out.shape), logits.itemsize == 2
    leaders = np.empty(8, np.int64)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                if out[z, y, x] >= 0:
                    continue
                cell = _cell(axes, z, y, x)
                marked, below, bound = _corners(winners, cell), _corners(seconds, cell), 0.0
                for corner in range(8):
                    leaders[corner] = max(marked[corner], ~marked[corner])
                    bound += _weighted(below[corner], corner, cell)
                label, best, lead = _best_class(logits, cell, leaders, False, is_half)
                # A class that leads at no corner cannot get above `bound`.
                if best - _rounded(bound, is_half) <= gap:
                    label, best, lead = _best_class(logits, cell, leaders, True, is_half)
                out[z, y, x] = label
                if lead < gap:
                    return False
    return True


@kernel([f"b1(Array({bits}, 2, 'C', readonly=True), f8, i2[::1], i2[::1])" for bits in _BITS])
def rank_regions(logits: Any, gap: float, lasts: Any, firsts: Any) -> bool:
    """Find each voxel's last and first region with a logit above 0, counting from 1.

    Return whether all logits are finite. The last is stored as `~region` if it is close to 0.
    """
    most, is_half = np.iinfo(logits.dtype).max, logits.itemsize == 2
    tops, largest = np.zeros(_BLOCK, logits.dtype), np.zeros(_BLOCK, logits.dtype)
    count = min(logits.shape[1], len(lasts), len(firsts))
    for start in range(0, count, _BLOCK):
        last, first = lasts[start : min(start + _BLOCK, count)], firsts[start:]
        last[:], first[: len(last)] = 0, len(logits)
        for region in range(len(logits)):
            line, number = logits[region, start:], int16(region + 1)
            for at in range(len(last)):
                largest[at] = max(largest[at], logits.dtype.type(line[at] & most))
                tops[at] = line[at] if line[at] > 0 else tops[at]
                last[at] = number if line[at] > 0 else last[at]
                first[at] = min(first[at], number if line[at] > 0 else int16(2**15 - 1))
        for at in range(len(last)):
            is_clear = (last[at] == 0) | (_value(tops[at], is_half) > 2 * gap)
            last[at] = last[at] if is_clear else ~last[at]
    return bool(largest.max() < (0x7C00 if is_half else 0x7F800000))


@kernel([f"b1({logits}, {_VOLUME}, {_VOLUME}, f8, {_VOLUME})" for logits in _LOGITS])
def choose_regions(logits: Any, lasts: Any, firsts: Any, gap: float, out: Any) -> bool:
    """Give each point the last region whose logit is above 0, using what `rank_regions` found.

    Return False if that logit is somewhere below `gap`.
    """
    if lasts.size == 0 or not logits.shape[1:] == lasts.shape == firsts.shape:
        return False
    _copy_uniform_cells(lasts, out)
    axes, is_half = _axes(lasts.shape, out.shape), logits.itemsize == 2
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                if out[z, y, x] >= 0:
                    continue
                cell, out[z, y, x] = _cell(axes, z, y, x), 0
                marked = _corners(lasts, cell)
                last = min(int64(max(max(marked), ~min(marked))), len(logits))
                for region in range(last, max(min(_corners(firsts, cell)), 1) - 1, -1):
                    logit = _logit(logits[region - 1], cell, is_half)
                    if logit > 0:
                        if logit < gap:
                            return False
                        out[z, y, x] = region
                        break
    return True
