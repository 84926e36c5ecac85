"""Saving and loading whole models, embeddings, adapters, and the memory that it all takes."""

import copy
import gc
import json
import pickle
import weakref

import originals
import pytest
from support import linux_only, python
from zoo import assert_near, built, inputs_for, tokens

torch, lt = originals.module("torch"), originals.module("lowgemm.torch")
nn, safetensors = torch.nn, originals.module("safetensors.torch")

pytestmark = pytest.mark.usefixtures("inference")
CASES = [
    ("Llama", "ForCausalLM", {"bits": 4}, {"tie_word_embeddings": True}),
    ("Llama", "ForCausalLM", {"bits": 5}, {}),
    ("GPT2", "LMHeadModel", {"skip": "c_fc"}, {}),
    ("Bert", "ForMaskedLM", {"embeddings": True}, {}),
    ("T5", "ForConditionalGeneration", {"bits": 6}, {}),
    ("Whisper", "ForConditionalGeneration", {"bits": 7}, {}),
    ("ViT", "ForImageClassification", {}, {}),
    ("ResNet", "Model", {}, {}),
    ("Qwen3Moe", "ForCausalLM", {"bits": 4}, {}),
    ("GptOss", "ForCausalLM", {}, {}),
]
every_case = pytest.mark.parametrize(("name", "head", "options", "settings"), CASES, ids=str)


def with_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.02)
    return model


def assert_same(actual, expected):
    inputs = inputs_for(expected)
    assert torch.equal(actual(**inputs)[0], expected(**inputs)[0])
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert lt.report(actual).in_float == lt.report(expected).in_float


def loaded(model, folder, **options):
    again, notes = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(notes.values())
    return again


@every_case
def test_every_way_to_a_quantized_model_gives_the_same_bits(
    name, head, options, settings, tmp_path
):
    model = with_biases(built(name, head, **settings))
    model.save_pretrained(tmp_path / "float")
    while_loading = loaded(model, tmp_path / "float", quantization_config=lt.Config(**options))
    assert_same(while_loading, lt.quantize(model, **options))
    assert [x.error for x in lt.report(while_loading)] == [x.error for x in lt.report(model)]

    for each in (model, while_loading):
        each.save_pretrained(tmp_path / "ours", max_shard_size="40KB")
        assert_same(again := loaded(model, tmp_path / "ours"), model)
    again.save_pretrained(tmp_path / "twice")
    assert_same(loaded(model, tmp_path / "twice"), model)
    assert_same(pickle.loads(pickle.dumps(again)), model)

    with originals.module("accelerate").init_empty_weights():
        empty = built(name, head, **settings)
    empty.tie_weights()
    lt.quantize(empty, **options)
    with pytest.raises(RuntimeError, match="no weights yet"):
        next(
            x for x in empty.modules() if isinstance(x, lt.QuantizedLinear | lt.QuantizedConv)
        ).dequantize()
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(empty(**(inputs := inputs_for(model)))[0], model(**inputs)[0])


@pytest.mark.parametrize("case", [CASES[0], CASES[2], CASES[-2]], ids=lambda x: x[0])
@pytest.mark.thorough
def test_a_loaded_model_compiles_as_it_is(case, tmp_path):
    name, head, options, settings = case
    model = lt.quantize(built(name, head, **settings), **options)
    model.save_pretrained(tmp_path)
    compiled, inputs = lt.compile(loaded(model, tmp_path)), tokens(2, 9)
    assert_near(compiled(**inputs).logits, model(**inputs).logits)
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(
        compiled.generate(**inputs, **settings), model.generate(**inputs, **settings)
    )
    compiled.save_pretrained(tmp_path)
    torch.testing.assert_close(loaded(model, tmp_path).state_dict(), model.state_dict())


def test_a_saved_model_loads_with_another_head_or_type(tmp_path):
    transformers, inputs = originals.module("transformers"), tokens(2, 9)
    model = lt.quantize(with_biases(built("Bert", "ForMaskedLM")), bits=4)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(**inputs)[0], model.bert(**inputs)[0])
    halved = loaded(model, tmp_path, dtype=torch.bfloat16)
    assert_near(halved(**inputs)[0], model(**inputs)[0].bfloat16(), 0.05)


