"""Real calls, through Triton's real compiler and launcher, to a driver that runs nothing.

    PYTHONPATH=tests python tests/tools/cuda/launch_on_stub.py 90

The argument is a compute capability. Results are not computed: `test_cuda.py` checks those.
"""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pretend_gpu
import torch
import triton
from triton.backends.nvidia import driver as nvidia

import lowgemm as lg

# What a tile of 64 rows or more must multiply with. On sm_100, which `mma` is up to Triton.
INSTRUCTIONS = {80: "mma.sync", 89: "mma.sync", 90: "wgmma", 100: "mma"}


def install_stub(folder, generation):
    """Returns its count of launches."""
    library, headers = folder / "libcuda.so.1", Path(nvidia.__file__).with_name("include")
    source = Path(__file__).with_name("stub_driver.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library.name}", f"-I{headers}"]
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    stub = ctypes.CDLL(library)  # once it is loaded, it is what Triton finds by that name
    ctypes.c_int.in_dll(stub, "shared_bytes").value = pretend_gpu.SHARED_BYTES[generation]
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))

    pretend_gpu.install(setattr, generation)
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    return ctypes.c_int.in_dll(stub, "launches")


def check_tilings(folder, generation):
    x, scale = torch.zeros(1024, 1024, dtype=torch.int8), np.ones(1024)
    stage = lg.Dequantize(scale, row_scale=scale[:, None], dtype=torch.bfloat16)
    kernels = [each.kernel for each in lg.plan(x, x.T).candidates if each.supported]
    assert {kernel.method for kernel in kernels} == {"tiled", "split_k"}
    for kernel in kernels:
        earlier = set(folder.glob("*/multiply.ptx"))
        lg.matmul(x, x.T, output=stage, kernel=kernel)
        [ptx] = (path.read_text() for path in set(folder.glob("*/multiply.ptx")) - earlier)
        tiled = kernel.method == "tiled"
        assert (INSTRUCTIONS[generation] if tiled else "mma") in ptx, kernel
        assert ("cp.async.bulk.tensor" in ptx) == (tiled and generation >= 90), kernel
        assert "fma.rn" not in ptx, kernel


def varied_calls():
    """Between them, they take every branch that Triton settles while it compiles."""
    x = torch.zeros(128, 1024, dtype=torch.int8)
    u, sums = torch.zeros(2, 70, 1001, dtype=torch.uint8), torch.zeros(2, 70, 70, dtype=torch.int32)
    small = {"kernel": "64x64"}  # a large tile only takes longer to compile
    yield lg.matmul(x, x.T, **small)
    yield lg.matmul(x[0], x.T, dtype=np.int64)
    yield lg.matmul(x[:1, :1], x[:1, :1], bias=1, output=lg.Dequantize(0.5, activation="silu"))
    for rounding, rows, scale in [
        ("half_even", 1, 0.1),
        ("half_away", 70, 0.1),
        ("double", 1, np.full(70, 0.1)),
        ("single", 70, np.full((70, 1), 0.1)),
    ]:
        stage = lg.Requantize(scale, rounding=rounding)
        yield lg.matmul(u[:, :rows], u.mT, a_zero=3, b_zero=u[0, :, 0], output=stage, **small)
    yield lg.matmul(u.bool(), lg.pack(u.mT), out=sums, output=lg.Blend(2, 2), **small)
    bias = np.ones((70, 70), np.int8)
    yield lg.matmul(
        u[:, :9], u.mT, bias=bias[:9], out=sums[:, :9], accumulate=True, overflow="wrap"
    )
    yield lg.Linear(np.ones((70, 75)), activation="gelu")(torch.zeros(3, 75, dtype=torch.bfloat16))


def main(generation):
    with tempfile.TemporaryDirectory() as name:
        launches = install_stub(Path(name), generation)
        check_tilings(Path(name), generation)
        before = launches.value
        for _ in itertools.chain(varied_calls(), varied_calls()):  # repeats skip Triton's lookup
            assert launches.value > before
            before = launches.value
        print(f"Triton {triton.__version__}, sm_{generation}: {launches.value} launches")


if __name__ == "__main__":
    main(int(sys.argv[1]))
