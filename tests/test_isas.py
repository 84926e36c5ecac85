"""Every instruction set, compiled for its own CPU whatever this one is."""

import dataclasses
import re
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import originals
import pytest
from support import python

import lowgemm as lg
from lowgemm.cpu import host, isa
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.kernels.dots import DotProducts
from lowgemm.cpu.kernels.scan import Scan
from lowgemm.cpu.kernels.sweep import Sweeping
from lowgemm.cpu.kernels.tiled import Tiled
from lowgemm.cpu.runtime import entry, pool, tensors, windows

ISAS = {each.name: each for each in isa.ALL}
ISAS["portable"] = dataclasses.replace(ISAS["portable"], target=Target("x86_64"))
ISAS["portable on Arm"] = dataclasses.replace(ISAS["portable"], target=Target("aarch64"))

# The instruction that each tile is meant to multiply with, and how many make one step of K.
LOOPS = {
    "amx": {"int8": ("tdpbssd", 4)},
    "avx512vnni": {
        "int8": ("vpdpbusd", 24),
        "int8_half": ("vpdpbusd", 24),
        "int16": ("vpdpwssd", 24),
        "int16wrap": ("vpdpwssd", 24),
    },
    "avx512": {
        **{"int8": ("vpmaddwd", 24), "int16": ("vpmaddwd", 24), "int16wrap": ("vpmaddwd", 24)},
        **{"int32": ("vpmuldq", 24), "int64": ("vpmullq", 24), "float32": ("vfmadd", 24)},
    },
    "avxvnni": {"int8": ("vpdpbusd", 12), "int16": ("vpdpwssd", 8), "int16wrap": ("vpdpwssd", 12)},
    "avx2": {
        **{"int8": ("vpmaddwd", 12), "int16": ("vpmaddwd", 8), "int16wrap": ("vpmaddwd", 12)},
        **{
            "int32": ("vpmuldq", 12),
            "int64": ("vpmuludq", 18),
            "float32": ("vfmadd", 12),
            "int7": ("vpmaddubsw", 8),
        },
    },
    "i8mm": {"int8": ("smmla", 24)},
    "dotprod": {"int8": ("sdot", 24)},
    "neon": {
        "int8": ("smlal", 16),
        "int16": ("sadalp", 16),
        "int32": ("smlal", 16),
        "float32": ("fmla", 24),
    },
    "portable": {"int8": ("pmaddwd", 8), "float32": ("mulps", 8)},
}
OPERANDS = {
    "int7": "?",
    "int8": "i1",
    "int8_half": "i1",
    "int16": "i2",
    "int16wrap": "i2",
    "int32": "i4",
    "int64": "i8",
    "float32": "f4",
}


def driver(name, family, method=Tiled, dtype=None, **options):
    each = ISAS[name]
    kernel = method(each, next(dot for dot in each.dots if dot.name == family))
    x = np.empty((200, 200), dtype or OPERANDS[family])
    x[...] = np.iinfo(x.dtype).min if x.dtype.kind == "i" else 0
    problem = lg.plan(
        x, x, overflow="wrap", dtype="i4" if family == "int16wrap" else None, **options
    ).problem
    return kernel.schedule(problem.rounded()).driver


def inner_loop(name, family):
    """The lines of the tile's busiest loop."""
    tile, (instruction, _) = driver(name, family).tile, LOOPS[name][family]
    text = compiler.assembly(tile, f"{tile.target.architecture}-unknown-linux-gnu")
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?\t(?:j\w+|b\.\w+)\t\1)$", text, re.MULTILINE)
    return max((body for _, body in loops), key=lambda body: body.count(instruction)).splitlines()


def test_every_tuned_dot_has_its_instruction_listed():
    for each in isa.ALL[:-1]:
        assert set(LOOPS[each.name]) == {dot.name for dot in each.dots}


@pytest.mark.parametrize(("name", "family"), [(n, family) for n in LOOPS for family in LOOPS[n]])
def test_the_inner_loop_holds_its_instruction_and_no_spills(name, family):
    lines, (instruction, count) = inner_loop(name, family), LOOPS[name][family]
    assert sum(instruction in line for line in lines) == count
    assert not [line for line in lines if re.search(r"\(%rsp|\[sp|call|\tbl\t", line)]
    if name in ("avx2", "avxvnni"):
        assert not [line for line in lines if "zmm" in line]


