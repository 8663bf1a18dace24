"""A faulty argument is refused by name, before anything changes."""

import pytest
import torch

import nnkit
from nnkit.backend import BY_DEFINITION, IMPLEMENTED
from tests.harness import (
    assert_same_bits,
    cases_where,
    every_case,
    example,
    in_float64,
    kernel_cases,
    map_tensors,
    tensors_in,
)


def faults(case, arguments):
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for position, (name, value) in enumerate(tensors.items()):
        yield name, value.tolist(), TypeError
        yield name, value.to(torch.complex64), TypeError
        if name not in case.any_rank:
            yield name, value.new_zeros(()), ValueError
        # The first tensor sets the sizes and the device that the others must have.
        if position > 0:
            yield name, value.to("meta"), ValueError
            if name not in case.any_rank:
                yield name, value.unsqueeze(0), ValueError
    for name, value in case.refused:
        yield name, value, (TypeError, ValueError)


@every_case
def test_faulty_arguments(case, backend, device):
    arguments = example(case, device)
    before = map_tensors(torch.clone, arguments)
    for name, value, error in faults(case, arguments):
        with pytest.raises(error, match=rf"^{name}\b.*expected.*got"):
            case.op(**arguments | {name: value})
    assert_same_bits(arguments, before)


@cases_where(lambda case: "width" in case.example and case.op is not case.definition)
def test_tensors_of_another_size(case, backend, device):
    arguments = example(case, device)
    for name in [name for name, value in arguments.items() if isinstance(value, torch.Tensor)][1:]:
        with pytest.raises(ValueError, match="expected shape"):
            case.op(**arguments | {name: torch.cat([arguments[name]] * 2, -1)})


@kernel_cases
def test_a_named_backend_says_why_it_declines(case, kernel_backend, device):
    arguments = example(case, device)
    if any(tensor.is_floating_point() for tensor in tensors_in(arguments)):
        with pytest.raises(ValueError, match=f"cannot run {case.name}: .*got float64"):
            case.op(**in_float64(arguments))


@cases_where(lambda case: IMPLEMENTED.get(case.name) == ("triton",) and not BY_DEFINITION[case.name])
def test_an_op_without_a_tilelang_kernel_says_so(case, device):
    with nnkit.use_backend("tilelang"), pytest.raises(ValueError, match=f"{case.name}: there is no tilelang kernel"):
        case.op(**example(case, device))
