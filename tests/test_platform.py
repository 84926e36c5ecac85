"""What a given CPU must pick. The `.ci` scripts name its instruction set in LOWGEMM_TEST_ISA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ONLY_ISA, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cli.main import main
from lowgemm.compat.megdnn import GemmS8_8x12
from lowgemm.cpu import isa
from lowgemm.dispatch import registry
from lowgemm.model.weights import Weights

pytestmark = pytest.mark.skipif(not ONLY_ISA, reason="runs under .ci/emulate and .ci/amx")


def ran(call):
    registry.launches.clear()
    result = call()
    [launch] = registry.launches.values()
    return result, launch.kernel


def test_the_default_kernels_and_their_bits():
    assert str(isa.best()) == ONLY_ISA
    lg.set_num_threads(2)
    a, w = values(seeded(), np.uint8, 120, 250), values(seeded(1), np.int8, 190, 250)
    few_rows = {"i8mm": "dotprod", "amx": "avx512vnni"}.get(ONLY_ISA, ONLY_ISA)
    options = {"a_zero": 3, "output": lg.Dequantize(1e-3, activation="relu", dtype=np.float16)}
    for x, b, name in [
        (a, lg.pack(w.T), f"{ONLY_ISA}_int8_tiled"),
        (a[:1], w.T, f"{few_rows}_int8_dots"),
        (a[:1], w.T.copy(), f"{few_rows}_int8_sweep"),
    ]:
        result, kernel = ran(lambda x=x, b=b: lg.matmul(x, b, **options))
        assert kernel.name == name
        assert_array_equal(result, reference.matmul(x, b, **options))


def test_megengines_strategy_runs_on_the_tuned_tile():
    panels, c = np.full(240 * 240, -128, np.int8), np.zeros(240 * 240, np.int32)
    _, kernel = ran(lambda: GemmS8_8x12().kern(panels, panels, 240, 240, 240, c, 240))
    assert (c == 240 * 2**14).all()
    assert kernel.name == f"{ONLY_ISA}_int8_tiled"
    if ONLY_ISA == "dotprod":
        assert (kernel.dot.rows, kernel.dot.columns, kernel.dot.group) == (8, 12, 4)


@pytest.mark.parametrize("style", [{}, {"bits": 4}, {"group": 24}], ids=str)
def test_linear(style):
    x, weight = values(seeded(), "f4", 13, 203), values(seeded(1), "f4", 70, 203)
    layer = lg.Linear(weight, activation="gelu", **style)
    expected = reference.linear(Weights.from_state(layer.state_dict()), x)
    assert_allclose(layer(x), expected, rtol=0, atol=1e-4)


def test_verify():
    assert main(["verify", "--kernel", f"{ONLY_ISA}_"]) == 0
