"""What a release stored still opens, and computes what it did. `released/write.py` stores it."""

import copy
import pickle
from pathlib import Path

import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lowgemm as lg

RELEASES = sorted(Path(__file__).with_name("released").glob("[0-9]*"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda x: x.name)
after_the_first = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda x: x.name)


def test_this_version_has_been_stored():
    assert lg.__version__ in [x.name for x in RELEASES]


@every_release
def test_layers(release):
    stored = pickle.loads((release / "layers.pickle").read_bytes())
    for name, (layer, state, x, expected, weight) in stored.items():
        for same in (layer, type(layer).from_state_dict(state), copy.deepcopy(layer)):
            # With groups or filters, the last bits depend on whether the CPU fuses multiply-adds.
            is_exact = isinstance(layer, lg.Linear) and not layer.group
            tolerance = 0 if is_exact else 1e-6 * abs(expected).max()
            assert_allclose(same(x), expected, rtol=0, atol=tolerance, err_msg=name)
            assert_array_equal(same.dequantize(), weight, err_msg=name, strict=True)


@every_release
def test_operands_stages_and_selections(release):
    for name, (call, expected) in pickle.loads((release / "products.pickle").read_bytes()).items():
        assert_array_equal(call(), expected, err_msg=name, strict=True)


@every_release
def test_torch_models(release):
    torch = originals.module("torch")
    from released.write import model

    import lowgemm.torch as lgt

    models, products = torch.load(release / "torch.pt", weights_only=False)
    for call, expected in products.values():
        assert torch.equal(call(), expected)
    for bits, (pickled, state, x, expected) in models.items():
        # 0.1 moved activations into the layers. A model made now keeps them in their own modules.
        fresh, emptied = lgt.quantize(model(), bits=bits), copy.deepcopy(pickled)
        emptied.load_state_dict(fresh.state_dict())
        assert not np.allclose(emptied(x), expected, atol=1e-2)
        fresh.load_state_dict(state)
        emptied.load_state_dict(fresh.state_dict())
        exported = torch.export.export(pickled, (x,)).module()
        for same in (pickled, fresh, emptied, exported):
            assert_allclose(same(x), expected, rtol=0, atol=1e-5)
        assert len(lgt.report(pickled)) == 4


@after_the_first
@pytest.mark.usefixtures("inference")
def test_a_compiled_model_with_a_convolution(release):
    torch = originals.module("torch")
    from released.write import with_convolution

    import lowgemm.torch as lgt

    pickled, state, x, expected = torch.load(release / "compiled.pt", weights_only=False)
    fresh = lgt.quantize(with_convolution())
    fresh.load_state_dict(state)
    for same in (pickled, fresh):
        assert_allclose(same(x), expected, rtol=0, atol=1e-5)


@after_the_first
@pytest.mark.usefixtures("inference")
def test_a_transformers_folder(release):
    torch, transformers = map(originals.module, ("torch", "transformers"))
    import lowgemm.torch as lgt

    ids, expected = torch.load(release / "logits.pt")
    mixture = transformers.AutoModelForCausalLM.from_pretrained(release / "mixture")
    assert_allclose(mixture(ids).logits, expected, rtol=0, atol=1e-3)
    # Four layers of attention, two stacks of experts, the embedding and the head.
    assert len(lgt.report(mixture)) == 8
