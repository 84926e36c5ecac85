"""Operands that are not plain arrays, and arguments that could be read in two ways."""

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal

import lowgemm as lg

A = np.full((2, 3), 100, np.int8)


@pytest.mark.parametrize("columns", [2, 20])
def test_numpys_products_with_a_packed_operand_are_exact_or_refused(columns):
    b = np.full((3, columns), 100, np.int8)
    packed, expected = lg.pack(b), np.full((2, columns), 30_000, np.int32)
    for result in (
        a_times := A @ packed,
        A.tolist() @ packed,
        lg.pack(A) @ b,
        lg.pack(A) @ packed,
        np.matmul(A, packed, out=np.empty_like(a_times)),
        np.linalg.matmul(A, packed),
        np.dot(A, packed),
    ):
        assert_array_equal(result, expected)
    for product in (
        lambda: np.einsum("ij,jk", A, packed),
        lambda: np.tensordot(A, packed, 1),
        lambda: np.vecdot(b, packed),
        lambda: np.dot(A[None], packed),
        lambda: np.matmul(A, packed, casting="unsafe"),
    ):
        with pytest.raises(TypeError, match=r"call lowgemm\.matmul"):
            product()
    assert_array_equal(np.concatenate([packed, b]) - np.negative(packed)[0] // 100, 101)


def test_multiplying_in_place_by_a_packed_operand():
    x, packed = np.full((2, 3), 5, np.int8), lg.pack(np.full((3, 3), 2, np.int8))
    x @= packed
    assert (x == 30).all()
    with pytest.raises(OverflowError, match="180"):
        x @= packed
    assert (x == 30).all()


@pytest.mark.parametrize("shape", [(5000,), (5000, 1), (3, 5000, 8)])
def test_few_packed_columns_take_their_own_bytes(shape):
    b = np.arange(np.prod(shape)).astype(np.int8).reshape(shape)
    packed = lg.pack(b)
    assert packed.nbytes == b.nbytes
    np.asarray(packed)[...] = 0
    assert_array_equal(packed, b, strict=True)


def test_a_flat_row_scale_is_refused_unless_the_result_has_no_columns():
    x, scales = np.ones((3, 3), np.int8), np.arange(3.0)
    assert_array_equal(
        lg.matmul(x, x, output=lg.Dequantize(1, row_scale=scales[None]))[0], 3 * scales
    )
    flat = lg.Dequantize(1, row_scale=scales)
    assert_array_equal(lg.matmul(x, x[0], output=flat), 3 * scales)
    for call in (lg.matmul, lg.plan):
        with pytest.raises(ValueError, match=r"would scale the columns.*row_scale\[:, None\]"):
            call(x, x, output=flat)


def test_pandas_labels_must_agree():
    pd = originals.module("pandas")
    a = pd.DataFrame([[1, 2, 3], [4, 5, 6]], list("rs"), list("xyz"))
    b = pd.DataFrame([[4, 1], [5, 1], [6, 1]], list("xyz"), list("uv"))
    bias = pd.Series([1, 2], list("uv"))
    assert_array_equal(lg.matmul(a, b, bias=bias), a @ b + bias)
    assert_array_equal(lg.matmul(a, b.iloc[::-1].to_numpy()), a.to_numpy() @ b.to_numpy()[::-1])
    for call, axis in [
        (lambda: lg.matmul(a, b.iloc[::-1]), "K"),
        (lambda: lg.matmul(a.loc["r"], b["u"].iloc[::-1]), "K"),
        (lambda: lg.matmul(a, lg.pack(b.iloc[::-1])), "K"),
        (lambda: lg.plan(a, b)(a, b.reset_index(drop=True)), "K"),
        (lambda: lg.topk(a.astype("i1"), a.iloc[:, ::-1].astype("i1"), 1), "K"),
        (lambda: lg.matmul(a, b, bias=bias.iloc[::-1]), "the columns"),
        (lambda: lg.matmul(a, b, b_zero=bias.iloc[::-1]), "the columns"),
        (lambda: lg.matmul(a, b["u"], bias=a["x"].iloc[::-1]), "the rows"),
    ]:
        with pytest.raises(ValueError, match=f"different labels along {axis}.*to_numpy"):
            call()


def test_what_is_not_a_dense_array_is_named():
    pd, sparse = originals.module("pandas"), originals.module("scipy.sparse")
    for given, message in [
        (sparse.csr_array(A), r"is sparse \(csr_array\).*todense"),
        (lg.quantize(A), r"is a Quantized.*\.values"),
        (pd.DataFrame(A, dtype="Int8"), r"pandas columns of type Int8.*to_numpy\(np\.int64\)"),
        (pd.Series([1, None, 3], dtype="Int64"), "missing values.*fillna"),
        (pd.DataFrame({"x": [1], "y": np.uint64([2]), "z": [3]}), "int64, uint64.*float64"),
        (A.astype(object), r"type object.*astype\(np\.int64\)"),
    ]:
        for call in (lambda x: lg.matmul(x, A.T), lambda x: lg.matmul(A, x), lg.pack):
            with pytest.raises(TypeError, match=message) as caught:
                call(given)
            assert "astype(np.float32)" not in str(caught.value)
    assert lg.matmul(pd.Series([1, 2, 3], dtype="Int64"), A[0]) == 600
