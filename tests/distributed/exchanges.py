"""What expert parallelism and sharded tables compute, and what they send."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import nnkit
from tests.distributed.common import assert_close, collectives, mesh, own_share, whole_gradient
from tests.distributed.launch import cases


def sharded_twin(module, **settings):
    return nnkit.distributed.shard(copy.deepcopy(module), mesh(), **settings)


def assert_mean_gradients(sharded, reference):
    expected = [whole_gradient(param) / dist.get_world_size() for param in reference.parameters()]
    assert_close([whole_gradient(param) for param in sharded.parameters()], expected)


@cases("mixed", "rank_owns_none", "rank_receives_none", "rank_has_none", "all_skipped", "checkpointed")
def scenario_experts(folder, case):
    count = 1 if case in ("rank_owns_none", "checkpointed") else 5
    reference = nnkit.Experts(8, 4, count, limit=0.05).double()
    experts = sharded_twin(reference, expert_parallel=True)
    # Repeated and out-of-range choices are among these.
    low, high = {"rank_receives_none": (0, 2), "all_skipped": (5, 9)}.get(case, (-1, count + 1))
    x, weights, upstream = (torch.randn(6, 2, size).double().requires_grad_() for size in (8, 3, 8))
    indices = torch.randint(low, high, (6, 2, 3), dtype=torch.int32)
    expected = reference(x, indices, weights)
    expected.backward(upstream)

    def own(tensor):
        return own_share(tensor.detach(), step=case == "rank_has_none")

    # A blank batch wants no gradient.
    inputs = [own(each).requires_grad_(len(own(each)) > 0) for each in (x, weights)]
    arguments = (inputs[0], own(indices), inputs[1])
    out = checkpoint(experts, *arguments, use_reentrant=False) if case == "checkpointed" else experts(*arguments)
    out.backward(own(upstream))
    assert_close(out, own(expected))
    if len(out):
        assert_close([each.grad for each in inputs], [own(x.grad), own(weights.grad)])
    assert_mean_gradients(experts, reference)


def scenario_a_token_goes_once_to_each_owner(folder):
    ranks = dist.get_world_size()
    experts = sharded_twin(nnkit.Experts(8, 4, 3 * ranks), expert_parallel=True, param_dtype=torch.bfloat16)
    x, weights = torch.randn(2, 8, requires_grad=True), torch.rand(2, 3, requires_grad=True)
    with collectives() as seen:
        experts(x, torch.tensor([[0, 1, 2], [0, 4, -1]]), weights).sum().backward()
    # The first token goes to rank 0, and the second to ranks 0 and 1.
    tokens, slots = [2 * ranks, ranks, 0][min(dist.get_rank(), 2)], [4 * ranks, ranks, 0][min(dist.get_rank(), 2)]
    forward, backward = [32 * ranks, 5 * 4, 3 * 16, 5 * 4, tokens * 16], [3 * 16, slots * 4, tokens * 16]
    assert seen == [("alltoall_base_", size) for size in forward + backward]


def engram(rows, **settings):
    return nnkit.Engram(4, rows, max_ngram=2, heads=2, row_width=32, streams=1, **settings)


@cases("dense", "sparse")
def scenario_tables(folder, case):
    # Uneven shards, a rank that owns no row, a rank that is asked for none, and a rank that asks for none.
    for rows, high, step in [(7, 7, 0), (1, 1, 0), (7, 2, 0), (7, 7, 1)]:
        reference = engram(rows, sparse=case == "sparse").double().embed
        table, ids, upstream = sharded_twin(reference), torch.randint(high, (6, 2)), torch.randn(6, 2, 32).double()
        expected, out = reference(ids), table(own_share(ids, step).int())
        expected.backward(upstream)
        out.backward(own_share(upstream, step))
        assert_close(out, own_share(expected, step), 0)
        assert table.weight.grad.is_sparse == (case == "sparse")
        assert_mean_gradients(table, reference)


def scenario_a_row_travels_once(folder):
    ranks = dist.get_world_size()
    table = sharded_twin(engram(3 * ranks, sparse=True).embed, param_dtype=torch.bfloat16)
    with collectives() as seen:
        table(torch.tensor([0, 1, 0, 0, 4, 1])).sum().backward()
    served = [2 * ranks, ranks, 0][min(dist.get_rank(), 2)]
    assert seen == [("alltoall_base_", size) for size in (16 * ranks, 3 * 4, served * 64, 3 * 64)]
    assert table.weight.grad._nnz() == served and table.weight.grad.dtype == torch.float32


def scenario_fp8_rows_travel_as_bytes(folder):
    reference = engram(7, fp8=True).embed
    reference.scale.random_(110, 130)
    table, ids = sharded_twin(reference), torch.randint(7, (6, 2))
    for step in range(2):
        assert_close(table(own_share(ids, step)), reference(own_share(ids, step)), 0)
    with collectives() as seen:
        table(torch.tensor([0]))
    assert seen[-1] == ("alltoall_base_", 0 if dist.get_rank() else 33 * dist.get_world_size())


@cases("shards", "replicas")
def scenario_a_bad_row_id_raises_on_every_rank(folder, case):
    reference = engram(7).embed
    table = nnkit.distributed.shard(copy.deepcopy(reference), mesh(2 if case == "replicas" else None))
    for bad in (7, -1, 2**40):
        guilty = dist.get_rank() == 1
        with pytest.raises(ValueError, match=f"rows: expected ids from 0 to 6, got {bad if guilty else 'one beyond'}"):
            table(torch.tensor([0, bad if guilty else 6]))
    assert_close(table(torch.arange(7)), reference.weight, 0)
