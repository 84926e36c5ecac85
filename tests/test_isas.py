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
from lowgemm.cpu import catalog, host, isa
from lowgemm.cpu.attention.method import Attending
from lowgemm.cpu.binding import entry, flat_buffers, programs, progress, tensors
from lowgemm.cpu.codegen import Target, compiler
from lowgemm.cpu.methods.centred_stream import CentredStreaming
from lowgemm.cpu.methods.depthwise import Depthwise
from lowgemm.cpu.methods.dots import DotProducts
from lowgemm.cpu.methods.implicit import Implicit
from lowgemm.cpu.methods.popcount import Popcount
from lowgemm.cpu.methods.split_stream import SplitStreaming
from lowgemm.cpu.methods.stream import Streaming
from lowgemm.cpu.methods.sweep import Sweeping
from lowgemm.cpu.methods.tiled import Tiled
from lowgemm.cpu.methods.winograd import Winograd
from lowgemm.cpu.methods.winograd_stream import PairedStreaming
from lowgemm.cpu.operands.fitting_groups import FitGroups
from lowgemm.cpu.operands.rounding_weights import RoundRows, SumColumns, SumRows
from lowgemm.cpu.operands.scan import Scan
from lowgemm.cpu.program.execute import Execute
from lowgemm.cpu.runtime.borrowing import Borrow
from lowgemm.model.epilogue import Source, Window
from lowgemm.model.formats import F16, I8, I64
from lowgemm.model.ranges import Range

ISAS = {each.name: each for each in isa.ALL}
ISAS["portable"] = dataclasses.replace(ISAS["portable"], target=Target("x86_64"))
ISAS["portable on Arm"] = dataclasses.replace(ISAS["portable"], target=Target("aarch64"))

# The instruction that each tile is meant to multiply with, and how many make one step of K.
LOOPS = {
    "amx": {"int8": ("tdpbssd", 4), "bfloat16": ("tdpbf16ps", 4)},
    "avx512bf16": {"bfloat16": ("vdpbf16ps", 24)},
    "avx512popcnt": {"bits": ("vpopcntd", 24)},
    "bfdot": {"bfloat16": ("bfdot", 18)},
    "avx512vnni": {
        "int8": ("vpdpbusd", 24),
        "int8_half": ("vpdpbusd", 24),
        "int16": ("vpdpwssd", 24),
        "int16wrap": ("vpdpwssd", 24),
    },
    "avx512": {
        **{"int8": ("vpmaddwd", 24), "int16": ("vpmaddwd", 24), "int16wrap": ("vpmaddwd", 24)},
        **{"int32": ("vpmuldq", 24), "int64": ("vpmullq", 24), "float32": ("vfmadd", 24)},
        "float64": ("vfmadd", 24),
    },
    "avxvnni": {"int8": ("vpdpbusd", 12), "int16": ("vpdpwssd", 8), "int16wrap": ("vpdpwssd", 12)},
    "avx2": {
        **{"int8": ("vpmaddwd", 12), "int16": ("vpmaddwd", 8), "int16wrap": ("vpmaddwd", 12)},
        **{
            "int32": ("vpmuldq", 12),
            "int64": ("vpmuludq", 18),
            "float32": ("vfmadd", 12),
            "float64": ("vfmadd", 12),
            "bits": ("vpmaddubsw", 6),
            "int7": ("vpmaddubsw", 8),
        },
    },
    "i8mm": {"int8": ("smmla", 24)},
    "dotprod": {"int8": ("sdot", 24), "bits": ("cnt", 18)},
    "neon": {
        "int8": ("smlal", 16),
        "int16": ("sadalp", 16),
        "int32": ("smlal", 16),
        "float32": ("fmla", 24),
        "float64": ("fmla", 24),
        "bits": ("cnt", 18),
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
    "float64": "f8",
    "bfloat16": "bfloat16",
    "bits": "bits",
}


# Here B's block and the temporaries pass 16 registers, so the loop reads two vectors of B from the
# stack. Holding three groups of K, not four, spares that and takes 12% longer.
RELOADS = {("avx2", "int16", "sweep"): 2}
RELOADS["avx2", "int7", "centred"] = 5  # one vector and some addresses, beside 96 of arithmetic


def dot_of(name, family):
    return next(dot for dot in ISAS[name].dots if dot.name == family)


def driver(name, family, method=Tiled, dtype=None, **options):
    options |= {"overflow": "wrap", "dtype": "i4" if family == "int16wrap" else None}
    problem = lg.Problem.from_shapes((200, 200), (200, 200), dtype or OPERANDS[family], **options)
    if method is Winograd:
        problem = dataclasses.replace(problem, spans=(Range(0, 31), Range(0, 31)))
    if method is Popcount:
        problem = lg.Problem.from_shapes((200, 200), (200, 200))
        problem = dataclasses.replace(problem, spans=(Range(-1, 1), Range(0, 2)))
    if method is Streaming:  # without groups, it has the tile of `Tiled`
        problem = lg.Linear(np.ones((9, 200)), bits=4).plan(np.ones((200, 200), "f4")).problem
    if method in (PairedStreaming, CentredStreaming) or (method is Streaming and family == "int7"):
        problem = lg.Linear(np.ones((99, 200)), bits=7).plan(np.ones((200, 200), "f4")).problem
    if method in (Implicit, Depthwise):
        window = Window((3, 3), channels=64 if method is Implicit else 1, padded_width=64)
        problem = dataclasses.replace(
            problem, k=9 * window.channels, source=Source(method.sources[0], window=window)
        )
    if method is Attending:
        x = np.ones((200, 64), "f4")
        problem = lg.plan_attention(x, x, x, bits=8 if family == "int8" else None).problem
    return method(ISAS[name], dot_of(name, family)).schedule(problem.rounded()).driver


def inner_loop(name, family, method=Tiled):
    """The lines of the micro-kernel's busiest loop."""
    parts, (instruction, _) = driver(name, family, method).callees(), LOOPS[name][family]
    routine = parts.get("tile") or parts.get("score_tile") or parts[method.method]
    text = compiler.assembly(routine, f"{routine.target.architecture}-unknown-linux-gnu")
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?\t(?:j\w+|b\.\w+)\t\1)$", text, re.MULTILINE)
    return max((body for _, body in loops), key=lambda body: body.count(instruction)).splitlines()


