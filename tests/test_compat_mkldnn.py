import itertools
import pickle

import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import forbid_the_general_path, placed, seeded, values

from lowgemm.compat import mkldnn
from lowgemm.compat.buffers import Matrix
from lowgemm.compat.mkldnn import MkldnnError

every_transposition = pytest.mark.parametrize("trans", ["NN", "NT", "TN", "TT"])


def example(**changes):
    """The worked example: its product, with offsets, is [[1, 2], [37, 46]]."""
    return {
        **{"transa": "N", "transb": "n", "offsetc": "F", "m": 2, "n": 2, "k": 2, "alpha": 1},
        **{"a": np.int8([1, 3, -2, 4]), "lda": 2, "ao": 1, "b": np.uint8([5, 7, 6, 8]), "ldb": 2},
        **{"bo": -2, "beta": 0, "c": np.ones(4, np.int32), "ldc": 2, "co": np.int32([100, 200])},
    } | changes


def result(function=mkldnn.gemm_s8u8s32, **changes):
    arguments = example(**changes)
    function(**arguments)
    return arguments["c"].reshape(arguments["n"], -1).T.tolist()


def dot(a, b, function=mkldnn.gemm_s8u8s32, **changes):
    sizes = {
        "m": 1,
        "n": 1,
        "k": len(a),
        "lda": 1,
        "ldb": len(a),
        "ldc": 1,
        "c": np.ones(1, np.int32),
    }
    return result(function, **sizes | {"a": a, "b": b, "ao": 0, "bo": 0, "co": 0} | changes)[0][0]


def sgemm(alpha=1, beta=0, k=1, bias=None, a=(1, 2), fill=np.nan):
    c = np.float32([fill, fill, 7, fill, fill])
    mkldnn.sgemm("N", "N", 2, 2, k, alpha, a, 2, [3, 4], 1, beta, c, 3, bias)
    assert c[2] == 7
    return c[[0, 3, 1, 4]].tolist()


def test_worked_examples():
    assert result(offsetc="C") == [[101, 102], [237, 246]]
    assert result(offsetc="r") == [[101, 202], [137, 246]]
    assert result(alpha=0.5, beta=2) == [[102, 103], [120, 125]]
    assert sgemm(bias=[10, 20]) == [13, 14, 26, 28]


def test_pairs_of_products_do_not_saturate():
    assert dot([100, 100], [200, 200]) == 40000
    assert dot([127, 127], [127, 127], mkldnn.gemm_s8s8s32) == 32258


def test_no_depth_gives_beta_c_plus_the_offset():
    assert result(k=0, beta=3, offsetc="C") == [[103, 103], [203, 203]]


def test_results_do_not_pass_through_float32_and_they_saturate():
    assert dot([1], [1], alpha=2, co=16777215) == 16777217
    for alpha in (1, 2):
        assert dot([100], [200], alpha=alpha, co=2**31 - 5) == 2**31 - 1
        assert dot([-100], [200], alpha=alpha, beta=1, c=np.int32([-(2**31)])) == -(2**31)


def test_offsets_may_pass_8_bits():
    assert dot([3], [250], bo=-200, ao=np.int8([1])) == 200


def test_sgemm_without_a_product_keeps_the_bias_and_the_stride():
    assert sgemm(k=0, bias=[10, 20]) == [10, 10, 20, 20]
    assert sgemm(alpha=0, a=[np.nan, 1], bias=[10, 20]) == [10, 10, 20, 20]
    assert sgemm(alpha=0, beta=2, fill=4) == [8] * 4


def test_a_bias_with_beta_is_unimplemented_before_all_else():
    with pytest.raises(MkldnnError) as caught:
        mkldnn.sgemm("?", "N", -1, 1, 1, 1, None, 0, None, 0, 1, None, 0, bias=[1])
    assert pickle.loads(pickle.dumps(caught.value)).status == 5


