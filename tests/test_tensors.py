"""CPU tensors, which the native entry reads by itself from the second call of a kind on."""

import gc
import sys

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import forbid_the_general_path, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.compat import gemmlowp, mkldnn

torch = originals.module("torch")


def tensor(dtype, *shape):
    return torch.from_numpy(values(seeded(shape), dtype, *shape))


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
    forbid_the_general_path(monkeypatch)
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
        (torch.Tensor.to_sparse, r"is sparse.*to_dense"),
        (torch.Tensor.cfloat, "has type complex64"),
        (lambda x: x.to(torch.float8_e4m3fnuz), "has type torch.float8_e4m3fnuz"),
        (lambda x: x.to("meta"), "has no data"),
        (lambda x: torch._efficientzerotensor(x.shape), "has no data"),
    ],
)
def test_a_remembered_kind_of_call_still_refuses_what_it_cannot_read(spoil, cause):
    x = torch.ones(4, 4)
    lg.matmul(x, x.clone())
    for operands in [(spoil(x.clone()), x), (x, spoil(x.clone()))]:
        with pytest.raises((ValueError, TypeError), match=cause):
            lg.matmul(*operands)


@pytest.mark.parametrize("lead", [lambda x: x, torch.Tensor.numpy], ids=["tensor", "array"])
def test_writing_to_a_tensor_invalidates_a_backward_pass_that_needs_it(lead):
    x, weight = torch.ones(3, 3), torch.ones(3, 3, requires_grad=True)
    plan = lg.plan(x, x, out=(out := torch.ones(3, 3)))
    for write in [lambda: lg.matmul(lead(x), x, out=out[:]), lambda: plan(lead(x), x)] * 2:
        loss = (weight * out).sum()
        with pytest.raises(ValueError, match="has K"):
            lg.matmul(lead(x), x[:2], out=out)
        loss.backward(retain_graph=True)
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_serve_where_no_gradient_is_recorded(mode):
    weight, out = (torch.nn.Parameter(torch.ones(3, 3)) for _ in range(2))
    with mode():
        for b in (weight, weight.T, lg.pack(weight)):
            assert lg.matmul(weight, b, bias=weight[0], out=out) is out
            assert (out == 4).all()
    with pytest.raises(ValueError, match="require gradient"):
        lg.matmul(weight, weight)


@pytest.mark.parametrize("tune", [False, True])
def test_plans_with_bfloat16_results(tune):
    a, out = tensor(np.int8, 9, 20), torch.zeros(9, 9, dtype=torch.bfloat16)
    stage = lg.Dequantize(0.3, dtype=torch.bfloat16)
    expected = lg.matmul(a, a.T, output=lg.Dequantize(0.3)).bfloat16()
    for options in ({}, {"dtype": torch.bfloat16}, {"out": out}):
        plan = lg.plan(a, a.T, output=stage, tune=tune, **options)
        assert not out.any()
        assert torch.equal(plan(a, a.T), expected)


def test_the_matmul_operator_with_a_packed_operand():
    a = torch.full((2, 3), 100, dtype=torch.int8)
    assert (a @ lg.pack(a.T)).tolist() == [[30_000] * 2] * 2


def test_compatible_interfaces_read_a_tensors_present_value():
    a, c = np.uint8([10]), np.zeros(1, np.float32)
    offset, scale = torch.tensor(0), torch.tensor(1.0)
    for step in range(1, 4):
        offset.fill_(step), scale.fill_(step)
        gemmlowp.eight_bit_int_gemm_float(1, 1, 1, 1, 1, 1, a, offset, 1, a, 0, 1, c, scale, 1)
        assert c[0] == (10 + step) * 10 * step
        mkldnn.gemm_s8u8s32(
            *("N", "N", "F", 1, 1, 1, 1, np.int8(a), 1, offset, a, 1, 0, 0, c.view("i4"), 1, 0)
        )
        assert c.view("i4")[0] == (10 + step) * 10


@pytest.mark.thorough
def test_a_torch_that_is_too_old_is_named():
    code = """
        import torch
        torch.Tensor.__dlpack_c_exchange_api__ = 1234  # an address, before it was a capsule
        try:
            lg.matmul(torch.ones(2, 2), torch.ones(2, 2))
        except ImportError as error:
            print(error)
    """
    assert f"torch {torch.__version__} is too old" in python(code)
