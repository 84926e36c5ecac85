"""Random and hostile use. LOWGEMM_TEST_SCALE=500 gives the long forms."""

import dataclasses
import itertools
import os
import threading
import time

import numpy as np
import originals
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, linux_only, placed, posix_only, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.api import conditioning
from lowgemm.api.experts import Experts
from lowgemm.compat import gemmlowp, megdnn, mkldnn
from lowgemm.model.call import Context
from lowgemm.model.filter_weights import FilterWeights
from lowgemm.model.stages import ROUNDINGS
from lowgemm.model.weights import Weights

SCALE = int(os.environ.get("LOWGEMM_TEST_SCALE", "1"))
INTEGERS = [np.int8, np.uint8] * 4 + [np.bool_, np.int16, np.uint16, np.int32, np.int64]


def pick(rng, options):
    return options[rng.integers(len(options))]


class Recipe:
    """The choices that decide what is compiled. Sizes, values and placement vary within one."""

    def __init__(self, rng):
        self.types = [pick(rng, [np.float32, np.float16] if rng.random() < 0.15 else INTEGERS)] * 2
        if np.dtype(self.types[0]).kind != "f":
            self.types[1] = pick(rng, INTEGERS)
        self.layouts = [pick(rng, LAYOUTS[:2] * 2 + LAYOUTS) for _ in range(3)]
        self.kernel = pick(
            rng, [None, *{str(k.isa): f"{k.isa}_" for k in lg.kernels()}.values(), "sweep", "dots"]
        )
        self.forms = rng.integers(-4, 4, 3)
        self.stage = pick(rng, [None] * 5 + [*ROUNDINGS, "dequantize", "blend"])
        self.packs, self.batch = rng.random() < 0.25, pick(rng, [(), (), (2,)])

    def call(self, rng):
        m, n, k = (int(rng.integers(2, pick(rng, (9, 40, 140)))) for _ in range(3))
        is_float = np.dtype(self.types[0]).kind == "f"

        def array(dtype, layout, *shape):
            made = (
                rng.integers(-9, 9, shape).astype(dtype) if is_float else values(rng, dtype, *shape)
            )
            return placed(made, layout, pick(rng, ("start", "end")))

        a = array(self.types[0], self.layouts[0], *self.batch, m, k)
        b = array(self.types[1], self.layouts[1], k, n)
        options = {} if is_float else {"overflow": "wrap"}
        shapes = {"a_zero": [(), (m, 1)], "b_zero": [(), (n,)], "bias": [(), (n,), (m, 1), (m, n)]}
        for (name, forms), form in zip(shapes.items(), self.forms, strict=True):
            if form >= 0 and (name == "bias" or not is_float):
                options[name] = array(
                    np.float32 if is_float else np.int16, "rows", *forms[form % len(forms)]
                )
        if self.stage in ROUNDINGS and not is_float:
            options["output"] = lg.Requantize(rng.random(n) / 9999, zero=3, rounding=self.stage)
        elif self.stage and not is_float:
            options["output"] = (
                lg.Dequantize(rng.random((m, 1))) if self.stage == "dequantize" else lg.Blend(0.3)
            )
        expected = reference.matmul(a, b, **options)
        out = placed(np.zeros_like(expected), self.layouts[2], pick(rng, ("start", "end")))
        try:
            lg.matmul(a, lg.pack(b) if self.packs else b, **options, out=out, kernel=self.kernel)
        except lg.NoKernelError:
            assert not out.any()
            return 0
        assert_array_equal(out, expected, err_msg=str(vars(self)))
        return 1


