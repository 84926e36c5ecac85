import copy
import dataclasses
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, kernels_of, placed, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.api import conditioning
from lowgemm.api.given_weights import Groups, from_groups
from lowgemm.cpu import isa
from lowgemm.dispatch.registry import Preferred
from lowgemm.model import small_sums
from lowgemm.model.formats import I8, SMALL_SUMS
from lowgemm.model.stages import ACTIVATIONS
from lowgemm.model.weights import Weights, hadamard

STYLES = [{}, {"condition": False}, {"bits": 4}, {"bits": 4, "group": 136}, {"group": 24}]
STYLES += [{"bits": 5}, {"bits": 6, "group": 48}]
every_style = pytest.mark.parametrize("style", STYLES, ids=str)


def layer_and_rows(m, n, k, **style):
    rng = seeded(m, n, k)
    weight, bias = values(rng, "f4", n, k) + values(rng, "f4", k), values(rng, "f4", n)
    return lg.Linear(weight, bias, **style), values(rng, "f4", m, k), weight, bias


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_matches_reference(layer, x, rtol=2e-6):
    expected = reference.linear(Weights.from_state(layer.state_dict()), x)
    size = abs(np.nan_to_num(expected)).max(initial=0) + layer.in_features**0.5
    assert_allclose(layer(x), expected, rtol=0, atol=rtol * size)


@every_style
def test_every_size_against_the_reference(style):
    rng = seeded(str(style))
    sizes = [*rng.integers(1, (20, 140, 300), (25, 3)), (1, 1, 1), (400, 70, 1500), (7, 9, 17000)]
    for m, n, k in [*sizes, (0, 5, 8), (3, 0, 8), (3, 5, 0)]:
        layer, x, _, _ = layer_and_rows(m, n, k, **style)
        assert_matches_reference(
            layer, placed(x, rng.choice(LAYOUTS), rng.choice(["start", "end"]))
        )


@pytest.mark.parametrize("name", [str(each) for each in isa.usable()[1:]])
def test_other_instruction_sets_load_a_layer_and_give_its_results(name, tmp_path):
    layers = [layer_and_rows(13, 70, 203, activation="relu", **style)[:2] for style in STYLES]
    (tmp_path / "layers").write_bytes(pickle.dumps([(layer, x, layer(x)) for layer, x in layers]))
    code = """
        import os, pathlib, pickle
        for layer, x, y in pickle.loads(pathlib.Path(os.environ["LAYERS"]).read_bytes()):
            np.testing.assert_allclose(layer(x), y, rtol=0, atol=1e-4 if layer.group else 0)
        print("same")
    """
    assert python(code, LOWGEMM_ISA=name, LAYERS=tmp_path / "layers") == "same"


@pytest.mark.parametrize(
    ("style", "bound"),
    [
        ({}, 0.012),
        ({"group": 32}, 0.009),
        ({"bits": 6}, 0.023),
        ({"bits": 5}, 0.043),
        ({"bits": 4}, 0.075),
    ],
)
def test_accuracy_on_normal_data(style, bound):
    x, weight = values(seeded(), "f4", 30, 768), values(seeded(1), "f4", 300, 768)
    layer = lg.Linear(weight, **style)
    assert error(layer(x), x @ weight.T) < bound
    assert error(layer.dequantize(), weight) < bound


def test_conditioning_tames_outliers():
    _layer, x, weight, _ = layer_and_rows(30, 200, 512)
    x[:, 7], weight[:, 7] = 300, weight[:, 7] / 300
    errors = [error(lg.Linear(weight, condition=c)(x), x @ weight.T) for c in (True, False)]
    assert errors[0] < 0.02 < 0.2 < errors[1]


