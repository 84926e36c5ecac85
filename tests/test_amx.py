"""AMX's tile and its selection, without AMX.

The model stands in for five instructions, as Intel's manual describes them. It tests the
addressing, padding and edges around them, and says nothing of the hardware.
"""

import dataclasses
import itertools

import numpy as np
import pytest
from support import BYTE_TYPES, check, placed, python, seeded, values

import lowgemm as lg
from lowgemm.cpu import host
from lowgemm.cpu.codegen.values import I8, I32, U8
from lowgemm.cpu.isa import amx, avx512vnni
from lowgemm.cpu.kernels.tiled import Tiled

pytestmark = pytest.mark.skipif("avx512vnni" not in host.features(), reason="needs AVX-512 VNNI")


class Model(amx.Tdpb):
    def ask_permission(self):
        return None

    def emit_tile(self, f, *args):
        f.tiles = f.stack(8 * 1024)
        super().emit_tile(f, *args)

    def instruction(self, f, name, registers, *args):
        if not registers:
            return
        with f.loop(0, 16) as row:
            first, *others = (f.tiles + 1024 * r for r in registers)
            line = first + row * 64
            if name == "tilezero":
                f.store(line, f.constant(0, I32, 16))
            elif name == "tileloadd64":
                f.store(line, f.load(args[0] + row * args[1], I32, 16))
            elif name == "tilestored64":
                f.store(args[0] + row * args[1], f.load(line, I32, 16))
            else:
                a_type, b_type = (I8 if sign == "s" else U8 for sign in name[4:6])
                with f.loop(0, 64) as k:
                    a = f.load(others[0] + row * 64 + k, a_type).to(I32)
                    b = f.load(others[1] + k // 4 * 64 + k % 4, b_type, 16, stride=f.constant(4))
                    f.store(line, f.load(line, I32, 16) + a * b.to(I32))


KERNEL = Tiled(avx512vnni.ISA, Model(*dataclasses.astuple(amx.ISA.dots[0])))


@pytest.mark.parametrize("types", list(itertools.product(BYTE_TYPES[:2], repeat=2)))
def test_the_tile_on_a_model_of_the_instructions(types):
    rng = seeded(str(types))
    for m, n in itertools.product((1, 16, 17, 33, 48, 130), (1, 16, 31, 33, 64, 113)):
        k = rng.choice([0, 1, 63, 64, 65, 200])
        a, b = placed(values(rng, types[0], m, k)), placed(values(rng, types[1], k, n))
        check(KERNEL, a, b, placed(np.ones((m, n), np.int32)))
    a, b = values(rng, types[0], 40, 4500), values(rng, types[1], 4500, 70)
    check(KERNEL, a, b)
    check(KERNEL, a, b, a_zero=3, b_zero=b[0], output=lg.Requantize(1e-5))


SELECT = """
    from lowgemm.cpu import host
    from lowgemm.cpu.isa import amx
    features, asked = host.features() | {{"amx-tile", "amx-int8"}}, []
    host.features, amx.permitted = lambda: features, lambda: asked.append(1) or {allowed}
    b = lg.pack(np.ones((999, 999), np.int8))
    plan = lg.plan(np.ones(({rows}, 999), np.int8), b)
    print(plan.kernel.isa, plan.problem.packed, bool(asked))
"""


@pytest.mark.parametrize(
    ("cap", "rows", "allowed", "expected"),
    [
        ("", 500, True, "avx512vnni True False"),  # it has never run, so it is not a default
        ("amx", 500, True, "amx True True"),
        ("amx", 500, False, "avx512vnni True True"),
        ("amx", 4, True, "avx512vnni True False"),
    ],
)
def test_when_it_is_chosen_and_when_permission_is_asked(cap, rows, allowed, expected):
    assert python(SELECT.format(rows=rows, allowed=allowed), LOWGEMM_ISA=cap) == expected
