"""An op's entry point, and the autograd helper behind it."""

import copy
import inspect
import pickle

import pytest
import torch

import nnkit
from nnkit import functional, ops
from nnkit._autograd import differentiable
from nnkit._checks import tensor as check_tensor


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_has_its_definitions_signature_and_can_be_stored(name):
    op = getattr(ops, name)
    assert inspect.signature(op) == inspect.signature(getattr(functional, name)) and op.__doc__
    assert pickle.loads(pickle.dumps(op)) is op and copy.deepcopy(op) is op


FIRST_PATHS = {
    "activation": "gelu_fast scaled_silu_and_mul silu_and_mul",
    "experts": "moe_experts",
    "gate": "engram_gate",
    "hash": "engram_hash engram_offsets",
    "int4": "int4_gemm pack_int4 unpack_int4",
    "quant": "dequantize quantize silu_and_mul_quant",
    "routing": "moe_topk_gate normalize_weight topk_gate",
    "selection": "topk",
    "sinkhorn": "sinkhorn_finalize sinkhorn_momentum_update sinkhorn_step sinkhorn_update",
}
FIRST_FUNCTIONAL_PATHS = {
    "mhc": "mhc_block mhc_coefficients mhc_expand mhc_head mhc_post mhc_pre_apply_mix mhc_sinkhorn",
    "stack": "mhc_multilayer_recompute mhc_stack",
}
FIRST_OPS_PATHS = {
    "hash": "engram_hash",
    "mhc.block": "mhc_block mhc_stack",
    "mhc.coefficients": "mhc_coefficients mhc_head mhc_sinkhorn",
    "mhc.mixing": "mhc_expand mhc_post mhc_pre_apply_mix",
    "mhc.recompute": "mhc_multilayer_recompute",
}


@pytest.mark.parametrize(("layer", "own"), [(functional, FIRST_FUNCTIONAL_PATHS), (ops, FIRST_OPS_PATHS)])
def test_an_op_that_the_first_release_pickled_opens(layer, own):
    for path, names in (FIRST_PATHS | own).items():
        for name in names.split():
            assert pickle.loads(f"c{layer.__name__}.{path}\n{name}\n.".encode()) is getattr(layer, name)


@pytest.mark.parametrize(
    ("args", "kwargs", "said"),
    [
        ((), {}, "missing 1 required"),
        ((), {"top_k": 2, "scorin": "sigmoid"}, "unexpected keyword argument 'scorin'"),
        ((2,), {"top_k": 2}, "multiple values"),
        ((2, "sigmoid"), {}, "takes 2 positional"),
    ],
)
def test_a_call_that_does_not_fit_gets_pythons_error(args, kwargs, said, backend, device):
    with pytest.raises(TypeError, match=f"moe_topk_gate.*{said}"):
        ops.moe_topk_gate(torch.zeros(3, 4, device=device), *args, **kwargs)


def test_a_signature_is_checked_once_and_a_near_one_again(triton_backend, device, monkeypatch):
    x, checked = torch.ones(3, 8, device=device), []
    monkeypatch.setattr(nnkit._checks, "tensor", lambda *given: checked.append(1) or check_tensor(*given))
    for _ in range(3):
        ops.mhc_expand(x.clone(), 1)
    assert len(checked) == 1
    for wrong in ((x, True), (x, 1.0), (x.long(), 1), (x.to_sparse(), 1)):
        with pytest.raises(TypeError):
            ops.mhc_expand(*wrong)
    with pytest.raises(ValueError, match="no forward-mode"), torch.autograd.forward_ad.dual_level():
        ops.mhc_expand(x, 1)


def test_experts_that_fit_under_autocast_are_refused_outside(triton_backend, device):
    experts, x = nnkit.Experts(16, 16, 2, device=device), torch.ones(3, 16, device=device).bfloat16()
    routing = (torch.zeros(3, 1, dtype=torch.int64, device=device), torch.ones(3, 1, device=device))
    with torch.autocast(device.type, torch.bfloat16):
        experts(x, *routing)
    with pytest.raises(TypeError, match="x: expected gate_up_proj's dtype"):
        experts(x, *routing)


def test_each_op_compiles_directly_with_dynamic_shapes(triton_backend, device):
    torch.compiler.reset()
    # With one code object between them, the second op would pass this limit.
    with torch._dynamo.config.patch(recompile_limit=1):
        for op in (ops.gelu_fast, ops.silu_and_mul, ops.mhc_expand, ops.normalize_weight):
            compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
            for tokens in (3, 5):
                x = torch.rand(tokens, 8, device=device, requires_grad=True)
                torch.testing.assert_close(compiled(x), op(x), rtol=0, atol=0)


def test_backward_is_given_what_it_names_and_nothing_else_is_saved():
    saves = []

    def forward(x: torch.Tensor, unread: torch.Tensor, factor: float, save: bool):
        saves.append(save)
        return factor * x.square() + unread, x.argsort(), 2 * x

    def backward(wanted: list, slope: torch.Tensor, factor: float, grad: torch.Tensor):
        assert wanted == [True, False]
        return grad * factor * slope, grad

    function = differentiable(forward, backward, wrt=["x", "unread"], returns=["out", "order"], keeps=["slope"])
    x, other = torch.tensor([3.0, 1.0], requires_grad=True), torch.ones(2)
    out, order = function(x, other, 5.0)
    assert order.tolist() == [1, 0] and [each.tolist() for each in out.grad_fn.saved_tensors] == [[6, 2]]
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [30, 10]

    assert function(x.detach(), other, 5.0)[0].grad_fn is None
    with torch.no_grad():
        function(x, other, 5.0)
    assert saves == [True, False, False]
    with pytest.raises(TypeError, match="slope"):
        differentiable(forward, lambda grad, slope: grad * slope, wrt=["x"], keeps=["slope"])


@pytest.mark.parametrize("name", nnkit.ops.__all__)
def test_an_op_itself_has_its_definitions_defaults(name):
    own, defined = inspect.signature(getattr(nnkit.ops, name), follow_wrapped=False), getattr(nnkit.functional, name)
    expected = inspect.signature(defined).parameters.values()
    assert [each.default for each in own.parameters.values()] == [each.default for each in expected]
