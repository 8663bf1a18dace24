"""What `tests/every_module` cannot know of CompressedAttention."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nnkit
from tests.attention.layers import WIDTH, assert_close, gradients, small_layer
from tests.harness import assert_same_bits, dissimilarity

every_ratio = pytest.mark.parametrize("ratio", [4, 5, None])


@every_ratio
def test_later_tokens_change_nothing_before_them(ratio, backend, device):
    layer, x = small_layer(device, ratio=ratio), torch.randn(17, WIDTH, device=device)
    kept = torch.arange(17, device=device) < torch.tensor([17, 12, 13, 14, 15], device=device).unsqueeze(1)
    with torch.no_grad():
        out = layer(x.where(kept.unsqueeze(-1), torch.randn_like(x)))
    assert torch.equal((out - out[0]).abs().amax(-1) < 1e-5, kept)


def test_backward_sees_the_heads_before_their_rotation(backend, device):
    layer, seen, attend = small_layer(device), [], nnkit.ops.sparse_attention

    def record(*args, **kwargs):
        heads, lse = attend(*args, **kwargs)
        seen.extend([heads, heads.detach().clone()])
        return heads, lse

    with mock.patch("nnkit.ops.sparse_attention", record):
        layer(torch.randn(6, WIDTH, device=device)).sum().backward()
    assert torch.equal(*seen)


@every_ratio
def test_decoding_token_by_token_equals_prefill(ratio, device):
    layer, x = small_layer(device, ratio=ratio), torch.randn(2, 23, WIDTH, device=device)
    cache = layer.new_cache(2, max_length=23)
    with torch.no_grad():
        assert_close(torch.cat([layer(token, cache=cache) for token in x.split(1, 1)], 1), layer(x))


@pytest.mark.gpu
@every_ratio
@torch.no_grad()
def test_decoding_replays_in_a_cuda_graph(ratio, triton_backend, device):
    layer, x = small_layer(device, ratio=ratio), torch.randn(2, 30, WIDTH, device=device)
    cache, token, graph = layer.new_cache(2, max_length=30), x[:, 6:7].clone(), torch.cuda.CUDAGraph()
    outputs = [layer(x[:, :6], cache=cache), layer(token, cache=cache)]
    with torch.cuda.graph(graph):
        out = layer(token, cache=cache)
    for following in x[:, 7:].split(1, 1):
        token.copy_(following)
        graph.replay()
        outputs.append(out.clone())
    assert_close(torch.cat(outputs, 1), layer(x))


def test_a_refused_call_leaves_the_cache_as_it_was():
    layer, x = small_layer("cpu"), torch.randn(2, 6, WIDTH)
    cache = layer.new_cache(2, max_length=11)
    layer(x, cache=cache)
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="cache: expected at most its max_length"):
        layer(x, cache=cache)
    with pytest.raises(ValueError, match=r"cache\.keys: expected shape"):
        layer(x[:1], cache=cache)
    with pytest.raises(ValueError, match=r"cache\.\w+: expected shape"):
        small_layer("cpu", ratio=5)(x, cache=cache)
    assert_same_bits(cache, before)


@torch.no_grad()
def test_where_it_cannot_raise_a_full_sequence_gets_nan_and_the_others_go_on(device):
    layer, x = small_layer(device), torch.randn(2, 12, WIDTH, device=device)
    cache, mask = layer.new_cache(2, max_length=9), torch.arange(12, device=device) >= x.new_tensor([[0], [4]])
    layer(x[:, :7], mask=mask[:, :7], cache=cache)
    with mock.patch("torch.compiler.is_compiling", return_value=device.type == "cpu"):
        out = layer(x[:, 7:], cache=cache)
    assert out[0].isnan().all() and cache.room.tolist() == [2, 1]
    assert_close(out[1], layer(x[1, 4:])[3:])
    assert_close(layer(x[:, 7:8], cache=cache)[0], layer(x[0, :8])[7:])


def test_a_cache_of_another_dtype_warns_and_an_input_is_refused(recwarn):
    layer, x = small_layer("cpu"), torch.randn(5, WIDTH)
    with pytest.raises(TypeError, match=r"x: expected the projections' dtype torch\.float32"):
        layer(x.half())
    layer(x, cache=layer.new_cache(max_length=9))
    assert not recwarn
    layer(x, cache=layer.new_cache(max_length=9, dtype=torch.float16))
    assert "dtype=torch.float32" in str(recwarn[0].message)


def test_torch_func_gives_the_same_gradients():
    layer, x = small_layer("cpu"), torch.randn(13, WIDTH)
    found = torch.func.grad(lambda own: torch.func.functional_call(layer, own, x).sum())(dict(layer.named_parameters()))
    layer(x).sum().backward()
    assert_close(found, gradients(layer))


def test_checkpointing_cannot_advance_a_cache_twice(device):
    layer = small_layer(device)
    cache = layer.new_cache(max_length=20)
    out = checkpoint(layer, torch.randn(5, WIDTH, device=device), cache=cache, use_reentrant=False)
    with pytest.raises(ValueError, match="cache: expected None in checkpointed code"):
        out.sum().backward()
    assert cache.positions == 5


def test_it_trains_in_an_mhc_block_with_the_hybrid_optimizer(device):
    layer = small_layer(device)
    block = nnkit.MHCBlock(layer, WIDTH, streams=2, device=device)
    optimizer = nnkit.HybridOptimizer(nn.ModuleList([block]), 0.02)
    rules = {
        param: (group["rule"], group.get("split_rows")) for group in optimizer.param_groups for param in group["params"]
    }
    assert [rules[each.weight] for each in (layer.q_b_proj, layer.indexer.q_b_proj, layer.o_a_proj)] == [
        ("muon", rows) for rows in (16, 8, 8)
    ]
    assert {rules[each][0] for each in (layer.sinks, layer.indexer.position_bias, layer.kv_norm.weight)} == {"adamw"}
    streams, ids = torch.randn(2, 21, 2, WIDTH, device=device), torch.arange(21, device=device).expand(2, -1) // 15
    start, losses = copy.deepcopy(layer.state_dict()), []
    for _ in range(8):
        losses.append(block(streams, document_ids=ids).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    assert not any(torch.equal(tensor, start[name]) for name, tensor in layer.state_dict().items())


@pytest.mark.large
@pytest.mark.parametrize(("ratio", "dense"), [(4, False), (4, True), (128, False), (None, False)])
def test_v4s_sizes_in_bfloat16_are_as_accurate_as_eager(ratio, dense, device):
    # With every entry chosen, rounding cannot change the choice.
    layer = nnkit.CompressedAttention(4096, 64, ratio=ratio, dense=dense, device=device, dtype=torch.bfloat16)
    x, upstream = torch.randn(2, 2, 700, 4096, device=device).bfloat16()
    ids, results = torch.arange(700, device=device).expand(2, -1) // 555, []
    for backend, dtype in [("triton", torch.bfloat16), ("eager", torch.bfloat16), ("eager", torch.float32)]:
        with nnkit.use_backend(backend):
            out = layer.to(dtype)(x.to(dtype), document_ids=ids)
        out.backward(upstream.to(dtype))
        results.append(gradients(layer) | {"out": out.detach()})
    for name, exact in results[2].items():
        ours, eager = (dissimilarity(each[name], exact) for each in results[:2])
        assert ours < 4 * eager + 1e-6, name


@pytest.mark.large
def test_it_trains_at_65536_tokens(triton_backend, device):
    layer = nnkit.CompressedAttention(4096, 64, device=device, dtype=torch.bfloat16)
    x = torch.randn(1, 2**16, 4096, device=device, dtype=torch.bfloat16)
    out = layer(x, document_ids=(torch.arange(2**16, device=device) >= 2**16 - 1000).long().unsqueeze(0))
    out.backward(x)
    assert all(each.isfinite().all() and each.any() for each in gradients(layer).values())
    assert dissimilarity(out[:, -1000:].detach(), layer(x[:, -1000:]).detach()) < 1e-4
