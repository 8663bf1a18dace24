"""SinkhornOptimizer and clipping on DTensors."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import nnkit
from nnkit import SinkhornOptimizer
from tests.distributed.common import assert_close, collectives, mesh, whole, whole_gradient
from tests.distributed.launch import cases

ROWS, WIDTH = 11, 8


def spread(tensor, placements=None):
    placements = placements or [Shard(0)]
    return distribute_tensor(tensor.clone(), mesh(2 if len(placements) == 2 else None), placements, src_data_rank=None)


def own_rows(grad):
    """The sparse gradient that a sharded table would get."""
    owners = torch.arange(len(grad)) // math.ceil(len(grad) / dist.get_world_size())
    return grad.where((owners == dist.get_rank()).unsqueeze(1), 0).to_sparse(1)


def assert_steps_alike(placements, rows=ROWS, kinds="ddd", dtype=torch.float64, tolerance=1e-9):
    """`kinds` has a letter for each step's gradient: dense, sparse, or a partial sum."""
    start = torch.randn(rows, WIDTH, dtype=dtype)
    params = nn.Parameter(start.clone()), nn.Parameter(spread(start, placements))
    optimizers = [SinkhornOptimizer([each], 0.1, momentum=0.5, tau=0.4, steps=5, weight_decay=0.1) for each in params]
    for kind in kinds:
        # The first ranks' rows are far larger, so a mean over one shard would mask other rows.
        params[0].grad = grad = torch.randn_like(start) * torch.logspace(0, -2, rows).unsqueeze(1)
        grad[1:][torch.rand(rows - 1) < 0.4] = 0
        if kind == "p":
            params[1].grad = DTensor.from_local(grad / dist.get_world_size(), mesh(), [Partial()])
        else:
            params[1].grad = own_rows(grad) if kind == "s" else spread(grad, placements)
        with nnkit.use_backend("eager"):
            optimizers[0].step()
        optimizers[1].step()
        assert_close(whole(params[1]), params[0], tolerance)


LAYOUTS = {
    "rows": [Shard(0)],
    "replicated": [Replicate()],
    "replicas_of_rows": [Replicate(), Shard(0)],
    "rows_twice": [Shard(0), Shard(0)],
}


@cases(*LAYOUTS)
def scenario_a_step_matches_the_whole_tables(folder, case):
    assert_steps_alike(LAYOUTS[case])


def scenario_every_kind_of_gradient_matches(folder):
    assert_steps_alike([Shard(0)], kinds="sssdpss")
    assert_steps_alike([Replicate()], kinds="p")


@cases("eager", "triton")
def scenario_a_shard_may_be_empty(folder, case):
    with nnkit.use_backend(case):
        for rows in (1, ROWS):
            assert_steps_alike([Shard(0)], rows, "ds", torch.float32, 1e-5)


@cases("dense", "sparse")
def scenario_only_column_sums_and_norms_are_sent(folder, case):
    param, grad = nn.Parameter(spread(torch.randn(1000, WIDTH))), torch.randn(1000, WIDTH)
    optimizer = SinkhornOptimizer([param], 0.1)
    param.grad = own_rows(grad) if case == "sparse" else spread(grad)
    with collectives() as seen:
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    # The first two are the vote on whether to step at all, and the ranks' norms, which tell whether all is finite.
    assert seen == [("allreduce_", size) for size in (16, 4 * dist.get_world_size(), 4, *[4 * WIDTH] * 5)]
    assert optimizer.state[param]["momentum_buffer"].to_local().shape == param.to_local().shape
    with collectives() as seen:
        whole(param)
    assert "gather" in seen[0][0]


