"""What is special about the lookup's TileLang kernels."""

import pytest
import torch

pytest.importorskip("tilelang")

from nnkit._diagnose.cases.engram import FP8_LOOKUP
from nnkit.kernels.tilelang.engram.lookup import lookup_forward
from nnkit.kernels.tilelang.engram.lookup_backward import sum_into_rows
from tests.ascend.emulator import built, emulate
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, assert_same_bits

pytestmark = pytest.mark.usefixtures("tilelang_backend", "poisoned_allocations")

WIDTH = 72


def test_the_ascendc_decodes_fp8(monkeypatch):
    emulate(monkeypatch, built)
    assert_matches_definition(FP8_LOOKUP, FP8_LOOKUP.inputs(Maker((37,), torch.float32, "cpu"), **FP8_LOOKUP.odd))


def test_runs_may_start_and_end_anywhere_in_a_block_or_a_group(device):
    # 60 values make blocks of 4 and groups of 16. Small integers sum exactly.
    values, out = torch.randint(1, 9, (60, WIDTH)).float(), torch.empty(3, WIDTH, device=device)
    for start, end in torch.combinations(torch.arange(61)).tolist():
        ids = torch.bucketize(torch.randperm(60), torch.tensor([start, end]), right=True)
        sum_into_rows(values.to(device), ids.to(device), 3, out)
        assert torch.equal(out.cpu(), torch.zeros(3, WIDTH).index_add_(0, ids, values)), (start, end)


def test_a_long_run_is_not_summed_in_one_chain(device):
    # Such a chain would be slow, and would lose every 1 after the first value.
    values, out = torch.ones(2**15, WIDTH, device=device), torch.empty(1, WIDTH, device=device)
    values[0] = 2**24
    sum_into_rows(values, torch.zeros(2**15, dtype=torch.int32, device=device), 1, out)
    assert ((out - 2**24 - 2**15).abs() <= 3 * 32).all()


def test_an_id_out_of_range_is_not_followed(device):
    """On a device, the kernels start before the assertion is reported."""
    ids = torch.tensor([-1, 2, 4, -(2**31), 2**31 - 1], dtype=torch.int32, device=device)
    guarded, found = torch.full((6, WIDTH), torch.nan, device=device), torch.empty(5, WIDTH, device=device)
    table = guarded[1:5].normal_()
    lookup_forward(ids.unsqueeze(1), table, None, found)
    assert_same_bits(found, table[[0, 2, 3, 0, 3]])
    sum_into_rows(found, ids, 4, table)
    assert guarded[[0, 5]].isnan().all() and not table[[0, 1, 3]].any() and torch.equal(table[2], found[1])
