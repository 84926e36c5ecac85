"""Runs the AVX-512 kernels on a CPU that has only AVX2, when this folder is on PYTHONPATH.

Their IR is compiled for AVX2, which splits the vectors, and each of AVX-512's own intrinsics gets a
body that follows Intel's description. So this tests the generators, and not LLVM's code for them.
"""

import dataclasses
import functools

from lowgemm.cpu import host
from lowgemm.cpu.codegen import Target, Value, cache, compiler, shuffles
from lowgemm.cpu.codegen.builder import Builder
from lowgemm.cpu.isa import avx2, avx512bf16, avx512popcnt
from lowgemm.model.formats import F32, I8, I16, I32, U8, U16, U32


def groups(x, y, size):
    products = x.to(I32) * y.to(I32)
    parts = (products.shuffle(range(i, x.lanes, size)) for i in range(size))
    return functools.reduce(Value.__add__, parts)


def packed(low, high, format):
    def body(f, x, y):
        block = x.lanes // 4
        order = [
            side + first + i
            for first in range(0, x.lanes, block)
            for side in (0, x.lanes)
            for i in range(block)
        ]
        return x.shuffle(order, y).max(low).min(high).to(format)

    return body


def dpbf16ps(f, acc, x, y):
    for half in (1, 0):
        a, b = (
            (each.view(U16).shuffle(range(half, 32, 2)).to(U32) << 16).view(F32) for each in (x, y)
        )
        acc = a.intrinsic("fma", b, acc)
    return acc


def lookup(f, low, indices, high):
    f.store(table := f.stack(128), shuffles.concat([low, high]))
    for lane in range(32):
        indices = indices.with_lane(
            lane, f.load(table + (indices.shuffle([lane]) & 63).to(I32) * 2, I16)
        )
    return indices


def scalef(f, x, y, *_):
    power = y.intrinsic("floor").max(-250).min(250).nearest_integer()
    first, second = (((half + 127) << 23).view(F32) for half in (power >> 1, power - (power >> 1)))
    return y.eq(y).select(x * first * second, y)


def cvtps2dq(f, x, *_):
    return (abs(x) < 2.0**31).select(x.intrinsic("roundeven").to(I32), -(2**31))


# The formats of each one's first arguments, and its body.
BODIES = {
    "vpdpbusd": ((I32, U8, I8), lambda f, acc, x, y: acc + groups(x, y, 4)),
    "vpdpwssd": ((I32, I16, I16), lambda f, acc, x, y: acc + groups(x, y, 2)),
    "pmaddw.d": ((I16, I16), lambda f, x, y: groups(x, y, 2)),
    "dpbf16ps": ((F32, U16, U16), dpbf16ps),
    "vpermi2var.hi": ((I16, I16, I16), lookup),
    "packssdw": ((I32, I32), packed(-(2**15), 2**15 - 1, I16)),
    "packsswb": ((I16, I16), packed(-128, 127, I8)),
    "packuswb": ((I16, I16), packed(0, 255, U8)),
    "cvtps2dq": ((F32,), cvtps2dq),
    "reduce": ((F32,), lambda f, x: abs(x).eq(float("inf")).select(0, x - x.intrinsic("floor"))),
    "scalef": ((F32, F32), scalef),
}


def with_bodies(routine, build=compiler.build_module):
    module = build(routine)
    names = [name for name in module.globals if name.startswith("llvm.x86.avx512")]
    for name in names:
        function = module.globals[name]
        function.linkage, f = "internal", Builder(Target(), function)
        formats, body = next(x for key, x in BODIES.items() if key in name)
        args = [
            Value(f.builder, x, format, x.type.count)
            for x, format in zip(function.args, formats, strict=False)
        ]
        f.builder.ret(body(f, *args).raw)
    # LLVM would move a `bfloat` through a library call.
    return str(module).replace("llvm.x86.avx512", "emulated").replace("x bfloat>", "x i16>")


def machine(target, triple, real=compiler._machine):
    has_avx512 = "avx512f" in target.features
    return real(
        dataclasses.replace(target, features=avx2.FEATURES) if has_avx512 else target, triple
    )


FEATURES = host.features() | {*avx512bf16.ISA.target.features, *avx512popcnt.ISA.target.features}
host.features, compiler.build_module, compiler._machine = lambda: FEATURES, with_bodies, machine
cache.read = lambda key, real=cache.read: real("emulated" + key)
cache.write = lambda key, code, real=cache.write: real("emulated" + key, code)
