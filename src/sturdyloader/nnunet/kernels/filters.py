"""Kernels that combine a voxel with its neighbours, in one volume of slices, rows and columns."""

from typing import Any

import numpy as np
from numba import float32, uint64

from sturdyloader.nnunet.kernels.compiling import helper, kernel


@helper
def _reflected(place: int, size: int) -> int:
    place = abs(place)
    return max(0, place if place < size else 2 * (size - 1) - place)


@helper
def _add_scaled(source: Any, weight: Any, out: Any, is_first: bool) -> None:
    if is_first:
        for x in range(len(out)):
            out[x] = weight * source[x]
    else:
        for x in range(len(out)):
            out[x] += weight * source[x]


@kernel("void(f4[:, :, ::1], f4[::1], f4[::1], f4[::1])")
def blur(volume: Any, along_z: Any, along_y: Any, along_x: Any) -> None:
    """In place, with one list of weights for each axis, and mirrored borders."""
    depth, height, width = volume.shape
    reach_z, reach_y, reach_x = len(along_z) // 2, len(along_y) // 2, len(along_x) // 2
    # A slice is overwritten only when those within reach have been blurred into this ring.
    ring = np.empty((2 * reach_z + 1, height, width), np.float32)
    padded = np.empty(width + 2 * reach_x, np.float32)
    row = padded[reach_x : reach_x + width]
    for ahead in range(depth + reach_z if volume.size else 0):
        for y in range(height if ahead < depth else 0):
            for tap, weight in enumerate(along_y):
                source = volume[ahead, _reflected(y + tap - reach_y, height)]
                _add_scaled(source, weight, row, tap == 0)
            for step in range(1, reach_x + 1):
                padded[reach_x - step] = row[_reflected(-step, width)]
                padded[reach_x + width - 1 + step] = row[_reflected(width - 1 + step, width)]
            for tap, weight in enumerate(along_x):
                _add_scaled(padded[tap:], weight, ring[ahead % len(ring), y], tap == 0)
        z = ahead - reach_z
        for y in range(height if z >= 0 else 0):
            for tap, weight in enumerate(along_z):
                source = ring[_reflected(z + tap - reach_z, depth) % len(ring), y]
                _add_scaled(source, weight, volume[z, y], tap == 0)


@helper
def _neighbours(place: int, size: int, new_size: int) -> Any:
    """Return the two voxels between which a place lies after resizing, and the second's share."""
    scale = float32(size) / float32(new_size)
    source = max(scale * (float32(place) + float32(0.5)) - float32(0.5), float32(0))
    first = min(int(source), size - 1)
    return (
        first,
        min(first + (size != new_size), size - 1),
        min(source - float32(first), float32(1)),
    )


@helper
def _mix(first: Any, second: Any, share: Any, out: Any) -> None:
    for x in range(len(out)):
        out[x] = (float32(1) - share) * first[x] + share * second[x]


@kernel("void(f4[:, :, ::1], f4[:, :, ::1])")
def resize_linearly(small: Any, out: Any) -> None:
    if small.size == 0:
        return
    depth, height, width = out.shape
    columns, shares = np.empty((2, width), np.uint32), np.empty(width, np.float32)
    for x in range(width):
        columns[0, x], columns[1, x], shares[x] = _neighbours(x, small.shape[2], width)
    rows, slices = (
        np.empty((small.shape[1], width), np.float32),
        np.empty((2, height, width), np.float32),
    )
    done = -1  # the last of the slices of `small` that have been widened
    for z in range(depth):
        near, far, share = _neighbours(z, len(small), depth)
        for k in range(max(done + 1, near), far + 1):
            for j in range(len(rows)):
                for x in range(width):
                    left, right = small[k, j, columns[0, x]], small[k, j, columns[1, x]]
                    rows[j, x] = (float32(1) - shares[x]) * left + shares[x] * right
            for y in range(height):
                upper, lower, part = _neighbours(y, len(rows), height)
                _mix(rows[upper], rows[lower], part, slices[k % 2, y])
        done = far
        for y in range(height):
            _mix(slices[near % 2, y], slices[far % 2, y], share, out[z, y])


@kernel("b1[:, :, ::1](b1[:, :, ::1], b1[:, :, ::1])")
def dilate(mask: Any, element: Any) -> Any:
    """Each row of `element` must be one run, of fewer than 256 voxels."""
    (depth, height, width), span = mask.shape, element.shape[2]
    # Counts from each row's start. They may wrap round, as only near ones are compared.
    counts = np.zeros((depth, height, width + span + 1), np.uint8)
    is_used = np.zeros((depth, height), np.bool_)
    for z in range(depth):
        for y in range(height):
            total, first = 0, max(span - 1, 0) // 2 + 1
            for x in range(width):
                total += mask[z, y, x]
                counts[z, y, uint64(first + x)] = total
            counts[z, y, first + width :], is_used[z, y] = total, total > 0
    runs = [
        (
            k - (len(element) - 1) // 2,
            j - (element.shape[1] - 1) // 2,
            np.argmax(element[k, j]),
            element[k, j].sum(),
        )
        for k in range(len(element))
        for j in range(element.shape[1])
        if element[k, j].any()
    ]
    out = np.zeros_like(mask)
    for z in range(depth):
        for y in range(height):
            for up, down, start, length in runs:
                if 0 <= z + up < depth and 0 <= y + down < height and is_used[z + up, y + down]:
                    line = counts[z + up, y + down]
                    before, after, row = line[start:], line[start + length :], out[z, y]
                    for x in range(width):
                        row[x] |= before[x] != after[x]
    return out


@kernel("void(i4[:, :, ::1], i4[:, :, ::1])")
def median(padded: Any, out: Any) -> None:
    """The window reaches as far as `padded` is larger. Of two middle values the higher is taken.

    It finds the median bit by bit, by counting what is smaller, for a whole row at once.
    """
    depth, height, width = out.shape
    reach = len(padded) - depth + 1, padded.shape[1] - height + 1, padded.shape[2] - width + 1
    if min(reach) < 1:
        return
    trial, smaller = np.empty(width, np.int32), np.empty(width, np.int32)
    for z in range(depth):
        for y in range(height):
            out[z, y] = -(2**31)
            for bit in range(31, -1, -1):
                for x in range(width):
                    trial[x], smaller[x] = out[z, y, x] + (1 << bit), 0
                for k in range(z, z + reach[0]):
                    for j in range(y, y + reach[1]):
                        for i in range(reach[2]):
                            for x in range(uint64(width)):
                                smaller[x] += padded[k, j, uint64(i) + x] < trial[x]
                for x in range(width):
                    is_low = smaller[x] <= reach[0] * reach[1] * reach[2] // 2
                    out[z, y, x] = trial[x] if is_low else out[z, y, x]
