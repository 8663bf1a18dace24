"""What is particular to the sampler's TileLang kernels: one for all settings, and sums that many threads share."""

import math

import pytest
import torch

pytest.importorskip("tilelang")

from nnkit import TopKSampler
from nnkit.functional.selection.sample import sample
from nnkit.kernels.tilelang import launch
from nnkit.ops.selection.sample import MAX_VOCABULARY
from tests.ascend.emulator import built, emulate
from tests.selection.test_long_rows import awkward_rows
from tests.selection.test_sample import seed_for, seeded

pytestmark = pytest.mark.usefixtures("tilelang_backend", "poisoned_allocations")


def assert_same_draw(logits, most, **settings):
    settings |= seeded(len(logits), logits.device)
    actual, expected = TopKSampler(most)(logits, **settings), sample(logits.double(), most, **settings)
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=1e-4, check_dtype=False)


def test_no_setting_or_vocabulary_compiles_a_kernel(device, monkeypatch):
    variants, compiled = set(), launch._compiled
    monkeypatch.setattr(launch, "_compiled", lambda variant, on: variants.add(variant) or compiled(variant, on))
    TopKSampler(5)(torch.randn(2, 9, device=device), top_logprobs=1)
    keys = {name: key.int() for name, key in seeded(3, device).items()}
    per_row = {"top_k": keys["positions"], "top_p": torch.rand(3, device=device).half()}
    TopKSampler(None, temperature=0.5, min_p=0.1)(torch.randn(3, 700, device=device), **keys, **per_row, top_logprobs=7)
    assert len(variants) == 2


def test_the_largest_total_overflows_nothing(device):
    seeds = torch.tensor([seed_for(bits) for bits in (2**62, 2**63 - 1)], device=device)
    logits = torch.zeros(2, MAX_VOCABULARY, device=device)
    ids, logprobs = TopKSampler(None)(logits, seeds=seeds, positions=torch.zeros_like(seeds), return_logprobs=True)
    assert ids.tolist() == [MAX_VOCABULARY // 2, MAX_VOCABULARY - 1]
    assert logprobs.tolist() == pytest.approx([-math.log(MAX_VOCABULARY)] * 2)


def test_both_zeros_tie_and_neighbouring_values_do_not(device):
    above_one, largest = 1 + 2**-23, torch.finfo().max
    rows = [[-0.0, 0.0, -0.0, 0.0], [1, 1, above_one, above_one], [-above_one, -above_one, -1, -1]]
    rows += [[-math.inf, -largest, -math.inf, -largest], [1e-30, largest, largest, largest]]
    assert_same_draw(torch.tensor(rows, device=device).repeat(8, 1), 2, top_logprobs=2)


def test_more_best_tokens_than_threads(device):
    assert_same_draw(awkward_rows(1500).to(device), 700, top_p=0.9003, top_logprobs=1100)


def test_awkward_rows_with_all_of_ascends_threads(monkeypatch):
    emulate(monkeypatch, built)
    assert_same_draw(awkward_rows(1100).bfloat16(), 700, top_p=0.9003, min_p=0.01, top_logprobs=600)
