"""Optional test dependencies: Python modules, and the real gemmlowp and oneDNN from Debian."""

import ctypes
import ctypes.util
import functools
import importlib
import os
import shutil
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_PREFIX = "_ZN8gemmlowp18eight_bit_int_gemm15EightBitIntGemmEbbbiiiPKhiiS2_ii"
_OVERLOADS = {np.uint8: "PhiiiiNS0_15BitDepthSettingE", np.float32: "PffiNS0_15BitDepthSettingE"}


def _c(value, integer=ctypes.c_int):
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    if isinstance(value, str):
        return ctypes.c_char(value.encode())
    return ctypes.c_float(value) if isinstance(value, float) else integer(value)


def gemmlowp(folder):
    """Debian ships it as a static library and its source, so it is built as a shared one here."""
    source = Path("/usr/share/doc/libgemmlowp-dev/examples/eight_bit_int_gemm.cc")
    if not source.exists() or not shutil.which("g++"):
        return None
    library, include = folder / "gemmlowp.so", "/usr/include/gemmlowp/eight_bit_int_gemm"
    flags = [
        "-O2",
        "-w",
        "-shared",
        "-fPIC",
        "-march=native",
        "-DGEMMLOWP_ALLOW_SLOW_SCALAR_FALLBACK",
    ]
    subprocess.run(["g++", *flags, f"-I{include}", source, "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))

    def eight_bit_int_gemm(*args, bit_depth=0):
        loaded[_PREFIX + _OVERLOADS[args[12].dtype.type]](*map(_c, args), int(bit_depth))

    return eight_bit_int_gemm


def onednn():
    """oneDNN is row-major and subtracts its offsets, so it gets the transposed problem."""
    if not (name := ctypes.util.find_library("dnnl")):
        return None
    library, convert = ctypes.CDLL(name), functools.partial(_c, integer=ctypes.c_int64)
    if os.name == "posix":
        library.omp_set_num_threads(1)

    def sgemm(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        args = (tb, ta, n, m, k, float(alpha), b, ldb, a, lda, float(beta), c, ldc)
        assert library.dnnl_sgemm(*map(convert, args)) == 0

    def integer_gemm(name, ta, tb, mode, m, n, k, alpha, a, lda, ao, b, ldb, bo, beta, c, ldc, co):
        mode = {"C": "R", "R": "C"}.get(mode, mode)
        args = (
            tb,
            ta,
            mode,
            n,
            m,
            k,
            float(alpha),
            b,
            ldb,
            -bo,
            a,
            lda,
            -ao,
            float(beta),
            c,
            ldc,
            co,
        )
        assert library[name](*map(convert, args)) == 0

    return SimpleNamespace(
        sgemm=sgemm,
        gemm_s8u8s32=functools.partial(integer_gemm, "dnnl_gemm_u8s8s32"),
        gemm_s8s8s32=functools.partial(integer_gemm, "dnnl_gemm_s8s8s32"),
    )


def missing(package):
    """CI installs the originals, so there a missing one is a failure."""
    import pytest

    if os.environ.get("LOWGEMM_TEST_ALL"):
        pytest.fail(f"needs {package}")
    pytest.skip(f"needs {package}", allow_module_level=True)


def module(name):
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except ModuleNotFoundError:
        missing(name)