def other_functions(rng):
    m, n, k = map(int, rng.integers(1, 70, 3))
    a, w = (placed(values(rng, np.int8, rows, k), pick(rng, LAYOUTS[:2])) for rows in (m, n))
    metric, product = pick(rng, ("dot", "cosine", "l2")), reference.matmul(a, w.T)
    assert_array_equal(lg.topk(a, w, 5, metric=metric), reference.topk(a, w, 5, metric))
    layer, x = lg.Linear(lg.quantize(w, bits=pick(rng, (4, 8)), axis=0)), placed(np.float32(a))
    assert_allclose(layer(x), reference.linear(Weights.from_state(layer.state_dict()), x), atol=1)
    assert_array_equal(lg.plan(a, w.T)(a, w.T), product)
    assert_array_equal(megdnn.MatrixMul(transpose_b=True).exec(a, w), product)
    c, flat = placed(np.zeros(m * n, np.int32)), [placed(x.ravel()) for x in (a, w)]
    mkldnn.gemm_s8s8s32("T", "N", "F", m, n, k, 1, flat[0], k, 0, flat[1], k, 0, 0, c, m, [0])
    assert_array_equal(c, product.ravel("F"))
    reals, unsigned = placed(np.zeros(m * n, np.float32)), [x.view(np.uint8) ^ 128 for x in flat]
    gemmlowp.eight_bit_int_gemm_float(
        1, 0, 1, m, n, k, unsigned[0], -128, k, unsigned[1], -128, k, reals, 1, n
    )
    assert_array_equal(reals, product.ravel())
    return 6


def guarded(rng, array):
    return placed(array, pick(rng, LAYOUTS[:3]), pick(rng, ("start", "end")))


def formats(rng, m, n, k):
    name = pick(rng, ("bfloat16", "float8_e4m3fn", "int4", "float64"))
    dtype = np.dtype(getattr(originals.module("ml_dtypes"), name, name))
    a, b = (rng.integers(-4, 5, shape) for shape in ((m, k), (k, n)))
    left, right = guarded(rng, a.astype(dtype)), guarded(rng, b.astype(pick(rng, (dtype, np.int8))))
    result = lg.matmul(left, pick(rng, (lg.pack, np.asarray))(right))
    assert_array_equal(result, (a @ b).astype(result.dtype))


def bits(rng, m, n, k):
    codes = lg.Bits(
        guarded(rng, values(rng, np.uint8, n, k)), pick(rng, (1, 2, 4)), count=k + n % 2 * k
    )
    a = guarded(rng, values(rng, np.int8, m, codes.shape[1]))
    assert_array_equal(lg.matmul(a, codes.T), reference.matmul(a, np.asarray(codes).T))


def searches(rng, m, n, k):
    queries, corpus = (guarded(rng, values(rng, np.uint8, rows, k)) for rows in (m, 9 * n))
    metric = pick(rng, ("hamming", "jaccard", "dot"))
    where = pick(rng, (None, rng.random(9 * n) < 0.2))
    found = lg.topk(queries, corpus, 5, metric=metric, where=where)
    assert_array_equal(found, reference.topk(queries, corpus, 5, metric, where))


def convolutions(rng, m, n, k):
    side, groups = pick(rng, (1, 3)), pick(rng, (1, 1, 2, k % 20 + 1))
    channels = 1 if groups > 2 else k % 20 + 1
    x = guarded(rng, values(rng, np.int8, 2, m % 12 + 3, n % 12 + 3, groups * channels))
    w = values(rng, np.int8, groups * (1 if groups > 2 else n), side, side, channels)
    options = {"stride": pick(rng, (1, 2)), "padding": pick(rng, (0, "same")), "groups": groups}
    expected = reference.conv2d(x, w, x_zero=3, **options)
    assert_array_equal(lg.conv2d(x, guarded(rng, w), x_zero=3, **options), expected)


def convolution_layers(rng, m, n, k):
    layer = lg.Conv2d(values(rng, "f4", 20, 3, 3, 17), padding=1, bits=pick(rng, (7, 8)))
    x = guarded(rng, values(rng, "f4", 1 + k % 2, m % 12 + 1, n % 12 + 1, 17))
    expected = reference.conv_layer(FilterWeights.from_state(layer.state_dict()), x)
    assert_allclose(layer(x), expected, rtol=0, atol=1e-3)


