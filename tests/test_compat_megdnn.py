import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import placed, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.compat.megdnn import (
    AlgoAttribute,
    AlgoDataType,
    GemmMk4S8_8x12,
    GemmS8_8x12,
    MatrixMul,
    TensorLayout,
)

PACKS = {"DEFAULT": 1, "MK4": 4, "MK8": 8, "MK4_DOT": 4}
A, B = values(seeded("a"), np.int8, 40, 64), values(seeded("b"), np.int8, 64, 50)


def a_in(format, a):
    p = PACKS[format]
    order = (0, 2, 1, 3) if format == "MK4_DOT" else (0, 2, 3, 1)
    return a if p == 1 else a.reshape(len(a) // p, p, a.shape[1] // p, p).transpose(order).copy()


def rows_in(format, x):
    p = PACKS[format]
    return x if p == 1 else x.reshape(len(x) // p, p, x.shape[1]).swapaxes(1, 2).copy()


def test_the_worked_example_of_formats():
    a, b = np.arange(16, dtype=np.int8).reshape(4, 4), np.int8([[[1, 0, 0, 2]]])
    assert a_in("MK4", a).ravel()[:6].tolist() == [0, 4, 8, 12, 1, 5]
    assert a_in("MK4_DOT", a).ravel()[:6].tolist() == [0, 1, 2, 3, 4, 5]
    for format in ("MK4", "MK4_DOT"):
        assert MatrixMul(format=format).exec(a_in(format, a), b).tolist() == [[[6, 18, 30, 42]]]


@pytest.mark.parametrize("format", PACKS)
@pytest.mark.parametrize("types", AlgoDataType, ids=lambda types: types.name)
def test_every_format_transposition_and_type_class(format, types):
    rng, (operand, result) = seeded(format, types.name), types.value
    for (ta, tb), (m, n, k) in itertools.product(
        np.ndindex(2, 2), [(8, 1, 8), (24, 77, 168), (8, 3, 0)]
    ):
        a, b = values(rng, operand, m, k), values(rng, operand, k, n)
        a = a >> 9 if operand == "int16" else a
        stored = [a_in(format, a), rows_in(format, b)]
        stored = [
            placed(x.swapaxes(0, 1) if t else x) for x, t in zip(stored, (ta, tb), strict=True)
        ]
        expected = rows_in(format, reference.matmul(a, b, dtype=result, overflow="wrap"))
        c, operator = placed(np.ones_like(expected)), MatrixMul(ta, tb, format)
        assert operator.deduce_layout(*stored, c) == (c.shape, c.dtype, None)
        assert operator.exec(*stored, c) is c
        tolerance = {"float32": 1e-4, "float16": 4e-2}.get(result, 0)
        assert_allclose(c, expected, rtol=0, atol=tolerance)
        # Again with dense blocks, and with none: two ways through the conversion.
        for order in "CF":
            again = operator.exec(*(x.copy(order) for x in stored), np.ones_like(c, order=order))
            assert_allclose(again, expected, rtol=0, atol=tolerance)


def test_worked_examples_of_types():
    x = np.full((1, 3), 127, np.int8)
    assert MatrixMul(transpose_b=True).exec(x, x, np.zeros((1, 1), np.int16)) == -17149
    for mode in ("DEFAULT", "FLOAT32"):
        assert (
            MatrixMul(compute_mode=mode).exec(np.float16([[2048, 1, 1]]), np.ones((3, 1), "f2"))
            == 2050
        )
    a = lg.Quantized(np.uint8([[130, 120]]), 0.1, 128)
    b = lg.Quantized(np.uint8([[3], [10]]), 0.3, 5)
    c = MatrixMul().exec(a, b)
    assert (c.values.dtype, c.values.item(), c.scale) == (
        np.int32,
        -44,
        np.float32(0.1) * np.float32(0.3),
    )
    assert MatrixMul().exec(a, b, c) is c


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({}, (A, np.uint8(B)), TypeError, "one kind, got int8 and uint8"),
        ({}, (lg.Quantized(A, 1), B), TypeError, "quantized int8 and int8"),
        ({}, (np.int32(A), np.int32(B)), TypeError, "does not multiply int32"),
        ({}, (A, B, np.ones((40, 50), np.int64)), TypeError, "into int64"),
        ({}, (A, B, np.ones((50, 40), np.int32)), ValueError, r"c must have shape \(40, 50\)"),
        ({}, (A, B, None, bytearray(9)), ValueError, "workspace has 9 bytes"),
        ({}, (A * np.int16(256), B * np.int16(256)), OverflowError, "int32"),
        ({"transpose_a": True}, (A, B), ValueError, "K = 40"),
        ({"format": "MK4"}, (A, B), ValueError, r"\(M/4, K/4, 4, 4\)"),
        ({"format": "MK5"}, (A, B), ValueError, "format must be one of"),
        ({"compute_mode": "FLOAT32"}, (A, B), TypeError, "is for float16"),
        (
            {},
            (lg.Quantized(A, 2), lg.Quantized(B, 3), lg.Quantized(np.ones((40, 50), "i4"), 5)),
            ValueError,
            "scale of a times that of b, 6",
        ),
    ],
)
def test_bad_arguments(options, arguments, error, message):
    with pytest.raises(error, match=message):
        MatrixMul(**options).exec(*arguments)


def test_algorithms_list_gemvs_first_and_the_heuristic_is_matmuls():
    operator = MatrixMul()
    methods = [kernel.method for kernel in operator.get_all_algorithms(A, B)]
    assert methods == sorted(methods, key="tiled".__eq__)
    assert "sweep" in methods
    assert operator.get_algorithm_heuristic(A, B) is lg.plan(A, B).kernel
    layouts = TensorLayout((1, 999), np.int8), TensorLayout((999, 999), np.int8)
    assert operator.get_algorithm_heuristic(*layouts).method == "sweep"


