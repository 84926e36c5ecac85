"""The GPU path: on a GPU if there is one, and else on CPU tensors under Triton's interpreter."""

import functools
import itertools
import os
import pickle
import timeit
from pathlib import Path

import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import BYTE_TYPES, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.model.stages import ACTIVATIONS, ROUNDINGS
from lowgemm.model.weights import Weights

torch = originals.module("torch")
REAL = torch.cuda.is_available()
if not REAL:
    os.environ["TRITON_INTERPRET"] = "1"
originals.module("triton")

import pretend_gpu  # noqa: E402

from lowgemm.cuda import interop, launches, tilings  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
needs_gpu = pytest.mark.skipif(not REAL, reason="needs a GPU")
every_tiling = pytest.mark.parametrize("kernel", tilings.KERNELS, ids=str)
both_methods = pytest.mark.parametrize("kernel", ["64x64", "split_k"])


@pytest.fixture(autouse=True)
def pretend(monkeypatch):
    if not REAL:
        pretend_gpu.install(functools.partial(monkeypatch.setattr, raising=False))


def gpu(x):
    """With the same strides."""
    if not isinstance(x, np.ndarray):
        return x
    strides = [stride // x.itemsize for stride in x.strides]
    tensor = torch.from_numpy(x.copy())
    return torch.empty_strided(
        x.shape, strides, dtype=tensor.dtype, device="cuda" if REAL else "cpu"
    ).copy_(tensor)


def check(a, b, kernel=None, pack=False, **options):
    right = lg.pack(gpu(b)) if pack else gpu(b)
    plan = lg.plan(gpu(a), right, kernel=kernel, **{name: gpu(x) for name, x in options.items()})
    assert plan.kernel.isa == "cuda"
    assert kernel is None or str(kernel) in plan.kernel.name
    assert_array_equal(plan(gpu(a), right).cpu(), reference.matmul(a, b, **options), strict=True)


@every_tiling
def test_edges_and_layouts_on_every_tiling(kernel):
    rng = seeded(kernel.name)
    sizes = [
        (1, 1, 1),
        (kernel.rows + 1, kernel.columns - 1, 1100),
        (kernel.rows, kernel.columns + 1, 128),
        (70, 70, 33),
    ]
    for (m, n, k), orders in itertools.product(sizes, ("CC", "CF", "FC")):
        a, b = values(rng, np.int8, m, k), values(rng, np.int8, k, n)
        check(a.copy(orders[0]), b.copy(orders[1]), kernel)
    check(values(rng, np.int8, 9, 60)[:, ::2], values(rng, np.int8, 60, 40)[::2, 1::3], kernel)


@both_methods
@pytest.mark.parametrize("types", list(itertools.product(BYTE_TYPES, repeat=2)))
@pytest.mark.thorough
def test_every_mix_of_types_with_zero_points(kernel, types):
    rng = seeded(str(types))
    for (m, n), pack in itertools.product([(5, 70), (70, 5), (66, 67)], (False, True)):
        a, b = values(rng, types[0], m, 600), values(rng, types[1], 600, n)
        if m == 66:
            check(a, b, kernel, pack)
        check(
            a,
            b,
            kernel,
            pack,
            a_zero=values(rng, np.uint8, m, 1),
            b_zero=1,
            bias=values(rng, np.int16, n),
        )


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        *[((9,), (9,)), ((9,), (2, 9, 70)), ((2, 70, 9), (9,)), ((2, 3, 40, 9), (9, 70))],
        *[((2, 1, 66, 9), (3, 9, 66)), ((0, 9), (9, 3)), ((70, 0), (0, 70))],
    ],
    ids=str,
)
def test_shapes_follow_numpy(shapes, pack):
    rng, (a_shape, b_shape) = seeded(shapes), shapes
    a, b = values(rng, np.uint8, *a_shape), values(rng, np.uint8, *b_shape)
    b_zero = values(rng, np.int8, *b_shape[:-2], 1, *b_shape[-1:][: len(b_shape) - 1])
    check(
        a,
        b,
        pack=pack,
        a_zero=values(rng, np.int8, *a_shape[:-1], 1),
        b_zero=b_zero,
        bias=np.asarray(a @ b),
    )


