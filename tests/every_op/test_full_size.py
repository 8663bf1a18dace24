"""The kernels at real models' sizes and past 2³¹ elements."""

import pytest
import torch

from nnkit.backend import IMPLEMENTED
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits, cases_where, leaves, map_tensors, tensors_in

pytestmark = pytest.mark.gpu

WIDE_CASES = [case for case in CASES.values() if case.name in IMPLEMENTED and "width" in case.example]


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize("width", [2048, 4096, 5120, 7168])
@pytest.mark.parametrize("case", WIDE_CASES, ids=lambda case: case.name)
def test_model_widths(case, width, kernel_backend, device):
    sizes = (case.wide_sizes or (case.shapes[0].sizes if case.shapes else case.example)) | {"width": width}
    assert_matches_definition(case, case.inputs(Maker((601,), torch.bfloat16, device), **sizes))


# It compares bits between batches. The experts have such tests of their own.
@pytest.mark.large
@cases_where(lambda case: case in WIDE_CASES and case.per_token and case.batch_independent)
def test_more_than_2_to_the_31_elements(case, kernel_backend, device):
    sizes, tail = (case.shapes[0].sizes if case.shapes else case.example) | {"width": 4096}, 64
    if "layers" in sizes:
        # Each layer takes about 20 GB more.
        sizes["layers"] = 1
    arguments = case.inputs(Maker((case.many_tokens + tail,), torch.bfloat16, device), **sizes)
    own = [name for name in case.per_token if name in arguments]

    def last_tokens(arguments):
        """Outputs, gradients of the tokens' own inputs, and the other gradients, when only the tail has a loss."""
        inputs = [tensor.requires_grad_() for tensor in leaves(case, arguments)]
        outputs = tensors_in(case.op(**arguments))
        assert max(tensor.numel() for tensor in tensors_in(arguments) + outputs) > 2**31 or len(outputs[0]) == tail
        tails = [output[-tail:].clone() for output in outputs]
        del outputs
        grads = torch.autograd.grad(sum(each.float().square().sum() for each in tails), inputs) if inputs else ()
        owned = [any(tensor is each for name in own for each in tensors_in(arguments[name])) for tensor in inputs]
        grads = [grad[-tail:].clone() if is_own else grad for grad, is_own in zip(grads, owned, strict=True)]
        return tails, grads

    small = arguments | {name: map_tensors(lambda tensor: tensor[-tail:].clone(), arguments[name]) for name in own}
    (outputs, grads), (expected_outputs, expected_grads) = last_tokens(arguments), last_tokens(small)
    assert_same_bits(outputs, expected_outputs)
    for grad, expected in zip(grads, expected_grads, strict=True):
        torch.testing.assert_close(grad, expected, rtol=1e-2, atol=1e-4 * expected.abs().max().item())
