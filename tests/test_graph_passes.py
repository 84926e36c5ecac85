"""Seeded random graphs, through the back end and each of its passes, against eager torch."""

import os

import originals
import pytest
from support import seeded

from lowgemm.graph import passes

torch = originals.module("torch")
F, lowgemm_torch = torch.nn.functional, originals.module("lowgemm.torch")

ROUNDS = int(os.environ.get("LOWGEMM_TEST_SCALE", "1"))
WIDTH = 24


def rotated(x):
    return torch.cat((-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]), -1)


def heads(x):
    return x.reshape(*x.shape[:2], 2, -1).transpose(1, 2)


def attended(x, y):
    keys = heads(y)[:, :1, None].expand(-1, -1, 2, -1, -1).reshape(heads(y).shape)
    return F.scaled_dot_product_attention(heads(x), keys, keys).transpose(1, 2).flatten(2)


def written_out(x, y, between=lambda scores: scores):
    scores = heads(x) @ heads(y).mT / 3
    scores += y[:, None, None, :, 0]
    weights = between(scores + x[:, None, :, :1] * x[:, None, None, :, 1]).softmax(-1)
    return (weights @ heads(y)).transpose(1, 2).flatten(2)


def shifted_in_place(x):
    x[..., 1:].copy_(x[..., :-1].clone())
    return x


# Each takes the model and two earlier values of one shape, and gives another.
ON_ROWS = [
    lambda m, x, y: x + y,
    lambda m, x, y: x * torch.sigmoid(y),
    lambda m, x, y: F.gelu(x) - 0.5,
    lambda m, x, y: 0.5 * x * (1 + torch.tanh(x + 0.04 * x**3)),
    lambda m, x, y: x.mul_(0.5),
    lambda m, x, y: x.add_(y.tanh()),
    lambda m, x, y: F.relu(x, inplace=True),
    lambda m, x, y: shifted_in_place(x),
    lambda m, x, y: x.view(x.shape),
    lambda m, x, y: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda m, x, y: x + y[:, :1] * m.vector,
    lambda m, x, y: x - y.mean(1, keepdim=True),
    lambda m, x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
    lambda m, x, y: F.layer_norm(x, [WIDTH], m.vector, m.vector, 0.1),
    lambda m, x, y: x.softmax(1) + y.softmax(-1),
    lambda m, x, y: x * m.vector.cos() + rotated(x) * m.vector.sin(),
    lambda m, x, y: torch.cat((x[..., :5], y[..., 5:]), -1),
    lambda m, x, y: x[:, torch.arange(x.shape[1]) * -1],
    lambda m, x, y: torch.where(m.vector > 0, x, y),
    lambda m, x, y: x.cumsum(1) / 8,
    lambda m, x, y: F.linear(x, m.matrix, m.vector) * 0.7 + 1,
    lambda m, x, y: (x @ y.mT).softmax(-1) @ y,
    lambda m, x, y: (
        (heads(x) @ heads(y).mT / 3).add_(y[:, None, None, :, 0]).softmax(-1).sum(1) @ y
    ),
    lambda m, x, y: written_out(x, y),
    lambda m, x, y: attended(x, y),
    lambda m, x, y: m.state.mul_(0.5).add_(x.amax((0, 1))) + y,
]
ON_IMAGES = [
    *ON_ROWS[:7],
    lambda m, x, y: m.norm(m.conv(x)),
    lambda m, x, y: m.depthwise(F.pad(x, (0, 2, 2, 0))).relu() + y,
    lambda m, x, y: F.max_pool2d(x, 3, 1, 1),
    lambda m, x, y: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda m, x, y: x * F.adaptive_avg_pool2d(y, 1).sigmoid(),
    lambda m, x, y: torch.cat((m.conv(x)[:, :7], y[:, 7:]), 1),
    lambda m, x, y: x.flatten(2).transpose(1, 2).softmax(-1).transpose(1, 2).reshape(x.shape),
    lambda m, x, y: F.group_norm(m.conv(x), 4, m.vector, m.vector, 0.1),
]


class Random(torch.nn.Module):
    def __init__(self, rng, operators):
        super().__init__()
        self.vector = torch.nn.Parameter(torch.randn(WIDTH))
        self.matrix = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / 5)
        self.register_buffer("state", torch.zeros(WIDTH))
        self.conv = torch.nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.norm = torch.nn.BatchNorm2d(WIDTH)
        self.depthwise = torch.nn.Conv2d(WIDTH, WIDTH, 3, groups=WIDTH)
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)
        # Operands are mostly recent, so that there is much to fuse.
        self.steps = [
            (
                operators[rng.integers(len(operators))],
                *(-min(int(x), n + 2) for x in rng.geometric(0.6, 2)),
            )
            for n in range(10)
        ]

    def forward(self, *inputs):
        values = list(inputs)
        for operator, first, second in self.steps:
            values.append(operator(self, values[first], values[second]))
        return values[-1], values[-4][:, 1:]