def sums_and_empty_operands():
    rng = seeded()
    sums = values(rng, np.int32, 40, 126) >> rng.integers(0, 31, (40, 126), np.int32)
    return sums, np.zeros((40, 0), np.int8), np.zeros((0, 126), np.int8)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_requantize_bit_for_bit(rounding):
    sums, a, b = sums_and_empty_operands()
    rng = seeded(rounding)
    exponent = np.arange(126) % 63 - 31
    for scale, options in [
        (lg.Multiplier(2**30, exponent), {"zero": 3, "dtype": np.int16}),
        (rng.standard_normal(126) * 2.0**exponent, {"dtype": np.uint8, "clamp": (9, 200)}),
        (np.ones((40, 1)), {"zero": 2**30}),
    ]:
        check(a, b, bias=sums, output=lg.Requantize(scale, rounding=rounding, **options))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_dequantize(activation):
    (sums, a, b), rng = sums_and_empty_operands(), seeded()
    parameters = {
        "scale": rng.random(126) / 999,
        "row_scale": rng.random((40, 1)),
        "bias": rng.random(126),
    }
    expected = reference.apply(lg.Dequantize(**parameters, activation=activation), sums)
    for dtype, tolerance in [(torch.float32, 1e-6), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)]:
        stage = lg.Dequantize(
            **{n: gpu(x) for n, x in parameters.items()}, activation=activation, dtype=dtype
        )
        result = lg.matmul(gpu(a), gpu(b), bias=gpu(sums), output=stage)
        assert result.dtype == dtype
        assert_allclose(
            result.float().cpu().clamp(-6e4, 6e4), expected.clip(-6e4, 6e4), tolerance, tolerance
        )


def test_out_accumulate_blend_and_workspace():
    rng = seeded()
    a = values(rng, np.int8, 70, 70)
    b = values(rng, np.uint8, 70, 70)
    c = values(rng, np.int16, 70, 70).astype(np.int32)
    out = gpu(c.T)
    assert lg.matmul(gpu(a), gpu(b), out=out, accumulate=True, bias=[1] * 70) is out
    assert_array_equal(out.cpu(), reference.matmul(a, b, bias=c.T + 1))
    stage = lg.Blend(1e4, 0.5, c[0])
    assert_array_equal(
        lg.matmul(gpu(a), gpu(b), out=gpu(c), output=stage).cpu(),
        reference.matmul(a, b, output=stage, previous=c),
    )
    x = gpu(a)
    assert_array_equal(lg.matmul(x, x.T, out=x, overflow="wrap", kernel="16x64").cpu(), a @ a.T)

    plan = lg.plan(gpu(a), gpu(b))
    workspace = gpu(np.zeros(plan.workspace_bytes, np.uint8))
    assert_array_equal(plan(gpu(a), gpu(b), workspace=workspace).cpu(), reference.matmul(a, b))
    assert workspace.any()
    with pytest.raises(ValueError, match="workspace has 9 bytes"):
        plan(gpu(a), gpu(b), workspace=workspace[:9])


@pytest.mark.thorough
def test_overflow_waits_for_the_gpu_only_where_types_cannot_rule_it_out(monkeypatch):
    a, out = np.full((1, 140_000), -128, np.int8), gpu(np.zeros((1, 1), np.int32))
    with pytest.raises(OverflowError, match=r"2293760000.*np\.int64"):
        lg.matmul(gpu(a), gpu(a.T), out=out)
    assert out == 0
    check(a, np.where(np.arange(140_000) % 2, 127, -128).astype(np.int8))
    monkeypatch.setattr(torch.Tensor, "aminmax", None)
    check(a, a.T, "64x64", dtype=np.int64)
    check(a[:, :999], a[0, :999], a_zero=np.int8([3]), bias=np.int16([5]).reshape(()))


def test_offsets_have_64_bits():
    memory = torch.empty(2**31 + 200, dtype=torch.int8, device="cuda" if REAL else "cpu")
    a = memory.as_strided((3, 64), (2**30 + 16, 1))
    a[...] = gpu(np.int8([[1], [2], [3]]))
    assert lg.matmul(a, a.T).tolist() == (64 * np.outer([1, 2, 3], [1, 2, 3])).tolist()


def test_the_cost_model_and_tuning(monkeypatch, tmp_path):
    def chosen(m):
        x = gpu(np.zeros((4096, 4096), np.int8))
        return lg.plan(x[:m], x.T).kernel

    assert (chosen(1).method, chosen(4096).rows) == ("split_k", 128)
    monkeypatch.setenv("LOWGEMM_CACHE_DIR", str(tmp_path))
    x = gpu(np.ones((16, 32), np.int8))
    assert "chosen: measured" in str(lg.plan(x, x.T, tune=True, kernel="split_k"))


def test_the_bulk_copy_engine_is_used_where_alignment_allows(monkeypatch):
    if tilings.card("cuda:0").generation < 90:
        pytest.skip("needs compute capability 9.0")
    used, start = [], launches.Launch.__call__

    def watched(launch):
        used.append(launch.arguments["a_descriptor"] is not None)
        start(launch)

    monkeypatch.setattr(launches.Launch, "__call__", watched)
    x = gpu(values(seeded(), np.int8, 80, 80))
    for a in (x[:, :64], x[:, 1:65]):
        assert_array_equal(
            lg.matmul(a, a.T, kernel="64x64").cpu(), reference.matmul(a.cpu(), a.cpu().T)
        )
    assert used == [True, False]