@pytest.mark.parametrize("types", AlgoDataType, ids=lambda types: types.name)
def test_every_class_has_algorithms_in_every_format(types):
    for format in PACKS:
        assert any(
            AlgoAttribute.NAIVE in x.attributes for x in MatrixMul().select_algo_type(types, format)
        )


def test_a_named_algorithm_is_checked_and_its_limit_is_inclusive():
    operator = MatrixMul()
    operator.execution_policy.algo = "portable_int8_sweep"
    kernel = operator.get_algorithm_from_desc("portable_int8_sweep")
    lg.set_num_threads(1)
    needed = operator.get_workspace_in_bytes(A, B)
    assert operator.get_algorithm_heuristic(A, B, None, needed) is kernel
    workspace = np.zeros(needed, np.uint8)
    assert_array_equal(operator.exec(A, B, workspace=workspace), reference.matmul(A, B))
    assert workspace.any()
    for call in (
        lambda: operator.get_algorithm_heuristic(A, B, None, needed - 1),
        lambda: operator.get_algorithm_heuristic(A, B, negative_attr=AlgoAttribute.NAIVE),
        lambda: operator.exec(np.float32(A), np.float32(B)),
        lambda: operator.get_algorithm_from_desc("portable"),
    ):
        with pytest.raises(lg.NoKernelError):
            call()


def test_no_last_resort_ignores_attributes():
    with pytest.raises(lg.NoKernelError, match="is REPRODUCIBLE"):
        MatrixMul().get_algorithm_heuristic(A, B, negative_attr=AlgoAttribute.REPRODUCIBLE)


def panels(lines, width):
    """Byte by byte, from the definition."""
    depth, out, first = -(-lines.shape[1] // 4) * 4, [], 0
    while first < len(lines):
        w = width if first + width <= len(lines) else 4
        panel = np.zeros(w * depth, np.int8)
        for (r, k), value in np.ndenumerate(lines[first : first + w]):
            panel[4 * w * (k // 4) + 4 * r + k % 4] = value
        out, first = [*out, *panel], first + w
    return np.int8(out)


def test_worked_examples_of_panels():
    out = np.full(33, 99, np.int8)
    GemmS8_8x12().pack_a(out, np.arange(1, 11, dtype=np.int8), 5, 0, 2, 0, 5)
    assert out.tolist() == [1, 2, 3, 4, 6, 7, 8, 9, *[0] * 8, 5, 0, 0, 0, 10, 0, 0, 0, *[0] * 8, 99]
    assert [len(panels(A[:n, :5], w)) for n, w in [(13, 8), (17, 12), (11, 12)]] == [128, 160, 96]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("shape", [(13, 17, 5), (8, 11, 4), (1, 1, 1), (37, 49, 61), (5, 24, 0)])
def test_the_8x12_strategy(shape, transpose):
    (m, n, k), strategy = shape, GemmS8_8x12()
    a, b = A[2 : 2 + m, 1 : 1 + k], B[1 : 1 + k, 1 : 1 + n]
    pa, pb = (placed(np.full_like(panels(*x), 99)) for x in ((a, 8), (b.T, 12)))
    sources = [(x.T.ravel(), len(x)) if transpose else (x.ravel(), x.shape[1]) for x in (A, B)]
    strategy.pack_a(pa, *sources[0], 2, 2 + m, 1, 1 + k, transpose)
    strategy.pack_b(pb, *sources[1], 1, 1 + n, 1, 1 + k, transpose)
    assert_array_equal(pa, panels(a, 8))
    assert_array_equal(pb, panels(b.T, 12))
    c = np.full((m, n + 1), 7, np.int32)
    for times, is_first_k in [(1, True), (2, False)]:
        strategy.kern(pa, pb, m, n, k, c.ravel(), n + 1, is_first_k)
        assert_array_equal(c[:, :n], times * reference.matmul(a, b))
    assert (c[:, n] == 7).all()
    with pytest.raises(ValueError, match="c has"):
        strategy.kern(pa, pb, m, n, k, c.ravel()[:-2], n + 1, True)


@pytest.mark.parametrize("shape", [(4, 1, 4), (12, 17, 8), (36, 49, 60)])
def test_the_mk4_strategy(shape):
    (m, n, k), strategy = shape, GemmMk4S8_8x12()
    a, b = A[4 : 4 + m, 4 : 4 + k], B[4 : 4 + k, 1 : 1 + n]
    pa, pb = np.full_like(panels(a, 8), 99), np.full_like(panels(b.T, 12), 99)
    strategy.pack_a(pa, placed(a_in("MK4_DOT", A).ravel()), 4 * 64, 4, 4 + m, 4, 4 + k)
    strategy.pack_b(pb, placed(rows_in("MK4_DOT", B).ravel()), 4 * 50, 1, 1 + n, 4, 4 + k)
    assert_array_equal(pa, panels(a, 8))
    assert_array_equal(pb, panels(b.T, 12))  # with zeros for padding, not the next row's bytes
    c = np.full(m * n, 7, np.int32)
    for times, is_first_k in [(1, True), (2, False)]:
        strategy.kern(pa, pb, m, n, k, c, 4 * n, is_first_k)
        assert_array_equal(c, times * rows_in("MK4_DOT", reference.matmul(a, b)).ravel())
    with pytest.raises(ValueError, match="no transposes"):
        strategy.pack_a(pa, A.ravel(), 256, 0, m, 0, k, True)
    with pytest.raises(ValueError, match="M must be a multiple of 4"):
        strategy.kern(pa, pb, m - 1, n, k, c, 4 * n, True)
