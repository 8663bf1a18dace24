"""Attention at V4-Flash's sizes: the op beside cuDNN's and NeMo's, the indexer, and the layer beside transformers'."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import nnkit
from benchmarks.workload import FORWARD, TRAINING, Step, Workload

_WINDOW, _TOPK = 128, 512
_KINDS = {4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    """--width replaces the head's 512, scales the layer to it, and leaves two heads."""
    heads, width = 2 if options.width else 64, options.width or 512
    sizes = {"heads": heads, "head_dim": width, "keys": _WINDOW + _TOPK}
    for mode in (TRAINING, FORWARD):
        names = ["nnkit", "nnkit_plain", "cudnn", "nemo"] + ["cudnn_deterministic"] * (mode == TRAINING)
        builders = {name: partial(_attention_step, contender=name) for name in names}
        yield Workload("attention", "sparse_attention", mode, options.tokens or 16384, sizes, builders, footprint=2**34)

    tokens, sizes = options.tokens or 65536, {"heads": heads, "head_dim": 128, "topk": _TOPK}
    details = {"operations": 2 * heads * 128 * sum(token // 4 for token in range(1, tokens + 1))}
    yield Workload("attention", "indexer_topk", FORWARD, tokens, sizes, {"nnkit": _indexer_step}, details=details)

    for tokens, ratio, peers in [(8192, 4, ["transformers"]), (8192, 128, ["transformers"]), (65536, 4, [])]:
        builders = {name: partial(_layer_step, contender=name) for name in ["nnkit", *peers]}
        sizes = {"width": 8 * width, "heads": heads, "ratio": f"ratio {ratio}"}
        tokens = tokens if options.tokens is None else tokens // 8192 * options.tokens
        yield Workload(
            "attention", "CompressedAttention", TRAINING, tokens, sizes, builders, compile_tokens=min(tokens, 2048)
        )


class _Peer(torch.autograd.Function):
    """Joins a peer's two passes, which take and give the log-sum-exp in their own form."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        out, lse = forward(*inputs)
        ctx.run = backward
        ctx.save_for_backward(*inputs, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_q, grad_kv, grad_sinks = ctx.run(grad, *(each.detach() for each in ctx.saved_tensors))
        return None, None, grad_q, grad_kv, None, grad_sinks


def _cudnn(scale: float, deterministic: bool) -> Callable[..., Tensor]:
    from cudnn import deepseek_sparse_attention as peer

    def forward(q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
        made = peer.sparse_attention_forward_wrapper(
            q.detach(), kv.detach(), indices, attn_sink=sinks.detach(), softmax_scale=scale
        )
        return made["out"], made["lse"]

    def backward(grad: Tensor, q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor, out: Tensor, lse: Tensor) -> Any:
        made = peer.sparse_attention_backward_wrapper(
            q, kv, out, grad, lse, sinks, indices, scale, deterministic=deterministic
        )
        return made["dq"], made["dkv"], made["d_sink"]

    return partial(_Peer.apply, forward, backward)


def _nemo(scale: float) -> Callable[..., Tensor]:
    from nemo_automodel.components.models.deepseek_v4.kernels import tilelang_sparse_mla_bwd, tilelang_sparse_mla_fwd

    def forward(q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor) -> Any:
        inputs = (q.detach(), kv.detach(), sinks.detach(), indices)
        return tilelang_sparse_mla_fwd.sparse_mqa_fwd_interface(*inputs, scale)

    def backward(grad: Tensor, q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor, out: Tensor, lse: Tensor) -> Any:
        return tilelang_sparse_mla_bwd.sparse_mqa_bwd_interface(q, kv, sinks, out, grad, indices, lse, scale)

    return partial(_Peer.apply, forward, backward)


def _attention_step(workload: Workload, device: torch.device, contender: str) -> Step:
    """Every contender gets the same lists: a window, and a random choice among a quarter as many entries."""
    tokens, heads, width = workload.tokens, workload.sizes["heads"], workload.sizes["head_dim"]
    entries, normal = max(tokens // 4, _TOPK), partial(torch.randn, dtype=workload.dtype, device=device)
    window = (torch.arange(tokens, device=device).unsqueeze(1) - torch.arange(_WINDOW, device=device)).clamp_min(-1)
    chosen = torch.rand(tokens, entries, device=device).topk(_TOPK).indices.sort().values
    q, kv, indices = (
        normal(tokens, heads, width),
        normal(tokens + entries, width),
        torch.cat([window, tokens + chosen], 1),
    )
    # A fifth of the weight, so that an ignored sink shows.
    sinks, indices = normal(heads).float() + 5, indices.int()

    attend: Callable[..., Any] = nnkit.ops.sparse_attention
    if contender == "nnkit_plain":
        # This contender has its processes to itself.
        mock.patch("nnkit.kernels.triton.attention.hopper.takes", return_value=False).start()
    elif contender == "nemo":
        attend, q, kv, indices = _nemo(width**-0.5), q[None], kv[None], indices[None]
    elif contender != "nnkit":
        attend = _cudnn(width**-0.5, contender == "cudnn_deterministic")
    leaves = (q, kv, sinks) if workload.mode == TRAINING else ()
    step = Step(partial(attend, q, kv, indices, sinks), leaves)
    return _with_error(step, attend, q, kv, indices, sinks) if leaves else step


def _with_error(step: Step, attend: Callable[..., Any], q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor) -> Step:
    """Adds the distance from float32 of the keys' gradient, which depends on all else, for the last tokens' loss."""
    last = q[..., -256:, :, :].detach().float()
    exact: Any = nnkit.functional.sparse_attention(last, kv.float(), indices[..., -256:, :], sinks)
    (expected,), (actual,) = (
        torch.autograd.grad(out, kv, last.to(out.dtype))
        for out in (exact, attend(q, kv, indices, sinks)[..., -256:, :, :])
    )
    step.facts["error_ppm"] = round(1e6 * ((actual - expected).float().norm() / expected.float().norm()).item())
    return step


def _indexer_step(workload: Workload, device: torch.device) -> Step:
    tokens, heads, width = workload.tokens, workload.sizes["heads"], workload.sizes["head_dim"]
    shapes = [(tokens, heads, width), (tokens // 4, width), (tokens, heads)]
    q, keys, weights = (torch.randn(shape, dtype=workload.dtype, device=device) for shape in shapes)
    return Step(partial(nnkit.ops.indexer_topk, q, keys, weights, _TOPK))


def _layer_step(workload: Workload, device: torch.device, contender: str) -> Step:
    """nnkit's layer also trains its indexer, which transformers' does not."""
    import transformers

    width, ratio, heads = workload.sizes["width"], int(workload.sizes["ratio"].split()[1]), workload.sizes["heads"]
    sizes = {"hidden_size": width, "head_dim": width // 8, "q_lora_rank": width // 4, "o_lora_rank": width // 4}
    sizes |= {"num_attention_heads": heads, "o_groups": min(heads, 8), "index_n_heads": heads, "index_topk": _TOPK}
    unused = {"vocab_size": 8, "moe_intermediate_size": 8, "n_routed_experts": 8, "mlp_layer_types": ["moe"]}
    config = transformers.DeepseekV4Config(num_hidden_layers=1, layer_types=[_KINDS[ratio]], **sizes | unused)
    x = torch.randn(1, workload.tokens, width, dtype=workload.dtype, device=device)
    if contender == "nnkit":
        ours = nnkit.CompressedAttention.from_config(config, 0, device=device, dtype=workload.dtype)
        return Step(partial(ours, x), [x, *ours.parameters()])

    with device:
        model = transformers.DeepseekV4Model(config).to(workload.dtype)
    theirs: nn.Module = model.layers[0].self_attn
    # Its masks and angles, which a model makes once for all layers, are not timed.
    with mock.patch.object(theirs, "forward", return_value=(x, None)) as forward, torch.no_grad():
        model(inputs_embeds=x, use_cache=False)
    arguments = {name: value for name, value in forward.call_args.kwargs.items() if name != "hidden_states"}
    return Step(lambda: theirs(x, **arguments)[0], [x, *theirs.parameters()])
