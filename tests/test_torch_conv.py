"""`lowgemm.torch.quantize` on convolutions."""

import copy
import io

import originals
import pytest

torch = originals.module("torch")
nn, lt = torch.nn, originals.module("lowgemm.torch")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(16, 32, (3, 2), (2, 1), (1, 2), bias=False), (2, 16, 9, 11)),
        (lambda: nn.Conv2d(32, 32, 3, padding="same", dilation=2, groups=2), (32, 9, 11)),
        (lambda: nn.Conv1d(20, 32, 3, 2, 1), (2, 20, 31)),
    ],
)
@torch.no_grad()
def test_it_takes_the_place_of_torchs_layer(make, shape):
    torch.manual_seed(0)
    conv, x = make(), torch.randn(shape)
    ours = lt.quantize(copy.deepcopy(conv))
    assert (type(ours), ours.stride) == (lt.QuantizedConv, conv.stride)
    assert error(ours.weight.clone(), conv.weight) < 0.01
    assert lt.report(ours)[0].error < 0.01
    for images in [x] + [
        x.contiguous(memory_format=torch.channels_last) for _ in range(x.ndim == 4)
    ]:
        assert error(ours(images), conv(images)) < 0.02
        assert ours(images).stride() == conv(images).stride()
    torch.export.save(torch.export.export(ours, (x,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), ours(x))


def test_those_that_would_not_gain_stay_in_float():
    model = nn.Sequential(
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Conv2d(32, 3, 3),
        nn.Conv2d(32, 32, 3, padding_mode="reflect"),
    )
    assert all(type(x) is nn.Conv2d for x in lt.quantize(model))


@torch.no_grad()
def test_it_loads_its_own_state_and_that_of_a_float_layer():
    def network():
        return nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(64, 5))

    source, x = network(), torch.randn(3, 16, 4, 4)
    expected = lt.quantize(copy.deepcopy(source))
    # Version 0.1 stored convolutions in float.
    for state in (expected.state_dict(), lt.quantize(source, skip="0").state_dict()):
        model = lt.quantize(network())
        model.load_state_dict(state)
        assert torch.equal(model(x), expected(x))
    with pytest.raises(RuntimeError, match="the state dict holds"):
        lt.quantize(nn.Conv2d(16, 16, 3, 2)).load_state_dict(expected[0].state_dict())
