import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.dispatch import registry, tuning

A, B = values(seeded("a"), np.int8, 300, 500), values(seeded("b"), np.int8, 500, 400)
PRODUCT = reference.matmul(A, B)


class Naive(lg.Kernel):
    name, calls = "naive", 0

    def multiply(self, a, b, workspace):
        self.calls += 1
        assert len(workspace) >= 100
        return np.matmul(a, b, dtype=np.float32 if a.dtype.kind == "f" else np.int64)

    def refusal(self, problem):
        return "takes odd K only" if problem.k % 2 == 0 else None

    def recommends(self, problem):
        return problem.m < 10

    def workspace(self, problem):
        return 100


@pytest.fixture
def naive():
    kernel = Naive()
    lg.register(kernel)
    yield kernel
    lg.unregister(kernel.name)


@pytest.mark.parametrize(
    ("a", "b", "method"),
    [
        (A, B, "tiled"),
        (A[:1], B, "sweep"),
        (B[:, :1].T.copy(), A.T, "dots"),
        (A, B[:, :2], "dots"),
        (B.T, A[:2].T.copy(), "sweep"),
        (A[:1], lg.pack(B), "tiled"),
    ],
)
def test_matmul_runs_the_planned_method_for_each_kind_of_shape(a, b, method):
    plan = lg.plan(a, b)
    assert plan.kernel.method == method
    registry.launches.clear()
    assert_array_equal(lg.matmul(a, b), reference.matmul(a, b))
    assert [launch.kernel for launch in registry.launches.values()] == [plan.kernel]


def test_a_plan_says_why_each_kernel_lost():
    plan = lg.plan(A[:, ::2], B[::2, ::2])
    assert [candidate.kernel for candidate in plan.candidates] == list(lg.kernels())
    lines = dict(line.split(maxsplit=1) for line in str(plan).splitlines()[2:])
    assert lines["portable_int32_tiled"] == "is for wider types"
    assert lines[plan.kernel.name].startswith("chosen")
    assert lines["portable_int8_sweep"].startswith("needs a row-major B")
    assert lines["portable_float32_tiled"] == "does not multiply int8"
    assert lines["portable_int8_tiled"].endswith("x as long")


def test_select_filters():
    def chosen(**options):
        return lg.plan(A, B, kernel=lg.Select(**options)).kernel

    assert chosen(name="portable", method="dots").name == "portable_int8_dots"
    assert str(chosen(require="naive").isa) == "portable"
    assert chosen(require=[lg.Attribute.REPRODUCIBLE]) is chosen()
    needed = chosen().workspace(lg.plan(A, B).problem)
    assert chosen(workspace_limit=needed) is chosen()
    assert chosen(workspace_limit=needed - 1) is not chosen()
    assert lg.plan(A, B, kernel=lg.Select(workspace_limit=needed)).workspace_bytes == needed
    with pytest.raises(lg.NoKernelError, match=r"portable_int8_tiled +is NAIVE"):
        chosen(name="portable", exclude=lg.Attribute.NAIVE)
    with pytest.raises(lg.NoKernelError, match="over the limit of 0"):
        chosen(workspace_limit=0)
    with pytest.raises(ValueError, match=r"require takes attributes .* got 'fast'"):
        chosen(require="fast")


def test_a_forced_kernel_is_checked_like_any_other():
    for kernel in ("portable_int8_sweep", lg.plan(A, B, kernel="portable_int8_sweep").kernel):
        with pytest.raises(lg.NoKernelError, match="needs a row-major B"):
            lg.matmul(A, np.asfortranarray(B), kernel=kernel)
        with pytest.raises(lg.NoKernelError, match="does not multiply int16"):
            lg.matmul(A * np.int16(9), B, kernel=kernel)


def test_a_name_finds_exactly_its_kernel_in_another_process():
    names = [kernel.name for kernel in lg.kernels()]
    assert all(sum(name in other for other in names) == 1 for name in names)
    name = lg.plan(A, B, kernel="dots").kernel.name
    assert (
        python(f"x = np.eye(9, dtype='i1'); print(lg.plan(x, x, kernel={name!r}).kernel)") == name
    )


