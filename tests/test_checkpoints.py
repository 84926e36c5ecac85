"""Loading the files that llama.cpp, gguf and compressed-tensors write."""

import json
import shutil

import originals
import pytest
from zoo import assert_near, built, tokens

torch, lt = originals.module("torch"), originals.module("lowgemm.torch")
transformers, tools = originals.module("transformers"), originals.module("other_tools")

originals.module("gguf")
pytestmark = pytest.mark.usefixtures("inference")
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # K-quants have blocks of 256


def lively(name, **settings):
    """With attention that depends on the positions, and biases that count."""
    model = built(name, "ForCausalLM", initializer_range=0.08, **settings)
    for parameter in (x for x in model.parameters() if x.ndim == 1):
        parameter.add_(torch.randn_like(parameter) / 4)
    return model


def assert_same_weights(model, floats):
    weights = dict(floats.named_parameters(remove_duplicate=False))
    for row in lt.report(model):
        expected = weights.get(f"{row.name}.weight", weights.get(row.name))
        assert torch.equal(model.get_submodule(row.name).dequantize(), expected.flatten(0, -2))
    ids = torch.randint(0, 100, (2, 30))
    errors = (model(ids).logits - (expected := floats(ids).logits)).abs().amax(-1)
    assert errors.quantile(0.9) < 0.04 * expected.abs().max()  # a few may go to another expert


def as_transformers_reads(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"])
def test_the_types_that_gguf_writes(kind, tmp_path):
    tools.write_gguf(lively("Llama", tie_word_embeddings=True), path := tmp_path / "a.gguf", kind)
    model = lt.from_checkpoint(path)
    assert_same_weights(model, as_transformers_reads(path))
    assert list(lt.report(model).in_float) == ["biases and norms"]
    assert model.lm_head.layer is model.model.embed_tokens.layer

    model.save_pretrained(tmp_path / "ours")
    again, inputs = type(model).from_pretrained(tmp_path / "ours"), tokens(2, 9)
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(("kind", "bits"), [("Q4_K_M", {4, 6}), ("Q5_K_M", {5, 6}), ("Q6_K", {6})])
@pytest.mark.thorough
def test_the_types_that_llama_cpp_writes(kind, bits, tmp_path):
    if not shutil.which("llama-quantize"):
        originals.missing("llama.cpp")
    tools.write_gguf(lively("Llama", **WIDE), tmp_path / "float.gguf")
    tools.llama_quantize(tmp_path / "float.gguf", path := tmp_path / "a.gguf", kind)
    model, inputs = lt.from_checkpoint(tmp_path, "a.gguf"), tokens(2, 9)
    assert {row.bits for row in lt.report(model)} == bits
    assert_same_weights(model, as_transformers_reads(path))
    if kind == "Q4_K_M":
        expected = model(**inputs).logits
        assert_near(lt.compile(model)(**inputs).logits, expected)

        tools.llama_quantize(tmp_path / "float.gguf", path, "Q3_K_M")
        with pytest.raises(ValueError, match="has type Q3_K; lowgemm reads"):
            lt.from_checkpoint(path)


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0"])
@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Qwen3", "Qwen3Moe"])
@pytest.mark.thorough
def test_each_architecture_gives_the_model_that_was_written(name, kind, tmp_path):
    original, ids = lively(name), torch.randint(0, 100, (2, 30))
    tools.write_gguf(original, tmp_path / "a.gguf", kind)
    errors = (lt.from_checkpoint(tmp_path / "a.gguf")(ids).logits - original(ids).logits).abs()
    assert errors.amax(-1).quantile(0.9) < (1e-5 if kind == "F32" else 0.15)


def test_llama_3_keeps_its_scaled_positions(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 5e5}
    scaled = plain | {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0}
    scaled |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    models = [
        lively("Llama", rope_parameters=x, max_position_embeddings=2**17) for x in (plain, scaled)
    ]
    first, second = (x.model.rotary_emb.inv_freq for x in models)
    tools.write_gguf(models[1], tmp_path / "a.gguf", more={"rope_freqs.weight": first / second})
    torch.testing.assert_close(
        lt.from_checkpoint(tmp_path / "a.gguf").model.rotary_emb.inv_freq, second
    )


def test_a_file_that_cannot_be_read_whole_is_an_error(tmp_path):
    tools.write_gguf(lively("Llama"), path := tmp_path / "a.gguf", "Q4_0", {"extra": torch.ones(3)})
    with pytest.raises(ValueError, match="has no place for: extra"):
        lt.from_checkpoint(path)
    for data in (path.read_bytes()[:-5000], path.read_bytes()[:99], b"text" * 99):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="is not a whole GGUF file"):
            lt.from_checkpoint(path)
    with pytest.raises(FileNotFoundError, match=r"b\.gguf"):
        lt.from_checkpoint(tmp_path, "b.gguf")
    lively("Llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no compressed-tensors model"):
        lt.from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W8A8", {}),
        ("W8A8", {"strategy": "tensor"}),
        ("W4A16", {}),
        ("W4A16", {"group_size": 32, "symmetric": False}),
        ("W8A16", {}),
    ],
    ids=str,
)
def test_compressed_tensors(preset, changes, tmp_path):
    originals.module("compressed_tensors")
    tools.write_compressed(lively("Qwen2", **WIDE), tmp_path, preset, **changes)
    model = lt.from_checkpoint(tmp_path)
    assert [row.bits for row in lt.report(model)] == [int(preset[1])] * 7
    assert_same_weights(model, tools.decompressed(tmp_path))

    text = (config := tmp_path / "config.json").read_text()
    config.write_text(json.dumps(json.loads(text.replace('"int"', '"float"'))))
    with pytest.raises(ValueError, match="reads integer weights"):
        lt.from_checkpoint(tmp_path)