def outcome(model, call, shape, seed):
    """All that a caller could see."""
    model.state.zero_()
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    inputs = x, x if seed % 4 == 3 else x.flip(0)
    return call(*inputs), inputs, model.state.clone()


@pytest.mark.parametrize(
    "left_out",
    [None, *dict.fromkeys(x for x in passes.PASSES[:-3] if x is not passes.prune)],
    ids=lambda x: getattr(x, "__name__", "none"),
)
@pytest.mark.parametrize("seed", range(2 * ROUNDS))
def test_a_random_graph_gives_what_eager_torch_does(seed, left_out, monkeypatch):
    rng = seeded(seed, getattr(left_out, "__name__", ""))
    torch.manual_seed(seed), torch._dynamo.reset()
    monkeypatch.setattr(passes, "PASSES", tuple(x for x in passes.PASSES if x is not left_out))
    on_images = rng.random() < 0.35
    model, is_dynamic = Random(rng, ON_IMAGES if on_images else ON_ROWS).eval(), rng.random() < 0.5
    compiled = torch.compile(model, backend="lowgemm", dynamic=is_dynamic, fullgraph=True)
    with torch.no_grad():
        for size in (7, 150)[: 1 + is_dynamic]:
            shape = (3, WIDTH, 5, size) if on_images else (3, size, WIDTH)
            actual, expected = (outcome(model, call, shape, seed) for call in (compiled, model))
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)
        found = lowgemm_torch.explain(compiled, torch.randn(shape), torch.randn(shape))
    assert set(found.fallbacks) <= {"cumsum"}


@pytest.mark.parametrize(
    ("between", "is_found"),
    [(lambda x: x, True), (lambda x: x * 2, False), (lambda x: x.mT, False), (torch.tanh, False)],
)
def test_attention_that_is_written_out_stores_no_scores(between, is_found):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, y: written_out(x, y, between), backend="lowgemm")
    for length in (7, 300):
        x, y = torch.randn(2, 3, length, WIDTH)
        torch.testing.assert_close(compiled(x, y), written_out(x, y, between), atol=1e-4, rtol=0)
    assert any("attention" in x.kernel for x in lowgemm_torch.explain(compiled, x, y)) == is_found


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (lambda x, y: x * 3, lambda made, y: made + 1),
        (lambda x, y: x @ y.mT, lambda made, y: made.relu()),
        (lambda x, y: x @ y.mT, lambda made, y: made.softmax(-1) @ y),
    ],
    ids=["formulas", "an epilogue", "attention"],
)
def test_nothing_is_fused_across_a_write_to_what_it_reads(first, then):
    def function(x, y):
        made = first(x, y)
        x.add_(y)
        return then(made, y)

    torch._dynamo.reset()
    x, y = torch.randn(2, 9, WIDTH)
    actual = torch.compile(function, backend="lowgemm")(x.clone(), y)
    torch.testing.assert_close(actual, function(x.clone(), y), atol=1e-4, rtol=0)


SPECIAL = [
    0,
    -0.0,
    1e-40,
    1e-5,
    0.2,
    -0.3,
    1,
    -5,
    20,
    -90,
    88,
    104,
    -200,
    3e7,
    1e30,
    -3e38,
    "inf",
    "-inf",
    "nan",
]


def test_functions_over_all_of_float32():
    def functions(x):
        names = ("exp", "tanh", "sigmoid", "sin", "cos", "sqrt", "rsqrt", "neg", "relu")
        return [
            *(getattr(x, name)() for name in names),
            x.maximum(x.flip(0)),
            x != x,
            x.bfloat16().float(),
        ]

    x = torch.cat(
        [torch.tensor([*map(float, SPECIAL)]), torch.randn(999) * torch.logspace(-3, 4, 999)]
    )
    actual = torch.compile(functions, backend="lowgemm")(x)
    torch.testing.assert_close(actual, functions(x), rtol=1e-6, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_program_multiplies_matrices_of_any_size(dtype):
    compiled = torch.compile(lambda a, b: (a @ b.mT).float(), backend="lowgemm", dynamic=True)
    for m, n, k in [(5, 6, 7), (2, 3, 2), (3000, 2, 5), (3, 5000, 9), (7, 20, 30_001)]:
        a, b = (torch.randint(-1, 2, (2, rows, k)).to(getattr(torch, dtype)) for rows in (m, n))
        assert torch.equal(compiled(a, b), (a.float() @ b.float().mT).to(a.dtype).float())
