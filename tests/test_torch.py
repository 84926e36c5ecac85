import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import linux_only, python

import lowgemm as lg
from lowgemm.cpu import isa

torch = originals.module("torch")
nn = torch.nn

import lowgemm.torch as lgt  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mlp():
    layers = (
        nn.Linear(70, 128),
        nn.GELU(),
        nn.Linear(128, 96, bias=False),
        nn.Tanh(),
        nn.Linear(96, 10),
    )
    return nn.Sequential(*layers).eval()


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def quantized_names(model):
    return [row.name for row in lgt.report(model)]


def test_matmul_takes_tensors_without_a_copy():
    a, b = torch.randint(-128, 128, (2, 30, 30), dtype=torch.int8)
    expected = a.int() @ b.int().T
    assert torch.equal(lg.matmul(a, b.T), expected)
    assert torch.equal(lg.matmul(a, lg.pack(b.T), bias=torch.zeros(30, dtype=torch.int8)), expected)
    out = torch.empty(30, 30, dtype=torch.int64)
    assert lg.matmul(a, b.T, out=out, dtype=torch.int64) is out
    assert torch.equal(out, expected.long())
    with pytest.raises(ValueError, match=r"a cannot be read.*grad"):
        lg.matmul(torch.ones(2, requires_grad=True), torch.ones(2))


def test_dequantizing_to_bfloat16():
    a, b = torch.randint(-128, 128, (2, 30, 70), dtype=torch.int8)
    stage = lg.Dequantize(0.37, dtype=torch.bfloat16)
    out = torch.empty(30, 30, dtype=torch.bfloat16)
    expected = lg.matmul(a, b.T, output=lg.Dequantize(0.37)).bfloat16()
    assert torch.equal(lg.matmul(a, b.T, output=stage), expected)
    assert torch.equal(
        lg.matmul(a, b.T, output=pickle.loads(pickle.dumps(stage)), out=out), expected
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_layer_keeps_a_tensors_type_and_rounds_once(dtype):
    layer, x = lg.Linear(nn.Linear(70, 50).to(dtype).weight), torch.randn(3, 5, 70).to(dtype)
    x[0, 0, 0] = torch.nan
    expected = torch.from_numpy(layer(x.float().numpy())).to(dtype)
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_model_is_replaced_in_place_and_stays_accurate(dtype):
    model, x = mlp().to(dtype), torch.randn(9, 70).to(dtype)
    expected = model(x)
    assert lgt.quantize(model) is model
    assert not list(model.parameters())
    assert (model[0].weight.dtype, model(x).dtype) == (dtype, dtype)
    assert error(model(x), expected) < 0.03
    report = lgt.report(model)
    assert [row.name for row in report] == ["0", "2", "4"]
    assert all(0.001 < row.error < row.worst_error < 0.02 for row in report)
    assert "128 x 70" in str(report)


def test_skip():
    def model():
        return nn.ModuleDict({"first": mlp(), "second": mlp()})

    assert quantized_names(lgt.quantize(model(), skip=["first", "4"])) == ["second.0", "second.2"]
    assert quantized_names(lgt.quantize(model(), skip="*.[02]")) == ["first.4", "second.4"]
    whole = model()
    with pytest.raises(ValueError, match="'third' matches no module"):
        lgt.quantize(whole, skip=[whole["first"], "third"])


def test_a_failure_leaves_the_model_as_it_was():
    model = mlp()
    model[4].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="in layer '4', weight must be finite"):
        lgt.quantize(model)
    assert [type(x) for x in model] == [type(x) for x in mlp()]


def test_the_report_shows_an_output_that_the_total_hides():
    linear = nn.Linear(256, 10)
    linear.weight.data[0] /= 1000
    module = lgt.quantize(linear)
    assert module.worst_error < 0.02
    linear.weight.data[0] *= 2
    module.measure(linear.weight)
    (row,) = lgt.report(module)
    assert row.error < 0.01 < 0.4 < row.worst_error < 0.6
    assert f"{row.worst_error:.2%}" in str(lgt.report(module))


