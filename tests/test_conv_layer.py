"""`Conv2d`, against its definition and against floats."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ONLY_ISA, placed, seeded

import lowgemm as lg
from lowgemm import reference
from lowgemm.model.filter_weights import FilterWeights

LAYERS = {
    "first": ((20, 7, 7, 3), {"stride": 2, "padding": 3}),
    "plain": ((70, 3, 3, 32), {"padding": "same", "stride": (2, 1), "activation": "relu"}),
    "pointwise": ((48, 1, 1, 21), {"activation": "gelu"}),
    "strided pointwise": ((16, 1, 1, 64), {"stride": 2}),
    "grouped": ((34, 3, 2, 16), {"groups": 2, "dilation": 2, "padding": ((0, 1), (2, 0))}),
    "depthwise": ((48, 3, 3, 1), {"groups": 24, "padding": 1}),
    "seven bits": ((128, 3, 3, 32), {"padding": 1, "bits": 7}),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def made(name):
    rng, (shape, options) = seeded(name), LAYERS[name]
    weight, bias = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[0], np.float32)
    x = rng.standard_normal((3, 13, 18, shape[3] * options.get("groups", 1)), np.float32)
    x[1], x[2] = abs(x[1]) * 1e3, x[2] * 1e-3 - 5
    return lg.Conv2d(weight, bias, **options), weight, x


@pytest.mark.parametrize("name", ["first", "seven bits"] if ONLY_ISA else LAYERS)
def test_it_meets_its_definition_at_the_edges(name):
    layer, _, x = made(name)
    for images in (x, x[:1, :7, :11]):
        expected = reference.conv_layer(FilterWeights.from_state(layer.state_dict()), images)
        actual = layer(placed(images.reshape(len(images), -1)).reshape(images.shape))
        for ours, theirs in zip(actual, expected, strict=True):
            assert_allclose(ours, theirs, rtol=0, atol=2e-6 * abs(theirs).max())


@every_layer
def test_every_output_is_near_the_float_one(name):
    (layer, weight, x), options = made(name), dict(LAYERS[name][1])
    activation, bits = options.pop("activation", None), options.pop("bits", 8)
    expected = reference.activate(
        activation, reference.conv2d(x, weight, bias=layer.bias, **options)
    )
    size = np.linalg.norm(weight.reshape(len(weight), -1), axis=1) * abs(x).max(
        (1, 2, 3), keepdims=True
    )
    assert (abs(layer(x) - expected) < 2 ** (3 - bits) * size).all()
    assert_allclose(layer.dequantize(), weight, atol=abs(weight).max() * 2 ** (1 - layer.bits))


def test_an_image_depends_on_no_other_nor_on_threads_or_layout():
    layer, _, x = made("plain")
    expected, x[0, 3, 3, 3] = layer(x), np.inf
    planes = np.moveaxis(np.moveaxis(x, 3, 1).copy(), 1, 3)
    for threads, form in enumerate(
        (x, planes, x.astype(">f8"), np.asfortranarray(x), x.tolist()), 1
    ):
        lg.set_num_threads(threads)
        result = layer(form)
        assert np.isnan(result[0]).all()
        assert_array_equal(result[1:], expected[1:])
    assert_array_equal(layer(x[2:]), expected[2:])
    assert layer(x[:0]).shape == (0, *expected.shape[1:])


def test_sensitive_filters_get_more_bits():
    weight = seeded().standard_normal((64, 1, 1, 64))
    assert (lg.Conv2d(weight).bits, lg.Conv2d(weight[..., :3]).bits) == (8, 12)
    weight[:5] *= 1e-4
    assert lg.Conv2d(weight).bits == 12


def test_rounding_errors_cancel_on_a_flat_image():
    weight = seeded().standard_normal((64, 3, 3, 64))
    layer = lg.Conv2d(weight)
    errors = (layer.dequantize() - weight).sum((1, 2)) / layer.state_dict()["scale"][:, None]
    assert abs(errors).max() < 0.501


@every_layer
def test_it_is_stored_whole(name):
    layer, _, x = made(name)
    for copy in (pickle.loads(pickle.dumps(layer)), lg.Conv2d.from_bytes(layer.as_bytes().copy())):
        assert_array_equal(copy.as_bytes(), layer.as_bytes())
        assert_array_equal(copy(x), layer(x))


def test_bad_arguments_and_damaged_states():
    layer, weight, x = made("seven bits")
    state = layer.state_dict()
    for call, message in [
        (lambda: layer(x[..., :5]), "has 5 channels"),
        (lambda: lg.Conv2d(weight)(x[:, :2]), "spans"),
        (lambda: lg.Conv2d(weight, groups=3), "does not divide"),
        (lambda: lg.Conv2d(weight, bits=4), "bits must be 8 or 7"),
        (lambda: lg.Conv2d(weight, np.ones(3)), "bias must have shape"),
        (lambda: lg.Conv2d(weight * np.inf), "must be finite"),
        (lambda: lg.Conv2d.from_state_dict(state | {"codes": state["codes"] * 2}), "damaged"),
        (lambda: lg.Conv2d.from_state_dict(state | {"format": state["format"] + 1}), "format 2"),
        (lambda: lg.Conv2d.from_bytes(layer.as_bytes()[:-1]), "needs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("shape", [(20, 1, 1, 64), (20, 1, 1, 512), (20, 3, 3, 64)])
def test_filters_of_one_sign_on_the_brightest_image_stay_in_int16(shape):
    signs = np.resize([1.0, -1.0], shape[0])[:, None, None, None]
    layer, x = lg.Conv2d(np.ones(shape) * signs), np.ones((1, 18, 18, shape[3]), np.float32)
    assert_allclose(layer(x), reference.conv2d(x, layer.dequantize()), rtol=1e-5)