@every_style
def test_a_rows_bits_depend_on_nothing_but_that_row(style):
    layer, x, _, _ = layer_and_rows(402, 150, 333, activation="silu", **style)
    lg.set_num_threads(1)
    alone = np.stack([layer(row) for row in x])
    for threads in (1, 2, 5):
        lg.set_num_threads(threads)
        assert_array_equal(layer(x), alone)
        assert_array_equal(
            layer(x.reshape(3, 134, 333)[:, 5:12]), alone.reshape(3, 134, 150)[:, 5:12]
        )


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("style", STYLES[:3], ids=str)
def test_a_row_that_is_not_finite_is_nan_and_a_zero_row_is_the_bias(activation, style):
    layer, x, _, bias = layer_and_rows(6, 20, 70, activation=activation, **style)
    x[0, 69], x[2, 0], x[3, 33], x[4] = np.nan, np.inf, -np.inf, 0
    result = layer(x)
    assert np.isnan(result[[0, 2, 3]]).all()
    assert_allclose(result[4], reference.activate(activation, bias), atol=1e-6)
    assert_matches_reference(layer, x)


def test_rows_and_weights_of_any_magnitude():
    _, x, weight, _ = layer_and_rows(4, 20, 100)
    for x_size, w_size in [(1e-30, 1e20), (1e30, 1e-30), (1, 1e30)]:
        result = lg.Linear(weight * w_size)(x * np.float32(x_size)).astype(float)
        assert error(result / (x_size * w_size), x @ weight.T) < 0.015
    for constant in (0, 3):
        for bits in (4, 8):
            assert_allclose(
                lg.Linear(np.full((5, 100), constant), bits=bits)(x).T,
                [constant * x.sum(1)] * 5,
                1e-4,
            )


