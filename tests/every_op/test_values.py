"""Every op against its definition in float64, on every backend."""

import inspect
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnkit
from nnkit.backend import IMPLEMENTED
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import (
    DTYPES,
    assert_matches_definition,
    assert_same_bits,
    cases_where,
    every_case,
    example,
    kernel_cases,
    map_tensors,
    run,
    tensors_in,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

LEADS = st.sampled_from([(5,), (), (1,), (2, 3), (2, 1, 9), (70,)])


def test_every_op_has_a_case_and_its_definitions_signature():
    public = {case.name for case in CASES.values() if not case.private}
    assert public == set(nnkit.ops.__all__) == set(nnkit.functional.__all__)
    assert set(IMPLEMENTED) <= set(CASES)
    for case in CASES.values():
        assert inspect.signature(case.op) == inspect.signature(case.definition), case.name
        assert (case.op is not case.definition) == ("triton" in IMPLEMENTED.get(case.name, ())), case.name


@every_case
def test_matches_the_definition(case, backend, device):
    # TileLang compiles each example anew, and Triton's interpreter is slow.
    divisor = {("tilelang", "cpu"): 6, ("tilelang", "cuda"): 3, ("triton", "cpu"): 2}.get((backend, device.type), 1)

    @settings(max_examples=settings().max_examples // divisor)
    @given(data=st.data(), lead=LEADS, dtype=st.sampled_from(DTYPES), seed=st.integers(0, 2**16))
    def check(data, lead, dtype, seed):
        arguments = case.inputs(Maker(lead, dtype, device, seed), **data.draw(case.sizes))
        result = assert_matches_definition(case, arguments)
        if case.invariants:
            case.invariants(arguments, result.outputs)

    check()


@kernel_cases
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(case, dtype, kernel_backend, device):
    assert_matches_definition(case, example(case, device, (37,), dtype))


@cases_where(lambda case: case.name in IMPLEMENTED and "streams" in case.example)
@pytest.mark.parametrize("streams", [1, 2, 3, 5, 6, 7, 8])
def test_every_stream_count(case, streams, kernel_backend, device):
    sizes = case.example | {"streams": streams} | ({"width": 40} if "width" in case.example else {})
    # One stream has one coefficient a token, and three values are too few to compare two rounding errors by.
    tokens = 32 if streams == 1 else 3
    assert_matches_definition(case, case.inputs(Maker((tokens,), torch.bfloat16, device), **sizes))


@cases_where(lambda case: case.name in IMPLEMENTED and "width" in case.example)
def test_rows_wider_than_any_tile(case, kernel_backend, device):
    sizes = case.example | {"width": 8192 + 24} | ({"streams": 2} if "streams" in case.example else {})
    if "expert_size" in sizes:
        # The interpreter takes seconds over each expert's gradient.
        sizes["experts"] = 1
    assert_matches_definition(case, case.inputs(Maker((3,), torch.bfloat16, device), **sizes))


@every_case
@pytest.mark.parametrize("lead", [(0,), (2, 0)])
def test_zero_tokens(case, lead, backend, device):
    result = assert_matches_definition(case, example(case, device, lead))
    assert all((grad == 0).all() for grad in result.grads)


def every_other_element(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def reversed_dimensions(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@every_case
@pytest.mark.parametrize("layout", [every_other_element, reversed_dimensions, misaligned])
def test_any_strides(case, layout, backend, device):
    arguments = example(case, device, (2, 3))
    result = assert_matches_definition(case, arguments, copy=layout)
    if backend in IMPLEMENTED.get(case.name, ()):
        assert_same_bits(result.tensors, run(case, case.op, arguments).tensors)


@cases_where(lambda case: case.differentiable)
def test_a_broadcast_gradient(case, backend, device):
    def summed(**arguments):
        return [output.sum() for output in tensors_in(case.op(**arguments)) if output.requires_grad]

    def summed_from_dense(**arguments):
        outputs = tensors_in(case.op(**arguments))
        return [(output * torch.ones_like(output)).sum() for output in outputs if output.requires_grad]

    case = replace(case, steady=None)
    arguments = example(case, device, dtype=torch.float32)
    torch.testing.assert_close(run(case, summed, arguments).grads, run(case, summed_from_dense, arguments).grads)


@cases_where(lambda case: case.name in IMPLEMENTED and case.per_token and case.batch_independent)
def test_a_tokens_bits_do_not_depend_on_its_batch(case, kernel_backend, device):
    tokens = 4096 if device.type == "cuda" else 70
    sizes = case.example | ({"width": 1032 if device.type == "cuda" else 264} if "width" in case.example else {})
    arguments = case.inputs(Maker((tokens,), torch.bfloat16, device), **sizes)
    together = tensors_in(case.op(**arguments))
    for part in (slice(0, 1), slice(tokens - 1, tokens), slice(33, 38)):
        own = {name: map_tensors(lambda t: t[part], arguments[name]) for name in case.per_token if name in arguments}  # noqa: B023
        assert_same_bits(case.op(**arguments | own), [output[part] for output in together])
