"""Loading and storing vectors that are short or strided. No other byte is touched."""

from __future__ import annotations

from collections.abc import Iterator

from lowgemm.cpu.codegen.builder import Builder
from lowgemm.cpu.codegen.values import Value
from lowgemm.model.formats import I32, integer

_BLOCK_BYTES = 16  # into which every CPU inserts an element straight from memory


def load(
    f: Builder, address: Value, blank: Value, count: Value | None, stride: Value | None
) -> Value:
    """`blank` has the result's type, and what the lanes past `count` are to hold."""
    if count is not None and stride is None and _has_masks(f, blank):
        return _masked_load(f, address, blank, count)
    block = max(_BLOCK_BYTES // blank.format.itemsize, 8)
    if stride is not None and blank.lanes > block:
        return _gather_blocks(f, address, blank, count, stride, block)
    result = f.variable(blank)
    for some in _unless_whole(f, blank, count):
        if some is not None:
            result.set(_load_some(f, address, blank, some, stride))
        elif stride is None:
            result.set(f.load(address, blank.format, blank.lanes))
        else:
            for lane in range(blank.lanes):
                result.set(result.with_lane(lane, f.load(address + stride * lane, blank.format)))
    return result.get()


def store(
    f: Builder, address: Value, value: Value, count: Value | None, stride: Value | None
) -> None:
    # Only beside byte masks is a masked store fast: AVX2's takes 14 cycles on Zen 3.
    if count is not None and stride is None and f.target.maskable_bytes == 1:
        _masked_store(f, address, value, count)
        return
    for some in _unless_whole(f, value, count):
        if stride is not None:
            _scatter(f, address, value, some, stride)
        elif some is None:
            f.store(address, value)
        else:
            _store_in_pieces(f, address, value, some)


def _scatter(f: Builder, address: Value, value: Value, count: Value | None, stride: Value) -> None:
    if count is None and value.lanes <= 4:
        for i in range(value.lanes):
            f.store(address + stride * i, value.shuffle([i]))
        return
    staging, together = f.staging(value.nbytes), min(value.lanes, 8) if count is None else 1
    f.store(staging, value)
    with f.loop(0, value.lanes if count is None else count, together) as first:
        for lane in (first + i for i in range(together)):
            element = f.load(staging + lane * value.format.itemsize, value.format)
            f.store(address + lane * stride, element)


def _store_in_pieces(f: Builder, address: Value, value: Value, count: Value) -> None:
    """One plain store for each bit of a count that is under the vector's lanes."""
    for bit in reversed(range((value.lanes - 1).bit_length())):
        lanes = 1 << bit
        first = value.shuffle(range(lanes))
        after = value.shuffle([min(i, value.lanes - 1) for i in range(lanes, 2 * lanes)])
        value, place = f.variable(first), f.variable(address)
        with f.when((count & lanes).ne(0)):
            f.store(address, first)
            value.set(after)
            place.set(address + first.nbytes)
        value, address = value.get(), place.get()


def _unless_whole(f: Builder, vector: Value, count: Value | None) -> Iterator[Value | None]:
    """Generate the body with None for a whole vector, and with the count for a short one."""
    if count is None:
        yield None
    else:
        for whole in f.either(count >= vector.lanes):
            yield None if whole else count


def _has_masks(f: Builder, vector: Value) -> bool:
    return vector.format.itemsize >= f.target.maskable_bytes


def _lane_numbers(f: Builder, vector: Value) -> Value:
    return f.constant(range(vector.lanes), integer(min(vector.format.itemsize, 4), signed=True))


def _first_lanes(f: Builder, vector: Value, count: Value) -> Value:
    numbers = _lane_numbers(f, vector)
    return numbers < count.min(vector.lanes).to(numbers.format)


def _masked_load(f: Builder, address: Value, blank: Value, count: Value) -> Value:
    arguments = (address, f.constant(1, I32), _first_lanes(f, blank, count), blank)
    name = f"llvm.masked.load.{blank.suffix}.p0"
    return f.call(name, blank.format, *arguments, lanes=blank.lanes)


def _masked_store(f: Builder, address: Value, value: Value, count: Value) -> None:
    arguments = (value, address, f.constant(1, I32), _first_lanes(f, value, count))
    f.call(f"llvm.masked.store.{value.suffix}.p0", None, *arguments)


def _load_some(
    f: Builder, address: Value, blank: Value, count: Value, stride: Value | None
) -> Value:
    """Blends in one element at a time: a vector read back from single stores would stall."""
    size, word = blank.format.itemsize, f.target.maskable_bytes
    result, start = f.variable(blank), f.constant(0)
    if stride is None and word <= 8 and blank.nbytes >= _BLOCK_BYTES:
        words = count // (word // size)
        result.set(_masked_load(f, address, blank.view(integer(word)), words).view(blank.format))
        start = words * (word // size)
    numbers = _lane_numbers(f, blank)
    distance = f.variable(numbers - start.to(numbers.format))
    with f.loop(start, count) as lane:
        element = f.load(address + lane * (size if stride is None else stride), blank.format)
        result.set(distance.eq(0).select(element, result))
        distance.set(distance - 1)
    return result.get()


def _gather_blocks(
    f: Builder, address: Value, blank: Value, count: Value | None, stride: Value, block: int
) -> Value:
    staging, empty = f.staging(blank.nbytes), blank.shuffle(range(block))
    if count is not None:
        f.store(staging, blank)
    with f.loop(0, blank.lanes if count is None else count.min(blank.lanes), block) as first:
        left = None if count is None else count - first
        part = load(f, address + first * stride, empty, left, stride)
        f.store(staging + first * blank.format.itemsize, part)
    return f.load(staging, blank.format, blank.lanes)