def test_input_types():
    layer, x, _, _ = layer_and_rows(5, 20, 70)
    for same in (x.tolist(), x.astype(float), x.astype(">f4")):
        assert_array_equal(layer(same), layer(x), strict=True)
    half = x.astype(np.float16)
    assert_array_equal(layer(half), layer(np.float32(half)).astype(np.float16), strict=True)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": 0},
        {"axis": 1},
        {"axis": 0, "symmetric": False},
        {"group": 16, "symmetric": False},
    ],
    ids=str,
)
def test_a_quantized_weight_is_used_as_given(bits, signed, options):
    _, x, weight, _ = layer_and_rows(5, 37, 70)
    given = lg.quantize(weight, bits=bits, signed=signed, **options)
    layer = lg.Linear(given)
    assert_allclose(layer.dequantize(), given.dequantize(), 2e-7)
    assert_matches_reference(layer, x)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(
    ("bits", "size"), [(2, 16), (4, 32), (4, 128), (5, 32), (6, 16), (8, 32), (4, 24)]
)
def test_given_groups_at_the_edges_keep_their_values_and_survive_outliers(bits, size, offsets):
    rng = seeded(bits, size)
    for m, n, k in [(1, 3, 5), (7, 70, 700), (40, 33, 384)]:
        codes, shape = rng.integers(0, 2**bits, (n, k), np.uint8), (n, -(-k // size))
        scale = rng.standard_normal(shape).astype("f2" if bits == 4 else "f4")
        zero, of_column = rng.integers(0, 2**bits, shape), np.arange(k) // size
        offset = (-zero * scale).astype(scale.dtype)
        given = Groups(codes, bits, size, scale, *((None, offset) if offsets else (zero, None)))
        layer = pickle.loads(pickle.dumps(lg.Linear.of(from_groups(given))))
        weight = (codes - zero[:, of_column] * (not offsets)).astype("f4") * scale[:, of_column]
        weight += offset[:, of_column] * offsets
        assert_array_equal(layer.dequantize(), weight)
        assert_array_equal(layer.rows(np.array([2, 0, 2])), weight[[2, 0, 2]])
        assert_matches_reference(layer, x := values(rng, "f4", m, k), 2e-5)
    x[:, 5] = 1000
    x[:, :5] = x[:, 6:64] = 0  # the outlier's own group is lost
    noise = np.linalg.norm(layer(x) - x @ weight.T) / np.linalg.norm(x[:, 6:] @ weight.T[6:])
    assert noise < 0.02 if size != 24 else noise > 0.8


@pytest.mark.parametrize("bits", [2, 4, 5, 6])
@pytest.mark.parametrize("size", [32, 64, 256])
def test_the_greatest_codes_in_a_group_do_not_wrap(bits, size):
    codes, ones = np.full((3, 512), 2**bits - 1, np.uint8), np.ones((3, 512 // size))
    layer = lg.Linear.of(from_groups(Groups(codes, bits, size, ones, 0 * ones), condition=False))
    x = np.float32([[127], [-127]]).repeat(512, 1)
    assert_array_equal(layer(x), x @ codes.T)


def test_weights_can_be_rounded_to_small_sums():
    weight = values(seeded(), "f4", 50, 203)
    plain, small = (
        conditioning.from_floats([weight], 8, None, small_sums=x) for x in (False, True)
    )
    assert [small_sums.format_of(x.codes) for x in (plain, small)] == [I8, SMALL_SUMS]
    signs = conditioning.from_floats([np.sign(weight)], 8, None, False, small_sums=True)
    assert small_sums.format_of(signs.codes) == SMALL_SUMS
    assert error(small.dequantize(), weight) < 1.5 * error(plain.dequantize(), weight)


@pytest.mark.parametrize(("bits", "share"), [(8, 0.27), (4, 0.16)])
def test_memory_held_and_memory_used(bits, share):
    lg.set_num_threads(1)
    layer, x, weight, _ = layer_and_rows(20_000, 384, 384, bits=bits)
    assert layer.nbytes <= share * weight.nbytes + isa.best().dots[0].overrun
    layer(x)
    tracemalloc.start()
    again = copy.deepcopy(layer)
    assert tracemalloc.get_traced_memory()[0] < 1.1 * layer.nbytes
    result = again(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < x.nbytes / 8


@every_style
def test_round_trips_keep_every_bit(style):
    layer, x, _, _ = layer_and_rows(5, 37, 203, activation="relu", **style)
    state = layer.state_dict()
    for same in (pickle.loads(pickle.dumps(layer)), lg.Linear.from_state_dict(state)):
        assert_array_equal(same(x), layer(x))
        assert repr(same) == repr(layer)
    for name in state:
        with pytest.raises(ValueError, match="the layer"):
            lg.Linear.from_state_dict(state | {name: state[name][1:]})
    with pytest.raises(ValueError, match=r"format 3, .* reads versions 1 to 2"):
        lg.Linear.from_state_dict(state | {"format": state["format"] + 1})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("format", np.float32, "format must be a vector of integers, got float32"),
        ("format", lambda x: x[0], "format must be a vector of integers"),
        ("format", lambda x: x * [1, 1, 1, 1, 7, 1], "format is damaged"),
        ("format", lambda x: x * [1, 1, 1, -1, 1, 1], "format is damaged"),
        ("codes", np.float32, "codes must be uint8"),
        ("scale", lambda x: x * np.nan, "scale is damaged"),
        ("group_scale", lambda x: x + np.inf, "group_scale is damaged"),
        ("centred", lambda x: None, "centred must be bool"),
    ],
)
def test_a_damaged_state_is_named(name, spoil, message):
    state = layer_and_rows(1, 5, 70, bits=4)[0].state_dict()
    with pytest.raises(ValueError, match=message):
        lg.Linear.from_state_dict(state | {name: spoil(state[name])})


def test_a_layer_is_immutable():
    layer = layer_and_rows(1, 5, 70)[0]
    for name in ("weight", "bias", "activation", "bits", "in_features"):
        with pytest.raises(AttributeError, match="immutable"):
            setattr(layer, name, None)
    with pytest.raises(ValueError, match="read-only"):
        layer.bias[0] = 1


W = np.ones((3, 40))


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: lg.Linear(W[0]), ValueError, r"weight must have shape .* \(40,\)"),
        (lambda: lg.Linear(np.zeros((0, 2**17))), ValueError, "in up to 131008"),
        (lambda: lg.Linear(W * np.nan), ValueError, "weight must be finite"),
        (lambda: lg.Linear(W * 1e39), ValueError, "weight must fit float32"),
        (lambda: lg.Linear(W, -1e39), ValueError, "bias must fit float32"),
        (lambda: lg.Quantized([1], 1e39), ValueError, "scale must fit float32"),
        (lambda: lg.Linear.from_state_dict({}), ValueError, "has no 'format'"),
        (lambda: lg.Linear.from_state_dict([]), TypeError, "must be a mapping, got list"),
        (lambda: lg.Linear(W, [1, 2]), ValueError, r"bias must have shape \(3,\)"),
        (lambda: lg.Linear(W, bits=3), ValueError, "bits must be 8, 7, 6, 5 or 4, got 3"),
        (lambda: lg.Linear(W, bits=5, group=16), ValueError, "multiple of 32, got 16"),
        (lambda: lg.Linear(W, group=20), ValueError, "multiple of 8, got 20"),
        (lambda: lg.Linear(W, activation="tanh"), ValueError, "activation"),
        (lambda: lg.Linear(lg.quantize(W), bits=4), ValueError, "disagree"),
        (lambda: lg.Linear(W)(np.ones(39)), ValueError, r"x must have shape \(\.\.\., 40\)"),
        (lambda: lg.Linear(W)(np.ones(40, np.uint16)), TypeError, "x must hold floats"),
        (lambda: lg.quantize([1, np.inf]), ValueError, "x must be finite, got inf"),
        (lambda: lg.quantize(W, axis=2), ValueError, "axis"),
        (lambda: lg.quantize(W, group=0), ValueError, "group=0"),
    ],
)
def test_bad_arguments(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, ()),
        ({"axis": 0}, (6, 1)),
        ({"axis": -1}, (1, 50)),
        ({"group": 16}, (6, 4)),
        ({"axis": 1, "group": 4}, (2, 50)),
    ],
)
def test_quantize_is_within_half_a_step(bits, signed, symmetric, options, shape):
    x = values(seeded(), "f4", 6, 50) + 1
    x[1], x[2], x[3] = 0, -2.5, 1e-42
    q = lg.quantize(x, bits=bits, signed=signed, symmetric=symmetric, **options)
    assert (q.values.dtype, q.scale.shape, q.zero.shape) == (
        np.int8 if signed else np.uint8,
        shape,
        shape,
    )
    assert np.ptp(q.values.astype(int)) in range(2 ** (bits - 1), 2**bits)
    assert (abs(q.dequantize() - x) <= 0.5001 * q.spread(q.scale)).all()
    assert not q.dequantize()[1].any()


