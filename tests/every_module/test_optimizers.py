"""Every optimizer's steps against the functional layer in float64, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnkit
from nnkit._diagnose.accuracy import FLOAT32_FLOOR, against_eager
from tests.cases.case import Maker
from tests.every_module.cases import OPTIMIZERS
from tests.every_module.harness import (
    LAYOUTS,
    assert_identical,
    cases_where,
    dtypes_for,
    examples,
    on_tensors,
    widened,
)
from tests.harness import assert_within_bounds

pytestmark = [pytest.mark.usefixtures("poisoned_allocations"), pytest.mark.filterwarnings("ignore:.*skipped a step")]


def gradient(kind, param, make, layout):
    (rows, *rest), device = param.shape, param.device
    if kind == "none":
        return None
    if kind == "sparse":
        # Rows repeat. Sums of these values are exact in any dtype, so their order does not matter.
        values = make.normal(5, *rest).mul(8).round().div(8).to(param)
        return torch.sparse_coo_tensor(
            make.integers(1, 5, high=rows).to(device), values, param.shape, check_invariants=True
        )
    # Rows of many sizes, so that a threshold on their norms shows.
    grad = make.normal(*param.shape) * make.uniform(*param.shape[:-1], 1) ** 2
    if kind == "not finite":
        grad[-1, -1] = torch.inf
    return layout(grad.to(param))


def dense(grad):
    return grad.cpu().double().to_dense().to(grad.device, grad.dtype)


def snapshot(case, optimizer, param, group):
    return {"weight": param.detach().clone()} | case.read_state(param, optimizer.state.get(param, {}), group)


def stepped(case, before, grad, group):
    after = on_tensors(torch.clone, before)
    case.reference(after["weight"], grad, after, group)
    return after


def assert_close_to_the_truth(what, ours, eager, exact, dtype, either_way, slack):
    """Rounding to 16 bits would hide a step's error, so there each element must be a neighbour of the truth."""
    if dtype not in (torch.bfloat16, torch.float16):
        return assert_within_bounds(against_eager(what, ours, eager, exact, FLOAT32_FLOOR))
    spacing = torch.finfo(dtype).eps * exact.abs().log2().floor().exp2()
    assert ((ours - exact).abs() <= spacing * (1.0 if either_way else 0.5) + 2 * FLOAT32_FLOOR + slack).all(), what


def check_step(case, optimizer):
    """Each step starts from the optimizer's own state, so that roundings do not add up."""
    entries = [(param, group) for group in optimizer.param_groups for param in group["params"]]
    before = [snapshot(case, optimizer, *entry) for entry in entries]
    grads = [None if param.grad is None else dense(param.grad) for param, _ in entries]
    finite = all(grad.isfinite().all() for grad in grads if grad is not None)
    optimizer.step()
    for (param, group), start, grad in zip(entries, before, grads, strict=True):
        actual = snapshot(case, optimizer, param, group)
        if grad is None or not finite:
            assert_identical(actual, start)
            continue
        assert torch.equal(dense(param.grad), grad)
        if case.steady(grad.double(), widened(start), group):
            eager, truth = stepped(case, start, grad, group), stepped(case, widened(start), grad.double(), group)
            unrounded = stepped(case, start | {"weight": start["weight"].float()}, grad, group)["weight"]
            for name, ours in actual.items():
                slack = 2 * (unrounded - truth[name]).abs().max() if case.rounds_inside and name == "weight" else 0
                dtype = group.get(case.state_dtypes.get(name), ours.dtype)
                either_way = name == "weight" and group.get(case.stochastic, False)
                assert_close_to_the_truth(name, ours, eager[name], truth[name], dtype, either_way, slack)


@cases_where(lambda case: True, OPTIMIZERS, "optimizer_case")
def test_steps_match_the_reference(optimizer_case, backend, device):
    case, sparse = optimizer_case, backend in optimizer_case.sparse_on
    kinds = st.sampled_from(["dense", *["sparse"] * 2 * sparse, "dense", "none", "not finite"])
    dtypes = dtypes_for(backend, device)
    settings = case.settings().filter(lambda drawn: all(drawn[name] in dtypes for name in case.state_dtypes.values()))
    # Each parameter is a group of its own.
    groups = st.tuples(settings, st.sampled_from(dtypes), st.sampled_from(LAYOUTS))
    changes = st.sampled_from([(name, value) for name in case.changeable for value in case.choices[name][::-1]])
    # Every run has both changes of kind, with momentum from the steps before.
    opening = [(kind, "dense") for kind in (["sparse", "sparse", "dense", "sparse"] if sparse else ["dense"] * 2)]

    @examples({"eager": 1.5, "triton": 1 / 6, "tilelang": 1 / 12}[backend])
    @given(st.tuples(groups, groups), st.lists(st.tuples(kinds, kinds), max_size=3), st.integers(0, 2**16), st.data())
    def check(groups, more, seed, data):
        make = Maker((), torch.float32, "cpu", seed)
        listed = [
            {"params": [torch.nn.Parameter(layout(make.normal(*shape).to(device, dtype)))]} | settings
            for shape, (settings, dtype, layout) in zip(case.shapes, groups, strict=True)
        ]
        build = case.constructor or getattr(nnkit, case.name)
        optimizer = build([{"params": listed[0]["params"]}, listed[1]], **groups[0][0])
        assert groups[0][0].items() <= optimizer.param_groups[0].items()
        for step in opening + more:
            for group, kind in zip(optimizer.param_groups, step, strict=True):
                group["params"][0].grad = gradient(kind, group["params"][0], make, data.draw(st.sampled_from(LAYOUTS)))
            check_step(case, optimizer)
            optimizer.param_groups[data.draw(st.integers(0, 1))].update([data.draw(changes)])

    check()
