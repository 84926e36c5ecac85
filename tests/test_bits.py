"""`Bits` as an operand and as a corpus."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import placed, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.dispatch import blocks

DATA = values(seeded(), np.uint8, 150, 53)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in {"_BLOCK_BYTES": 5000, "_CACHED_BYTES": 5000, "_SIDE": 40}.items():
        monkeypatch.setattr(blocks, name, size)


@pytest.mark.parametrize("order", ["big", "little"])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_it_unpacks_as_numpy_does(bits, order):
    flags = np.unpackbits(DATA, 1, bitorder=order).reshape(150, -1, bits)
    codes = flags @ (1 << np.arange(bits))[:: -1 if order == "big" else 1]
    table = values(seeded(bits), np.int8, 1 << bits)
    x = lg.Bits(placed(DATA, "strided"), bits, count=101, order=order, values=table)
    expected = table[codes[:, :101]]
    assert (x.shape, x.T.shape) == ((150, 101), (101, 150))
    assert_array_equal(x, expected, strict=True)
    for view, part in [(x[3:9, 5:], expected[3:9, 5:]), (x.T[7:, ::-2], expected.T[7:, ::-2])]:
        assert_array_equal(view, part)
        assert_array_equal(pickle.loads(pickle.dumps(view)), part)
    assert_array_equal(lg.Bits(DATA[0].tobytes(), bits, order=order), codes[0])


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_it_serves_as_either_operand(bits, small_blocks):
    rng = seeded(bits)
    x = lg.Bits(placed(DATA), bits, count=103, values=values(rng, np.int8, 1 << bits))
    right, left = values(rng, np.int8, 103, 90), values(rng, np.uint8, 2, 5, 150)
    pairs = [(x, right), (x, lg.pack(right)), (left, x), (x, x.T), (x.T, x), (x, right[:, 0])]
    pairs += [(left[0, 0], x), (x, right.astype(int) << 40), (left.astype("f4"), x)]
    for a, b in pairs:
        assert_array_equal(a @ b, reference.matmul(a, b), strict=True)


def test_options_apply_to_the_whole_product(small_blocks):
    rng, x = seeded(), lg.Bits(DATA, 2)
    zeros = {"a_zero": values(rng, np.int8, 150, 1), "b_zero": values(rng, np.int8, 150)}
    options = {**zeros, "bias": np.arange(150), "output": lg.Requantize(rng.uniform(0, 1e-4, 150))}
    assert_array_equal(lg.matmul(x, x.T, **options), reference.matmul(x, x.T, **options))
    out = np.full((150, 150), 32767 - 100, np.int16)
    with pytest.raises(OverflowError):
        lg.matmul(x, x.T, out=out, accumulate=True)
    assert (out == 32767 - 100).all()
    out[...] = 7
    assert lg.matmul(x, x.T, out=out, accumulate=True) is out
    assert_array_equal(out, reference.matmul(x, x.T, bias=7))
    assert_array_equal(lg.plan(x, x.T)(x, x.T), out - 7)


def test_a_file_is_never_unpacked_whole(tmp_path):
    lg.set_num_threads(1)
    data = np.lib.format.open_memmap(tmp_path / "bits.npy", "w+", np.uint8, (200_000, 64))
    data[:] = values(seeded(), np.uint8, 1000, 64).repeat(200, 0)
    x, ones = lg.Bits(data, 1), np.ones(512, np.int8)
    calls = [lambda: x.T @ x, lambda: x @ ones, lambda: lg.topk(ones, x, 3)[0]]
    for call in calls:
        call()
    tracemalloc.start()
    gram, counts, best = (call() for call in calls)
    assert tracemalloc.get_traced_memory()[1] < 200_000 * 512 / 4
    tracemalloc.stop()
    assert_array_equal(counts, np.bitwise_count(data).sum(1))
    assert (gram.trace(), best[0]) == (counts.sum(), counts.max())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((DATA.view("i1"), 1), {}, "data must be uint8"),
        ((DATA, 3), {}, "bits must be 1, 2 or 4"),
        ((DATA, 2), {"count": 213}, "53 bytes hold 212 codes"),
        ((DATA, 1), {"values": [0, 200]}, "2 numbers that fit int8"),
        ((DATA, 1), {"order": "C"}, "order must be one of"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lg.Bits(*arguments, **options)