def test_offsets_stay_on_the_native_path(monkeypatch):
    expected = result(offsetc="C", beta=1)
    forbid_the_general_path(monkeypatch)
    assert result(offsetc="C", beta=1) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"transa": "C"},
        {"transb": None},
        {"offsetc": "X"},
        {"m": -1},
        {"k": 2**32 + 2, "ldb": 2**32 + 2},
        {"lda": 1},
        {"ldb": 1},
        {"ldc": 2**32 + 2},
        {"m": 0, "lda": 0},
        {"m": 0, "ldc": 0},
        {"a": None},
        {"ao": None},
        {"co": None},
        {"alpha": "1"},
        {"b": np.zeros(3, np.uint8)},
        {"b": np.zeros(4, np.int8)},
        {"offsetc": "R", "co": np.int32([1])},
    ],
    ids=str,
)
def test_invalid_arguments_write_nothing(changes):
    arguments = example(**changes)
    with pytest.raises(
        MkldnnError, match=f"^invalid_arguments: .*({'|'.join(changes)}|has)"
    ) as caught:
        mkldnn.gemm_s8u8s32(**arguments)
    assert caught.value.status == 3
    assert (arguments["c"] == 1).all()


def test_an_unused_stride_may_have_64_bits():
    assert dot([2], [3], lda=2**62, ldb=2**62, ldc=2**62) == 6


def buffers(rng, trans, types, shift=0):
    m, n, k = map(int, rng.integers(1, 70, 3))
    shapes = [
        (m, k)[:: 1 if trans[0] == "N" else -1],
        (k, n)[:: 1 if trans[1] == "N" else -1],
        (m, n),
    ]
    made = [
        (placed(values(rng, t, (r + 2) * (c - 1) + r)), r + 2)
        for t, (r, c) in zip(types, shapes, strict=True)
    ]
    if shift:
        made[0][0][...] >>= shift
    return (m, n, k), *made


@pytest.fixture
def onednn():
    return originals.onednn() or originals.missing("libdnnl2")


@every_transposition
def test_sgemm_against_onednn(trans, onednn):
    rng = seeded(trans)
    for alpha, beta in itertools.product((1, -0.5), (0, 1, 2.5)):
        sizes, a, b, (c, ldc) = buffers(rng, trans, [np.float32] * 3)
        theirs = c.copy()
        onednn.sgemm(*trans, *sizes, alpha, *a, *b, beta, theirs, ldc)
        mkldnn.sgemm(*trans, *sizes, alpha, *a, *b, beta, c, ldc)
        assert_allclose(c, theirs, atol=1e-4)


@every_transposition
@pytest.mark.parametrize(
    ("name", "b_type"), [("gemm_s8u8s32", np.uint8), ("gemm_s8s8s32", np.int8)]
)
def test_integers_against_onednn(trans, name, b_type, onednn):
    rng = seeded(trans, name)
    for mode, (alpha, beta) in itertools.product("FCR", [(1, 0), (1, 1), (2, -1)]):
        # A has 7 bits and results 24: beyond those, oneDNN saturates pairs or rounds to float32.
        sizes, a, b, (c, ldc) = buffers(rng, trans, (np.int8, b_type, np.int32), shift=1)
        c >>= 12
        theirs, co = c.copy(), values(rng, np.int32, 70) >> 12
        args = (
            *trans,
            mode,
            *sizes,
            alpha,
            *a,
            int(rng.integers(-9, 9)),
            *b,
            -int(rng.integers(100)),
            beta,
        )
        getattr(onednn, name)(*args, theirs, ldc, co)
        getattr(mkldnn, name)(*args, c, ldc, co)
        assert_array_equal(c, theirs)


def test_a_view_of_a_buffer_keeps_it_alive_and_as_writable_as_it_was():
    matrix, buffer = Matrix.of("a", np.int8, (2, 3), 4, row_major=True), np.arange(7, dtype=np.int8)
    buffer.flags.writeable = False
    view = matrix.inside(buffer)
    assert view.base is buffer
    assert not view.flags.writeable
    assert view.tolist() == [[0, 1, 2], [4, 5, 6]]
    with pytest.raises(ValueError, match="has 6 elements"):
        matrix.inside(buffer[:6])
