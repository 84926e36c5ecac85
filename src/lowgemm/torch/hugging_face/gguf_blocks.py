"""The codes, scales and zero points in the blocks of GGUF's quantized types.

Each function takes an array with the bytes of one block in each row.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lowgemm.api.given_weights import Groups
from lowgemm.model.formats import Array

_E2M1_HALVES = np.array([0, 1, 2, 3, 4, 6, 8, 12], np.int8)


def _half(blocks: Array, start: int) -> Array:
    return np.asarray(blocks[:, start : start + 2].view("<f2"), np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold that many codes in their lowest bits, then as many above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return np.asarray(fields.reshape(len(data), -1))


def _centred(codes: Array, bits: int, scale: Array, zero: int | None = None) -> Groups:
    zeros = np.full(scale.shape, zero or 1 << bits - 1, np.uint8)
    return Groups(codes, bits, codes.shape[1] // scale.shape[1], scale, zeros)


def _five_bits(data: Array) -> Array:
    return np.asarray(_fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4)


def _k_groups(blocks: Array, codes: Array, bits: int) -> Groups:
    """Twelve bytes hold a 6-bit multiple of the scale, and one of the minimum, for eight groups."""
    tails = blocks[:, 12:16] & 15, blocks[:, 12:16] >> 4
    scales, minima = (
        np.hstack([heads & 63, heads >> 6 << 4 | tail])
        for heads, tail in zip((blocks[:, 4:8], blocks[:, 8:12]), tails, strict=True)
    )
    return Groups(codes, bits, 32, _half(blocks, 0) * scales, offset=-_half(blocks, 2) * minima)


def _q6_k(blocks: Array) -> Groups:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centred(codes, 6, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _mxfp4(blocks: Array) -> Groups:
    """In halves, its values are whole numbers up to 12, which take five bits."""
    table = (12 + np.concatenate([_E2M1_HALVES, -_E2M1_HALVES])).astype(np.uint8)
    scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _centred(table[_fields(blocks[:, 1:], 4, 16)], 5, scale, zero=12)


READERS: dict[str, Callable[[Array], Groups]] = {
    "Q8_0": lambda x: _centred(x[:, 2:] ^ 128, 8, _half(x, 0)),
    "Q4_0": lambda x: _centred(_fields(x[:, 2:], 4, 16), 4, _half(x, 0)),
    "Q5_0": lambda x: _centred(_five_bits(x[:, 2:]), 5, _half(x, 0)),
    "Q4_1": lambda x: Groups(_fields(x[:, 4:], 4, 16), 4, 32, _half(x, 0), offset=_half(x, 2)),
    "Q5_1": lambda x: Groups(_five_bits(x[:, 4:]), 5, 32, _half(x, 0), offset=_half(x, 2)),
    "Q4_K": lambda x: _k_groups(x, _fields(x[:, 16:], 4, 32), 4),
    "Q5_K": lambda x: _k_groups(x, _fields(x[:, 48:], 4, 32) | _fields(x[:, 16:48], 1, 32) << 4, 5),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}


def groups_in(kind: str, blocks: Array, rows: int) -> Groups:
    return READERS[kind](blocks).changed(lambda x: x.reshape(rows, -1))
