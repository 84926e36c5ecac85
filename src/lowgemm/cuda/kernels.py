"""The Triton kernels of a product. Arrays and places are as in `epilogue.py`.

Tensor cores multiply int8 only, so a uint8 operand is read with its top bit flipped, and the 128
that this takes away joins its zero point.
"""

import triton
import triton.language as tl

from lowgemm.cuda.epilogue import batch_indices, finish, matrix, read

_TOGETHER = tl.constexpr(8)  # rows of tiles that run together, and so share columns of B in L2


@triton.jit
def _load_int8(first, lines, line_stride, ks, k_stride, line_count, depth):
    """A block of lines by depth, with zeros past either edge."""
    where = first + lines[:, None] * line_stride + ks[None, :] * k_stride
    inside = (lines[:, None] < line_count) & (ks[None, :] < depth)
    if first.dtype.element_ty == tl.uint8:
        return (tl.load(where, inside, 128) ^ 128).to(tl.int8, bitcast=True)
    else:
        return tl.load(where, inside, 0).to(tl.int8)


@triton.jit
def _place(shape, m, n, BM: tl.constexpr, BN: tl.constexpr):
    """This program's tile: its place, the number of its matrix, and its first row and column."""
    down, across = tl.cdiv(m, BM), tl.cdiv(n, BN)
    number, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top = tile // (_TOGETHER * across) * _TOGETHER
    height, within = tl.minimum(down - top, _TOGETHER), tile % (_TOGETHER * across)
    row, column = (top + within % height).to(tl.int64) * BM, (within // height).to(tl.int64) * BN
    rows, columns = row + tl.arange(0, BM), column + tl.arange(0, BN)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    place = (batch_indices(number.to(tl.int64), shape), rows, columns, inside, m, n)
    return place, number.to(tl.int64), row, column


@triton.jit
def _partial(partials, number, place):
    return partials + (number * place[4] + place[1][:, None]) * place[5] + place[2][None, :]


@triton.jit
def _sum_over_k(
    a_first, a_down, a_across, a_descriptor, b_first, b_down, b_across, b_descriptor,
    place, row, column, start, count, k, sums_a: tl.constexpr, sums_b: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A tile's products over `count` of K, and the wanted sums of A's rows and B's columns."""
    acc = tl.zeros((BM, BN), tl.int32)
    a_sums, b_sums = tl.zeros((BM,), tl.int32), tl.zeros((BN,), tl.int32)
    for step in range(tl.cdiv(count, BK).to(tl.int32)):
        depth = start + step * BK
        if a_descriptor is not None:
            left = a_descriptor.load([row.to(tl.int32), depth.to(tl.int32)])
            right = b_descriptor.load([column.to(tl.int32), depth.to(tl.int32)])
        else:
            ks = depth + tl.arange(0, BK)
            left = _load_int8(a_first, place[1], a_down, ks, a_across, place[4], k)
            right = _load_int8(b_first, place[2], b_across, ks, b_down, place[5], k)
        acc = tl.dot(left, right.T, acc, out_dtype=tl.int32)
        if sums_a:
            a_sums += tl.sum(left.to(tl.int32), 1)
        if sums_b:
            b_sums += tl.sum(right.to(tl.int32), 1)
    return acc, a_sums, b_sums


@triton.jit
def multiply(
    sizes, shape, a, b, a_descriptor, b_descriptor, zeros, line_sums, partials, out, operands,
    operations: tl.constexpr, offsets: tl.constexpr, wide: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One tile, over one split of K.

    `sizes` is M, N, K, the depth of a split and the number of matrices. The descriptors, if any,
    are the bulk copy engine's views of A and of B transposed; up to version 3.7, Triton cannot
    launch with those inside a tuple. `offsets` is what reading added to each operand. A line sum
    that is needed and not given is formed here.
    """
    m, n, k = sizes[0], sizes[1], sizes[2]
    place, number, row, column = _place(shape, m, n, BM, BN)
    kind: tl.constexpr = tl.int64 if wide else tl.int32
    needs_b_sums: tl.constexpr = len(zeros[0]) > 0 or offsets[0] != 0
    needs_a_sums: tl.constexpr = len(zeros[1]) > 0 or offsets[1] != 0

    split = tl.program_id(1).to(tl.int64)
    start = split * sizes[3]
    acc, a_sums, b_sums = _sum_over_k(
        matrix(a, place[0]), a[2], a[3], a_descriptor,
        matrix(b, place[0]), b[2], b[3], b_descriptor,
        place, row, column, start, tl.minimum(sizes[3], k - start), k,
        sums_a=needs_a_sums and len(line_sums[0]) == 0,
        sums_b=needs_b_sums and len(line_sums[1]) == 0,
        BM=BM, BN=BN, BK=BK,
    )  # fmt: skip

    # The corrections are linear, so those that are known for all of K go into the first split.
    total, once = acc.to(kind), (split == 0).to(kind)
    a_zero = read(zeros[0], place, kind) + offsets[0]
    b_zero = read(zeros[1], place, kind) + offsets[1]
    if needs_b_sums:
        total -= a_zero * (b_sums.to(kind)[None, :] + once * read(line_sums[1], place, kind))
    if needs_a_sums:
        known = read(line_sums[0], place, kind) - tl.cast(k, tl.int64).to(kind) * a_zero
        total -= b_zero * (a_sums.to(kind)[:, None] + once * known)
    if partials is None:
        finish(total, place, out, operands, operations)
    else:
        tl.store(_partial(partials, split * sizes[4] + number, place), total, place[3])


@triton.jit
def _sum_over_splits(partials, splits, matrices, number, place, BM: tl.constexpr, BN: tl.constexpr):
    total = tl.zeros((BM, BN), partials.dtype.element_ty)
    for split in range(splits):
        where = _partial(partials, tl.cast(split, tl.int64) * matrices + number, place)
        total += tl.load(where, place[3], 0)
    return total


@triton.jit
def add_partials(
    sizes, shape, splits, partials, out, operands,
    operations: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    place, number, _, _ = _place(shape, sizes[0], sizes[1], BM, BN)
    total = _sum_over_splits(partials, splits, sizes[4], number, place, BM, BN)
    finish(total, place, out, operands, operations)


@triton.jit
def prepare(lines, depth, shape, source, to, to_stride, sums, BL: tl.constexpr, BK: tl.constexpr):
    """Copy lines as contiguous int8, which tensor cores read fastest, or sum them, or both."""
    blocks = tl.cdiv(lines, BL)
    number = (tl.program_id(0) // blocks).to(tl.int64)
    own = (tl.program_id(0) % blocks).to(tl.int64) * BL + tl.arange(0, BL)
    first, total = matrix(source, batch_indices(number, shape)), tl.zeros((BL,), tl.int64)
    for step in range(tl.cdiv(depth, BK)):
        ks = tl.cast(step, tl.int64) * BK + tl.arange(0, BK)
        block = _load_int8(first, own, source[2], ks, source[3], lines, depth)
        total += tl.sum(block.to(tl.int32), 1)
        if to is not None:
            inside = (own[:, None] < lines) & (ks[None, :] < to_stride)
            tl.store(to + (number * lines + own)[:, None] * to_stride + ks[None, :], block, inside)
    tl.store(sums + number * lines + own, total, own < lines)
