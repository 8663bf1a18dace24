"""How `shard` divides a model, and what it refuses."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import nnkit
from tests.attention.layers import small_layer
from tests.distributed.common import Model, assert_close, batch, collectives, mesh, whole, whole_gradient, whole_state
from tests.distributed.launch import cases


def shard(model, **settings):
    return nnkit.distributed.shard(model, mesh(), **settings)


def units(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


def assert_runs_as_bfloat16(model, inputs, tolerance=0.0, **settings):
    """With the same inputs on every rank, a pass is that of the model cast to bfloat16."""
    reference = copy.deepcopy(model).bfloat16()
    outputs = [each(*inputs) for each in (reference, shard(model, param_dtype=torch.bfloat16, **settings))]
    assert_close(outputs[1], outputs[0], tolerance)
    upstream = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(upstream)
    for (name, param), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert param.dtype == param.grad.dtype == torch.float32, name
        expected = whole_gradient(twin).float()
        assert (whole_gradient(param) - expected).norm() <= (2 * tolerance + 1e-2) * expected.norm(), name


@cases("gathered", "parallel")
def scenario_float32_parameters_stay_so_and_the_stack_fused(folder, case):
    model, parallel = Model(), case == "parallel"
    with mock.patch.object(nnkit.ops, "mhc_stack", wraps=nnkit.ops.mhc_stack) as fused:
        settings = {"expert_parallel": parallel, "shard_tables": parallel}
        assert_runs_as_bfloat16(model, [batch(0)], 0.03 * parallel, **settings)
    assert fused.call_count == 2
    x, *parameters = fused.call_args.args[:4]
    assert x.dtype == torch.bfloat16 and [each.dtype for kind in parameters for each in kind] == [torch.float32] * 6
    sublayers = ["stack.layers.0", "stack.layers.1.sublayer", "stack.layers.2.sublayer"]
    assert units(model) == ["", "stack", *sublayers, "reduce"]
    assert model.stack.layers[2].sublayer.moe.gate.e_score_correction_bias.dtype == torch.float32


def block(width=8):
    return nnkit.MHCBlock(nn.Linear(width, width), width, streams=2, sinkhorn_iters=2)


@cases("block", "head", "lone_blocks", "no_mhc", "shared_sublayer", "tied_sublayers", "tied_units")
def scenario_other_shapes_of_model(folder, case):
    blocks, linears, settings = [block(), block()], nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), {}
    if case == "shared_sublayer":
        blocks[1].sublayer = blocks[0].sublayer
    elif case.startswith("tied"):
        blocks[1].sublayer.weight, linears[1].weight = blocks[0].sublayer.weight, linears[0].weight
        settings = {"units": nn.Linear}
    model = {
        "block": blocks[0],
        "head": nnkit.MHCHead(8, streams=2),
        "lone_blocks": nn.Sequential(*blocks, nnkit.MHCHead(8, streams=2)),
        "no_mhc": linears,
        "tied_units": linears,
    }.get(case, nnkit.MHCStack(blocks))
    assert_runs_as_bfloat16(model, [torch.randn(3, 2, 8).bfloat16()], **settings)


@cases("alone", "in_a_stack")
def scenario_attention_keeps_its_small_parameters_in_float32(folder, case):
    model, x = small_layer("cpu"), torch.randn(2, 13, 16).bfloat16()
    if case == "in_a_stack":
        model = nnkit.MHCStack([nnkit.MHCBlock(model, 16, streams=2, sinkhorn_iters=2)], recompute=1)
        x = torch.stack([x, x.flip(0)], -2)
    assert_runs_as_bfloat16(model, [x])


def scenario_one_rank_of_ddp_evaluates_attention_alone(folder):
    model = nn.parallel.DistributedDataParallel(small_layer("cpu"))
    model(x := torch.randn(13 + dist.get_rank(), 16)).sum().backward()
    own = model.module.indexer_loss
    with torch.no_grad(), collectives() as seen:
        model(x)
    assert not seen and not model.modules_buffers and model.module.indexer_loss == own


class Layer(nn.Module):
    """Shaped as a transformers decoder layer, with coefficients that come from a float32 child."""

    def __init__(self):
        super().__init__()
        self.mixer, self.norm, self.moe = nn.Bilinear(8, 8, 1), nn.RMSNorm(8), nnkit.MoE(8, 8, 3, 2)

    def forward(self, x):
        return (self.mixer(x.float(), x.float()) * self.moe(self.norm(x))).to(x.dtype)


def scenario_named_units_cast_only_their_first_argument(folder):
    model, seen = nn.Sequential(Layer(), Layer()), {}
    shard(model, param_dtype=torch.bfloat16, units=[Layer, model[0].moe.experts], keep_float32=[nn.Bilinear])
    for name in ("mixer", "norm", "moe.experts"):

        def note(module, inputs, name=name):
            seen[name] = [each.dtype for each in (next(module.parameters()), *inputs)]

        model[0].get_submodule(name).register_forward_pre_hook(note)
    model(input=torch.randn(3, 8)).sum().backward()
    assert units(model) == ["", "0", "0.mixer", "0.moe.experts", "1", "1.mixer"]
    narrow, wide = torch.bfloat16, torch.float32
    assert seen == {"mixer": [wide] * 3, "norm": [narrow] * 2, "moe.experts": [narrow, narrow, torch.int64, wide]}
    assert all(param.grad is not None for param in model.parameters())


def scenario_a_float32_stream_keeps_its_dtype(folder):
    stack = nnkit.MHCStack([block(), nnkit.Engram(8, 5, max_ngram=2, heads=1, row_width=8, streams=2)])
    out = shard(stack, param_dtype=torch.bfloat16)(torch.randn(3, 2, 8), [None, {"rows": torch.randint(5, (3, 1))}])
    out.sum().backward()
    assert out.dtype == torch.float32


@cases("paper", "identity")
def scenario_a_meta_model_starts_as_a_real_one(folder, case):
    expected = Model(init=case, small=True).state_dict()
    with torch.device("meta"):
        model = Model(tied=True, init=case, small=True)
    shard(model, expert_parallel=True).to_empty(device="cpu")
    with torch.no_grad():
        for param in model.parameters():
            param.fill_(torch.nan)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            # Uneven shards of torch's own modules would part the ranks' generators by chance.
            torch.manual_seed(0)
            module.reset_parameters()
    found = whole_state(model)
    assert list(found) == list(expected) and model.lm_head.weight is model.embed.weight
    for name in expected.keys() - {"embed.weight", "lm_head.weight"}:
        value, like = found[name], expected[name]
        if like.ndim < 2 or not like.is_floating_point() or like.std() == 0:
            assert_close(value, like, 0)
        else:
            drawn = value[value != 0]
            assert torch.equal(value == 0, like == 0) and 0.01 < drawn.std() < 0.03, name
            assert len(drawn.unique()) > 0.99 * len(drawn), name
    model(batch(0)).sum().backward()


def scenario_a_meta_fp8_table_stays_sharded(folder):
    layer = shard(nnkit.Engram(8, 7, max_ngram=2, heads=1, row_width=32, fp8=True, device="meta"))
    layer.to_empty(device="cpu").reset_parameters()
    table = layer.embed.bfloat16()
    assert len(table.weight.to_local()) <= 4 and (whole(table.scale) == 119).all()
    rows = table(torch.arange(7)).float()
    assert len(rows.unique(dim=0)) == 7 and 0.01 < rows.std() < 0.03


def scenario_a_refusal_changes_nothing(folder):
    def holding(**extras):
        model = Model(small=True)
        for name, value in extras.items():
            setattr(model, name, value)
        return model

    class Custom(nnkit.Experts):
        pass

    tied_to_table, tied_across = holding(extra=nn.Linear(16, 41)), holding(extra=nn.Linear(32, 2))
    tied_to_table.extra.weight = tied_to_table.stack.layers[0].embed.weight
    tied_across.extra.weight = tied_across.reduce.fn
    unnamed = DeviceMesh("cpu", torch.arange(dist.get_world_size()).unsqueeze(0))
    for model, settings, message in [
        (holding(), {"param_dtype": torch.int8}, "param_dtype: expected one of"),
        (holding(), {"mesh": dist.group.WORLD}, "mesh: expected a DeviceMesh"),
        (holding(), {"mesh": unnamed}, "with mesh_dim_names"),
        (holding(), {"units": [nn.Conv1d]}, "units: expected modules of the model or their classes, got Conv1d"),
        (holding(), {"units": "Sparse"}, "units: expected modules or their classes, got str"),
        (holding(), {"keep_float32": [nn.ModuleList]}, "keep_float32: expected modules with a forward"),
        (holding(gain=nn.Parameter(torch.ones(()))), {}, "gain: expected a contiguous parameter with a dimension"),
        (holding(extra=nn.Linear(2, 2).bfloat16()), {}, "extra.weight: expected torch.float32 like embed.weight"),
        (holding(extra=nn.Embedding(2, 2, sparse=True)), {}, "model.extra: expected sparse=False"),
        (holding(extra=nnkit.Engram(8, 5, storage="host")), {}, "model.extra.embed: expected storage='device'"),
        (holding(extra=Custom(8, 8, 2)), {"expert_parallel": True}, "expected Experts itself"),
        (Model(sparse=True), {"shard_tables": False}, "expected shard_tables=True or sparse=False"),
        (tied_to_table, {}, "model.extra: expected parameters of its own"),
        (tied_across, {}, "reduce.fn and extra.weight, which are tied"),
        (nn.Linear(2, 2), {"expert_parallel": True}, "expected a model with nnkit.Experts"),
        (nn.ModuleList([nn.Linear(2, 2)]), {}, "model: expected a module with a forward"),
    ]:
        kinds = [type(module) for module in model.modules()]
        with pytest.raises((TypeError, ValueError), match=message):
            nnkit.distributed.shard(model, **settings)
        assert kinds == [type(module) for module in model.modules()], message
        assert not any(isinstance(param, DTensor) for param in model.parameters()), message
    with pytest.raises(ValueError, match="not distributed yet"):
        shard(shard(nn.Linear(2, 2)))