@pytest.mark.parametrize(
    "order", ["lowgemm.torch, transformers", "transformers.modeling_utils, lowgemm.torch"]
)
@pytest.mark.thorough
def test_importing_is_enough_in_either_order(order, tmp_path):
    lt.quantize(built("Bert")).save_pretrained(tmp_path)
    code = f"""
        import os, sys, lowgemm, {order}
        print("transformers.quantizers" in sys.modules, end=" ")
        print(len(lowgemm.torch.report(transformers.AutoModel.from_pretrained(os.environ["FOLDER"]))))
    """
    assert python(code, FOLDER=tmp_path) == f"{order.startswith('transformers')} 7"


@pytest.mark.thorough
def test_a_sentence_transformer_round_trips(tmp_path):
    library = originals.module("sentence_transformers")
    try:
        model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as problem:
        pytest.skip(f"cannot download MiniLM: {problem}")
    lt.quantize(model, embeddings=True).save(str(tmp_path))
    texts = ["The cat sat on the mat.", "Interest rates rose."]
    assert (library.SentenceTransformer(str(tmp_path)).encode(texts) == model.encode(texts)).all()
    assert (tmp_path / "model.safetensors").stat().st_size < 25e6


def changed(key, change):
    def spoil(folder):
        state = safetensors.load((path := folder / "model.safetensors").read_bytes())
        state[f"pooler.dense.{key}"] = change(state[f"pooler.dense.{key}"])
        safetensors.save_file(
            {k: x for k, x in state.items() if x is not None}, path, {"format": "pt"}
        )

    return spoil


def configured(**changes):
    def spoil(folder):
        config = json.loads((path := folder / "config.json").read_text())
        path.write_text(json.dumps(config | changes))

    return spoil


def cut_short(folder):
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-999])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("codes", lambda x: x.roll(1)), "'pooler.dense', the file is damaged.*checksum"),
        (changed("weight", lambda x: None), "'pooler.dense', the file is damaged"),
        (changed("codes", lambda x: None), "lacks the arrays of 'pooler.dense.weight'"),
        (changed("scale", lambda x: x[1:]), "'pooler.dense', the layer's codes must be"),
        (changed("format", lambda x: x + 1), "stored in format 3"),
        (
            configured(quantization_config={"quant_method": "lowgemm", "version": 2, "new": 1}),
            "version 2",
        ),
        (configured(intermediate_size=64), r"the layer is .* holds Linear\(64 -> 128|mismatched"),
        (cut_short, "model.safetensors is damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_a_clear_error(spoil, message, tmp_path):
    (model := lt.quantize(built("Bert"))).save_pretrained(tmp_path)
    spoil(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=message):
        type(model).from_pretrained(tmp_path)


def test_quantizing_while_loading_names_a_bad_layer(tmp_path):
    model = built("Bert")
    model.encoder.layer[0].output.dense.weight[0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"0\.output\.dense', weight must be finite"):
        type(model).from_pretrained(tmp_path, quantization_config=lt.Config())


def test_an_embedding_keeps_each_row_and_shares_it_with_its_head():
    table = nn.Embedding(300, 100, padding_idx=0)
    table.weight.mul_(torch.logspace(-3, 3, 300)[:, None])
    model = nn.Sequential(table, nn.Linear(100, 300))
    model[1].weight, ids = table.weight, torch.arange(300).flip(0).view(3, 100)
    state, expected = copy.deepcopy(model.state_dict()), table(ids)
    lt.quantize(model, embeddings=True)
    assert model[0].layer is model[1].layer
    assert ((model[0](ids) - expected).norm(dim=-1) <= 0.012 * expected.norm(dim=-1)).all()
    assert torch.equal(model[0](ids), model[0].weight[ids])
    assert model[0](ids[:, :0].int()).shape == (3, 0, 100)
    for bad in (-1, 300):
        with pytest.raises(IndexError):
            model[0](torch.tensor(bad))

    assert [key for key in model.state_dict() if key.endswith("codes")] == ["0.codes"]
    again = copy.deepcopy(model)
    again.load_state_dict(model.state_dict())
    assert again[0].layer is again[1].layer
    assert torch.equal(torch.export.export(again, (ids,)).module()(ids), model(ids))
    # Version 0.1 kept embeddings in float.
    again[0].load_state_dict({"weight": 2 * state["0.weight"]})
    assert_near(again[0](ids), 2 * expected)


def test_tying_again_keeps_one_copy_and_resizing_works_or_says_why_not():
    model = built("Llama", "ForCausalLM", tie_word_embeddings=True)
    small, inputs = lt.quantize(copy.deepcopy(model), bits=4), tokens(2, 9)
    before = small(**inputs).logits
    with pytest.raises(ValueError, match="cannot be resized"):
        small.resize_token_embeddings(110)
    small.tie_weights()
    assert small.lm_head.layer is small.model.embed_tokens.layer
    assert torch.equal(small(**inputs).logits, before)

    before = lt.quantize(model)(**inputs).logits
    model.resize_token_embeddings(110)
    assert model(**inputs).logits.shape[-1] == 110
    assert_near(model(**inputs).logits[..., :100], before)


@pytest.mark.parametrize(("name", "head"), [("Llama", "ForCausalLM"), ("GPT2", "LMHeadModel")])
@pytest.mark.thorough
def test_adapters_stay_in_float(name, head, tmp_path):
    peft, inputs = originals.module("peft"), tokens(2, 9)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    base = built(name, head)
    adapted = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config)).eval()
    adapted.save_pretrained(tmp_path)
    expected, plain = adapted(**inputs).logits, lt.quantize(base)(**inputs).logits
    assert (expected - plain).abs().max() > 0.3 * expected.abs().max()

    fresh = peft.get_peft_model(copy.deepcopy(base), config)
    assert fresh.get_nb_trainable_parameters()[0] == adapted.get_nb_trainable_parameters()[0]
    for model in (peft.PeftModel.from_pretrained(base, tmp_path), lt.quantize(adapted)):
        assert_near(model(**inputs).logits, expected, 0.04)
        assert "adapters" in lt.report(model).in_float
        assert not [x for x in lt.report(model) if "lora" in x.name]
    assert_near(lt.compile(model)(**inputs).logits, expected, 0.04)
    assert not lt.explain(model, **inputs).fallbacks