def test_a_repeated_call_reads_its_own_arrays_and_numbers():
    rng = seeded()
    memory = gpu(values(rng, np.int8, 3 * 80 * 1280))
    x, y, misaligned = (memory[i:][: 80 * 1280].view(80, -1) for i in (0, 80 * 1280, 1001))
    calls = [(x, x, 1.0, 1), (x, y, 2e-5, 16), (misaligned, y, 1e-4, -3), (y, x, 0.5**13, 0)]
    for (a, w, scale, zero), kernel in itertools.product(calls, ["64x64", "split_k"]):
        stage = lg.Requantize(scale, zero=zero, dtype=np.int16)
        expected = reference.matmul(a.cpu(), w.cpu().T, output=stage)
        assert_array_equal(lg.matmul(a, w.T, output=stage, kernel=kernel).cpu(), expected)
    for layer in (lg.Linear(values(rng, "f4", 9, 1280)) for _ in range(2)):
        for rows in (x.float(), y.float()):
            expected = reference.linear(Weights.from_state(layer.state_dict()), rows.cpu().numpy())
            assert_allclose(layer(rows[:2]).cpu(), expected[:2], rtol=0, atol=1e-3 * expected.std())


def test_a_packed_operand_pickles_as_its_values():
    b = values(seeded(), np.uint8, 2, 21, 5)
    assert_array_equal(pickle.loads(pickle.dumps(lg.pack(gpu(b)))), b, strict=True)


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize("depth", [75, 1100])
def test_linear(condition, depth):
    rng = seeded(depth)
    layer = lg.Linear(
        values(rng, "f4", 70, depth), values(rng, "f4", 70), activation="relu", condition=condition
    )
    x = values(rng, "f4", 2, 3, depth)
    x[0, 1, 2] = np.inf
    expected = reference.linear(Weights.from_state(layer.state_dict()), x.reshape(6, -1))
    assert_allclose(layer(gpu(x)).cpu().reshape(6, -1), expected, rtol=0, atol=1e-4)
    assert layer(gpu(x).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(("x_size", "w_size"), [(1, 1), (3e38, 1e-7), (1e-7, 1e35), (1e-40, 1e30)])
def test_linear_with_rows_of_any_size(x_size, w_size):
    rng = seeded()
    weight = (rng.uniform(0, 1, (9, 75)) * w_size).astype("f4")
    weight[0] *= 1000
    weight[1] /= 1000
    x = (rng.uniform(0, 1, (3, 75)) * x_size).astype("f4")
    assert_allclose(lg.Linear(weight)(gpu(x)).cpu(), np.float64(x) @ weight.T, 0.01)


def test_a_model_on_the_gpu():
    import lowgemm.torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 80), torch.nn.GELU(), torch.nn.Linear(80, 9))
    x = gpu(values(seeded(), "f2", 5, 64))
    with torch.no_grad():
        expected = model.to(x)(x)
        assert (lowgemm.torch.quantize(model)(x) - expected).norm() < 0.03 * expected.norm()
    assert model[0].layer._on_devices


