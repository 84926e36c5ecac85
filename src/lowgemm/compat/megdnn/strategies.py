"""The 8x12x4 strategies, whose panels are byte for byte upstream's.

A has panels of 8 lines and B of 12, while a whole one fits; the rest goes into panels of 4. K is
padded with zeros to whole groups of 4, and a panel is laid out [group][line][k].
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

import lowgemm as lg
from lowgemm.api.adapters import regroup
from lowgemm.compat.buffers import Matrix, flag, flat
from lowgemm.compat.megdnn.formats import FORMATS
from lowgemm.model.arguments import count
from lowgemm.model.formats import Array

_A_WIDTH, _B_WIDTH, _GROUP = 8, 12, 4
_MK4 = FORMATS["MK4_DOT"]


def _padded(size: int) -> int:
    return -(-size // _GROUP) * _GROUP


def _runs(panels: Array, lines: Array, width: int, count: int) -> Iterator[tuple[Array, Array]]:
    """Matching views of the wide panels and of their lines, and then of the narrow ones."""
    depth, wide = lines.shape[1], count // width * width
    for start, stop, each in ((0, wide, width), (wide, len(lines), _GROUP)):
        number = (stop - start) // each
        shape = (number, depth // _GROUP, 1, each, _GROUP)
        blocks = panels[start * depth : stop * depth].reshape(shape)
        yield blocks, lines[start:stop].reshape(number, each, depth)


def _pack(out: Array, lines: Array, width: int) -> None:
    shape = (_padded(len(lines)), _padded(lines.shape[1]))
    panels = flat("out", out, np.int8, shape[0] * shape[1], writes=True)
    padded = np.zeros(shape, np.int8)
    padded[: len(lines), : lines.shape[1]] = lines
    for blocks, rows in _runs(panels, padded, width, len(lines)):
        regroup.merge(rows, blocks)


def _unpack(name: str, given: npt.ArrayLike, lines: int, depth: int, width: int) -> Array:
    plain = np.empty((_padded(lines), _padded(depth)), np.int8)
    for blocks, rows in _runs(flat(name, given, np.int8, plain.size), plain, width, lines):
        regroup.split(blocks, rows)
    return plain[:lines, :depth]


def _ranges(**bounds: int) -> tuple[int, ...]:
    start, stop, k0, kmax = values = tuple(count(name, x) for name, x in bounds.items())
    if start > stop or k0 > kmax:
        raise ValueError(f"a range ends before it starts: {bounds}")
    return values


class GemmS8_8x12:
    """Row-major operands, either of which may be transposed. Arguments are upstream's."""

    KERNEL_H, KERNEL_W, UNROLL_K = _A_WIDTH, _B_WIDTH, _GROUP

    def pack_a(
        self,
        out: Array,
        source: npt.ArrayLike,
        ldin: int,
        y0: int,
        ymax: int,
        k0: int,
        kmax: int,
        transpose: bool = False,
    ) -> None:
        """Pack rows y0..ymax and depths k0..kmax."""
        y0, ymax, k0, kmax = _ranges(y0=y0, ymax=ymax, k0=k0, kmax=kmax)
        a = self._a(source, ldin, ymax, kmax, flag("transpose", transpose))
        _pack(out, a[y0:, k0:], _A_WIDTH)

    def pack_b(
        self,
        out: Array,
        source: npt.ArrayLike,
        ldin: int,
        x0: int,
        xmax: int,
        k0: int,
        kmax: int,
        transpose: bool = False,
    ) -> None:
        """Pack columns x0..xmax and depths k0..kmax."""
        x0, xmax, k0, kmax = _ranges(x0=x0, xmax=xmax, k0=k0, kmax=kmax)
        b = self._b(source, ldin, kmax, xmax, flag("transpose", transpose))
        _pack(out, b[k0:, x0:].T, _B_WIDTH)

    def kern(
        self,
        pack_a: npt.ArrayLike,
        pack_b: npt.ArrayLike,
        m: int,
        n: int,
        k: int,
        c: Array,
        ldc: int,
        is_first_k: bool = True,
        bias: Any = None,
        workspace: Any = None,
    ) -> None:
        """Overwrite int32 `c`, or add to it unless `is_first_k`. The last two are ignored."""
        m, n, k = count("m", m), count("n", n), count("k", k)
        a, b = _unpack("pack_a", pack_a, m, k, _A_WIDTH), _unpack("pack_b", pack_b, n, k, _B_WIDTH)
        self._multiply(a, b.T, c, ldc, not flag("is_first_k", is_first_k))

    def _a(self, source: npt.ArrayLike, ldin: int, m: int, k: int, transpose: bool) -> Array:
        return Matrix.of("in", np.int8, (m, k), ldin, row_major=not transpose).inside(source)

    _b = _a

    def _multiply(self, a: Array, b: Array, c: Array, ldc: int, accumulate: bool) -> None:
        out = Matrix.of("c", np.int32, (len(a), b.shape[1]), ldc, row_major=True, writes=True)
        lg.matmul(a, b, out=out.inside(c), accumulate=accumulate)


def _blocks(name: str, size: int) -> int:
    if size % _GROUP:
        raise ValueError(f"in MK4_DOT, {name} must be a multiple of 4, got {size}")
    return size // _GROUP


class GemmMk4S8_8x12(GemmS8_8x12):
    """The same panels, with operands and C in MK4_DOT (not MK4). It takes no transposes."""

    def _stored(
        self, source: npt.ArrayLike, ldin: int, shape: tuple[int, ...], transpose: bool
    ) -> Array:
        if transpose:
            raise ValueError("the MK4_DOT strategy takes no transposes")
        length = int(np.prod(shape[1:]))
        stored = Matrix.of("in", np.int8, (shape[0], length), ldin, row_major=True)
        return stored.inside(source).reshape(shape)

    def _a(self, source: npt.ArrayLike, ldin: int, m: int, k: int, transpose: bool) -> Array:
        shape = (_blocks("M", m), _blocks("K", k), _GROUP, _GROUP)
        return _MK4.plain_a(self._stored(source, ldin, shape, transpose), False)

    def _b(self, source: npt.ArrayLike, ldin: int, k: int, n: int, transpose: bool) -> Array:  # type: ignore[override]
        shape = (_blocks("K", k), n, _GROUP)
        return _MK4.plain_b(self._stored(source, ldin, shape, transpose), False)

    def _multiply(self, a: Array, b: Array, c: Array, ldc: int, accumulate: bool) -> None:
        _blocks("K", len(b))
        rows, n = _blocks("M", len(a)), b.shape[1]
        stored = Matrix.of("c", np.int32, (rows, _GROUP * n), ldc, row_major=True, writes=True)
        blocked = stored.inside(c).reshape(rows, n, _GROUP)
        previous = _MK4.plain_b(blocked, False) if accumulate else None  # C is stored as B is
        _MK4.store_c(lg.matmul(a, b, out=previous, accumulate=accumulate), blocked)
