"""Sampling an image or its labels along an affine grid, which is computed a few rows at a time.

`values` is a box of a crop, with its first voxel at `frame[0]`. The crop has the size `frame[1]`.
`grid` has a row for each axis: three factors, a shift, and a bound beyond which labels are padding.
`moves` is empty, or has the elastic offsets of each point, by axis, slice and place in the slice.
If `is_flat`, each slice is warped by itself, and `moves` has two axes and one slice.
A *cell* is the eight voxels around a point.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, uint32, uint64
from numba.extending import intrinsic

from sturdyloader.nnunet.kernels.compiling import helper, kernel

NEAREST, TIE_TO_NEAREST, TIE_TO_LOWEST, WITHOUT_PADDING = range(4)
"""How labels are chosen. In the last way, what lies outside the crop has no vote."""

_POINTS = 1024  # at a time. These rows are followed through all slices, which keeps them in cache
_ONE, _TWO = np.float32(1), np.float32(2)
_AT_BORDER, _OUTSIDE = -1, -2
_WHERE = "i8[:, ::1], f4[:, ::1], f4[:, :, ::1], b1"  # frame, grid, moves, is_flat


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kinds = [ir.FloatType()] * 3
        function = builder.module.declare_intrinsic(
            "llvm.fmuladd", kinds[:1], ir.FunctionType(kinds[0], kinds)
        )
        return builder.call(function, arguments)

    return float32(float32, float32, float32), generate


@intrinsic  # type: ignore[untyped-decorator]
def _pair(_: Any, flat: Any, at: Any) -> Any:
    """Read two neighbours as one number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(flat)(context, builder, arguments[0]).data
        pointer = ir.IntType(2 * flat.dtype.bitwidth).as_pointer()
        return builder.load(builder.bitcast(builder.gep(data, arguments[1:]), pointer), align=1)

    return (uint64 if flat.dtype.bitwidth == 32 else uint32)(flat, uint64), generate