def test_a_plan_binds_its_options_and_takes_new_operands():
    options = {"a_zero": 3, "output": lg.Requantize(1e-3)}
    plan = lg.plan(A, B, **options)
    for a in (A, A[::-1].copy(), A[:7].tolist()):
        assert_array_equal(plan(a, B), reference.matmul(a, B, **options))
    with pytest.raises(TypeError, match="unexpected keyword argument 'zero'"):
        lg.plan(A, B, zero=1)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_callers_workspace_is_all_the_memory_that_a_plan_uses(threads):
    lg.set_num_threads(threads)
    plan, out = lg.plan(A, B), np.empty_like(PRODUCT)
    memory = np.full(plan.workspace_bytes + 2, 7, np.uint8)
    plan(A, B)
    lg.release()
    tracemalloc.start()
    plan(A, B, out, memory[1:-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000
    assert_array_equal(out, PRODUCT)
    assert memory[0] == memory[-1] == 7
    assert (memory != 7).any()
    assert_array_equal(plan(A, B, workspace=bytearray(plan.workspace_bytes // threads)), PRODUCT)


def test_a_bad_workspace_is_refused():
    plan, out = lg.plan(A, B), PRODUCT.copy()
    for workspace, error, message in [
        (bytearray(10), ValueError, "workspace has 10 bytes"),
        (bytes(1 << 20), ValueError, "writable"),
        (np.empty(1 << 21, np.uint8)[::2], TypeError, "contiguous"),
        (out, ValueError, "overlaps"),
    ]:
        with pytest.raises(error, match=message):
            plan(A, B, out, workspace)
    assert_array_equal(out, PRODUCT)


def test_tuning_follows_the_clock_and_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWGEMM_CACHE_DIR", str(tmp_path))
    measure, out = tuning.measure, np.zeros_like(PRODUCT)
    monkeypatch.setattr(tuning, "measure", lambda calls, clock: [*measure(calls, 1)[:-1], 1e-9])
    plan = lg.plan(A, B, out=out, accumulate=True, tune=True)
    assert not out.any()
    assert plan.kernel is [c for c in plan.candidates if c.seconds][-1].kernel
    assert "chosen: measured" in str(plan)
    assert_array_equal(plan(A, B), PRODUCT)
    monkeypatch.delattr(tuning, "measure")
    assert lg.plan(A, B, out=out, accumulate=True, tune=True).kernel is plan.kernel


def test_a_registered_kernel_joins_the_same_selection(naive):
    assert naive in lg.kernels()
    for m, k, kernel, calls in [
        (5, 20, None, 0),
        (5, 19, None, 1),
        (11, 19, None, 1),
        (11, 19, "naive", 2),
    ]:
        a, b = A[:m, :k], B[:k]
        assert_array_equal(lg.matmul(a, b, kernel=kernel), reference.matmul(a, b), strict=True)
        assert naive.calls == calls
    with pytest.raises(lg.NoKernelError, match="takes odd K only"):
        lg.matmul(A, B, kernel="naive")


def test_a_registered_kernel_gets_the_rest_of_the_contract(naive):
    a, b = A[:8, :19].reshape(2, 4, 19), B[:19, :7]
    options = {"a_zero": a[..., :1], "b_zero": b[0], "bias": b[1], "output": lg.Requantize(1e-3)}
    assert_array_equal(lg.matmul(a, lg.pack(b), **options), reference.matmul(a, b, **options))
    assert_allclose(lg.matmul(np.float32(a), np.float32(b), bias=0.5), reference.matmul(a, b) + 0.5)
    with pytest.raises(OverflowError):
        lg.matmul(a, b, dtype=np.int8)
    assert naive.calls == 6  # two matrices each


def test_bad_registrations():
    with pytest.raises(TypeError, match="defines multiply"):
        lg.register(lg.Kernel())
    with pytest.raises(ValueError, match="no built-in one has"):
        lg.register(type("Clash", (Naive,), {"name": "portable_int8_tiled"})())
