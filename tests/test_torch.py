import copy
import io
import pickle

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import linux_only, python

import lowgemm as lg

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
    stage, out = (
        lg.Dequantize(0.37, dtype=torch.bfloat16),
        torch.empty(30, 30, dtype=torch.bfloat16),
    )
    expected = lg.matmul(a, b.T, output=lg.Dequantize(0.37)).bfloat16()
    assert torch.equal(lg.matmul(a, b.T, output=stage), expected)
    assert torch.equal(
        lg.matmul(a, b.T, output=pickle.loads(pickle.dumps(stage)), out=out), expected
    )
    with pytest.raises(TypeError, match="bfloat16 results are for torch tensors"):
        lg.matmul(a.numpy(), b.T.numpy(), output=stage)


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
    assert [(row.name, row.activation) for row in report] == [
        ("0", "gelu"),
        ("2", None),
        ("4", None),
    ]
    assert all(0.001 < row.error < 0.02 for row in report)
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


def test_an_activation_is_fused_only_where_that_changes_nothing():
    class Block(nn.Module):
        def __init__(self, forward):
            super().__init__()
            self.dense, self.act, self.step = nn.Linear(8, 8), nn.SiLU(), forward

        def forward(self, x):
            return self.step(self, x)

    shared, relu = nn.Linear(8, 8), nn.ReLU()
    cases = [
        (Block(lambda s, x: s.act(s.dense(x)) * x), ["silu"]),
        (Block(lambda s, x: s.act(y := s.dense(x)) + y), [None]),
        (Block(lambda s, x: s.act(s.dense(s.act(x)))), [None]),
        (Block(lambda s, x: s.act(s.dense(x)) if x.sum() > 0 else s.dense(x)), [None]),
        (nn.Sequential(shared, nn.ReLU(), shared), [None]),
        (nn.Sequential(nn.Linear(8, 8), relu, nn.LayerNorm(8), relu), ["relu"]),
        (nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU()), [None]),
    ]
    for model, fused in cases:
        x = torch.randn(5, 8)
        expected = model(x)
        assert [row.activation for row in lgt.report(lgt.quantize(model))] == fused
        assert error(model(x), expected) < 0.05


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modules_that_read_the_weight_run_the_kernel(mode, monkeypatch):
    model, x = (
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(),
        torch.randn(2, 7, 64),
    )
    original = model.linear1.weight.clone()
    with mode():
        expected = model(x)
    assert quantized_names(lgt.quantize(model)) == ["self_attn.out_proj", "linear1", "linear2"]
    assert error(model.linear1.weight * 1, original) < 0.01
    with pytest.raises(RuntimeError, match="read-only"):
        model.linear1.weight.zero_()
    monkeypatch.delattr(lg.Linear, "dequantize")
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
        model, inputs = (
            transformers.T5ForConditionalGeneration(config).eval(),
            {"decoder_input_ids": ids},
        )
    embedding, expected = model.get_input_embeddings().weight.clone(), model(ids, **inputs).logits
    small = lgt.quantize(copy.deepcopy(model), bits=4)
    assert {row.name for row in lgt.report(small) if row.bits == 8} == {"lm_head"}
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
    with pytest.raises(RuntimeError, match=r'Missing key.*"0\.format"'):
        model.load_state_dict(mlp().state_dict())
    with pytest.raises(RuntimeError, match=r"activation='gelu'.*but the state dict holds"):
        model.load_state_dict(lgt.quantize(mlp(), fuse=False).state_dict())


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
