"""Runs an op on a case's arguments, forward and backward, and compares results."""

from dataclasses import dataclass

import pytest
import torch

from nnkit.ops._kernel import IMPLEMENTED
from tests.cases import CASES
from tests.cases.case import Maker

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FLOAT32_FLOOR = 1e-5
# Tensor cores cut both operands to 10 bits of mantissa.
TF32_FLOOR = 2.0**-9


def cases_where(wanted):
    return pytest.mark.parametrize(
        "case", [case for case in CASES.values() if wanted(case)], ids=lambda case: case.name
    )


every_case = cases_where(lambda case: True)
kernel_cases = cases_where(lambda case: case.name in IMPLEMENTED)


def example(case, device, lead=(7,), dtype=torch.bfloat16):
    return case.inputs(Maker(lead, dtype, device), **case.example)


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return [map_tensors(function, item) for item in value] if isinstance(value, list) else value


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def in_float64(arguments):
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, arguments)


def prepare(case, arguments, copy=torch.clone):
    """Copies of the arguments, with gradients switched on."""
    arguments = map_tensors(lambda tensor: copy(tensor.detach()), arguments)
    for tensor in leaves(case, arguments):
        tensor.requires_grad_()
    return arguments


def leaves(case, arguments):
    return tensors_in([arguments.get(name) for name in case.differentiable])


def upstream(outputs, steady=None):
    """Random gradients that every dtype holds exactly. With all ones, Sinkhorn's true gradient is zero."""
    grads = []
    for seed, output in enumerate(outputs):
        grad = Maker((), None, output.device, 100 + seed).normal(*output.shape).mul_(32).round_().div_(32)
        if steady is not None:
            grad *= steady.reshape(steady.shape + (1,) * (grad.ndim - steady.ndim))
        grads.append(grad.to(output.dtype))
    return grads


@dataclass
class Result:
    outputs: list
    grads: list

    @property
    def tensors(self):
        return self.outputs + self.grads


def run(case, function, arguments, copy=torch.clone):
    """Outputs (with the arguments updated in place) and gradients. `copy` lays out every input."""
    steady = case.steady(arguments) if case.steady else None
    arguments = prepare(case, arguments, copy)
    outputs = tensors_in(function(**arguments)) + [arguments[name] for name in case.mutates]
    grads = []
    if case.differentiable:
        tracked = [output for output in outputs if output.requires_grad]
        incoming = [copy(grad) for grad in upstream(tracked, steady)]
        grads = list(torch.autograd.grad(tracked, leaves(case, arguments), incoming, materialize_grads=True))
    return Result([output.detach() for output in outputs], grads)


def assert_same_bits(actual, expected):
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert len(actual) == len(expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_as_accurate(actual, eager, truth, floor=FLOAT32_FLOOR):
    """The maximum and the RMS error of each tensor are at most twice eager's, plus a floor."""
    for position, (ours, theirs, exact) in enumerate(zip(actual, eager, truth, strict=True)):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device), position
        if not ours.is_floating_point():
            assert torch.equal(ours, exact), position
        elif ours.numel():
            for measure in (lambda error: error.abs().max(), lambda error: error.square().mean().sqrt()):
                # Inputs are of unit size, so a result that cancels to nearly 0 has noise of that scale.
                bound = 2 * measure(theirs - exact.double()) + floor * measure(exact).clamp_min(1)
                error = measure(ours - exact.double())
                assert error <= bound, f"tensor {position}: error {error:.3g} exceeds {bound:.3g}"


def assert_matches_definition(case, arguments, function=None, copy=torch.clone):
    actual = run(case, function or case.op, arguments, copy)
    if case.compare:
        case.compare(arguments, actual.outputs)
        return actual
    eager, truth = (run(case, case.definition, each) for each in (arguments, in_float64(arguments)))
    rounds_fn = case.tf32 and arguments["x"].dtype != torch.float32
    assert_as_accurate(actual.tensors, eager.tensors, truth.tensors, TF32_FLOOR if rounds_fn else FLOAT32_FLOOR)
    return actual


def dissimilarity(a, b):
    """1 − 2⟨a, b⟩/(|a|² + |b|²), in a form that does not cancel."""
    pairs = zip(a.flatten().split(2**26), b.flatten().split(2**26), strict=True)
    sums = [[(p.double() - q).square().sum(), p.double().square().sum() + q.double().square().sum()] for p, q in pairs]
    return (sum(apart for apart, _ in sums) / sum(total for _, total in sums)).item()