def attentions(rng, m, n, k):
    q, keys, v = (guarded(rng, values(rng, "f4", *x, 24)) for x in ((4, m), (2, n), (2, n)))
    options = pick(rng, ({}, {"causal": True}, {"mask": guarded(rng, rng.random((m, n)) < 0.7)}))
    width, expected = pick(rng, (None, 8)), reference.attention(q, keys, v, **options)
    actual = lg.attention(q, keys, v, bits=width, **options)
    assert_allclose(actual, expected, rtol=0, atol=0.15 if width else 1e-5)


def narrow_layers(rng, m, n, k):
    weights = conditioning.from_floats(
        [guarded(rng, values(rng, "f4", 3 * n, k))], pick(rng, (5, 6, 7)), None
    )
    x, numbers = guarded(rng, values(rng, "f4", m, k)), rng.integers(0, 3, m)
    assert_allclose(
        whole := lg.Linear.of(weights)(x), reference.linear(weights, x), rtol=0, atol=1e-3
    )
    if k % 16 == 1:  # each size of experts makes a program
        routed = Experts.of(dataclasses.replace(weights, parts=3)).run(x, numbers, Context({}))
        assert_array_equal(routed, whole.reshape(m, 3, n)[np.arange(m), numbers])


def wide_layers(rng, m, n, k):
    """Every kernel gives the same bits, also on rows with heavy tails or none."""
    layer = lg.Linear(values(rng, "f4", 3 * n, 5 * k))
    x = guarded(rng, np.float32(rng.standard_normal((m, 5 * k)) ** pick(rng, (0, 1, 5))))
    expected = layer(x)
    for candidate in (x for x in layer.plan(x).candidates if x.supported):
        assert_array_equal(layer.plan(x, kernel=candidate.kernel)(x), expected)


