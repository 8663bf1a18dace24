"""The lightning indexer, which chooses the entries that a token attends to, and how it learns from the attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnkit._precision import at_least_float32
from nnkit._torch import is_transformed
from nnkit.modules._compressor import INDEXED_RATIO, Compressor
from nnkit.modules._projection import Projection
from nnkit.ops.attention.indexer_scores import indexer_scores
from nnkit.ops.attention.rotate import rotate
from nnkit.ops.attention.shares import attention_shares

# Pairs of a token and an entry whose scores the dense loss holds at once.
_DENSE_PAIRS = 2**24


class Scoring(NamedTuple):
    """The arguments of `indexer_topk`."""

    q: Tensor
    keys: Tensor
    weights: Tensor


class Attended(NamedTuple):
    """The queries and keys of `sparse_attention`, and its log-sum-exp."""

    q: Tensor
    kv: Tensor
    lse: Tensor


class Indexer(Compressor):
    """A compressor of its own makes its keys. Its parts have transformers' names."""

    _float32_names = ("position_bias", "loss")
    loss: Tensor

    def __init__(
        self, hidden_size: int, q_lora_rank: int, num_heads: int, head_dim: int, eps: float, *placement: Any
    ) -> None:
        super().__init__(hidden_size, head_dim, INDEXED_RATIO, eps, *placement)
        self.num_heads = num_heads
        self.q_b_proj = Projection(q_lora_rank, num_heads * head_dim, *placement)
        self.scorer = nn.ModuleDict({"weights_proj": Projection(hidden_size, num_heads, *placement)})
        # Written in place, which a compiled checkpoint and a CUDA graph both allow.
        self.register_buffer("loss", self.position_bias.new_zeros(()), persistent=False)

    def _initialise(self) -> None:
        super()._initialise()
        self.loss.zero_()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.loss.is_meta:
            self.loss = torch.zeros_like(self.loss, device=self.position_bias.device)

    def forward(  # type: ignore[override]
        self, x: Tensor, spans: Tensor, turns: Tensor, pending: Tensor | None, latent: Tensor, own_turns: Tensor
    ) -> tuple[Scoring, Tensor | None]:
        # Its loss must not move the rest of the model.
        x, latent = x.detach(), latent.detach()
        keys, pending = super().forward(x, spans, turns, pending)
        return score(self, x, latent, own_turns, keys), pending


def score(indexer: Any, x: Tensor, latent: Tensor, turns: Tensor, keys: Tensor) -> Scoring:
    """What an indexer, ours or transformers', chooses among its `keys` by."""
    q = rotate(indexer.q_b_proj(latent).unflatten(-1, (indexer.num_heads, indexer.head_dim)), turns)
    return Scoring(q, keys, indexer.scorer.weights_proj(x))


def entry_losses(scoring: Scoring, attended: Attended, chosen: Tensor | None, visible: Tensor) -> Tensor:
    """Each token's loss on its `chosen` entries, or without them on all `visible`."""
    return _dense_losses(scoring, attended, visible) if chosen is None else _losses(*scoring, *attended, chosen)


def learn(out: Tensor, losses: Tensor, live: Tensor, mean: Tensor) -> Tensor:
    """`out`, whose backward also runs that of each token's loss. The `live` tokens' mean is written to `mean`."""
    if not is_transformed():
        mean.copy_(losses.detach().sum() / live.sum().clamp_min(1))
    return _WithLosses.apply(out, losses)


def _losses(q: Tensor, keys: Tensor, weights: Tensor, own_q: Tensor, kv: Tensor, lse: Tensor, chosen: Tensor) -> Tensor:
    """For each token, KL(the attention that its chosen entries got ‖ the softmax of their scores)."""
    return divergence(attention_shares(own_q, kv, chosen, lse), indexer_scores(q, keys, weights, chosen), chosen)


def divergence(shares: Tensor, scores: Tensor, chosen: Tensor) -> Tensor:
    """KL(the normalised `shares` ‖ the softmax of `scores`), over the slots in which `chosen` is not -1."""
    limits = torch.finfo(scores.dtype)
    target = shares / shares.sum(-1, keepdim=True).clamp_min(limits.tiny)
    predicted = scores.where(chosen >= 0, limits.min / 2).log_softmax(-1)
    return (torch.xlogy(target, target) - target * predicted).sum(-1)


def _dense_losses(scoring: Scoring, attended: Attended, visible: Tensor) -> Tensor:
    """`_losses` over all visible entries. Backward makes each chunk's scores again, so memory stays linear."""

    def chunk_losses(q: Tensor, weights: Tensor, own_q: Tensor, lse: Tensor, bounds: Tensor) -> Tensor:
        entry = torch.arange(scoring.keys.shape[-2], dtype=torch.int32, device=q.device)
        listed = entry.where((entry >= bounds[..., :1]) & (entry < bounds[..., 1:]), -1)
        return _losses(q, scoring.keys, weights, own_q, attended.kv, lse, listed)

    size, axis = max(_DENSE_PAIRS // max(scoring.keys.shape[:-1].numel(), 1), 1), visible.ndim - 2
    chunks = [each.split(size, axis) for each in (scoring.q, scoring.weights, attended.q, attended.lse, visible)]
    if len(chunks[0]) == 1:
        return chunk_losses(*(each[0] for each in chunks))
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.cat([checkpoint(chunk_losses, *chunk, **options) for chunk in zip(*chunks, strict=True)], -1)


class _WithLosses(torch.autograd.Function):
    """Passes `out` [..., d] on, and in backward weights each token's loss by the length of that token's gradient.

    So whatever scales the model's loss scales the indexer's: accumulation, a GradScaler, a mean or a sum over tokens.
    The indexer's gradients are then about as large as the queries', which float16 can hold.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, losses: Tensor) -> Tensor:
        # A view could not be changed in place.
        return out.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.linalg.vector_norm(grad.detach(), dim=-1, dtype=at_least_float32(grad.dtype))
