"""Mixtures of experts."""

import copy
import dataclasses
import pickle

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import seeded, values
from zoo import assert_near, built, tokens

import lowgemm as lg
from lowgemm.api import conditioning
from lowgemm.api.experts import Experts
from lowgemm.model.call import Context

torch, lt = originals.module("torch"), originals.module("lowgemm.torch")

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("bits", [8, 7, 5, 4])
def test_each_row_gets_what_its_own_expert_gives(bits):
    rng, (count, n, k) = seeded(bits), (5, 37, 203)
    weights = conditioning.from_floats([values(rng, "f4", count * n, k)], bits, None)
    whole = lg.Linear.of(weights)
    layer = pickle.loads(pickle.dumps(Experts.of(dataclasses.replace(weights, parts=count))))
    assert_array_equal(layer.dequantize(), whole.dequantize())
    for rows in (0, 1, 2, 9, 1000):
        x, drawn = values(rng, "f4", rows, k), rng.geometric(0.5, rows) % count
        for numbers, threads in ((np.sort(drawn), 1), (np.sort(drawn), 3), (drawn, 2)):
            expected = whole(x).reshape(rows, count, n)[np.arange(rows), numbers]
            assert_array_equal(layer.run(x, numbers, Context({}, max_threads=threads)), expected)
    for bad in (-1, count):
        with pytest.raises(IndexError, match="there are 5"):
            layer.run(x[:2], [0, bad], Context({}))
    with pytest.raises(ValueError, match="5 experts, and not a Linear"):
        lg.Linear.from_state_dict(layer.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["Qwen3Moe", "Mixtral", "GptOss"])
def test_experts_of_unlike_sizes_stay_accurate(name, dtype):
    model = built(name, "ForCausalLM").to(dtype)
    experts = model.model.layers[0].mlp.experts
    for parameter in experts.parameters():
        parameter.normal_(0, 0.1)
        parameter[0] *= 4
        parameter[1] /= 100
    original = copy.deepcopy(experts)
    assert sum(lt.report(lt.quantize(model, embeddings=True)).in_float.values()) < 0.03
    x, numbers = torch.randn(40, 64, dtype=dtype), torch.randint(0, 4, (40, 2))
    given = x, numbers, torch.rand(40, 2, dtype=dtype)
    actual, expected = model.model.layers[0].mlp.experts(*given), original(*given)
    assert actual.dtype == dtype
    assert ((actual - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all()


@pytest.mark.thorough
def test_a_compiled_mixture_traces_once():
    eager = built("Qwen3Moe", "ForCausalLM")
    compiled, graphs = lt.compile(copy.deepcopy(eager)), torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    for inputs in (tokens(2, 9), tokens(3, 50)):
        # A token that is near a tie between experts may go to another.
        errors = (compiled(**inputs).logits - (expected := eager(**inputs).logits)).abs().amax(-1)
        assert errors[inputs["attention_mask"].bool()].quantile(0.9) < 0.03 * expected.abs().max()
    assert graphs["unique_graphs"] == before + 1


def test_an_empty_model_quantizes_the_floats_that_it_is_given():
    model, inputs = built("GptOss", "ForCausalLM"), tokens(2, 9)
    with originals.module("accelerate").init_empty_weights():
        empty = lt.quantize(built("GptOss", "ForCausalLM"), fuse=False)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_near(empty(**inputs).logits, lt.quantize(model, fuse=False)(**inputs).logits, 1e-6)

    # Version 0.1 kept experts in float.
    floats = built("GptOss", "ForCausalLM").model.layers[0].mlp.experts
    (experts := model.model.layers[0].mlp.experts).load_state_dict(floats.state_dict())
    assert_near(experts.down_proj.dequantize(), floats.down_proj.mT.flatten(0, 1))
