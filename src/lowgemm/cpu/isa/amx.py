"""AMX: Intel servers since Sapphire Rapids. It shares VNNI's panels, and leaves few rows to it."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass, replace

import numpy as np

from lowgemm.cpu.codegen import Address, Function, Operand, Routine, Value, compiler
from lowgemm.cpu.isa import avx512bf16, avx512vnni
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.model.formats import I8, I32, U8, Format

_SIDE, _ROW_BYTES = 16, 64  # of a tile register: 16 x 16 sums, or 16 x 64 bytes
_LANE = 4  # the bytes of one column in a row of B
_A, _B = 4, 6  # two registers each; the sums are in registers 0 to 3


def permitted() -> bool:
    """Linux saves the tile registers only for a process that has asked, and it may say no."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    call = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(*call)


class Tiles(Dot):
    """The tile on AMX's registers, whose rows hold 64 bytes of K."""

    tiled_only = own_tile = any_signs = True
    row_unit = _SIDE
    min_rows = 8  # under this, VNNI keeps up with the cache and need not copy A
    overrun = _SIDE * 4 * _ROW_BYTES  # K is read in whole registers; A is zero out there

    def step_cycles(self, rows: int, vectors: int) -> float:
        return -(-rows // _SIDE) * vectors * 1.3  # 16 cycles for 16 groups, and the loads

    def mnemonic(self, a_type: Format, b_type: Format) -> str:
        return "tdpb" + "".join("s" if format == I8 else "u" for format in (a_type, b_type)) + "d"

    def instruction(
        self, f: Function, name: str, registers: tuple[int, ...], *args: Operand
    ) -> None:
        f.call(f"llvm.x86.{name}", None, *(f.constant(r, I8) for r in registers), *args)

    def begin(self, f: Function) -> None:
        # Palette 1, then the bytes in each register's rows as uint16, then the numbers of rows.
        config = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[_SIDE] * 8, *[0] * 8]
        f.store(address := f.stack(len(config)), f.constant(config, U8))
        self.instruction(f, "ldtilecfg", (), address)

    def end(self, f: Function) -> None:
        self.instruction(f, "tilerelease", ())

    def emit_tile(self, f: Function, t: TileCall, a_type: Format, b_type: Format) -> None:
        dot, depth = self.mnemonic(a_type, b_type), t.depth * a_type.itemsize
        b_stride, spill = t.columns.round_up(_SIDE) * _LANE, f.stack(_SIDE * _ROW_BYTES)
        with f.loop(0, t.columns, 2 * _SIDE) as first:
            is_tall, is_wide = t.rows > _SIDE, t.columns - first > _SIDE
            for shape in f.switch(is_tall.select(2, 0) + is_wide.select(1, 0), range(4)):
                pairs = [(i, j) for i in range(shape // 2 + 1) for j in range(shape % 2 + 1)]
                for i, j in pairs:
                    self.instruction(f, "tilezero", (2 * i + j,))
                for span in f.spans(depth, [_ROW_BYTES] * self.needs_zeros, _ROW_BYTES):
                    k = span.start
                    for i, j in pairs:
                        if j == 0:
                            a = t.a + t.a_stride * (i * _SIDE) + k
                            self.instruction(f, "tileloadd64", (_A + i,), a, t.a_stride)
                        if i == 0:
                            b = t.panel + k // _LANE * b_stride + (first + j * _SIDE) * _LANE
                            rows = self._ending_in_zeros(f, b, b_stride, span.count, spill)
                            self.instruction(f, "tileloadd64", (_B + j,), *rows)
                        self.instruction(f, dot, (2 * i + j, _A + i, _B + j))
                for i, j in pairs:
                    self._store(f, t, 2 * i + j, i * _SIDE, first + j * _SIDE, spill)

    def _ending_in_zeros(
        self, f: Function, b: Value, stride: Value, left: Value | None, copy: Value
    ) -> tuple[Value, Value]:
        """The address and stride of B's rows, copied if what lies past K could be a NaN."""
        if left is None or not self.needs_zeros:
            return b, stride
        with f.loop(0, _SIDE) as i:
            count = (i * _LANE < left).select(_SIDE, 0)
            f.store(copy + i * _ROW_BYTES, f.load(b + i * stride, I32, _SIDE, count=count))
        return copy, f.constant(_ROW_BYTES)

    def _store(
        self, f: Function, t: TileCall, register: int, row: int, column: Value, spill: Value
    ) -> None:
        corner = t.sums + t.sums_stride * row + column * I32.itemsize
        rows, count = (t.rows - row).min(_SIDE), (t.columns - column).min(_SIDE)
        for whole in f.either(rows.eq(_SIDE) & count.eq(_SIDE) & t.add.eq(0)):
            where = (corner, t.sums_stride) if whole else (spill, _ROW_BYTES)
            self.instruction(f, "tilestored64", (register,), *where)
            if not whole:
                with f.loop(0, rows) as i:
                    address = corner + i * t.sums_stride
                    earlier = f.load(address, self.sums, _SIDE, count=t.add.ne(0).select(count, 0))
                    total = earlier + f.load(spill + i * _ROW_BYTES, self.sums, _SIDE)
                    f.store(address, total, count=count)


class Tdpb(Tiles, avx512vnni.Vpdpbusd): ...


class Tdpbf16ps(Tiles, avx512bf16.Vdpbf16ps):
    def mnemonic(self, a_type: Format, b_type: Format) -> str:
        return "tdpbf16ps"


_DOTS = tuple(x(lanes=_SIDE, rows=2 * _SIDE, vectors=4, cycles=0.5) for x in (Tdpb, Tdpbf16ps))


@dataclass(frozen=True)
class TrialProduct(Routine):
    """The kernels' own tile, on a product just large enough to use all eight registers."""

    dot: Dot

    size, depth = 2 * _SIDE, 2 * _ROW_BYTES

    def emit(self, f: Function, a: Address, panel: Address, sums: Address) -> None:
        size, depth, zero = map(f.constant, (self.size, self.depth, 0))
        b_type = self.dot.factor(I8)
        call = TileCall(
            rows=size,
            columns=size,
            depth=depth,
            a=a,
            a_stride=depth * b_type.itemsize,
            panel=panel,
            sums=sums,
            sums_stride=size * I32.itemsize,
            add=zero,
            column_sums=zero,
            weight=zero,
        )
        self.dot.begin(f)
        self.dot.emit_tile(f, call, self.dot.partner(b_type), b_type)
        self.dot.end(f)

    def is_right(self) -> bool:
        # Every byte occurs. 257 is prime, so that no two rows or columns are alike.
        pattern = np.arange(self.size * self.depth) % 257
        a = pattern.astype(np.uint8).reshape(self.size, self.depth)
        b = (pattern * 3).astype(np.int8).reshape(self.depth, self.size)
        given = [a, b.reshape(-1, self.dot.group, self.size).swapaxes(1, 2).copy()]
        if self.dot.sums.is_float:  # bytes are exact in bfloat16, and these sums in float32
            given = [(x.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16) for x in given]
        sums = np.zeros((self.size, self.size), self.dot.sums.dtype)
        left, panel, to = (x.ctypes.data for x in (*given, sums))
        compiler.function(self)(a=left, panel=panel, sums=to)
        return np.array_equal(sums, a.astype(np.int32) @ b)


class Amx(Isa):
    def refusal(self) -> str | None:
        if not permitted():
            return "the operating system refused permission"
        is_right = all(TrialProduct(self.target, dot).is_right() for dot in self.dots)
        return None if is_right else "a trial product came out wrong"


_FEATURES = (*avx512bf16.ISA.target.features, "avx512vpopcntdq", "amx-tile", "amx-int8", "amx-bf16")

ISA = Amx("amx", replace(avx512vnni.ISA.target, features=_FEATURES), _DOTS)