@helper
def _scaled(warp: Any, frame: Any, patch: Any, axis: int, z: int, y: int, out: Any) -> None:
    """Fill `out` with what `grid_sample` gets for the rows from `y` on."""
    grid, moves = warp
    along_z, along_y, along_x, shift = grid[axis, 0], grid[axis, 1], grid[axis, 2], grid[axis, 3]
    half, middle = float32(frame[1, axis]) / _TWO, float32(patch[3] - 1) / _TWO
    for row in range(len(out) // patch[3]):
        start = float32(z - (patch[1] - 1) / 2) * along_z
        start = _multiply_add(float32(y + row - (patch[2] - 1) / 2), along_y, start)
        first = uint64(row * patch[3])
        for x in range(uint32(patch[3])):
            out[first + x] = _multiply_add(float32(int32(x)) - middle, along_x, start)
    for along in range(min(len(moves), 3) if moves.size else 0):
        line = moves[-1 - along, min(z, moves.shape[1] - 1), y * patch[3] :]
        factor = grid[axis, 2 - along]
        for point in range(min(len(out), len(line))):
            out[point] = _multiply_add(line[point], factor, out[point])
    for point in range(len(out)):
        out[point] = (out[point] + shift) / half


@helper
def _split(rests: Any, size: int, origin: int, cells: Any) -> None:
    """It rounds as torch does, so that ties stay ties."""
    extent = float32(size)
    for point in range(len(rests)):
        place = ((rests[point] + _ONE) * extent - _ONE) / _TWO
        place = place if place > -_TWO else -_TWO  # also for NaN
        place = place if place < extent + _ONE else extent + _ONE
        whole = np.floor(place)
        cells[point], rests[point] = int32(whole) - int32(origin), place - whole


@helper
def _locate(
    box: Any, frame: Any, warp: Any, is_flat: bool, patch: Any, z: int, y: int, points: Any
) -> None:
    """Find each point's cell in the box, its place in that cell, and the cell's offset."""
    cells, rests, offsets = points
    if is_flat:
        cells[0], rests[0] = z - frame[0, 0], 0
    for axis in range(is_flat, 3):
        _scaled(warp, frame, patch, axis, z, y, rests[axis])
        _split(rests[axis], frame[1, axis], frame[0, axis], cells[axis])
    depth, height, width = int32(box[1] + is_flat - 1), int32(box[2] - 1), int32(box[3] - 1)
    fits = box[1] * box[2] * box[3] < 2**31
    for point in range(len(offsets)):
        k, j, i = cells[0, point], cells[1, point], cells[2, point]
        is_near = (min(k, j, i) >= -1) & (k <= depth) & (j <= height) & (i <= width)
        is_inside = fits & (min(k, j, i) >= 0) & (k < depth) & (j < height) & (i < width)
        offset = int32(int32(k * int32(box[2]) + j) * int32(box[3]) + i)
        offsets[point] = offset if is_inside else int32(_AT_BORDER if is_near else _OUTSIDE)


@helper
def _new_points(patch: Any) -> Any:
    count = max(_POINTS // patch[3], 1) * patch[3]
    return (
        np.empty((3, count), np.int32),
        np.empty((3, count), np.float32),
        np.empty(count, np.int32),
    )


@helper
def _corner(cells: Any, rests: Any, point: int, corner: int) -> Any:
    """Return the place and the weight of one of a cell's voxels."""
    up_z, up_y, up_x = corner >> 2, corner >> 1 & 1, corner & 1
    weight = rests[2, point] if up_x else _ONE - rests[2, point]
    weight *= rests[1, point] if up_y else _ONE - rests[1, point]
    weight *= rests[0, point] if up_z else _ONE - rests[0, point]
    return cells[0, point] + up_z, cells[1, point] + up_y, cells[2, point] + up_x, weight


@helper
def _is_within(k: int, j: int, i: int, size: Any) -> Any:
    return (min(k, j, i) >= 0) & (k < size[0]) & (j < size[1]) & (i < size[2])


@helper
def _blend(a: Any, b: Any, share: Any) -> Any:
    return _multiply_add(b, share, a * (_ONE - share))


@helper
def _blend_slice(pairs: Any, first: int, rests: Any, point: int) -> Any:
    upper = _blend(pairs[first, 2 * point], pairs[first, 2 * point + 1], rests[2, point])
    lower = _blend(pairs[first + 1, 2 * point], pairs[first + 1, 2 * point + 1], rests[2, point])
    return _blend(upper, lower, rests[1, point])


@helper
def _sample(volume: Any, is_flat: bool, points: Any, gathered: Any, out: Any) -> None:
    """Gathering is kept apart from blending, which then compiles to vector code."""
    cells, rests, offsets = points
    flat, pairs, is_all_inside = volume.reshape(volume.size), gathered.view(np.float32), True
    line, plane = uint64(volume.shape[2]), uint64(volume.shape[1] * volume.shape[2])
    for point in range(len(out)):
        if offsets[point] < 0:
            is_all_inside = False
            continue
        at = uint64(offsets[point])
        gathered[0, point], gathered[1, point] = _pair(flat, at), _pair(flat, at + line)
        if not is_flat:
            at += plane
            gathered[2, point], gathered[3, point] = _pair(flat, at), _pair(flat, at + line)
    if is_flat:
        for point in range(len(out)):
            out[point] = _blend_slice(pairs, 0, rests, point)
    else:
        for point in range(len(out)):
            near, far = _blend_slice(pairs, 0, rests, point), _blend_slice(pairs, 2, rests, point)
            out[point] = _blend(near, far, rests[0, point])
    for point in range(0 if is_all_inside else len(out)):
        if offsets[point] < 0:
            value = float32(0)
            for corner in range(0 if offsets[point] == _OUTSIDE else 4 if is_flat else 8):
                k, j, i, weight = _corner(cells, rests, point, corner)
                if _is_within(k, j, i, volume.shape):
                    value += volume[k, j, i] * weight
            out[point] = value


@kernel(f"void(f4[:, :, :, ::1], {_WHERE}, f4[:, :, :, ::1])")
def warp_image(values: Any, frame: Any, grid: Any, moves: Any, is_flat: bool, out: Any) -> None:
    """Outside the box the image is 0."""
    if out.size == 0:
        return
    points, width = _new_points(out.shape), out.shape[3]
    count, slices = len(points[2]), out.reshape(len(out), out.shape[1], -1)
    gathered = np.zeros((4, count + 8), np.uint64)
    for y in range(0, out.shape[2], count // width):
        for z in range(out.shape[1]):
            _locate(values.shape, frame, (grid, moves), is_flat, out.shape, z, y, points)
            for channel in range(min(len(values), len(out))):
                rows = slices[channel, z, y * width : y * width + count]
                _sample(values[channel], is_flat, points, gathered, rows)


@helper
def _as_half(score: Any) -> Any:
    """Round to the 11 bits of a float16, in which the transform compares scores."""
    bits = np.float32(score).view(np.int32)
    return np.int32((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF).view(np.float32)


@helper
def _score(labels: Any, weights: Any, label: int) -> Any:
    score = float32(0)
    for corner in range(8):
        score += weights[corner] if labels[corner] == label else float32(0)
    return _as_half(score)


@helper
def _vote(
    volume: Any, frame: Any, points: Any, point: int, votes: Any, rule: int, fill: int, padding: int
) -> Any:
    """For any point, also at a border or a tie."""
    (cells, rests, _), (labels, weights), nearest = points, votes, 0
    for corner in range(8):
        k, j, i, weight = _corner(cells, rests, point, corner)
        size = frame[1, 0], frame[1, 1], frame[1, 2]
        if _is_within(k, j, i, volume.shape):
            labels[corner] = volume[k, j, i]
        elif _is_within(k + frame[0, 0], j + frame[0, 1], i + frame[0, 2], size):
            labels[corner] = fill
        else:
            labels[corner], weight = padding, float32(0) if rule == WITHOUT_PADDING else weight
        weights[corner] = float32(1000) * weight
    for axis in range(3):
        rest, is_odd = rests[axis, point], (cells[axis, point] + frame[0, axis]) & 1
        nearest = 2 * nearest + ((rest > 0.5) | (rest == 0.5) & is_odd)
    own = _score(labels, weights, labels[nearest])
    if rule == NEAREST or own > 501:
        return labels[nearest]
    winner, best = padding, float32(0)
    for corner in range(8):
        score = _score(labels, weights, labels[corner])
        if score > best or (score == best > 0 and labels[corner] < winner):
            winner, best = labels[corner], score
    return labels[nearest] if rule == TIE_TO_NEAREST and own == best else winner


@helper
def _share_in_pair(pair: Any, label: Any, rest: Any) -> Any:
    return _blend(float32(pair & 0xFFFF == label), float32(pair >> 16 == label), rest)


@helper
def _share_in_cell(cell: Any, label: Any, rests: Any, point: int) -> Any:
    along_y, along_x = rests[1, point], rests[2, point]
    near = _share_in_pair(cell[0], label, along_x), _share_in_pair(cell[1], label, along_x)
    far = _share_in_pair(cell[2], label, along_x), _share_in_pair(cell[3], label, along_x)
    return _blend(_blend(*near, along_y), _blend(*far, along_y), rests[0, point])


@helper
def _settle_clear_points(
    volume: Any, is_flat: bool, rule: int, points: Any, open_points: Any, out: Any
) -> int:
    """Those where one label has most of the weight. List the others, and return their number."""
    (_, rests, offsets), flat, count = points, volume.reshape(volume.size), 0
    line, plane = (
        uint64(volume.shape[2]),
        uint64(0 if is_flat else volume.shape[1] * volume.shape[2]),
    )
    for point in range(len(out)):
        if offsets[point] >= 0:
            at = uint64(offsets[point])
            a, b = _pair(flat, at), _pair(flat, at + line)
            c, d = _pair(flat, at + plane), _pair(flat, at + plane + line)
            out[point] = low = a & 0xFFFF
            if not (a ^ b) | (a ^ c) | (a ^ d) | (a >> 16 ^ low):
                continue
            high = max(
                a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16, c & 0xFFFF, c >> 16, d & 0xFFFF, d >> 16
            )
            low = min(
                a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16, c & 0xFFFF, c >> 16, d & 0xFFFF, d >> 16
            )
            shares = (
                _share_in_cell((a, b, c, d), high, rests, point),
                _share_in_cell((a, b, c, d), low, rests, point),
            )
            out[point] = high if shares[0] > shares[1] else low
            if rule != NEAREST and max(shares) > 0.502:
                continue
        open_points[count] = point
        count += 1
    return count


@kernel(f"void(i2[:, :, :, ::1], {_WHERE}, i8, i2, i2[::1], i2[:, :, :, ::1])")
def warp_labels(
    values: Any,
    frame: Any,
    grid: Any,
    moves: Any,
    is_flat: bool,
    rule: int,
    fill: int,
    paddings: Any,
    out: Any,
) -> None:
    """The rest of the crop holds `fill`, and around it each channel has its own padding."""
    if out.size == 0:
        return
    points, width = _new_points(out.shape), out.shape[3]
    offsets = points[2]
    count, slices = len(offsets), out.reshape(len(out), out.shape[1], -1)
    votes = np.empty(8, np.int16), np.empty(8, np.float32)
    open_points, scaled = np.empty(count, np.uint32), np.empty(count, np.float32)
    for y in range(0, out.shape[2], count // width):
        for z in range(out.shape[1]):
            _locate(values.shape, frame, (grid, moves), is_flat, out.shape, z, y, points)
            for channel in range(min(len(values), len(out), len(paddings))):
                volume, padding = values[channel], paddings[channel]
                rows = slices[channel, z, y * width : y * width + count]
                is_uniform_outside = fill == padding and rule != WITHOUT_PADDING
                left = _settle_clear_points(volume, is_flat, rule, points, open_points, rows)
                for point in open_points[:left]:
                    if is_uniform_outside and offsets[point] == _OUTSIDE:
                        rows[point] = padding
                    else:
                        rows[point] = _vote(
                            volume, frame, points, point, votes, rule, fill, padding
                        )
                for axis in range(3):
                    if grid[axis, 4] < np.inf:
                        _scaled((grid, moves), frame, out.shape, axis, z, y, scaled)
                        for point in range(len(rows)):
                            rows[point] = (
                                padding if abs(scaled[point]) > grid[axis, 4] else rows[point]
                            )
