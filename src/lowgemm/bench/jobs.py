"""What is timed. A job's function makes a `Case` from a shape, which lists its arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lowgemm.bench import floats, integers, layers, searches
from lowgemm.bench.case import Case


class Job(NamedTuple):
    make: Callable[..., Case]
    shapes: str  # such as "4x4x4 8x8x8"


JOBS = {
    "tiny": Job(integers.plain, "4x4x4 8x8x8 16x16x16 32x32x32 10x50x20 64x64x64"),
    "skinny": Job(integers.plain, "1x768x768 1x4096x4096 4x3072x768 8x4096x4096 4096x4x1024"),
    "skinny_t": Job(
        integers.transposed, "1x768x768 1x4096x4096 4x3072x768 8x4096x4096 2x50000x384"
    ),
    "large": Job(
        integers.plain, "128x3072x768 3136x64x576 196x256x1024 1000x1000x1000 2048x2048x2048"
    ),
    "packed": Job(
        integers.packed,
        "1x768x768 1x4096x4096 2x32000x2048 8x4096x4096 32x1536x384 12544x32x27 512x768x3072",
    ),
    "narrow": Job(
        partial(integers.packed, a_bits=5, b_bits=7), "128x3072x768 1024x1024x1024 2048x2048x2048"
    ),
    "batched": Job(
        integers.batched, "12x128x128x64 96x64x64x32 32x1x512x128 10000x4x4x4 1000x16x16x16"
    ),
    "requantize": Job(
        layers.requantize, "1x1000x1280 12544x32x27 3136x144x24 196x96x576 128x768x768"
    ),
    "linear8": Job(
        partial(layers.linear, bits=8), "1x384x384 1x3072x768 16x1536x384 128x768x3072 3136x64x576"
    ),
    "linear7": Job(partial(layers.linear, bits=7), "128x3072x768 512x768x3072 4096x1536x384"),
    "linear4": Job(
        partial(layers.linear, bits=4), "1x1536x576 1x4096x4096 8x4096x4096 128x3072x768"
    ),
    "gram": Job(integers.gram, "500x10000 2000x5000"),
    "int16": Job(integers.wide, "16x16x16 1x2048x2048 256x256x256 1024x1024x1024"),
    "int64": Job(partial(integers.wide, small=True), "64x64x64 300x300x300 1000x1000x1000"),
    "float32": Job(
        partial(floats.plain, dtype="float32"),
        "8x8x8 64x64x64 1x768x768 8x4096x1024 128x3072x768 1024x1024x1024",
    ),
    "float16": Job(
        partial(floats.plain, dtype="float16"), "32x32x32 1x2048x2048 16x3072x768 512x512x512"
    ),
    "search": Job(searches.dot, "1x200000x384 16x200000x384 256x100000x768"),
    "bfloat16": Job(
        floats.bfloat16, "16x16x16 1x768x768 1x4096x4096 8x3072x768 128x3072x768 1024x1024x1024"
    ),
    "float8": Job(floats.float8, "1x4096x4096 16x3072x768 512x1024x1024"),
    "float64": Job(
        partial(floats.plain, dtype="float64"),
        "8x8x8 64x64x64 1x768x768 8x4096x1024 1024x1024x1024",
    ),
    "mixed": Job(floats.mixed, "1x768x768 1x100000x384 10x20000x2000 128x3072x768"),
    "subbyte": Job(
        integers.subbyte, "4x1x4096x4096 2x1x4096x4096 2x1x32000x2048 4x4x11008x4096 2x128x3072x768"
    ),
    "ternary": Job(integers.ternary, "128x3072x1024 1024x1024x4096"),
    "boolean": Job(integers.boolean, "256x256x2048 1024x1024x4096 3000x3000x3000"),
    "hamming": Job(searches.hamming, "1x1000000x384 16x500000x1024 256x200000x768"),
    "conv": Job(
        layers.conv,
        "224x3x64x7x2 224x3x32x3x2 56x64x64x3x1 28x128x128x3x1 56x128x128x3x2 7x512x512x3x1 "
        "56x24x144x1x1 32x16x16x3x1",
    ),
    "depthwise": Job(layers.depthwise, "112x32x3x1 56x144x3x2 14x384x3x1 28x120x5x1 7x960x3x1"),
    "attention": Job(
        layers.attention,
        "1x12x16x16x32 32x12x128x128x32 1x12x197x197x64 1x6x1500x1500x64 1x9x1x1024x64",
    ),
}
