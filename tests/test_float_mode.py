"""No result depends on the rounding mode of the calling thread, or on whether it flushes."""

import contextlib
import ctypes
import platform
import sys

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import python, seeded, values

import lowgemm as lg
from lowgemm.model.stages import ROUNDINGS

LIBM = ctypes.CDLL({"win32": "ucrtbase", "linux": "libm.so.6"}.get(sys.platform))
UNIT = 0x100 if sys.platform == "win32" else 0x400 if "x86" in platform.machine() else 0x400000


@contextlib.contextmanager
def rounding(number):
    assert not LIBM.fesetround(number * UNIT)
    try:
        yield
        assert LIBM.fegetround() == number * UNIT
    finally:
        LIBM.fesetround(0)


def calls():
    rng = seeded()
    a, b, scale = values(rng, np.int8, 200, 300), values(rng, np.int8, 300, 250), rng.random(250)
    x, small, w = values(rng, "f4", 200, 300), scale / 3000, values(rng, "f8", 70, 300)
    return [
        *(lambda r=r: lg.matmul(a, b, output=lg.Requantize(small, rounding=r)) for r in ROUNDINGS),
        lambda: lg.matmul(a, b, output=lg.Dequantize(scale, bias=scale, dtype=np.float16)),
        lambda: lg.matmul(a, b, output=lg.Blend(0.3, offset=scale)),
        lambda: lg.matmul(x, x.T, bias=scale[:200]),
        lambda: lg.quantize(w, axis=0, symmetric=False).dequantize(),
        lambda: lg.Linear(w, scale[:70], activation="gelu")(w),
        lambda: lg.Linear(w, bits=4).dequantize(),
        lambda: lg.topk(a, b.T, 5, metric="cosine")[0],
    ]


@pytest.mark.parametrize("mode", [1, 2, 3])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_rounding_mode(mode, threads):
    lg.set_num_threads(threads)
    for call in calls():
        expected = call()
        with rounding(mode):
            lg.release()  # new workers inherit the mode
            changed = call()
        assert_array_equal(changed, expected)
        assert_array_equal(call(), expected)


def test_code_that_is_compiled_under_another_mode(tmp_path):
    code = """
        import ctypes, hashlib
        a = np.arange(-120, 120, dtype=np.int8)[:, None]
        stage, libm = lg.Dequantize(2**-5, activation="gelu_tanh"), ctypes.CDLL({name!r})
        libm.fesetround({mode})
        print(hashlib.sha256(lg.matmul(a, np.int8([1]), output=stage)).hexdigest())
    """
    changed = python(code.format(name=LIBM._name, mode=UNIT), LOWGEMM_CACHE_DIR=tmp_path)
    assert changed == python(code.format(name=LIBM._name, mode=0))


@pytest.mark.parametrize("threads", [1, 3])
def test_flushing_subnormal_numbers(threads):
    torch = originals.module("torch")
    lg.set_num_threads(threads)
    a, b = np.full((300, 256), 2.0**-140, np.float32), np.full((256, 300), 0.25, np.float32)
    ones, expected = np.ones((300, 256), np.int8), np.full((300, 300), 2.0**-134, np.float32)
    lg.matmul(a, b)
    assert torch.set_flush_denormal(True)
    try:
        results = [lg.matmul(a, b), lg.matmul(ones, ones.T, output=lg.Dequantize(2.0**-142))]
        assert not (a + a).view(np.int32).any()  # the caller's own setting stays
    finally:
        torch.set_flush_denormal(False)
    for result in results:
        assert_array_equal(result, expected)
