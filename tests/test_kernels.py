"""Every kernel that can run here, against the reference. A stray access kills the test run."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import (
    BYTE_TYPES,
    LAYOUTS,
    check,
    every_byte_kernel,
    kernels_of,
    natural_layouts,
    placed,
    run,
    seeded,
    supports,
    values,
)

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu import host, isa
from lowgemm.cpu.binding import launches
from lowgemm.cpu.methods import tiled

EDGES = ("start", "end")


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


def operands(kernel, rng, m, n, k, types=(np.int8, np.int8), edge="end", batch=()):
    a_layout, b_layout = natural_layouts(kernel)
    a = placed(values(rng, types[0], *batch, m, k), a_layout, edge)
    return a, placed(values(rng, types[1], *batch, k, n), b_layout, edge)


@every_byte_kernel
@pytest.mark.parametrize("edge", EDGES)
def test_sizes_around_every_tile_edge(kernel, edge):
    rng, dot = seeded(kernel.name, edge), kernel.dot
    heights = [*range(1, 2 * dot.rows + 2), 33, 97]
    widths = around(
        1, 3, *range(dot.lanes, dot.columns + 1, dot.lanes), 2 * dot.columns + dot.lanes
    )
    depths = around(1, dot.group, 4 * dot.group, dot.elements, 2 * dot.elements + dot.group)
    for m, n in itertools.product(heights, widths):
        for k in rng.choice(depths, 2):
            a, b = operands(kernel, rng, m, n, k, edge=edge)
            check(kernel, a, b, placed(values(rng, np.int32, m, n), "rows", edge))


@every_byte_kernel
@pytest.mark.parametrize("types", list(itertools.product(BYTE_TYPES, repeat=2)))
def test_every_mix_of_types_at_its_extremes(kernel, types):
    rng = seeded(kernel.name, str(types))
    a, b = operands(kernel, rng, 7, 67, 131, types)
    check(kernel, a, b)
    for x, y in itertools.product((np.min, np.max), repeat=2):
        check(kernel, np.full_like(a, x(a)), np.full_like(b, y(b)))


@every_byte_kernel
def test_any_nonzero_byte_is_true(kernel):
    a, b = operands(kernel, seeded(), 5, 70, 70, (np.uint8, np.uint8))
    expected = reference.matmul(a != 0, b != 0)
    assert_array_equal(run(kernel, a.view(bool), b.view(bool)), expected)
    assert_array_equal(lg.matmul(a.view(bool), lg.pack(b.view(bool))), expected)


@every_byte_kernel
def test_every_layout_of_operands_and_result(kernel):
    rng, ran = seeded(kernel.name), 0
    for a_layout, b_layout, out_layout in itertools.product(LAYOUTS, repeat=3):
        m, n, k = rng.integers(2, 100, 3)
        edge = rng.choice(EDGES)
        a = placed(values(rng, np.int8, m, k), a_layout, edge)
        b = placed(values(rng, np.int8, k, n), b_layout, edge)
        out = placed(values(rng, np.int32, m, n), out_layout, edge)
        if supports(kernel, a, b, out=out):
            check(kernel, a, b, out)
            ran += 1
    assert ran >= (216 if kernel.method == "tiled" else 100)


@every_byte_kernel
def test_gaps_in_out_are_not_written(kernel):
    a, b = operands(kernel, seeded(), 9, 37, 20)
    for view in (np.s_[1:10, 2:39], np.s_[1:19:2, 1:75:2]):
        canvas, expected = np.full((2, 20, 80), 7, np.int32)
        run(kernel, a, b, canvas[view])
        expected[view] = reference.matmul(a, b)
        assert_array_equal(canvas, expected)


@every_byte_kernel
def test_zero_strides(kernel):
    a, b = operands(kernel, seeded(), 9, 37, 21)
    for x in (a, np.broadcast_to(a[:1], a.shape), np.broadcast_to(a[:, :1], a.shape)):
        for y in (b, np.broadcast_to(b[:1], b.shape), np.broadcast_to(b[:, :1], b.shape)):
            if supports(kernel, x, y):
                check(kernel, x, y)


@every_byte_kernel
@pytest.mark.parametrize("shape", [(5, 70), (70, 5)])
def test_every_form_of_zero_point_and_bias(kernel, shape):
    rng, (m, n) = seeded(kernel.name, shape), shape
    a, b = operands(kernel, rng, m, n, 77, (np.uint8, np.uint8), batch=(2,))
    a_zeros = [0, 200, placed(values(rng, np.uint8, 2, m, 1))]
    b_zeros = [0, -300, placed(values(rng, np.int8, n), "strided")]
    for a_zero, b_zero in itertools.product(a_zeros, b_zeros):
        check(kernel, a, b, a_zero=a_zero, b_zero=b_zero)
    for form in [(), (n,), (m, 1), (2, 1, n), (2, m, n)]:
        check(kernel, a, b, a_zero=3, bias=placed(values(rng, np.int16, *form)))


@every_byte_kernel
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(45, 70, 9001), (3, 4500, 150), (2500, 5, 130), (210, 330, 260)])
def test_several_cache_blocks_and_threads(kernel, shape, threads):
    lg.set_num_threads(threads)
    rng, (m, n, _) = seeded(kernel.name, shape), shape
    a, b = operands(kernel, rng, *shape)
    check(kernel, a, b)
    zeros = {"a_zero": values(rng, np.int8, m, 1), "b_zero": values(rng, np.int8, n)}
    check(kernel, a, b, **zeros, bias=values(rng, np.int16, n))


@every_byte_kernel
@pytest.mark.parametrize("threads", [1, 3])
def test_broadcast_batches(kernel, threads):
    lg.set_num_threads(threads)
    rng, (a_layout, b_layout) = seeded(kernel.name), natural_layouts(kernel)
    batches = [((7,), (7,)), ((7,), ()), ((), (7,)), ((3, 1), (5,)), ((2, 1, 3), (2, 4, 1))]
    for (a_batch, b_batch), m in itertools.product(batches, (1, 40)):
        a = placed(values(rng, np.int8, *a_batch, m, 99), a_layout)
        b = placed(values(rng, np.int8, *b_batch, 99, 130), b_layout)
        check(kernel, a, b, a_zero=values(rng, np.int8, *a_batch, m, 1))
        check(kernel, a.copy(), b)


@every_byte_kernel
@pytest.mark.parametrize("edge", EDGES)
def test_many_tiny_matrices(kernel, edge):
    rng = seeded(kernel.name, edge)
    for m, n, k in [(3, 3, 3), (4, 4, 4), (2, 5, 7), (8, 17, 22)]:
        check(kernel, *operands(kernel, rng, m, n, k, edge=edge, batch=(29,)))


@every_byte_kernel
@pytest.mark.parametrize("depth", [333, 1000])
def test_many_lines_that_start_anywhere_in_a_cache_line(kernel, depth):
    rng = seeded(kernel.name, depth)
    for m, n in [(1, 2307), (2051, 2)]:
        a, b = operands(kernel, rng, m, n, depth)
        check(kernel, a, b, a_zero=3, b_zero=-5)


@pytest.mark.parametrize("kernel", kernels_of("int8", ["tiled"]), ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_packed_rows_of_a_serve_several_blocks_of_b(kernel, threads, monkeypatch):
    lg.set_num_threads(threads)
    monkeypatch.setattr(host, "caches", lambda: host.Caches(16 << 10, 64 << 10))
    monkeypatch.setattr(tiled, "_MAX_KEPT_BYTES", 800 << 10)
    monkeypatch.setattr(launches, "passes_of", launches.passes_of.__wrapped__)
    rng = seeded(kernel.name)
    for m, n, k in [(150, 600, 100), (1100, 520, 501)]:
        a = placed(values(rng, np.int8, 2, m, k), "strided")
        b, zeros = values(rng, np.int8, 2, k, n), {"b_zero": values(rng, np.int8, n)}
        problem = lg.plan(a, b, **zeros).problem
        assert kernel.driver(kernel.oriented(problem)[0]).keeps_a
        check(kernel, a, b, **zeros)


@every_byte_kernel
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_accumulate(kernel, dtype):
    rng = seeded(kernel.name)
    for k in (30, 5000):
        a, b = operands(kernel, rng, 8, 35, k)
        out = placed(values(rng, np.int16, 8, 35).astype(dtype))
        expected = reference.matmul(a, b, bias=out, dtype=dtype)
        assert_array_equal(run(kernel, a, b, out, accumulate=True), expected, strict=True)


@every_byte_kernel
@pytest.mark.parametrize(
    ("x", "y", "last_safe"),
    [
        (np.int8(-128), np.int8(-128), 131071),
        (np.uint8(255), np.int8(-128), 65793),
        (np.uint8(255), np.uint8(255), 33025),
    ],
)
def test_both_sides_of_the_overflow_bound(kernel, x, y, last_safe):
    def filled(k):
        a_layout, b_layout = natural_layouts(kernel)
        return placed(np.full((2, k), x), a_layout), placed(np.full((k, 3), y), b_layout)

    check(kernel, *filled(last_safe))
    a, b = filled(last_safe + 1)
    with pytest.raises(OverflowError, match=r"dtype=np\.int64"):
        run(kernel, a, b)
    check(kernel, a, b, dtype=np.int64)
    check(kernel, a, b, overflow="wrap")
    a[:, 0] = 0  # no proof holds now, but the result fits
    check(kernel, a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("types", [(np.int8, np.int8), (np.uint8, np.uint8), (np.uint8, np.int8)])
def test_packed(layout, types):
    rng = seeded(layout, str(types))
    lg.set_num_threads(3)
    for m, n, k in [*rng.integers(1, 150, (25, 3)), (13, 300, 4500), (1, 2500, 300), (9, 8, 70)]:
        a, b = placed(values(rng, types[0], m, k)), placed(values(rng, types[1], k, n), layout)
        packed = lg.pack(b)
        assert_array_equal(packed, b, strict=True)
        plan = lg.plan(a, packed)
        assert plan.problem.packed == (n > 8)
        # AMX leaves few rows and a very short K to VNNI.
        assert plan.kernel.isa is isa.best() or n <= 8 or str(isa.best()) == "amx"
        check(plan.kernel, a, packed)
        check(plan.kernel, a, packed, a_zero=5, b_zero=values(rng, np.int8, n))


@every_byte_kernel
def test_any_kernel_takes_a_packed_operand(kernel):
    a, b = values(seeded(), np.int8, 5, 40), values(seeded(1), np.int8, 40, 50)
    check(kernel, a, lg.pack(b))


@pytest.mark.parametrize(
    ("a_span", "b_span", "dtype"),
    [
        ((-128, 127), (-128, 127), np.int8),
        ((-128, 127), (-64, 63), np.int8),
        ((-64, 63), (-64, 63), np.int8),
        ((0, 255), (0, 63), np.uint8),
        ((-128, 127), (-8, 7), np.int8),
        ((0, 255), (0, 15), np.uint8),
        ((-128, 127), (-2, 1), np.int8),
    ],
)
def test_a_packed_operand_at_the_ends_of_its_span(a_span, b_span, dtype):
    """Small values are added up in int16 on AVX2, and one row takes several panels at once."""
    rng = seeded(a_span, b_span)
    for m, n, k in [(1, 64, 8), (1, 211, 1003), (3, 70, 77), (300, 300, 301)]:
        a, b = rng.choice(a_span, (m, k)).astype(dtype), rng.choice(b_span, (k, n)).astype(dtype)
        a[0], b[:, 0], b[:, 1] = a_span[1], *b_span
        for options in ({}, {"a_zero": 3, "output": lg.Requantize(rng.random(n) / 9999)}):
            expected = reference.matmul(a, b, **options)
            assert_array_equal(lg.matmul(placed(a), lg.pack(b), **options), expected, strict=True)
