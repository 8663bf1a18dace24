import pytest
import torch

import nnkit
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

CASE = CASES["indexer_topk"]


def test_a_token_chooses_the_best_of_the_whole_blocks_before_it(backend, device):
    q, keys, weights = (torch.randn(shape, device=device) for shape in [(22, 9, 8), (7, 8), (22, 9)])
    chosen = nnkit.ops.indexer_topk(q, keys, weights, 3, ratio=3).tolist()
    for token, row in enumerate(chosen):
        scores = weights[token] @ (q[token] @ keys[: (token + 1) // 3].T).relu()
        best = sorted(scores.argsort(descending=True, stable=True)[:3].tolist())
        assert row == best + [-1] * (3 - len(best))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("weight", [-6e4, -torch.inf, torch.nan])
def test_scores_past_any_range_still_choose_visible_keys(weight, dtype, backend, device):
    q, keys = torch.ones(2, 1, 2, device=device), torch.arange(1.0, 9, device=device).unsqueeze(1).expand(-1, 2)
    bounds = {"begin": torch.tensor([1, 5], device=device), "end": torch.tensor([7, 6], device=device)}
    weights = torch.full((2, 1), weight, device=device, dtype=dtype)
    assert nnkit.ops.indexer_topk(q.to(dtype), keys.to(dtype), weights, 3, **bounds).tolist() == [
        [1, 2, 3],
        [5, -1, -1],
    ]


def test_keys_of_another_ratio_are_refused(backend, device):
    q, keys, weights = (torch.ones(shape, device=device) for shape in [(8, 2, 4), (8, 4), (8, 2)])
    with pytest.raises(ValueError, match="keys: expected one for every 4 of the 8 tokens, got 8"):
        nnkit.ops.indexer_topk(q, keys, weights, 2)


@pytest.mark.parametrize("scratch", [1, 500, 1700])
def test_any_chunks_of_tokens_choose_alike(scratch, triton_backend, device, monkeypatch):
    monkeypatch.setattr("nnkit.kernels.triton.attention.indexer_topk.SCORE_BYTES", scratch)
    assert_matches_definition(CASE, CASE.inputs(Maker((3, 5), torch.float32, device), **CASE.example))


@pytest.mark.large
def test_65536_tokens_take_little_scratch(triton_backend, device):
    arguments = CASE.inputs(Maker((2**16,), torch.bfloat16, device), heads=64, head_dim=128, keys=2**14, topk=512)
    torch.cuda.reset_peak_memory_stats()
    chosen = CASE.op(**arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**30
    some = arguments | {name: arguments[name][::97] for name in ("q", "weights", "begin", "end")}
    assert torch.equal(chosen[::97], CASE.definition(**some))