FAMILIES = (formats, bits, searches, convolutions, convolution_layers, attentions)
FAMILIES += (narrow_layers, wide_layers)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda x: x.__name__)
@pytest.mark.thorough
def test_random_calls_of_the_other_families(family):
    rng = seeded(family.__name__)
    for _ in range(10 * SCALE):
        lg.set_num_threads(int(rng.integers(1, 4)))
        family(rng, *(int(rng.integers(1, pick(rng, (9, 40, 140)))) for _ in range(3)))


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_give_the_right_bits(seed):
    rng, calls = seeded(seed), 0
    while calls < (250 if SCALE == 1 else 1000 * SCALE):
        lg.set_num_threads(int(rng.integers(1, 4)))
        recipe, repeats = Recipe(rng), 25 if SCALE == 1 else 400
        calls += sum(recipe.call(rng) for _ in range(repeats))
        calls += sum(other_functions(rng) for _ in range(repeats // 20))


class Hostile:
    def __array__(self, *args, **kwargs):
        raise RuntimeError("no")

    def __index__(self):
        return 2**70


JUNK = [Hostile(), object(), "word", 1j, ..., {}, [[1], [1, 2]], [None]]
JUNK += [np.ones((3, 3), dtype) for dtype in ("S1", "M8[s]", "i1,i1")]
BYTES, FLOATS = np.ones((1, 4, 4, 4), np.uint8), np.ones((1, 4, 4, 4), np.float32)
STEPS = "stride padding dilation groups"
# For each function: right arguments, and the names of its others.
CALLS = {
    "conv2d": (
        {"x": BYTES, "w": BYTES},
        f"{STEPS} x_zero w_zero bias output dtype overflow kernel",
    ),
    "attention": ({"q": FLOATS, "k": FLOATS, "v": FLOATS}, "mask causal scale bits kernel"),
    "topk": ({"queries": BYTES[0, 0], "corpus": BYTES[0, 0], "k": 2}, "metric where"),
    "Bits": ({"data": BYTES, "bits": 2}, "count order values"),
    "pack_filters": ({"w": BYTES}, "groups"),
    "Linear": ({"weight": FLOATS[0, 0]}, "bias bits group activation"),
    "Conv2d": ({"weight": FLOATS}, f"bias {STEPS} bits activation"),
}


@pytest.mark.parametrize("function", CALLS)
def test_hostile_arguments_to_the_other_functions_are_named(function):
    rng, call, (right, others) = seeded(), getattr(lg, function), CALLS[function]
    names, result = [*right, *others.split()], call(**right)
    out = {"out": np.full_like(result, 7)} if isinstance(result, np.ndarray) else {}
    singly = ({name: value} for name, value in itertools.product(names, JUNK))
    mixed = ({name: pick(rng, JUNK) for name in rng.choice(names, 3)} for _ in range(30 * SCALE))
    for changes in itertools.chain(singly, mixed):
        with pytest.raises((TypeError, ValueError, lg.NoKernelError)) as caught:
            call(**right | changes, **out)
        assert any(name in str(caught.value) for name in changes), (changes, caught.value)
        assert all((x == 7).all() for x in out.values())


def test_hostile_arguments_raise_and_leave_out_alone():
    rng, x, junk = seeded(), np.ones((3, 3), np.int8), [*JUNK, b"\xff", 1.5, np.nan]
    junk += [np.ones((2, 5), np.int8), np.ones((3, 3)) / 2, np.ones((1,) * 40, np.int8)]
    junk += [lg.pack(np.ones((4, 4), np.int8)), lg.Kernel(), dict]
    names = ["a", "b", "a_zero", "b_zero", "bias", "output"]
    names += ["dtype", "overflow", "accumulate", "kernel"]
    out = lg.matmul(x, x, out=np.empty((3, 3), np.int32))
    singly = ({name: value} for name, value in itertools.product(names, junk))
    mixed = ({name: pick(rng, junk) for name in rng.choice(names, 3)} for _ in range(200 * SCALE))
    for changes in itertools.chain(singly, mixed):
        with pytest.raises((TypeError, ValueError, lg.NoKernelError)) as caught:
            lg.matmul(**{"a": x, "b": x, "out": out} | changes)
        assert any(name in str(caught.value) for name in changes), (changes, caught.value)
        assert (out == 3).all()
    for name, unmade in (("b", lg.Packed), ("output", lg.Requantize)):
        with pytest.raises(AttributeError):
            lg.matmul(**{"a": x, "b": x} | {name: unmade.__new__(unmade)})


@linux_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_callers_beside_resizing_releasing_and_forking_keep_memory_flat():
    a, b = values(seeded(), np.int8, 300, 300), values(seeded(1), np.int8, 300, 300)
    product, stop, wrong, counts = reference.matmul(a, b), threading.Event(), [], itertools.count()

    image, floats = a.reshape(1, 30, 30, 100), np.float32(a).reshape(3, 100, 300) / 99
    layers = lg.Linear(b, bits=5), lg.Conv2d(b[:, :100].reshape(300, 1, 1, 100))
    others = [
        lambda: lg.conv2d(image, b[:30].reshape(10, 3, 3, 100)),
        lambda: lg.attention(floats, floats, floats),
        lambda: lg.topk(a.view(np.uint8), b.view(np.uint8), 3, metric="hamming"),
        lambda: lg.matmul(floats, b),
        lambda: layers[0](floats),
        lambda: layers[1](np.float32(image)),
    ]
    answers = [(other, np.array(other())) for other in others]

    def call(seed):
        rng = seeded(seed)
        while not stop.is_set():
            other, answer = pick(rng, answers)
            wrong.extend([other] * (not np.allclose(other(), answer, rtol=1e-4, atol=0.1)))
            m, n = pick(rng, (1, 7, 90, 300)), int(rng.integers(257, 300))
            wrong.extend(
                [(m, n)] * (not np.array_equal(lg.matmul(a[:m], b[:, :n]), product[:m, :n]))
            )
            next(counts)

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    callers, samples = [threading.Thread(target=call, args=[seed]) for seed in range(8)], []
    for caller in callers:
        caller.start()
    deadline = time.monotonic() + 1.2 * SCALE + 2
    try:
        while time.monotonic() < deadline or len(samples) < 8:
            lg.set_num_threads(len(samples) % 5)
            lg.release()
            if not (child := os.fork()):
                os._exit(int(not np.array_equal(lg.matmul(a, b), product)))
            assert os.waitpid(child, 0)[1] == 0
            samples.append(resident())
    finally:
        stop.set()
        for caller in callers:
            caller.join()
    half = len(samples) // 2
    growth = np.median(samples[half:]) - np.median(samples[half // 2 : half])
    print(f"{next(counts)} calls, {len(samples)} forks, memory grew {growth / 2**20:.1f} MB")
    assert not wrong
    assert growth < 40 << 20


@posix_only
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing(method):
    code = f"""
        import multiprocessing
        x = np.ones((300, 300), np.int8)
        lg.matmul(x, x)
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            print([int(c[0, 0]) for c in pool.starmap(lg.matmul, [(x, x), (x, lg.pack(2 * x))])])
    """
    assert python(code, LOWGEMM_NUM_THREADS=3) == "[300, 600]"


def test_joblib_numba_and_a_data_loader_in_one_process():
    for name in ("joblib", "numba", "torch"):
        originals.module(name)
    code = """
        import joblib, numba, torch, lowgemm.torch
        x = np.ones((300, 300), np.int8)
        total = numba.njit(lambda c: c.sum())
        print(total(lg.matmul(x, x)) // x.size, numba.njit(lambda c: c.max())(lg.matmul(x, x.T)))
        print(joblib.Parallel(2)(joblib.delayed(lg.matmul)(x[0], x[0]) for _ in range(2))[1])
        model, rows = lowgemm.torch.quantize(torch.nn.Linear(300, 300)), torch.ones(600, 300)
        expected = model(rows)[:300]
        loader = torch.utils.data.DataLoader(
            list(rows), 300, num_workers=2, collate_fn=lambda batch: model(torch.stack(batch)),
            multiprocessing_context="fork",
        )
        print(all(torch.equal(batch, expected) for batch in loader))
    """
    assert python(code, LOWGEMM_NUM_THREADS=3).split() == ["300", "300", "300", "True"]


@linux_only
def test_under_a_memory_cap_and_on_a_full_disk(tmp_path):
    code = """
        import resource, signal, time
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # every write to the cache fails
        x = np.ones((40_000, 300), np.int8)
        lg.matmul(x[:300], x[:300].T)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
        for _ in range(2):
            start = time.perf_counter()
            try:
                lg.matmul(x, x[::-1].T)
            except MemoryError:
                print(time.perf_counter() - start < 5)
        print(lg.matmul(x[:300], x[:300].T)[0, 0])
    """
    assert python(code, LOWGEMM_CACHE_DIR=tmp_path).split() == ["True", "True", "300"]
    assert not list(tmp_path.iterdir())


@posix_only
def test_several_processes_fill_one_cache(tmp_path):
    code = """
        import os
        for _ in range(2):
            os.fork()
        os.write(1, b"%d " % lg.matmul(np.ones(9, np.int8), np.ones(9, np.int8)))
    """
    assert python(code, LOWGEMM_CACHE_DIR=tmp_path).split() == ["9"] * 4


def test_threadpoolctl_sees_and_limits_us():
    lg.set_num_threads(5)
    with threadpoolctl.threadpool_limits(2):
        assert lg.get_num_threads() == 2
    assert [
        x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "lowgemm"
    ] == [5]