@pytest.mark.parametrize(
    ("name", "family", "cpu", "pipes"),
    [
        ("dotprod", "int8", "neoverse-n1", 2),
        ("dotprod", "int8", "neoverse-v2", 4),
        ("i8mm", "int8", "neoverse-v2", 4),
        ("neon", "float32", "neoverse-n1", 2),
        ("neon", "float32", "neoverse-v2", 4),
    ],
)
def test_modelled_use_of_arms_pipes(name, family, cpu, pipes):
    tool = shutil.which("llvm-mca-19") or originals.missing("llvm-19")
    *body, _branch = inner_loop(name, family)
    command = [tool, "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=1000"]
    report = subprocess.run(
        command, input="\n".join(body), capture_output=True, text=True, check=True
    )
    cycles = int(re.search(r"Total Cycles: +(\d+)", report.stdout)[1]) / 1000
    use = LOOPS[name][family][1] / pipes / cycles
    print(f"{name} {family} on {cpu}: {use:.1%}")
    assert use >= 0.9


def undefined_symbols(code):
    """From an ELF or Mach-O object's own symbol table."""
    if code[:4] == b"\x7fELF":
        sections = {
            s.name(): s.data() for s in llvm.ObjectFileRef.from_data(code).sections() if s.size()
        }
        table = np.frombuffer(sections[b".symtab"], "u4,u1,u1,u2,u8,u8")
        names, starts = sections[b".strtab"], table["f0"][table["f3"] == 0]
    else:
        command = re.search(rb"\x02\0\0\0\x18\0\0\0(.{16})", code, re.DOTALL)[1]  # LC_SYMTAB
        offset, count, strings, _ = np.frombuffer(command, "u4")
        table = np.frombuffer(code, "u4,u1,u1,u2,u8", count, offset)
        names, starts = code[strings:], table["f0"][table["f1"] == 1] + 1  # without the underscore
    return {names[start:].split(b"\0")[0].decode() for start in starts} - {
        "",
        "_GLOBAL_OFFSET_TABLE_",
    }


def with_callees(routines):
    return {x for routine in routines for x in {routine} | with_callees(routine.callees().values())}


@pytest.mark.parametrize(
    ("triple", "name"),
    [
        *(
            ("arm64-apple-macosx11", name)
            for name in ("i8mm", "dotprod", "neon", "portable on Arm")
        ),
        *(("x86_64-pc-windows-msvc", name) for name in ("amx", "avx512vnni", "avx2", "portable")),
    ],
)
def test_other_systems_need_no_symbol_that_we_do_not_supply(triple, name):
    each, zeros = ISAS[name], {"a_zero": 1, "b_zero": 1}
    stages = [lg.Requantize(1, rounding="double"), lg.Requantize(1, rounding="half_away")]
    stages += [lg.Dequantize(1, activation="gelu", dtype=np.float16)]
    methods = [Tiled] if each.dots[0].tiled_only else [Tiled, Sweeping, DotProducts]
    routines = [
        driver(name, "int8", m, output=s, **zeros) for m, s in zip(methods, stages, strict=False)
    ]
    if each.name == "portable":
        routines += [
            entry.routine(each.target),
            pool.Dismiss(each.target),
            tensors.OnTensors(each.target),
            windows.Window(each.target),
            Scan(each.target, np.dtype("i8")),
        ]
        routines += [driver(name, "float32", dtype="f2"), driver(name, "int64")]
    for routine in with_callees(routines):
        needed = undefined_symbols(compiler.compile_object(routine, triple))
        assert needed or not routine.callees()
        assert needed <= {*routine.callees(), *routine.imports()}


def test_a_cap_leaves_only_what_it_includes():
    show = "print(*dict.fromkeys(str(kernel.isa) for kernel in lg.kernels()))"
    assert python(show, LOWGEMM_ISA="portable") == "portable"
    if "avx2" in host.features():
        assert python(show, LOWGEMM_ISA="avx2") == "avx2 portable"


@pytest.mark.parametrize(
    ("cap", "cause"),
    [
        ("sse9", "is not a known"),
        ("neon" if "avx" in host.features() else "amx", "needs instructions"),
    ],
)
def test_a_cap_that_cannot_be_met_is_an_error(cap, cause):
    code = """
        try:
            lg.matmul(np.ones(3, np.int8), np.ones(3, np.int8))
        except ValueError as error:
            print(error)
    """
    assert python(code, LOWGEMM_ISA=cap).startswith(f"LOWGEMM_ISA={cap!r} {cause}")
