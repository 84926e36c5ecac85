"""`lowgemm.torch.compile`: real architectures, and all that a compiled model must keep right."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import originals
import pytest
from support import posix_only, python
from zoo import MODELS, assert_near, built, inputs_for, tokens

from lowgemm.cpu.codegen import compiler

torch = originals.module("torch")
nn, lt = torch.nn, originals.module("lowgemm.torch")

pytestmark = pytest.mark.usefixtures("inference")


def pair(model, **options):
    """The model quantized, and a copy of it compiled."""
    return copy.deepcopy(lt.quantize(model.eval(), **options)), lt.compile(model)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thorough
def test_no_product_norm_or_activation_is_left_to_torch(name):
    eager, compiled = pair(built(name))
    inputs = inputs_for(eager)
    assert_near(compiled(**inputs)[0], eager(**inputs)[0])
    assert set(lt.explain(compiled, **inputs).fallbacks) <= {"cumsum", "log"}


def test_a_mobile_network_runs_in_few_steps():
    def block(inputs, outputs, side, groups=1):
        return (
            nn.Conv2d(inputs, outputs, side, padding=side // 2, groups=groups, bias=False),
            nn.BatchNorm2d(outputs),
            nn.Hardswish(),
        )

    layers = (
        *block(3, 32, 3),
        *block(32, 32, 3, 32),
        *block(32, 48, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    eager, compiled = pair(nn.Sequential(*layers, nn.Dropout(), nn.Linear(48, 10)))
    assert_near(compiled(x := torch.randn(2, 3, 20, 20)), eager(x))
    steps = lt.explain(compiled, x)
    assert not steps.fallbacks
    assert (
        sum(
            "hardswish" in x.operators and "batch_norm" in x.operators and x.kernel != "loop"
            for x in steps
        )
        == 3
    )


@pytest.mark.parametrize("bits", [8, 7, 4])
def test_new_sizes_compile_nothing_and_threads_change_no_bit(bits):
    eager, compiled = pair(built("Bert"), bits=bits)
    for threads in (1, 3):  # Dynamo traces for each number
        torch.set_num_threads(threads)
        compiled(**tokens(3, 9))
    routines = len(compiler._addresses)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    results = []
    for inputs in (tokens(2, 2), tokens(5, 70), tokens(9, 200)):
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append((inputs, compiled(**inputs)[0]))
        assert torch.equal(results[-1][1], results[-2][1])
    assert (routines, graphs) == (
        len(compiler._addresses),
        torch._dynamo.utils.counters["stats"]["unique_graphs"],
    )
    for inputs, result in results:  # each has outlived later calls
        assert_near(result, eager(**inputs)[0], 0.06)


def test_generation_updates_its_cache_in_place():
    eager, compiled = pair(built("Llama", "ForCausalLM"))
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, **tokens(2, 7)}
    for more in ({"min_new_tokens": 3, "suppress_tokens": [*range(10, 200)]}, {"num_beams": 2}):
        assert torch.equal(compiled.generate(**options, **more), eager.generate(**options, **more))
    steps = lt.explain(compiled.generate, **options)
    assert not steps.fallbacks
    assert any(
        {"cat", "index_copy_"} <= set(x.operators) for x in steps
    )  # with the rotary embedding
    assert "reshape" not in {
        name for x in steps for name in x.operators
    }  # no head's keys are copied


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(32), nn.Linear(64, 32)
        self.gate_proj, self.up_proj = nn.Linear(32, 64), nn.Linear(32, 64)

    def forward(self, x):
        rows = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate_proj(rows)) * self.up_proj(rows))


@pytest.mark.parametrize("fuse", [True, False])
def test_layers_that_share_an_input_quantize_it_once(fuse):
    from lowgemm.torch.backend.stretch import observer

    seen = []

    class Observer:
        def watch(self, program):
            seen.append(program)
            return lambda step: None

    model, x = lt.quantize(Block().eval(), fuse=fuse), torch.randn(500, 32)
    token = observer.set(Observer())
    assert_near(torch.compile(model, backend="lowgemm")(x), model(x))
    observer.reset(token)
    steps = seen[0].graph.steps
    assert len(steps) == (4 if fuse else 6)
    assert sum(bool(getattr(x, "series", 0)) for x in steps) == 2 * fuse
    assert all(x.chain for x in steps) == fuse


def test_edits_after_compiling_count():
    model, x = lt.compile(Block().eval()), torch.randn(5, 32)
    for edit in (
        lambda: None,
        lambda: model.norm.weight.data.mul_(3),
        lambda: setattr(model.norm, "bias", nn.Parameter(torch.randn(32))),
        lambda: setattr(model.up_proj, "weight", torch.randn(64, 32) * torch.logspace(-2, 1, 32)),
        lambda: model.load_state_dict(lt.quantize(Block(), bits=7).state_dict()),
    ):
        edit()
        assert_near(model(x), Block.forward(model, x), 1e-3)


def test_a_batch_norm_is_read_on_every_call():
    model = lt.compile(nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)).eval())
    model(x := torch.randn(2, 16, 8, 8))
    model[1].running_mean.data.add_(5)
    assert_near(model(x), nn.Sequential.forward(model, x), 1e-5)


def test_aliases_writes_and_branches():
    def function(x, log):
        y = x * 2
        log[0].add_(y.sum(0))
        if y.sum() > 0:
            y.relu_()
        return y, y[0], x[1]

    compiled = torch.compile(function, backend="lowgemm")
    for sign in (1, -1):
        x, logs = (torch.randn(4, 8) + 3) * sign, [torch.zeros(2, 8) for _ in range(2)]
        whole, row, given = compiled(x, logs[0])
        torch.testing.assert_close((whole, row, given, logs[0]), (*function(x, logs[1]), logs[1]))
        assert (row.data_ptr(), given.data_ptr()) == (whole.data_ptr(), x[1].data_ptr())
        assert logs[0]._version


def test_an_index_out_of_range_is_an_error():
    model = lt.compile(nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 8)).eval())
    for bad in (10, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([1, bad]))
    assert model(torch.tensor([1, 9])).isfinite().all()


def test_bfloat16():
    eager, compiled = pair(Block().bfloat16())
    assert_near(compiled(x := torch.randn(70, 32).bfloat16()), eager(x))
    assert not lt.explain(compiled, x).fallbacks


def test_gradients_are_left_to_torch():
    model, x = Block(), torch.randn(5, 32)
    with torch.enable_grad():
        torch.compile(model, backend="lowgemm")(x).sum().backward()
        assert model.down.weight.grad.any()
        assert not lt.compile(model.eval())(x).requires_grad


def test_several_threads_call_one_model():
    model, inputs = lt.compile(Block().eval()), [torch.randn(n, 32) for n in range(2, 900, 37)]
    expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(model, inputs * 4), expected * 4))


def test_a_copy_is_its_own_model_and_a_dropped_one_is_freed():
    model, x = lt.compile(Block().eval()), torch.randn(5, 32)
    expected, file = model(x), io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert_near(torch.export.export(copies[0], (x,)).module()(x), expected)
    model.norm.weight.mul_(2)
    assert all(torch.equal(each(x), expected) for each in copies)
    weights = weakref.ref(model.down.layer.as_bytes())
    del model
    gc.collect()
    assert weights() is None


@posix_only
def test_a_forked_child_runs_the_model():
    code = """
        import os, torch, lowgemm.torch
        torch.set_num_threads(2)
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU())
        lowgemm.torch.compile(model.eval())
        expected = model(x := torch.randn(400, 256)).numpy()
        if not (child := os.fork()):
            os._exit(int((model(x).numpy() != expected).any()))
        print(os.waitpid(child, 0)[1])
    """
    assert python(code) == "0"


def test_torchs_own_transformer_layer_keeps_its_quantized_layers():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    expected = model(x := torch.randn(2, 9, 32))
    assert_near(lt.compile(model)(x), expected, 0.03)
    assert sum("lowgemm.linear" in step.operators for step in lt.explain(model, x)) == 2
    assert "lowgemm.floats" not in lt.explain(model, x).fallbacks


@pytest.mark.thorough
def test_hooks_count_whenever_they_are_added_or_removed():
    model = lt.compile(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Tanh()).eval())
    x, seen = torch.randn(4, 64), []
    with model[1].register_forward_hook(lambda module, inputs, output: output * 0):
        assert not model(x).any()
    plain = model(x)
    assert plain.any()
    outer = model.register_forward_hook(lambda module, inputs, output: seen.append(output))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert model(x) is seen[0]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    outer.remove()
    with model[2].register_forward_hook(lambda module, inputs, output: output * 2):
        assert torch.allclose(model(x), plain * 2)
    assert torch.equal(model(x), plain)
    with model[1].register_forward_pre_hook(lambda module, inputs: inputs[0] * 0):
        assert not model(x).any()
    assert torch.equal(model(x), plain)
