"""A patched V4 on the two ranks that ranks.py starts."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FSDPModule

import nnkit
from tests.distributed.common import assert_same_on_all_ranks, collectives, hybrid_for, mesh, whole, whole_state
from tests.integrations.families import pair
from tests.integrations.models import VOCABULARY, deepseek_v4, tiny

patch = nnkit.integrations.transformers.patch


def build(family="deepseek_v4"):
    return patch(tiny(family))


def batches(steps):
    return torch.randint(1, VOCABULARY - 2, (steps, 4, 8), generator=torch.Generator().manual_seed(0))


def own(rows):
    return rows.chunk(2, 1)[dist.get_rank()]


def train(model, optimizer, rows):
    """Each step's loads."""
    loads = []
    for ids in rows:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loads.append([load.counts for load in optimizer.expert_load.values()])
    return loads


def assert_close(found, expected):
    """transformers computes its norms and its loss in float32, whatever the model's dtype."""
    found = {name: whole(each) for name, each in found.items()} if isinstance(found, dict) else found
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def with_shard(folder, alone):
    # In float32, rounding alone sets two runs apart by the third step.
    plain, rows = build().double(), batches(3)
    expected = train(plain, hybrid_for(plain, group=alone), rows)
    for parallel in (False, True):
        model = nnkit.distributed.shard(build().double(), mesh(), expert_parallel=parallel)
        optimizer = hybrid_for(model)
        with collectives() as seen:
            loads = train(model, optimizer, own(rows[:1]))
        gathered = sum(size for name, size in seen if "allgather" in name)
        assert gathered and isinstance(model.model.layers[1].mlp, FSDPModule)
        assert_close(loads + train(model, optimizer, own(rows[1:2])), expected[:2])
        if not parallel:
            gathered_with_experts = gathered
            train(model, optimizer, own(rows[2:]))
            assert_close(model.state_dict(), plain.state_dict())
    assert gathered < gathered_with_experts

    # The last step is taken by one process, from the ranks' checkpoint.
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    resumed = patch(deepseek_v4()).double()
    optimizer = hybrid_for(resumed, group=alone)
    state = dict(enumerate(get_state_dict(resumed, optimizer)))
    assert list(state[0]) == list(model.state_dict()) == list(tiny("deepseek_v4").state_dict())
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(resumed, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    assert_close(train(resumed, optimizer, rows[2:]), expected[2:])
    assert_close(resumed.state_dict(), plain.state_dict())

    model = build()
    experts = model.model.layers[1].mlp.experts
    experts.forward = experts.forward
    for refused, message in [(model, "its class's forward"), (tiny("deepseek_v4"), "Patch a transformers model")]:
        with pytest.raises(ValueError, match=message):
            nnkit.distributed.shard(refused, mesh(), expert_parallel=True)


def from_the_meta_device():
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = patch(deepseek_v4(pad_token_id=None))
    nnkit.distributed.shard(model, mesh(), expert_parallel=True).to_empty(device="cpu")
    with torch.no_grad():
        for param in model.parameters():
            param.fill_(torch.nan)
    model.init_weights()
    assert all(each.isfinite().all() for each in whole_state(model).values())
    assert_same_on_all_ranks(table := model.model.layers[0].mlp.gate.tid2eid)
    assert len(table.unique()) == 8


def in_bfloat16():
    """mHC's parameters stay float32, and fused."""
    for family in ("deepseek_v4", "glm5_next"):
        model, ids = build(family), batches(1)[0]
        expected = model(input_ids=ids, use_cache=False).logits
        nnkit.distributed.shard(model, mesh(), param_dtype=torch.bfloat16, expert_parallel=True)
        with mock.patch.object(nnkit.ops, "mhc_stack", wraps=nnkit.ops.mhc_stack) as fused:
            output = model(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()
        assert fused.call_count == len(model.get_decoder().layers)
        x, fns = fused.call_args.args[:2]
        assert (x.dtype, fns[0].dtype) == (torch.bfloat16, torch.float32)
        if family == "deepseek_v4":
            assert all(whole(param.grad).any() for name, param in model.named_parameters() if "self_attn" in name)
        assert (output.logits - expected).abs().median() < 0.05
        assert nnkit.amax_gain(model, input_ids=ids).forward == pytest.approx(1, abs=0.2)


def with_plain_layers():
    for family in ("deepseek_v32", "glm_moe_dsa", "qwen4_exp"):
        model, ids = pair(family, "cpu")[0], batches(1)[0]
        expected = model(input_ids=ids, use_cache=False).logits
        nnkit.distributed.shard(model, mesh(), param_dtype=torch.bfloat16)
        assert all(isinstance(layer, FSDPModule) for layer in model.model.layers)
        output = model(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()
        assert (output.logits - expected).abs().median() < 0.05


def patched_inside_ddp():
    torch.manual_seed(dist.get_rank())
    model = deepseek_v4()
    wrapped = patch(torch.nn.parallel.DistributedDataParallel(model))
    assert_same_on_all_ranks(table := model.model.layers[0].mlp.gate.tid2eid)
    (loads,) = train(wrapped, hybrid_for(wrapped), own(batches(1)))
    assert table.any() and [load.sum() for load in loads] == [4 * 8 * 2] * 2