def is_offered(name, family, method):
    if method is Streaming:  # whether it is depends on this machine's own layout
        return family == "int7" or (family == "int8" and not dot_of(name, family).tiled_only)
    if method is CentredStreaming:
        return family == "int7"
    if method is PairedStreaming:
        return Winograd.suits(ISAS[name], dot_of(name, family))
    if method is SplitStreaming:  # its tile is on another dot than its own
        return False
    if method is Depthwise:  # its loop has branches
        return False
    return method.suits(ISAS[name], dot_of(name, family))


def test_every_tuned_dot_has_its_instruction_listed():
    for each in isa.ALL[:-1]:
        assert set(LOOPS[each.name]) == {dot.name for dot in each.dots}


@pytest.mark.parametrize(
    ("name", "family", "method"),
    [(n, x, m) for n in LOOPS for x in LOOPS[n] for m in catalog.METHODS if is_offered(n, x, m)],
)
@pytest.mark.thorough
def test_the_inner_loop_holds_its_instruction_and_no_spills(name, family, method):
    lines, (instruction, count) = inner_loop(name, family, method), LOOPS[name][family]
    multiplies = sum(instruction in line for line in lines)
    assert multiplies == count if method is Tiled else multiplies >= 2
    on_the_stack = [line for line in lines if re.search(r"\(%rsp\)|\[sp", line)]
    assert len(on_the_stack) <= RELOADS.get((name, family, method.method), 0)
    assert not [line for line in lines if re.search(r"call|\tbl\t", line)]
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
@pytest.mark.thorough
def test_other_systems_need_no_symbol_that_we_do_not_supply(triple, name):
    each, zeros = ISAS[name], {"a_zero": 1, "b_zero": 1}
    stages = [lg.Requantize(1, rounding="double"), lg.Requantize(1, rounding="half_away")]
    stages += [lg.Dequantize(1, activation="gelu", dtype=np.float16)]
    methods = [Tiled] if each.dots[0].tiled_only else [Tiled, Sweeping, DotProducts]
    routines = [
        driver(name, "int8", m, output=s, **zeros) for m, s in zip(methods, stages, strict=False)
    ]
    if is_offered(name, "int8", Streaming):
        routines += [driver(name, "int8", Streaming), FitGroups(each.target, 5)]
        routines += [SumRows(each.target, F16), SumColumns(each.target, F16, True)]
        routines += [RoundRows(each.target, F16, I8, True, True)]
    for method in (Implicit, Depthwise, Attending, PairedStreaming):
        families = [x.name for x in each.dots if x.name in ("int8", "float32", "bfloat16")]
        routines += [
            driver(name, x, method)
            for x in families
            if is_offered(name, x, method) or (method is Depthwise and not each.dots[0].tiled_only)
        ]
    if each.name == "portable":
        parts = Execute.of(each.target), progress.Poll(each.target), Borrow.of(each.target)
        routines += [
            programs.RunProgram(each.target, *parts),
            entry.Entry.of(each.target),
            tensors.ReadTensor(each.target),
            flat_buffers.AsMatrix(each.target),
            Scan(each.target, I64),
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