def test_quantize_on_constant_empty_and_extreme_data():
    for symmetric in (True, False):
        for x in (
            np.zeros(4),
            np.full(4, -7.5),
            np.float32(3),
            np.zeros((0, 3)),
            np.float32([3e38, -3e38]),
        ):
            q = lg.quantize(x, symmetric=symmetric)
            assert_allclose(q.dequantize(), x, 5e-3)
            assert (q.scale > 0).all()


def test_the_worked_example_of_dynamic_quantization():
    q = lg.quantize([-1, 0, 0.5, 3], signed=False, symmetric=False)
    assert (q.scale, q.zero, q.values.tolist()) == (np.float32(4 / 255), 64, [0, 64, 96, 255])


@pytest.mark.parametrize(
    "kernel",
    kernels_of("int8", ["stream", "paired"]) + kernels_of("int7", ["stream", "centred"]),
    ids=str,
)
def test_seven_bits_at_the_edges(kernel):
    rng = seeded(kernel.name)
    for m, n, k in [(1, 5, 3), (14, 70, 133), (50, 131, 64), (400, 2100, 20)]:
        # With no conditioning, signs alone give the greatest sums.
        weight, x = rng.choice([-1.0, 1.0], (n, k)), rng.choice([-1.0, 1.0], (m, k)).astype("f4")
        weight[0], x[0] = 1, 1
        for layer in (lg.Linear(weight, bits=7, condition=False), lg.Linear(weight, bits=7)):
            copy = lg.Linear.from_state_dict(layer.state_dict())
            assert abs(copy.state_dict()["codes"]).max() == 63
            actual = copy.plan(x, kernel=Preferred(kernel, None))(placed(x))
            expected = reference.linear(Weights.from_state(layer.state_dict()), x)
            assert_allclose(actual, expected, rtol=0, atol=1e-5 * k)