def test_the_report_says_what_is_left_in_float_and_why():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = (
        nn.Embedding(10, 10),
        Doubling(10, 20, False),
        nn.Linear(20, 15, False),
        nn.Linear(15, 20),
        nn.LayerNorm(50),
    )
    assert str(lt.report(lt.quantize(nn.Sequential(*layers), skip="2"))).splitlines()[2:] == [
        "70.0% of the weights are left in float",
        "  30.0% in layers that were skipped, or added since",
        "  20.0% in subclasses with their own forward (Doubling)",
        "  10.0% in embeddings (see embeddings=)",
        "  10.0% in biases and norms",
    ]


def test_a_model_that_is_quantized_in_inference_mode_runs_outside_it(tmp_path):
    (model := built("Bert")).save_pretrained(tmp_path)
    model = loaded(model, tmp_path)
    with torch.inference_mode():
        lt.quantize(model)
    with torch.enable_grad():
        assert model(**tokens(2, 9))[0].isfinite().all()


def test_float_weights_are_freed_at_once():
    model = built("Llama", "ForCausalLM")
    weights = [weakref.ref(x) for x in model.parameters() if x.ndim == 2]
    gc.disable()
    try:
        lt.quantize(model, bits=4)
        assert not [x for x in weights if x() is not None]
    finally:
        gc.enable()


@linux_only
@pytest.mark.thorough
def test_memory_goes_back_and_loading_takes_little_more_than_the_file(tmp_path):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 24,
        "vocab_size": 32000,
    }
    built("Llama", "ForCausalLM", tie_word_embeddings=True, **sizes).save_pretrained(
        tmp_path / "float"
    )
    built("Llama", "ForCausalLM").save_pretrained(tmp_path / "tiny")
    start = """
        import os, pathlib, transformers, lowgemm.torch as lt
        def size(name):
            status = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(status.partition(name + ":")[2].split()[0])
        os.chdir(os.environ["FOLDER"])
        load = transformers.AutoModelForCausalLM.from_pretrained
        lt.quantize(load("tiny"))  # which imports the model's code, and loads ours
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = size("VmRSS")
    """
    quantizing = """
        model = lt.quantize(load("float"), embeddings=True)
        print(size("VmRSS") - before)
        model.save_pretrained("ours")
    """
    kept = int(python(start + quantizing, FOLDER=tmp_path))
    peak = int(python(start + '    load("ours"); print(size("VmHWM") - before)', FOLDER=tmp_path))
    nbytes = (tmp_path / "ours" / "model.safetensors").stat().st_size
    assert nbytes < peak < 1.3 * nbytes
    assert nbytes < kept < 1.5 * nbytes
