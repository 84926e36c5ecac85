"""AMX's real machine code, on a CPU that has it or on the emulator that `.ci/amx` preloads."""

import ctypes
import itertools
import signal
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import BYTE_TYPES, ONLY_ISA, check, placed, posix_only, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu import isa
from lowgemm.model.formats import I8
from lowgemm.model.weights import Weights

KERNEL = next((kernel for kernel in lg.kernels() if kernel.name == "amx_int8_tiled"), None)
EMULATED = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "amx_multiplies")

pytestmark = pytest.mark.skipif(not KERNEL and ONLY_ISA != "amx", reason="needs AMX, or .ci/amx")
emulated_only = pytest.mark.skipif(not EMULATED, reason="needs the emulator")


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"amx_{name}").value


@pytest.fixture(autouse=True)
def tiles_are_released():
    """A thread that kept them would make each of its context switches save 8 KB more."""
    yield
    assert not EMULATED or counter("configured_threads") == 0


@pytest.fixture
def uses_amx():
    before = EMULATED and counter("multiplies")
    yield
    assert not EMULATED or counter("multiplies") > before


def operands(m=300, n=200, k=400):
    return values(seeded(m), np.uint8, m, k), values(seeded(n), np.int8, k, n)


@pytest.mark.parametrize("types", list(itertools.product(BYTE_TYPES[:2], repeat=2)))
def test_every_edge_of_the_tile(types, uses_amx):
    rng = seeded(str(types))
    for m, n in itertools.product((1, 16, 17, 33, 48, 130), (1, 16, 31, 33, 64, 113)):
        k = rng.choice([0, 1, 63, 64, 65, 200])
        a, b = placed(values(rng, types[0], m, k)), placed(values(rng, types[1], k, n))
        check(KERNEL, a, b, placed(np.ones((m, n), np.int32)))
    a, b = values(rng, types[0], 40, 4500), values(rng, types[1], 4500, 70)
    check(KERNEL, a, b)
    check(KERNEL, a, b, a_zero=3, b_zero=b[0], output=lg.Requantize(1e-5))


def test_it_is_the_default_except_for_few_rows():
    a, b = operands()
    packed = lg.pack(b)
    assert isa.best() is isa.packer(I8)[0] is KERNEL.isa
    assert lg.plan(a, b).kernel is lg.plan(a, packed).kernel is KERNEL
    few = lg.plan(a[:4], packed)
    assert (str(few.kernel.isa), few.problem.packed) == ("avx512vnni", True)
    assert_array_equal(few(a[:4], packed), reference.matmul(a[:4], b))


def test_workers_and_callers_each_have_their_own_tiles(uses_amx):
    lg.set_num_threads(4)
    a, b = operands(700, 600, 900)
    expected, right = reference.matmul(a, b), []
    seen = EMULATED and counter("threads_seen")
    lg.release()
    for _ in range(10):
        assert_array_equal(lg.matmul(a, b), expected)
    assert not EMULATED or counter("threads_seen") >= seen + 2

    callers = [
        threading.Thread(target=lambda: right.append(np.array_equal(lg.matmul(a, b), expected)))
        for _ in range(3)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, callers))
    assert right == [True] * 3


def test_linear(uses_amx):
    x, weight = values(seeded(), "f4", 77, 203), values(seeded(1), "f4", 130, 203)
    layer = lg.Linear(weight, activation="gelu")
    expected = reference.linear(Weights.from_state(layer.state_dict()), x)
    assert_allclose(layer(x), expected, rtol=0, atol=1e-4)
    assert_array_equal(layer(x[:1]), layer(x)[:1])  # one row runs on VNNI


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_topk(metric, uses_amx):
    queries, corpus = values(seeded(), np.int8, 70, 200), values(seeded(1), np.int8, 3000, 200)
    actual = lg.topk(queries, corpus, 5, metric=metric)
    assert_array_equal(actual, reference.topk(queries, corpus, 5, metric))


@posix_only
def test_a_signal_handler_may_use_the_tiles_in_the_middle_of_a_call():
    lg.set_num_threads(1)
    (a, b), right = operands(), []
    expected, ones = reference.matmul(a, b), np.broadcast_to(np.int8(1), (6000, 10**6))

    def handler(*_):
        right.append(np.array_equal(lg.matmul(a, b, kernel=KERNEL), expected))
        if len(right) == 4:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.2)

    lg.matmul(a, b, kernel=KERNEL)
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            lg.matmul(ones, ones.T, overflow="wrap", kernel=KERNEL)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert right == [True] * 4


@posix_only
def test_a_forked_child_keeps_the_permission():
    code = """
        import os
        x = np.ones((99, 99), np.int8)
        lg.matmul(x, x, kernel="amx")
        if not os.fork():
            os._exit(int(lg.matmul(x, x, kernel="amx")[0, 0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code) == "99"


@emulated_only
@pytest.mark.parametrize("cap", ["", "amx"])
@pytest.mark.parametrize(
    ("fault", "reason"), [("refuse", "refused permission"), ("miscount", "came out wrong")]
)
def test_everything_falls_back_to_vnni(cap, fault, reason):
    code = """
        import ctypes
        from lowgemm.cli import info
        from lowgemm.cpu import isa
        from lowgemm.model.formats import I8
        x = np.ones((300, 300), np.int8)
        print(isa.best(), isa.packer(I8)[0], lg.plan(x * 99, lg.pack(x * 99)).kernel.isa)
        multiplies = ctypes.c_long.in_dll(ctypes.CDLL(None), "amx_multiplies")
        multiplies.value = 0
        assert (lg.matmul(x, x) == 300).all() and (lg.topk(x, x, 1)[0] == 300).all()
        assert np.allclose(lg.Linear(x * 1.0)(np.float32(x)), 300, 0.01)
        assert not multiplies.value
        print(info.report())
    """
    printed = python(code, AMX_FAULT=fault, LOWGEMM_ISA=cap)
    assert printed.startswith(" ".join(["avx512vnni"] * 3))
    assert reason in printed


@emulated_only
def test_a_lower_cap_neither_asks_for_amx_nor_tries_it():
    code = """
        import ctypes
        from lowgemm.cpu.isa import amx
        amx.permitted = None
        lg.matmul(*np.ones((2, 99, 99), np.int8))
        print(ctypes.c_long.in_dll(ctypes.CDLL(None), "amx_threads_seen").value)
    """
    assert python(code, LOWGEMM_ISA="avx512vnni") == "0"