@pytest.mark.parametrize(
    "pair", [(64, 64), (-127, -1), (127, -127), (65, 64), (-127, -2), (127, 127)]
)
def test_pairs_at_the_edges_of_int16(pair):
    """Only those that cannot saturate may be multiplied as bytes on AVX2."""
    codes, x = np.zeros((40, 67), np.int8), np.full((9, 67), 127, np.float32)
    codes[-1, 64:66] = pair
    layer = lg.Linear(lg.Quantized(codes, 1.0))
    assert_array_equal(layer(x), x @ codes.T)
    is_small = abs(sum(pair)) <= 128 and isa.gains_from_small_sums()
    assert ("int7" in layer.plan(x).kernel.name) == is_small


@pytest.mark.parametrize("kernel", kernels_of("int8", ["split"]), ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2, 5, 3), (13, 87, 64), (50, 150, 331), (400, 70, 1024)]
)
def test_rows_that_are_split_at_the_edges_of_int16(kernel, m, n, k):
    """Six magnitudes may add up to 255 and two alike to 128. Here many are just under or over."""
    rng = seeded(m, n, k)
    sizes = [(42, 43), (64, 65), (0, 127), (127,), (0, 1, 63, 64, 65), range(128)]
    rows = np.array([rng.choice(sizes[i % len(sizes)], k) for i in range(m)], np.float32)
    rows *= np.where(rng.random((m, k)) < rng.choice([0, 0.5, 1], (m, 1)), -1, 1)
    rows[:, 0] = 127  # which makes the scale 1
    codes = rng.choice(np.int8([-128, 127]), (n, k))
    codes[0], codes[-1] = -128, 127
    given = Weights.from_state(lg.Linear(lg.Quantized(codes, 1.0)).state_dict())
    weights = dataclasses.replace(given, rotated=True)
    x = hadamard(rows) / np.diag(hadamard(hadamard(np.eye(k, dtype=np.float32))))
    assert_array_equal(reference.quantize_rows(weights, x)[0], rows)
    expected = rows.astype(np.int64) @ codes.T
    x[m // 2, 0], expected = np.nan, expected.astype(np.float32)
    expected[m // 2] = np.nan
    assert_array_equal(lg.Linear.of(weights).plan(x, kernel=kernel)(placed(x)), expected)


@pytest.mark.parametrize("last", [43, 44])
@pytest.mark.parametrize("depth", [12, 48, 71])
def test_three_steps_at_the_edges_of_int16(last, depth):
    """Magnitudes that add up to 258 may share an int16, whatever their signs and the inputs'."""
    signs = np.array(list(itertools.product((-1, 1), repeat=6)))
    signs = np.tile(signs.reshape(-1, 3, 1, 2).repeat(2, 2).reshape(-1, 12), 6)[:, :depth]
    codes = np.int8(signs * np.tile([43] * 11 + [last], 6)[:depth])
    layer, x = lg.Linear(lg.Quantized(codes[:-9], 1.0)), np.float32(127 * signs)
    assert_array_equal(layer(x), x @ codes[:-9].T)
    for kernel in kernels_of("int7", ["centred"]):
        [candidate] = [x for x in layer.plan(x).candidates if x.kernel is kernel]
        assert candidate.supported == (last == 43 and isa.gains_from_small_sums())
        if candidate.supported:
            assert_array_equal(layer.plan(x, kernel=kernel)(x), x @ codes[:-9].T)
