"""What the engine's design promises: pure planning, operations that compose, and native jobs."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import forbid_the_general_path, kernels_of, placed, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu.abi import Buffer, Job, Launch
from lowgemm.cpu.codegen import Address, Ref, Routine, Target, Value, compiler
from lowgemm.cpu.epilogue.top import HEADER
from lowgemm.cpu.operands.packed import aligned, code_of
from lowgemm.cpu.runtime.describe import Describe, Request
from lowgemm.cpu.runtime.job import RunJob
from lowgemm.model import formats
from lowgemm.model.epilogue import STORE, Operation
from lowgemm.model.formats import F32, I32
from lowgemm.model.stages import Stage


def test_planning_compiles_nothing():
    code = """
        from lowgemm.cpu.codegen import compiler
        del compiler.address
        a, b = np.full((300, 200), 99), np.full((200, 100), 999, np.int16)
        print(lg.plan(a, b, a_zero=3, output=lg.Dequantize(0.5)).kernel.method)
    """
    assert python(code) == "tiled"


@pytest.mark.parametrize(
    ("a", "b", "types", "options"),
    [
        ((5, 70), (70, 9), ("float32", "float16"), {}),
        ((3, 2, 5, 70), (70, 9), ("float16", "float16"), {"dtype": np.float32}),
        ((70,), (4, 70, 9), ("uint8", "int8"), {"a_zero": 3, "output": lg.Requantize(0.1)}),
    ],
)
def test_a_problem_from_shapes_is_that_of_such_arrays(a, b, types, options):
    arrays = map(np.ones, (a, b), types)
    assert lg.Problem.from_shapes(a, b, *types, **options) == lg.plan(*arrays, **options).problem


@pytest.mark.parametrize("kernel", kernels_of("float32") + kernels_of("int8"), ids=str)
def test_a_bias_an_activation_a_gate_and_a_residual_compose_with_any_product(kernel):
    rng, dtype = seeded(kernel.name), np.int8 if "int8" in kernel.name else np.float32
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((13, 37), (37, 45)))
    b = placed(b, "columns" if kernel.method == "dots" else "rows")
    gate, residual = (placed(values(rng, x, 13, 45)) for x in (np.float16, np.float32))
    bias = values(rng, np.float32, 45)
    operations = [
        Operation("convert", option=F32),
        Operation("add", ("bias",)),
        Operation("activation", option="relu"),
        Operation("multiply", ("gate",)),
        Operation("add", ("residual",)),
        STORE,
    ]
    stage = Stage(operations, F32, bias=bias, gate=gate, residual=residual)
    expected = np.maximum(np.float32(a) @ np.float32(b) + bias, 0) * gate + residual
    assert_array_equal(lg.matmul(a, b, output=stage, kernel=kernel), expected, strict=True)


def test_top_k_composes_with_a_product_of_floats():
    lg.set_num_threads(1)
    rng, k = seeded(), 4
    a, b = (rng.integers(-99, 99, shape).astype(np.float32) for shape in ((6, 20), (20, 500)))
    records = np.full((6, HEADER + k), np.iinfo(np.int64).min)
    records[:, :HEADER] = k, 0
    stage = Stage(
        [Operation("add", ("bias",)), Operation("top", ("threshold", "heap", "index"))],
        I32,
        bias=(bias := values(rng, np.float32, 500)),
        threshold=np.full((6, 1), -(2**31), np.int32),
        heap=records.ctypes.data + np.arange(6)[:, None] * records.strides[0],
        index=np.arange(500, dtype=np.int32),
    )
    lg.matmul(a, b, output=stage)
    found = ~np.sort(records[:, HEADER:])[:, ::-1] & 0xFFFFFFFF
    assert_array_equal(found, np.argsort(-(a @ b + bias), kind="stable")[:, :k])


@dataclass(frozen=True)
class RunAll(Routine):
    run_job: RunJob

    def emit(self, f, jobs: Address, count: Value):
        with f.loop(0, count) as number:
            f.run(self.run_job, job=Ref(f, jobs + number * ctypes.sizeof(Job), Job))


def test_a_list_of_jobs_runs_in_one_call_with_no_python():
    """Three layers, each of which reads the last one's result. `ctypes` has given up the GIL."""
    rng, jobs, keep = seeded(), (Job * 3)(), []
    weights = [values(rng, np.float32, *shape) for shape in ((90, 200), (200, 300), (300, 7))]
    xs = [np.ones((50, size), np.float32) for size in (90, 200, 300, 7)]
    for job, x, weight, y in zip(jobs, xs, weights, xs[1:], strict=False):
        plan, request = lg.plan(x, weight), Request()
        plan(x, weight, y)
        [launch] = plan._context.launches.values()
        for slot, array in enumerate((x, weight, y)):
            shape, strides = array.ctypes.shape, array.ctypes.strides
            places = (array.ctypes.data, *map(ctypes.addressof, (shape, strides)))
            request.buffers[slot] = Buffer(*places, 1, 2, 4, code=code_of(formats.of(array)))
            keep += [shape, strides]
        job.slots, job.threads, job.launch = 3, 2, ctypes.addressof(Launch.from_buffer(launch))
        scratch = aligned(job.threads * launch.fields().scratch_bytes)
        job.scratch, job.scratch_stride = scratch.ctypes.data, len(scratch) // job.threads
        describe = compiler.function(Describe(Target()))
        assert describe(job=ctypes.addressof(job), request=ctypes.addressof(request))
        keep += [launch, scratch]
    for _ in range(2):
        xs[0][...] = expected = values(rng, np.float32, 50, 90)
        for weight in weights:
            expected = lg.matmul(expected, weight)
        run_all = compiler.function(RunAll(Target(), RunJob.of(Target())))
        run_all(jobs=ctypes.addressof(jobs), count=len(jobs))
        assert_array_equal(xs[-1], expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_layer_is_planned_forced_and_tuned_like_any_product(bits, monkeypatch):
    rng = seeded(bits)
    layer = lg.Linear(values(rng, np.float32, 70, 130), bits=bits, activation="gelu")
    x, out = values(rng, np.float32, 2, 9, 130), np.empty((2, 9, 70), np.float32)
    expected, plan, tuned = layer(x), layer.plan(x), layer.plan(x, tune=True)
    assert (plan.kernel.method, plan.problem.m) == ("stream", 18)
    assert next(c for c in tuned.candidates if c.kernel is tuned.kernel).seconds > 0
    assert plan(x, out=out, workspace=np.empty(plan.workspace_bytes, np.uint8)) is out
    assert_array_equal(out, expected)
    for candidate in plan.candidates:
        if candidate.reason is None:
            assert_allclose(layer.plan(x, kernel=candidate.name)(x), expected, 1e-5, 1e-5)
    with pytest.raises(lg.NoKernelError, match="does not take quantizing rows"):
        layer.plan(x, kernel="tiled")
    with pytest.raises(TypeError, match="takes no b"):
        plan(x, out)
    plan(x)
    forbid_the_general_path(monkeypatch)
    assert_array_equal(plan(x), layer(x))


@pytest.mark.parametrize("kernel", kernels_of("int8", ["stream"]), ids=str)
def test_the_layers_method_also_multiplies_plain_rows(kernel):
    rng = seeded(kernel.name)
    a, b = placed(values(rng, np.uint8, 2, 41, 203), "strided"), values(rng, np.int8, 203, 150)
    options = {"a_zero": values(rng, np.uint8, 41, 1), "b_zero": 3, "bias": b[0]}
    try:
        result = lg.matmul(a, lg.pack(b), kernel=kernel, **options)
    except lg.NoKernelError:
        pytest.skip("it reads only weights with groups")
    assert_array_equal(result, reference.matmul(a, b, **options))
