"""Every output of a layer is right against its own weights, whatever the sizes around it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu import isa
from lowgemm.model.weights import Weights

every_width = pytest.mark.parametrize(
    ("style", "bound"), [({}, 0.02), ({"group": 32}, 0.016), ({"bits": 4}, 0.15)], ids=str
)


def by_row(sizes):
    return lambda rng, w: w * sizes(rng, np.arange(len(w)))[:, None]


def lone_columns(rng, w):
    """The first row is small, and alone in using the first half of the columns."""
    half = w.shape[1] // 2
    w[1:, :half], w[0, half:] = 0, 0
    w[0] /= 1000
    return w


MATRICES = {
    "one huge row": by_row(lambda rng, i: np.where(i == 0, 1e3, 1)),
    "half huge": by_row(lambda rng, i: np.where(i % 2, 1e4, 1)),
    "some tiny": by_row(lambda rng, i: np.where(i % 5, 1, 1e-6)),
    "log-normal": by_row(lambda rng, i: rng.lognormal(0, 3, len(i))),
    "all of float32": by_row(lambda rng, i: 10.0 ** rng.uniform(-33, 35, len(i))),
    "mostly zero rows": by_row(lambda rng, i: i % 7 == 1),
    "sparse": lambda rng, w: w * (rng.random(w.shape) < 0.02),
    "dead columns": lambda rng, w: w * (rng.random(w.shape[1]) < 0.3),
    "log-normal columns": lambda rng, w: w * rng.lognormal(0, 2, w.shape[1]),
    "a large mean in most rows": lambda rng, w: w + 100 * (np.arange(len(w)) % 4 > 0)[:, None],
    "lone columns": lone_columns,
}


def assert_each_output_is_close(actual, x, weight, bound):
    x, weight = np.float64(x), np.float64(weight)
    errors = np.sqrt(np.mean((actual - x @ weight.T) ** 2, 0) / np.mean(x**2))
    assert (errors <= bound * np.linalg.norm(weight, axis=1)).all()


@every_width
@pytest.mark.parametrize("kind", MATRICES)
def test_each_output_is_accurate_against_its_own_row(kind, style, bound):
    for shape in [(1, 100), (2, 256), (3, 67), (10, 256), (300, 130), (40, 1), (40, 3), (9, 2000)]:
        rng = seeded(kind, shape)
        weight, x = MATRICES[kind](rng, values(rng, "f8", *shape)), values(rng, "f4", 200, shape[1])
        assert_each_output_is_close(lg.Linear(weight, **style)(x), x, weight, bound)


@pytest.mark.parametrize("style", [{}, {"condition": False}, {"group": 32}, {"bits": 4}], ids=str)
def test_a_zero_row_gives_exactly_its_bias(style):
    weight, bias = values(seeded(), "f4", 5, 3000) + 3, values(seeded(1), "f4", 5)
    weight[2] = 0
    given = lg.quantize(weight - 6 * (weight != 0), signed=False, symmetric=False)
    x = abs(values(seeded(2), "f4", 3, 3000)) * np.float32([[1], [1e37], [1e-40]])
    for layer in (lg.Linear(weight, bias, **style), lg.Linear(given, bias)):
        assert_array_equal(layer(x)[:, 2], bias[2])
        assert not layer.dequantize()[2].any()


@every_width
@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize(
    ("x_size", "w_size"),
    [(3e38, 1e-3), (3e38, 1e-38), (1e-3, 3e38), (1e-41, 3e38), (1e-38, 1e10), (1e10, 1e-40)],
)
def test_the_ends_of_float32(x_size, w_size, condition, style, bound):
    rng = seeded()
    x, weight = rng.uniform(-1, 1, (50, 100)) * x_size, rng.uniform(-0.5, 1, (20, 100)) * w_size
    layer = lg.Linear(weight, condition=condition, **style)
    assert_each_output_is_close(layer(x), x, weight, bound)
    assert_each_output_is_close(x @ layer.dequantize().T, x, weight, bound)
    expected = reference.linear(Weights.from_state(layer.state_dict()), x)
    assert_allclose(layer(x), expected, rtol=0, atol=0.01 * abs(expected).max())


@every_width
def test_an_answer_is_infinite_only_where_it_is_beyond_float32(style, bound):
    x = np.float32([[3e38] * 64, [1] * 64])
    weight = np.float32([[1e-3], [1], [-3e38], [0], [0.03]]) * np.ones(64)
    layer = lg.Linear(weight, [0, 0, 0, 7, -3e38], **style)
    expected = [[1.92e37, np.inf, -np.inf, 7, 2.76e38], [0.064, 64, -np.inf, 7, -3e38]]
    assert_allclose(layer(x), expected, bound)
    assert_array_equal(layer(x)[1], layer(x[1]))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": 1}, {"group": 16}], ids=str)
@pytest.mark.parametrize(("x_size", "w_size"), [(1e-3, 3e38), (3e38, 1e-3), (1e-41, 1e38)])
def test_a_quantized_weight_at_the_ends_of_float32(x_size, w_size, options, bits):
    x, weight = seeded().uniform(-1, 1, (2, 20, 100)) * [[[x_size]], [[w_size]]]
    given = lg.quantize(weight, bits=bits, **options)
    assert_each_output_is_close(lg.Linear(given)(x), x, given.dequantize(), 0.01)


@pytest.mark.parametrize("name", [str(each) for each in isa.usable()])
def test_the_greatest_sums_do_not_wrap(name):
    code = """
        x = np.ones((2, 131008), np.float32) * np.float32([[1], [-1]])
        for code, dtype, zero, options in [
            (255, "u1", 0, {}),
            (0, "u1", 255, {}),
            (255, "u1", 0, {"group": 66400}),
            (127, "i1", -128, {}),
            (-128, "i1", 0, {}),
            (15, "u1", 0, {"bits": 4}),
        ]:
            weight = lg.Quantized(np.full((3, 131008), code, dtype), 1.0, zero, **options)
            expected = x[:, :3] * 131008 * (code - zero)
            np.testing.assert_allclose(lg.Linear(weight)(x), expected, 1e-6)
        layer = lg.Linear(x[[0, 1, 1]], group=131008, condition=False)
        np.testing.assert_allclose(layer(x), x @ x[[0, 1, 1]].T, 1e-3)
        print("right")
    """
    assert python(code, LOWGEMM_ISA=name) == "right"
