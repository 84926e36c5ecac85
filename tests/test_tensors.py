"""CPU tensors, which the native entry reads by itself from the second call of a kind on."""

import gc
import sys

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.api import call

torch = originals.module("torch")

native = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch is too old"
)


def tensor(dtype, *shape):
    return torch.from_numpy(values(seeded(shape), dtype, *shape))


@native
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int16, np.float16, np.float32])
def test_views_of_every_type_stay_on_the_native_path(dtype, monkeypatch):
    a, b = tensor(dtype, 2, 9, 14), tensor(dtype, 14, 11)
    pairs = [
        (a, b),
        (a[1, 2:, 3:], b[3:, ::2]),
        (a[:1].expand(3, 9, 14), b.T.contiguous().T),
        (a[0, 0], b[:, 1]),
        (a, lg.pack(b)),
        (a, b.numpy()),
    ]
    first = [lg.matmul(x, y) for x, y in pairs]
    monkeypatch.delattr(call.Call, "converted")
    for (x, y), expected in zip(pairs, first, strict=True):
        result = lg.matmul(x, y)
        assert type(result) is torch.Tensor
        assert_array_equal(result.numpy(), expected.numpy(), strict=True)


def test_parameters_and_out_may_be_tensors_and_no_reference_is_kept():
    given = {"a": tensor(np.uint8, 5, 7), "b": tensor(np.int8, 7, 3)}
    given |= {"a_zero": tensor(np.uint8, 5, 1), "bias": tensor(np.int16, 3)}
    expected = reference.matmul(**{name: x.numpy() for name, x in given.items()})
    given["out"] = torch.zeros(3, 5, dtype=torch.int32).T
    lg.matmul(**given)
    lg.matmul(given["a"], given["b"])
    watched = [*given.values(), np.dtype(np.int8), np.dtype(np.int32)]
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        given["out"].zero_()
        assert lg.matmul(**given) is given["out"]
        lg.matmul(given["a"], given["b"])
    assert list(map(sys.getrefcount, watched)) == before
    assert_array_equal(given["out"].numpy(), expected)


def test_a_negated_view_is_read_by_its_values():
    x = torch.arange(6.0).reshape(2, 3)
    plain, negated = (z.imag for z in (torch.complex(x, x), torch.complex(x, x).conj()))
    layer = lg.Linear(np.ones((4, 3)))
    for _ in range(2):
        assert torch.equal(lg.matmul(plain, x.T), x @ x.T)
        assert torch.equal(lg.matmul(negated, x.T), -x @ x.T)
        assert torch.equal(lg.matmul(x, negated.T), -x @ x.T)
        assert torch.equal(layer(negated), -layer(plain))
        lg.matmul(x, torch.eye(3), out=plain)
        with pytest.raises(ValueError, match="out is a negated view"):
            lg.matmul(x, torch.eye(3), out=negated)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (torch.Tensor.requires_grad_, "require gradient"),
        (torch.Tensor.to_sparse, "cannot be read"),
        (torch.Tensor.bfloat16, "cannot be read"),
        (lambda x: x.to("meta"), "has no data"),
        (lambda x: torch._efficientzerotensor(x.shape), "has no data"),
    ],
)
def test_a_remembered_kind_of_call_still_refuses_what_it_cannot_read(spoil, cause):
    x = torch.ones(4, 4)
    lg.matmul(x, x.clone())
    for operands in [(spoil(x.clone()), x), (x, spoil(x.clone()))]:
        with pytest.raises(ValueError, match=cause):
            lg.matmul(*operands)
