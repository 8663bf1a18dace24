"""Runs an op on a case's arguments, forward and backward, and compares results."""

import os

import pytest
import torch

from nnkit._diagnose.accuracy import FLOAT32_FLOOR, TF32_FLOOR, against_eager
from nnkit._diagnose.cases.quant import quantizes
from nnkit._diagnose.trial import deviations, in_float64, leaves, map_tensors, prepare, run, tensors_in, upstream
from nnkit.backend import IMPLEMENTED
from tests.cases import CASES
from tests.cases.case import Maker

# The suites take these from here too.
__all__ = ["TF32_FLOOR", "in_float64", "leaves", "map_tensors", "prepare", "upstream"]

IS_THOROUGH = os.environ.get("HYPOTHESIS_PROFILE") == "thorough"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def cases_where(wanted):
    return pytest.mark.parametrize(
        "case", [case for case in CASES.values() if wanted(case)], ids=lambda case: case.name
    )


every_case = cases_where(lambda case: True)
kernel_cases = cases_where(lambda case: case.name in IMPLEMENTED)


def example(case, device, lead=(7,), dtype=torch.bfloat16):
    return case.inputs(Maker(lead, dtype, device), **case.example)


def assert_same_bits(actual, expected):
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert len(actual) == len(expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_within_bounds(measured):
    for each in measured:
        assert each.ok, f"{each.what}: {each.error:.3g} exceeds {each.bound:.3g}"


def assert_as_accurate(actual, eager, truth, floor=FLOAT32_FLOOR):
    for position, tensors in enumerate(zip(actual, eager, truth, strict=True)):
        assert_within_bounds(against_eager(f"tensor {position}", *tensors, floor))


def assert_quantizes(data, scales, exact, group_size, fmt):
    assert_within_bounds(quantizes(data, scales, exact, group_size, fmt))


def assert_matches_definition(case, arguments, function=None, copy=torch.clone):
    actual = run(case, function or case.op, arguments, copy)
    assert_within_bounds(deviations(case, arguments, actual))
    return actual


def dissimilarity(a, b):
    """1 − 2⟨a, b⟩/(|a|² + |b|²), in a form that does not cancel."""
    pairs = zip(a.flatten().split(2**26), b.flatten().split(2**26), strict=True)
    sums = [[(p.double() - q).square().sum(), p.double().square().sum() + q.double().square().sum()] for p, q in pairs]
    return (sum(apart for apart, _ in sums) / sum(total for _, total in sums)).item()
