"""Lane rearrangements, written so that LLVM finds the cheap instructions on every target."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lowgemm.cpu.codegen.values import Value
from lowgemm.model.formats import integer

# x86 shuffles are cheapest inside each 16 bytes of a register.
_BLOCK_BYTES = 16


def concat(vectors: Sequence[Value]) -> Value:
    """Join a power-of-two number of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concat(vectors[:half]), concat(vectors[half:])
    return low.shuffle(range(2 * low.lanes), high)


def split(vector: Value, lanes: int) -> list[Value]:
    if vector.lanes == lanes:
        return [vector]
    return [vector.shuffle(range(start, start + lanes)) for start in range(0, vector.lanes, lanes)]


def gather(vectors: Sequence[Value], indices: Sequence[int]) -> Value:
    """Pick lanes from equal vectors, numbered end to end, by a tree of two-vector shuffles."""
    if vectors[0].lanes == 1:
        return gather([scalar.splat(2) for scalar in vectors], [2 * index for index in indices])
    lanes, size = vectors[0].lanes, len(indices)
    if size == 1:
        return vectors[indices[0] // lanes].shuffle([indices[0] % lanes])
    # Each part holds some of the wanted lanes: {place in the result: lane in the part}.
    parts = [
        (
            vector,
            {place: index % lanes for place, index in enumerate(indices) if index // lanes == n},
        )
        for n, vector in enumerate(vectors)
    ]
    parts = [(vector, places) for vector, places in parts if places]

    def join(
        x: Value, xs: dict[int, int], y: Value, ys: dict[int, int]
    ) -> tuple[Value, dict[int, int]]:
        places = xs | {place: x.lanes + lane for place, lane in ys.items()}
        joined = x.shuffle([places.get(place, place % x.lanes) for place in range(size)], y)
        return joined, {place: place for place in places}

    while True:
        parts += [(parts[-1][0], {})] * (len(parts) % 2)
        parts = [join(*x, *y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        if len(parts) == 1:
            return parts[0][0]


def repeat(vector: Value, times: int) -> Value:
    """a b c d -> a b c d a b c d ..., as one broadcast of at most 8 bytes."""
    return vector.view(integer(vector.nbytes)).splat(times).view(vector.format)


def _zip(x: Value, y: Value, block: int) -> list[Value]:
    """x0 y0 x1 y1 ... from the low halves, then the high halves, of each `block` lanes."""
    halves = []
    for offset in (0, block // 2):
        firsts = [s + offset + i for s in range(0, x.lanes, block) for i in range(block // 2)]
        halves.append(x.shuffle([i + side for i in firsts for side in (0, x.lanes)], y))
    return halves


def _transposed(vector: Value, item_bytes: int, rows: int, block_bytes: int) -> Value:
    """Transpose each block of the vector, seen as a matrix of items with `rows` rows."""
    items = np.arange(vector.nbytes // item_bytes)
    order = items.reshape(vector.nbytes // block_bytes, rows, -1).transpose(0, 2, 1)
    return vector.view(integer(item_bytes)).shuffle(order.ravel().tolist()).view(vector.format)


def interleave(rows: Sequence[Value], register_bytes: int) -> Value:
    """a0 a1 ... | b0 b1 ... -> a0 b0 a1 b1 ..., for 1, 2, 4 or 8 rows."""
    count, format, row_bytes = len(rows), rows[0].format, rows[0].nbytes
    if count == 1:
        return rows[0]
    chunk = _BLOCK_BYTES // count  # what one row gives to one block of the result
    if row_bytes * count <= _BLOCK_BYTES:
        return _transposed(concat(rows), format.itemsize, count, row_bytes * count)
    if row_bytes < register_bytes:  # join short rows, bring chunks together, and mix each block
        joined = _transposed(concat(rows).fenced(), chunk, count, row_bytes * count)
        return _transposed(joined.fenced(), format.itemsize, count, _BLOCK_BYTES)
    if row_bytes > register_bytes:
        pieces = zip(*(split(row, register_bytes // format.itemsize) for row in rows), strict=True)
        return concat([interleave(piece, register_bytes) for piece in pieces])
    # Deal each row's chunks out to the blocks first, so that zips inside blocks end in order.
    dealt = [_transposed(row, chunk, count, row_bytes) for row in rows]
    return concat(_zip_rounds(dealt, _BLOCK_BYTES // format.itemsize))


def _zip_rounds(vectors: list[Value], block: int) -> list[Value]:
    half = len(vectors) // 2
    for _ in range(half.bit_length()):
        vectors = [v for i in range(half) for v in _zip(vectors[i], vectors[i + half], block)]
    return vectors


def transpose(vectors: Sequence[Value], items: int = 0) -> list[Value]:
    """Transpose n vectors, each seen as n items, or as fewer `items`."""
    items = items or len(vectors)
    kind = integer(vectors[0].nbytes // items)
    joined = [concat(vectors[first::items]).view(kind) for first in range(items)]
    return [vector.view(vectors[0].format) for vector in _zip_rounds(joined, items)]


def totals(
    vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__
) -> Value:
    """Lane i is the sum of all lanes of vector i, for a power-of-two number of vectors.

    Every vector is summed in the same order, so float results do not depend on their number.
    """
    level = list(vectors)
    while len(level) > 1 and len(level) * level[0].lanes > len(vectors):
        evens = range(0, 2 * level[0].lanes, 2)
        odds = range(1, 2 * level[0].lanes, 2)
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [combine(x.shuffle(evens, y), x.shuffle(odds, y)) for x, y in pairs]
    result = concat(level)
    while result.lanes > len(vectors):
        lanes = range(result.lanes)
        result = combine(result.shuffle(lanes[::2]), result.shuffle(lanes[1::2]))
    return result


def reduce(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Fold a vector in halves until `lanes` are left."""
    while vector.lanes > lanes:
        vector = combine(*split(vector, vector.lanes // 2))
    return vector
