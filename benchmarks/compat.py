"""Each compatible interface at 512 x 512 x 512, in each layout, beside `matmul` and the original.

The baseline is `matmul` on plain matrices of the same types; where the interface's storage orders
exist in NumPy, on those. The originals are Debian's libgemmlowp-dev and libdnnl2, if installed.
"""

import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

import lowgemm as lg
from lowgemm.compat import arm_gemm, gemmlowp, megdnn, mkldnn
from lowgemm.dispatch.tuning import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import originals

S = 512
rng = np.random.default_rng(0)
FLAGS = (False, True)


def data(dtype, *shape):
    return rng.integers(0, 256, shape or S * S).astype(dtype)


def view(buffer, row_major):
    return buffer.reshape(S, S) if row_major else buffer.reshape(S, S).T


def report(name, ours, plain, original=None):
    times = measure([ours, plain, *[original] * bool(original)], 25)
    theirs = f"   original takes {times[2] / times[0]:.2f}x" if original else ""
    print(f"{name:38}{1e6 * times[0]:7.0f} us {times[0] / times[1]:6.2f}x matmul{theirs}")


def time_gemmlowp(original):
    a, b = data(np.uint8), data(np.uint8)
    for ta, tb, tc in itertools.product(FLAGS, repeat=3):
        c, sums = data(np.uint8), view(data(np.int32), tc)
        args = (ta, tb, tc, S, S, S, a, -120, S, b, -130, S, c, 5, 3401, 21, S)
        report(
            f"gemmlowp {ta:d}{tb:d}{tc:d}",
            functools.partial(gemmlowp.eight_bit_int_gemm, *args),
            functools.partial(lg.matmul, view(a, ta), view(b, tb), out=sums),
            original and functools.partial(original, *args),
        )


def time_mkldnn(original):
    for name, a_type, b_type in [
        ("sgemm", "f4", "f4"),
        ("gemm_s8u8s32", "i1", "u1"),
        ("gemm_s8s8s32", "i1", "i1"),
    ]:
        a, b, co = data(a_type), data(b_type), data(np.int32, S)
        c = data("f4" if name == "sgemm" else "i4")
        for (ta, tb), alpha in [*itertools.product(["NN", "NT", "TN", "TT"], [1]), ("NN", 0.5)]:
            args = (ta, tb, "C", S, S, S, alpha, a, S, 3, b, S, -4, 0, c, S, co)
            if name == "sgemm":
                args = (ta, tb, S, S, S, alpha, a, S, b, S, 0, c, S)
            report(
                f"mkldnn {name} {ta}{tb} alpha {alpha}",
                functools.partial(getattr(mkldnn, name), *args),
                functools.partial(
                    lg.matmul, view(a, ta == "T"), view(b, tb == "T"), out=view(c, False)
                ),
                original and functools.partial(getattr(original, name), *args),
            )


def time_megdnn():
    formats = [("DEFAULT", 1), ("MK4", 4), ("MK8", 8), ("MK4_DOT", 4)]
    for (name, p), dtype, ta, tb in itertools.product(formats, (np.int8, np.float32), FLAGS, FLAGS):
        block, operator = (p,) * (p > 1), megdnn.MatrixMul(ta, tb, name)
        a = data(dtype, S // p, S // p, *block * 2)
        b = data(dtype, *(S // p, S)[:: 1 - 2 * tb], *block)
        c = operator.exec(a, b)
        plain = functools.partial(lg.matmul, view(a, not ta), view(b, not tb), out=view(c, True))
        report(
            f"megdnn {name} {dtype.__name__} {ta:d}{tb:d}",
            functools.partial(operator.exec, a, b, c),
            plain,
        )
    a, b, c = data(np.int8, 2 * S * S), data(np.int8, 2 * S * S), data(np.int32)
    plain = functools.partial(
        lg.matmul, view(a[: S * S], True), view(b[: S * S], False), out=view(c, True)
    )
    for strategy, ldc in [(megdnn.GemmS8_8x12, S), (megdnn.GemmMk4S8_8x12, 4 * S)]:
        report(
            f"megdnn {strategy.__name__}.kern",
            functools.partial(strategy().kern, a, b, S, S, S, c, ldc),
            plain,
        )


def time_arm_gemm():
    a, b, sums = data(np.int8), data(np.int8), view(data(np.int32), True)
    requantize = arm_gemm.Requantize32(data(np.int32, S), 3, 4, 5, -9, 2**30)
    for stage, ta, tb in itertools.product((None, requantize), FLAGS, FLAGS):
        gemm = arm_gemm.gemm(arm_gemm.GemmArgs(S, S, S, tr_a=ta, tr_b=tb), stage)
        c = data("i1" if stage else "i4")
        plain = functools.partial(lg.matmul, view(a, not ta), view(b, not tb), out=sums)
        report(
            f"arm_gemm {'Requantize32 ' * bool(stage)}{ta:d}{tb:d}",
            functools.partial(gemm.execute, a, b, c),
            plain,
        )


if __name__ == "__main__":
    lg.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        time_gemmlowp(originals.gemmlowp(Path(folder)))
    time_mkldnn(originals.onednn())
    time_megdnn()
    time_arm_gemm()