def test_nothing_goes_silently_through_the_host():
    host = np.ones((3, 3), np.int8)
    x = gpu(host)
    for call, error, message in [
        (lambda: lg.matmul(x, host), ValueError, "b is on the host"),
        (lambda: lg.matmul(host, lg.pack(x)), ValueError, "a is on the host"),
        (lambda: lg.matmul(x, lg.pack(host)), ValueError, "b is on the host"),
        (lambda: lg.matmul(x, x, out=np.int32(host)), ValueError, "out is on the host"),
        (
            lambda: lg.matmul(host, host, output=lg.Dequantize(x)),
            ValueError,
            "parameters are on a GPU",
        ),
        (lambda: lg.matmul(x.float(), x.float()), TypeError, "on a GPU lowgemm multiplies bool"),
        (lambda: lg.matmul(x, x, a_zero=x[0]), ValueError, r"\[:, None\]"),
        (lambda: lg.matmul(x, x, a_zero=x), ValueError, "size 1 along K"),
        (lambda: lg.matmul(x, x[:2]), ValueError, "has K = 3"),
        (lambda: lg.matmul(x, x, kernel="portable"), lg.NoKernelError, "portable"),
        (lambda: lg.Linear(host, bits=4)(x.float()), ValueError, "8 bits and no groups"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_missing_extra_is_named():
    code = """
        import sys
        sys.modules["triton"] = None
        x = type("Tensor", (), {"is_cuda": True})()
        try:
            lg.matmul(x, x)
        except ModuleNotFoundError as error:
            print(error)
    """
    assert python(code) == "multiplying GPU arrays needs triton: install lowgemm's extra [cuda]"


def test_writing_to_out_is_seen_by_autograd():
    x, out = gpu(np.ones((3, 3), np.int8)), gpu(np.zeros((3, 3), np.float32))
    product = (torch.ones_like(out, requires_grad=True) * out).sum()
    lg.matmul(x, x, out=out, output=lg.Dequantize(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():  # whose tensors have no version
        assert (lg.matmul(x, x, out=torch.empty_like(out), output=lg.Dequantize(1)) == 3).all()


@pytest.fixture
def uploads(monkeypatch):
    """The size of each host array that goes to the GPU."""
    sizes, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: sizes.append(x.numel()) or pin(x))
    return sizes


def test_single_numbers_are_exact_and_need_no_upload(uploads):
    rng = seeded()
    a, b = values(rng, np.int8, 5, 40), values(rng, np.int8, 40, 7)
    stages = [lg.Requantize(s, zero=-3, rounding=r) for r in ROUNDINGS for s in (1 / 777, 0)]
    stages += [lg.Dequantize(-0.1, bias=1e-3), lg.Dequantize(1, row_scale=0)]
    for stage in [*stages, lg.Blend(1e4 + 1e-4, offset=0.4)]:
        check(a, b, a_zero=np.int8(-7), bias=[[-900]], output=stage)
    assert not uploads


def test_a_stage_is_uploaded_once_for_each_stream_and_again_for_a_graph(uploads, monkeypatch):
    x, stage = gpu(np.ones((3, 3), np.int8)), lg.Requantize([1, 2, 3])

    def uploads_in_two_calls():
        uploads.clear()
        for _ in range(2):
            assert lg.matmul(x, x, output=stage)[0].tolist() == [3, 6, 9]
        return uploads

    assert uploads_in_two_calls() == [3]
    monkeypatch.setattr(interop, "current_queue", lambda device: "another stream")
    assert uploads_in_two_calls() == [3]
    monkeypatch.setattr(interop, "current_queue", lambda device: None)
    assert uploads_in_two_calls() == [3, 3]


@pytest.mark.skipif(REAL, reason="`make hardware` runs the benchmark itself")
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu as benchmark

    pretended = {
        "DEVICE": "cpu",
        "SHAPES": [(7, 30, 50), (32, 64, 128)],
        "MAIN_SHAPES": [(32, 64, 128)],
        "STREAMED_WEIGHTS": (2, 64, 128),
        "do_bench_cudagraph": lambda call, rep: 1.0,
        "measure": lambda calls, rounds: [timeit.timeit(call, number=1) for call in calls],
    }
    for name, value in pretended.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(torch, "compile", lambda function, mode: function)
    benchmark.main()
    printed = capsys.readouterr().out
    assert printed.count("(chosen)") == 1
    assert printed.endswith("geometric mean of 1, fused: 1.00x\n")


# Options that are made anew for each call, from values on the host.
on_the_host = pytest.mark.parametrize(
    "options",
    [
        lambda: {"output": lg.Requantize(1e-4)},
        lambda: {"output": lg.Dequantize(np.arange(8)), "bias": np.arange(8)},
    ],
    ids=["numbers", "arrays"],
)


@needs_gpu
@on_the_host
def test_a_call_does_not_wait_for_the_gpu(options):
    a = gpu(values(seeded(), np.int8, 8, 4096))
    lg.matmul(a, a.T, **options())
    torch.cuda.synchronize()  # so that its pinned memory is free for the next call
    torch.cuda._sleep(2_000_000_000)  # cycles, so about a second
    lg.matmul(a, a.T, **options())
    assert not torch.cuda.current_stream().query()


@needs_gpu
@on_the_host
def test_a_call_can_be_captured_in_a_graph(options):
    first, second = (values(seeded(seed), np.int8, 8, 4096) for seed in range(2))
    a = gpu(first)
    lg.matmul(a, a.T, **options())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = lg.matmul(a, a.T, **options())
    lg.matmul(a, a.T, bias=-np.arange(8))  # must not take the host memory that the graph reads
    a.copy_(gpu(second))
    graph.replay()
    assert_array_equal(result.cpu(), reference.matmul(second, second.T, **options()))


@needs_gpu
@pytest.mark.parametrize("name", ["null", "ptds", "new"])
def test_cupy_arrays_on_each_kind_of_stream(name):
    cupy, a = pytest.importorskip("cupy"), values(seeded(), np.int8, 70, 128)
    with cupy.cuda.Stream(non_blocking=True) if name == "new" else getattr(cupy.cuda.Stream, name):
        x = cupy.asarray(a)
        result = lg.matmul(x[::-1], x.T, bias=np.arange(70))
        assert isinstance(result, cupy.ndarray)
        assert_array_equal(result.get(), reference.matmul(a[::-1], a.T, bias=np.arange(70)))
