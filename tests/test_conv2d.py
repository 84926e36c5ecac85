"""`conv2d` against the reference, on every kernel that takes windows."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ONLY_ISA, guarded_memory, kernels_of, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.dispatch.registry import Preferred

TYPES = {
    "int8": [(np.int8, np.int8), (np.uint8, np.int8), (np.uint8, np.uint8)],
    "int8_half": [(np.int8, np.int8)],
    "int16": [(np.int16, np.int8)],
    "int32": [(np.int32, np.int16)],
    "float32": [(np.float32, np.float16)],
    "float64": [(np.float64, np.float64)],
    "bfloat16": [(ml_dtypes.bfloat16, ml_dtypes.bfloat16)],
}
CASES = [
    (kernel, types)
    for family, pairs in TYPES.items()
    for kernel in kernels_of(family, ("tiled", "implicit", "depthwise"))
    if kernel.dot.name == family and (not ONLY_ISA or family in ("int8", "float32", "bfloat16"))
    for types in (pairs if kernel.isa == kernels_of(family)[0].isa and not ONLY_ISA else pairs[:1])
]


def image(rng, array):
    """A copy against a guard page: dense, cropped from a larger image, or mirrored."""
    layout = rng.choice(["dense", "dense", "cropped", "mirrored"])
    edge = rng.choice(["start", "end"])
    margin = np.array([0, 1, 2, 3]) * (layout == "cropped")
    shape = np.array(array.shape) + margin
    whole = guarded_memory(max(int(shape.prod()), 1) * array.itemsize, edge).view(array.dtype)
    whole = whole[: shape.prod()].reshape(shape)
    whole.view(np.uint8)[...] = 0xFF  # a NaN, if it is read as a float
    view = whole[
        tuple(
            slice(m, None) if edge == "end" else slice(n)
            for m, n in zip(margin, array.shape, strict=True)
        )
    ]
    view = view[:, ::-1, ::-1] if layout == "mirrored" else view
    view[...] = array
    return view


def numbers(rng, dtype, *shape):
    """Floats are small whole numbers, so that their sums are exact in any order."""
    if np.dtype(dtype).kind in "iub":
        return values(rng, dtype, *shape)
    return rng.integers(-4, 5, shape).astype(np.float32).astype(dtype)


def random_case(rng, types, depthwise):
    window, stride, dilation = rng.integers(1, (6, 4, 3), (2, 3)).T.tolist()
    padding = rng.integers(0, 4, (2, 2)).tolist()
    groups = int(rng.choice([1, 1, 2, 3]))
    channels = rng.choice([2, 3, 16, 37])
    filters = rng.choice([3, 17, 70])
    if depthwise:
        groups = int(rng.choice([3, 16, 40, 64, 210]))
        channels = 1
        filters = rng.choice([1, 1, 1, 2])
    sizes = [
        max((k - 1) * d + 1 - sum(p), 1) + rng.integers(0, most)
        for k, d, p, most in zip(window, dilation, padding, (5, 30), strict=True)
    ]
    x = image(rng, numbers(rng, types[0], rng.integers(1, 4), *sizes, groups * channels))
    w = numbers(rng, types[1], groups * filters, *window, channels)
    padding = tuple(map(tuple, padding)) if rng.random() < 0.8 else "same"
    options = {"stride": tuple(stride), "padding": padding, "dilation": tuple(dilation)}
    return x, w, options | {"groups": groups}


@pytest.mark.parametrize(("kernel", "types"), CASES, ids=lambda x: getattr(x, "name", None))
def test_any_window_at_the_edges(kernel, types):
    rng, taken = seeded(kernel.name, str(types)), 0
    for _ in range(3 if ONLY_ISA else 12):  # under emulation, most of the time goes to compiling
        x, w, options = random_case(rng, types, kernel.method == "depthwise")
        if x.dtype.kind in "iu":
            options["x_zero"] = values(rng, types[0], len(x), 1, 1, 1)
            options["w_zero"] = values(rng, types[1], len(w))
        if kernel.method == "implicit":
            options.pop("w_zero", None)
            options["kernel"] = Preferred(kernel, None)  # it refuses some windows
        if x.dtype == ml_dtypes.bfloat16:
            options["dtype"] = np.float32
        plan = lg.plan_conv2d(x, w, kernel=options.pop("kernel", kernel), **options)
        expected, taken = reference.conv2d(x, w, **options), taken + (plan.kernel is kernel)
        for _ in range(2):  # the second takes the remembered launch
            assert_array_equal(plan(x, w), expected, strict=True)
    assert taken >= 3 or ONLY_ISA


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("rounding", ["half_even", "half_away", "double", "single"])
def test_packed_filters_and_stages(rounding, depthwise):
    rng = seeded(rounding, depthwise)
    for _ in range(10):
        x, w, options = random_case(rng, (np.int8, np.int8), depthwise)
        stage = lg.Requantize(rng.uniform(1e-4, 2e-3, len(w)), zero=-3, rounding=rounding)
        options |= {"x_zero": int(rng.integers(-128, 128)), "output": stage}
        options["bias"] = values(rng, np.int16, len(w)).astype(np.int32)
        expected = reference.conv2d(x, w, **options)
        packed = lg.pack_filters(w, groups=options.pop("groups"))
        assert_array_equal(np.asarray(packed), w, strict=True)
        out = image(rng, np.zeros_like(expected))
        assert lg.conv2d(x, pickle.loads(pickle.dumps(packed)), out=out, **options) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((2, 9, 9, 700), (300, 3, 3, 700), 1),  # several slabs, and blocks of filters
        ((1, 60, 61, 3), (64, 7, 7, 3), 1),
        ((3, 40, 40, 32), (32, 3, 3, 1), 32),
        ((1, 20, 20, 20), (20, 13, 13, 1), 20),
        ((1, 1, 5000, 24), (24, 1, 31, 1), 24),
        ((1, 3, 4000, 4), (4, 1, 3000, 1), 4),  # too long for the depthwise method
        ((2, 20, 20, 64), (64, 3, 3, 16), 4),
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_large_shapes_give_the_same_bits_on_any_threads(x_shape, w_shape, groups, dtype):
    rng = seeded(x_shape)
    x, w = values(rng, dtype, *x_shape), values(rng, dtype, *w_shape)
    options = {"padding": (w_shape[1] // 2, 1), "groups": groups}
    results = []
    for threads in (1, 2, 5):
        lg.set_num_threads(threads)
        results.append(lg.conv2d(x, lg.pack_filters(w, groups=groups), **options))
        assert_array_equal(results[-1], results[0])
    assert_allclose(results[0], reference.conv2d(x, w, **options), atol=1e-3)


def test_narrow_values_and_a_zero_point_beyond_them():
    rng = seeded()
    x = rng.integers(0, 32, (1, 12, 12, 32), np.int8)
    w = rng.integers(-64, 64, (128, 3, 3, 32), np.int8)
    for dtype, zero in [("i1", 0), ("i1", 7), ("i1", -100), ("i1", 300), ("u1", -1), ("i4", 1000)]:
        for output in (None, lg.Requantize(1e-3)):
            options = {"padding": 1, "x_zero": zero, "output": output}
            actual = lg.conv2d(x.astype(dtype), w, **options)
            assert_array_equal(actual, reference.conv2d(x.astype(dtype), w, **options), strict=True)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_overflow_is_exact_and_leaves_out_alone(groups):
    x, w = np.full((2, 5, 5, 8), 100, np.int8), np.full((8, 3, 3, 8 // groups), 100, np.int8)
    out = np.full((2, 5, 5, 8), 7, np.int16)
    with pytest.raises(OverflowError, match="does not fit int16"):
        lg.conv2d(x, w, padding=1, groups=groups, out=out)
    assert (out == 7).all()
    for scale, overflow in ((100, "raise"), (1, "wrap")):
        options = {"padding": 1, "groups": groups, "overflow": overflow, "bias": np.arange(8)}
        lg.conv2d(x, w // scale, out=out, **options)
        assert_array_equal(out, reference.conv2d(x, w // scale, dtype=np.int16, **options))


def test_input_as_users_have_it(tmp_path):
    rng = seeded()
    x, w = values(rng, np.int16, 2, 19, 21, 35), values(rng, np.int16, 5, 3, 3, 35)
    expected = reference.conv2d(x, w, padding=1)
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", x.dtype, x.shape)
    mapped[:] = x
    planes = np.moveaxis(np.moveaxis(x, 3, 1).copy(), 1, 3)
    for form in (x.tolist(), x.astype(">i2"), mapped, planes, np.asfortranarray(x)):
        assert_array_equal(lg.conv2d(form, np.asfortranarray(w), padding=[1, 1]), expected)


def test_out_may_be_the_input():
    x, w = values(seeded(), np.float32, 1, 30, 30, 16), values(seeded(), np.float32, 16, 3, 3, 1)
    expected = lg.conv2d(x, w, padding=1, groups=16)
    assert_array_equal(lg.conv2d(x, w, padding=1, groups=16, out=x), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 5, 5, 3), (4, 3, 3, 3)),
        ((1, 5, 5, 0), (4, 3, 3, 0)),
        ((1, 5, 5, 3), (0, 3, 3, 3)),
        ((1, 0, 0, 3), (4, 2, 2, 3)),
    ],
)
def test_empty_axes(shapes):
    x, w = (np.ones(shape, np.int8) for shape in shapes)
    options = {"padding": 1, "bias": 3, "x_zero": 2}
    assert_array_equal(lg.conv2d(x, w, **options), reference.conv2d(x, w, **options), strict=True)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_it_matches_torch_on_tensors(groups):
    torch = originals.module("torch")
    x, w, bias = torch.randn(2, 6, 17, 18), torch.randn(12, 6 // groups, 3, 2), torch.randn(12)
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "groups": groups}
    expected = torch.nn.functional.conv2d(x, w, bias, **options)
    for images in (x, x.contiguous(memory_format=torch.channels_last)) * 2:
        actual = lg.conv2d(images.permute(0, 2, 3, 1), w.permute(0, 2, 3, 1), bias=bias, **options)
        torch.testing.assert_close(actual.permute(0, 3, 1, 2), expected)


def test_a_repeated_call_is_native_and_copies_no_matrix_of_windows(monkeypatch):
    x, w = np.ones((1, 200, 200, 16), np.int8), lg.pack_filters(np.ones((16, 5, 5, 16), np.int8))
    out = lg.conv2d(x, w, padding="same")
    lg.conv2d(x, w, padding="same", out=out)
    lg.release()
    monkeypatch.delattr("lowgemm.api.convolution._adopted")
    tracemalloc.start()
    lg.conv2d(x, w, padding="same", out=out)
    assert tracemalloc.get_traced_memory()[1] < 25 * x.nbytes / 3
    tracemalloc.stop()


def test_a_plan_says_which_kernel_runs():
    x, w = values(seeded(), np.int8, 1, 9, 9, 32), values(seeded(), np.int8, 32, 3, 3, 1)
    for tune in (False, True):
        plan = lg.plan_conv2d(x, w, groups=32, padding=1, tune=tune)
        assert plan.kernel.method == "depthwise"
        assert "81x9 int8" in str(plan)
        assert_array_equal(plan(x, w), reference.conv2d(x, w, groups=32, padding=1))


X, W = np.ones((2, 5, 5, 6), np.int8), np.ones((4, 3, 3, 6), np.int8)


@pytest.mark.parametrize(
    ("x", "w", "options", "error", "message"),
    [
        (X[0], W, {}, ValueError, r"x must have shape \(N, H, W, C\)"),
        (X, W[0], {}, ValueError, r"w must have shape \(filters"),
        (X, W[..., :5], {}, ValueError, "has 6 channels .* takes 5"),
        (X, W, {"dilation": 3}, ValueError, r"spans \(7, 7\) pixels, but x has only \(5, 5\)"),
        (X, W[..., :1], {"groups": 4}, ValueError, "groups=4 does not divide the 6 channels"),
        (X, W[..., :2], {"groups": 3}, ValueError, "groups=3 does not divide the 4 filters"),
        (X, lg.pack_filters(W), {"groups": 2}, ValueError, "disagrees"),
        (X, W, {"stride": 0}, ValueError, "stride must lie in 1"),
        (X, W, {"stride": 1.5}, TypeError, "stride must be an integer"),
        (X, W, {"padding": "full"}, ValueError, "padding must be"),
        (X, W, {"padding": (1, 1, 1, 1)}, ValueError, "padding must be"),
        (X, W, {"padding": -1}, ValueError, "padding must not be negative"),
        (X, W, {"x_zero": np.arange(6)}, ValueError, "x_zero must be one number or have shape"),
        (X, W, {"w_zero": np.arange(6)}, ValueError, "w_zero must be one number or have shape"),
        (X, W, {"bias": np.arange(6)}, ValueError, "bias of shape"),
        (X, W, {"stride": 2}, ValueError, "out has shape"),
        (X * 1.0, W, {"x_zero": 1}, TypeError, "takes no x_zero"),
        (X * 1j, W, {}, TypeError, "x has type complex"),
    ],
)
def test_bad_arguments_leave_out_alone(x, w, options, error, message):
    out = np.full((2, 3, 3, 4), 7, np.int32)
    with pytest.raises(error, match=message):
        lg.conv2d(x, w, out=out, **options)
    assert (out == 7).all()