@cases("rows", "replicated")
def scenario_rounding_noise_differs_between_shards_only(folder, case):
    param = nn.Parameter(spread(torch.ones(16, 64).bfloat16(), LAYOUTS[case]))
    param.grad = torch.ones_like(param)
    SinkhornOptimizer([param], 0.01, stochastic_rounding=True).step()
    parts = [torch.empty_like(param.to_local()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, param.to_local().detach())
    assert torch.equal(parts[0], parts[1]) == (case == "replicated")
    assert whole(param).float().mean().item() == pytest.approx(1 - 0.0018, abs=3e-4)


@cases("nan", "sparse_inf", "foreign_row", "plain_nan", "missing", "no_memory")
def scenario_one_ranks_faulty_gradient_stops_all(folder, case):
    start = torch.randn(ROWS, WIDTH)
    params = [nn.Parameter(each) for each in (spread(start), spread(start), start.clone())]
    optimizer = SinkhornOptimizer(params, 0.1)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    before, grads = copy.deepcopy([params, optimizer.state_dict()["state"]]), [param.grad.clone() for param in params]
    if dist.get_rank() == 1:
        if case in ("nan", "plain_nan"):
            (params[1].grad.to_local() if case == "nan" else params[2].grad)[0, 0] = torch.nan
        elif case != "no_memory":
            params[1].grad = {"sparse_inf": own_rows(start * torch.inf), "foreign_row": start.to_sparse(1)}.get(case)
    skips = "nan" in case or "inf" in case
    with contextlib.ExitStack() as stack:
        if case == "no_memory":
            stack.enter_context(pytest.raises(torch.OutOfMemoryError))
            fault = torch.OutOfMemoryError if dist.get_rank() == 1 else None
            stack.enter_context(mock.patch("nnkit.optim._base._reserve_scratch", side_effect=fault))
        elif not skips:
            stack.enter_context(pytest.raises(ValueError, match="grad: expected"))
        optimizer.step()
    assert optimizer.skipped_steps == skips
    after = [params, optimizer.state_dict()["state"]]
    assert_close(*(torch.utils._pytree.tree_map(whole, each) for each in (after, before)), 0)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()


def scenario_columns_cannot_be_sharded(folder):
    with pytest.raises(ValueError, match="parameter 0: expected a DTensor that is split by rows or replicated"):
        SinkhornOptimizer([nn.Parameter(spread(torch.ones(4, 4), [Shard(1)]))], 0.1)


def scenario_whole_state_loads_into_shards(folder):
    start, grad = torch.randn(2, ROWS, WIDTH)
    plain = nn.Parameter(start)
    source, plain.grad = SinkhornOptimizer([plain], 0.1), grad.to_sparse(1)
    source.step()
    param = nn.Parameter(spread(plain.detach()))
    target = SinkhornOptimizer([param], 0.1)
    target.load_state_dict(source.state_dict())
    plain.grad, param.grad = grad.flip(0).to_sparse(1), own_rows(grad.flip(0))
    source.step()
    target.step()
    assert_close(whole(param), plain, 1e-6)
    with pytest.raises(ValueError, match="expected whole tensors or the parameter's layout"):
        source.load_state_dict(target.state_dict())


@cases(2, 1, math.inf)
def scenario_clipping_takes_any_mix(folder, case):
    grads = [torch.randn(rows, WIDTH) for rows in (ROWS, 1, ROWS, ROWS, ROWS, ROWS, 1, ROWS, ROWS)]
    plain = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    layouts = [[Shard(0)], [Shard(0)], [Shard(1)], [Replicate()], [Replicate(), Shard(0)], [Shard(0)], [Shard(0)]]
    mixed = [nn.Parameter(spread(each.detach(), layout)) for each, layout in zip(plain, layouts, strict=False)]
    mixed += copy.deepcopy(plain[-2:])
    own = [spread(grad, layout) for grad, layout in zip(grads[:5], layouts, strict=False)]
    own += [own_rows(grads[5]), own_rows(grads[6]), grads[7].clone(), grads[8].to_sparse(1).clone()]
    for param, grad in zip(plain + mixed, grads + own, strict=True):
        param.grad = grad
    norm = nnkit.clip_grad_norm_(mixed, 0.5, case)
    assert norm.item() == norm.full_tensor().item()
    assert_close(norm.to_local(), nn.utils.clip_grad_norm_(plain, 0.5, case), 1e-5)
    assert_close([whole_gradient(param) for param in mixed], grads, 1e-5)
    if dist.get_rank() == 1:
        mixed[0].grad.to_local()[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        nnkit.clip_grad_norm_(mixed, 0.5, case, error_if_nonfinite=True)
