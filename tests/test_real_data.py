"""Other projects' recorded results, on the kernel that this machine picks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import outside_data

import lowgemm as lg
from lowgemm.cpu import isa


def on_the_best_isa(a, b, **options):
    assert lg.plan(a, b, **options).kernel.isa is isa.best()
    return lg.matmul(a, b, **options)


def test_gemmlowp_real_data():
    case = outside_data("gemmlowp_real_data.npz")
    m, n, k = (int(case[name]) for name in "mnk")
    scale = lg.Multiplier(case["c_mult_int"], 31 - case["c_shift"])
    result = on_the_best_isa(
        case["a"].reshape(m, k),
        case["b"].reshape(n, k).T,
        a_zero=-case["a_offset"],
        b_zero=-case["b_offset"],
        bias=case["c_offset"],
        output=lg.Requantize(scale, dtype=np.uint8, rounding="single"),
    )
    assert result.size == 49152
    assert_array_equal(result, case["expected_c"].reshape(n, m).T, strict=True)


@pytest.mark.parametrize("number", range(5))
def test_onnx_node_tests(number):
    data = outside_data("onnx_node_tests.npz")
    names = sorted({key.split("/")[0] for key in data})
    assert len(names) == 5
    case = {key.split("/")[1]: data[key] for key in data if key.startswith(f"{names[number]}/")}
    stage = None
    if "y_scale" in case:
        scale = case["a_scale"] * case["b_scale"] / case["y_scale"]
        stage = lg.Requantize(scale, zero=case["y_zero_point"], dtype=case["y"].dtype)
    zeros = {"a_zero": case["a_zero_point"], "b_zero": case["b_zero_point"]}
    result = lg.matmul(case["a"], case["b"], **zeros, output=stage)
    assert_array_equal(result, case["y"], strict=True)
    best = str(isa.best()) + "_"
    assert_array_equal(lg.matmul(case["a"], case["b"], **zeros, output=stage, kernel=best), result)