@pytest.mark.parametrize("fuse", [True, False])
def test_only_linear_layers_change_and_forward_is_never_run(fuse):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), 0
            self.dense, self.act = nn.Linear(8, 8), nn.SiLU()

        def forward(self, x):
            self.calls += 1
            h = self.net[0](x)
            h = self.dense(h + self.net[1](h))
            return self.act(h) if self.training else h

    model, x = Block(), torch.randn(5, 8)
    model.dense.eval()
    original = copy.deepcopy(model)
    lgt.quantize(model, fuse=fuse)
    assert (model.calls, model.dense.fuse, model.dense.training) == (0, fuse, False)
    for training in (True, False):
        assert error(model.train(training)(x), original.train(training)(x)) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_autocast_gives_the_type_that_a_float_layer_gives(dtype):
    linear, x = nn.Linear(70, 50).to(dtype), torch.randn(4, 70, dtype=dtype)
    module = lgt.quantize(linear)
    with torch.autocast("cpu", torch.bfloat16):
        expected = linear(x)
        for runnable in (module, torch.compile(module, fullgraph=True, backend="eager")):
            assert runnable(x).dtype == expected.dtype
            assert error(runnable(x), expected) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_parameter_is_an_input_like_any_other(dtype):
    module, x = lgt.quantize(nn.Linear(70, 50).to(dtype)), torch.randn(4, 70, dtype=dtype)
    with torch.no_grad():
        for call in (module, module.layer, lambda x: nn.functional.linear(x, module.weight)):
            expected = call(x)
            assert torch.equal(call(nn.Parameter(x)), expected)
            assert torch.equal(call(x.clone().requires_grad_()), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modules_that_read_the_weight_run_the_kernel(mode, monkeypatch):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(2, 7, 64)
    original = model.linear1.weight.clone()
    with mode():
        expected = model(x)
    assert quantized_names(lgt.quantize(model)) == ["self_attn.out_proj", "linear1", "linear2"]
    assert error(model.linear1.weight * 1, original) < 0.01
    with pytest.raises(RuntimeError, match="read-only"):
        model.linear1.weight.zero_()
    monkeypatch.setattr(lg.Linear, "dequantize", None)
    with mode():
        assert error(model(x), expected) < 0.01


def test_minilm_keeps_its_embeddings():
    transformers, name = originals.module("transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name)
    except OSError as problem:
        pytest.skip(f"cannot download {name}: {problem}")
    texts = ["The cat sat on the mat.", "Interest rates rose for the third month in a row."]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")

    @torch.no_grad()
    def embed():
        return (model(**tokens)[0] * tokens["attention_mask"][..., None]).sum(1)

    before = embed()
    assert len(lgt.report(lgt.quantize(model))) == 37
    assert torch.cosine_similarity(embed(), before).min() >= 0.999


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_hugging_face_models_with_a_tied_head(kind):
    transformers = originals.module("transformers")
    ids = torch.randint(0, 99, (2, 9))
    if kind == "gpt2":
        config, inputs = transformers.GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=2), {}
        model = transformers.GPT2LMHeadModel(config).eval()
    else:
        config = transformers.T5Config(
            vocab_size=99, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=2
        )
        model = transformers.T5ForConditionalGeneration(config).eval()
        inputs = {"decoder_input_ids": ids}
    embedding, expected = model.get_input_embeddings().weight.clone(), model(ids, **inputs).logits
    small = lgt.quantize(copy.deepcopy(model), bits=4)
    assert {row.name for row in lgt.report(small) if row.bits == 8} - {"lm_head"} <= {
        name for name, x in small.named_modules() if isinstance(x, nn.Embedding)
    }
    assert small.lm_head.layer is small.get_input_embeddings().layer
    assert small.lm_head.layer.bits == 8
    lgt.quantize(model)
    assert not [x for x in model.modules() if type(x).__name__ in ("Linear", "Conv1D")]
    assert torch.equal(model.get_input_embeddings().weight, embedding)
    assert error(model(ids, **inputs).logits, expected) < 0.05


@pytest.mark.parametrize("bits", [8, 4])
def test_round_trips_keep_every_bit(bits, tmp_path):
    safetensors = originals.module("safetensors.torch")
    model, x = lgt.quantize(mlp(), bits=bits), torch.randn(4, 70)
    safetensors.save_model(model, tmp_path / "model")
    torch.save(model.state_dict(), buffer := io.BytesIO())
    loaded = [lgt.quantize(mlp()) for _ in range(2)]
    safetensors.load_model(loaded[0], tmp_path / "model")
    loaded[1].load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    for same in (*loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(same(x), model(x))


def test_a_state_dict_that_does_not_fit_is_an_error_even_if_not_strict():
    model = lgt.quantize(mlp())
    state = model.state_dict()
    for target, given, message in [
        (mlp(), state, "size mismatch for 0.weight"),
        (model, mlp().state_dict(), "load float weights before quantizing"),
        (model, {"0.bias": torch.ones(128)}, "not a whole quantized layer"),
        (model, {name: x.float() for name, x in state.items()}, "cannot be cast"),
        (model, {name: x.bfloat16() for name, x in state.items()}, "cannot be cast"),
        (model[0], model[2].state_dict(), "but the state dict holds"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(given, strict=False)


def small_bert():
    transformers = originals.module("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    nn.init.normal_(model.cls.predictions.bias)
    return model


@pytest.mark.thorough
def test_from_pretrained_never_gives_random_weights(tmp_path):
    for name in ("", "bert.encoder.layer.0.output", "cls"):
        model = small_bert()
        lgt.quantize(model.get_submodule(name))
        model.save_pretrained(tmp_path / f"only {name}")
    lgt.quantize(nn.Sequential(model := small_bert()), skip="transform")
    model.bert.save_pretrained(tmp_path / "wrapped")
    code = f"""if True:
        import pathlib, sys, transformers
        for folder in pathlib.Path({str(tmp_path)!r}).iterdir():
            try:
                transformers.AutoModelForMaskedLM.from_pretrained(folder)
            except RuntimeError as error:
                print("mismatched" in str(error), "lowgemm" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["True False"] * 4
    with pytest.raises(RuntimeError, match="mismatched"):  # its config does not name lowgemm
        type(model).from_pretrained(tmp_path / "only cls")


def test_tying_weights_quantizes_the_embedding_again():
    model, ids = lgt.quantize(small_bert()), torch.randint(0, 99, (2, 9))
    before = model(ids).logits
    model.tie_weights()
    assert torch.equal(model(ids).logits, before)
    embedding = model.get_input_embeddings().weight
    embedding.data *= 2
    model.tie_weights()
    assert error(model.get_output_embeddings().weight, embedding) < 0.01


WRITES = [
    "p.zero_()",
    "p.data.add_(1)",
    "p.data += 1",
    "p.copy_(ones)",
    "p[0] = 1",
    "p[1:3].mul_(2)",
    "p.data[[0, 1]] = 1",
    "p[p > 0] = 0",
    "p.view(-1)[0] = 1",
    "p.reshape(-1).fill_(1)",
    "p.t().detach().chunk(2)[1].zero_()",
    "next(iter(p)).zero_()",
    "p[:2].data = ones[:2]",
    "p.float().contiguous().cpu().zero_()",
    "torch.add(ones, 1, out=p)",
    "torch._foreach_add_([p], 1)",
    "p.apply_(abs)",
    "p.numpy()[0] = 1",
    "np.asarray(p[:2])[0] = 1",
    "nn.init.normal_(p)",
    "nn.init.zeros_(p)",
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("part", ["weight", "bias"])
def test_a_write_in_place_raises(part, mode):
    module = lgt.quantize(nn.Linear(6, 4))
    for write in WRITES:
        with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):  # noqa: PT012
            p = getattr(module, part)
            exec(write, globals(), {"p": p, "ones": torch.ones(p.shape)})
    with pytest.raises(BufferError, match="have no memory"):
        np.from_dlpack(p)
    assert f"{p.view(-1)[0]:.3f}" == f"{p.view(-1)[0].item():.3f}"
    own = getattr(module, part).clone().zero_()
    assert (type(own), own.sum()) == (torch.Tensor, 0)
    for same in (copy.deepcopy(p), pickle.loads(pickle.dumps(p)), torch.tensor(p.tolist())):
        assert torch.equal(same, p)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_whole_new_weight_or_bias_takes_effect(bits):
    module, x = lgt.quantize(nn.Linear(70, 50, bias=False), bits=bits), torch.randn(4, 70)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    before, new = compiled(x), nn.Linear(70, 50)
    expected = lgt.quantize(new, bits=bits)(x)
    assert torch.equal(torch.func.functional_call(module, new.state_dict(), x), expected)
    assert torch.equal(module(x), before)
    module.weight, module.bias = new.weight, new.bias
    assert torch.equal(module(x), expected)
    assert torch.equal(compiled(x), expected)
    module.weight.data = module.weight.data + 1
    module.bias.data = module.bias.data + 5
    torch.testing.assert_close(module(x), expected + x.sum(1, True) + 5, rtol=0, atol=0.2)
    with pytest.raises(ValueError, match=r"weight must be a tensor of shape \(50, 70\)"):
        module.weight = new.weight.T


@pytest.mark.parametrize("name", [str(isa.usable()[0]), "portable"])
def test_a_saved_graph_carries_its_weights_to_any_cpu(name, tmp_path):
    attention = nn.TransformerEncoderLayer(10, 2, 16, batch_first=True)
    model, x = nn.Sequential(mlp(), attention).eval(), torch.randn(2, 4, 70)
    lgt.quantize(model[0], bits=4, skip="0")
    lgt.quantize(model)
    exported = torch.export.export(model, (x,))
    expected = exported.module()(x)
    assert error(expected, model(x)) < 0.02
    torch.export.save(exported, tmp_path / "model.pt2")
    torch.save((x, expected), tmp_path / "case")
    code = """
        import os, torch, lowgemm.torch
        others = [lowgemm.torch.quantize(torch.nn.Linear(70, 128)) for _ in range(9)]
        os.chdir(os.environ["FOLDER"])
        x, expected = torch.load("case")
        model = torch.export.load("model.pt2").module()
        torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-4)
        print(len(lowgemm.torch.operators._copies) > 0)
    """
    repacked = python(code, FOLDER=tmp_path, LOWGEMM_ISA=name)
    assert name == "portable" or repacked == "False"


def test_a_graph_with_damaged_weights_is_an_error():
    memory, x = lgt.quantize(nn.Linear(70, 50))._memory, torch.randn(4, 70)
    newer, deeper = memory.clone(), memory.clone()
    newer[0], deeper[20] = 9, 1
    for given, outputs, message in [
        (memory[:-64], 50, "needs .* bytes"),
        (memory[:0], 50, "version 0"),
        (memory.float(), 50, "uint8"),
        (memory, 51, "expects 51 outputs"),
        (newer, 50, "version 9"),
        (deeper, 50, "header is damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch.ops.lowgemm.linear(x, given, outputs)


def test_make_fx_records_the_layer_and_not_its_result():
    from torch.fx.experimental.proxy_tensor import make_fx

    model, (x, y) = lgt.quantize(mlp()), torch.randn(2, 4, 70)
    assert torch.equal(make_fx(model)(x)(y), model(y))


def test_blocks_share_one_compiled_graph():
    class Block(nn.Sequential):
        def forward(self, x):
            return x + self[0](x).to(self[0].weight.dtype)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, x = [], torch.randn(4, 16)
    for block in lgt.quantize(nn.ModuleList(Block(nn.Linear(16, 16)) for _ in range(12))):
        expected = block(x)
        block.compile(fullgraph=True, backend=backend)
        assert torch.equal(block(x), expected)
    assert len(graphs) == 1


def test_it_compiles_as_one_graph_and_has_no_backward_pass():
    model, x = lgt.quantize(mlp()), torch.randn(4, 70)
    for runnable in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert torch.equal(runnable(x), model(x))
        result = runnable(x.clone().requires_grad_())
        with pytest.raises(RuntimeError, match="has no backward pass"):
            result.sum().backward()


@linux_only
def test_it_runs_on_torchs_threads():
    code = """
        import os, torch, lowgemm.torch
        model, x = lowgemm.torch.quantize(torch.nn.Linear(512, 512)), torch.randn(512, 512)
        torch.set_num_threads(1)
        alone = model(x)
        torch.set_num_threads(3)
        torch.relu(x)
        before = len(os.listdir("/proc/self/task"))
        print(torch.equal(model(x), alone), len(os.listdir("/proc/self/task")) - before)
    """
    assert python(code, LOWGEMM_NUM_THREADS=5) == "True 0"


def test_a_tensor_and_an_array_give_the_same_bits():
    module, x = lgt.quantize(nn.Linear(70, 50)), np.ones((300, 70), np.float32).cumsum(1)
    assert_array_equal(module(torch.from_numpy(x)), module.layer(x))
