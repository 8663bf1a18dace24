"""The sparse latent attention of DeepSeek-V3.2 and both GLMs, on `sparse_attention`.

`kv_b_proj` is absorbed: its key half multiplies the queries and its value half the results, so that all heads
attend to the latents themselves. A call that continues a cache, or brings a mask of its own, runs the original.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from einops import einsum
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nnkit import ops
from nnkit._autograd import needs_grad
from nnkit.integrations.transformers._documents import number_tokens
from nnkit.integrations.transformers._learning import LearningAttention, stop_learning
from nnkit.integrations.transformers._mhc import as_keywords, layer_defaults
from nnkit.integrations.transformers._part import cache_in, can_bypass, hand_over, original_of
from nnkit.integrations.transformers._token_indexer import Sequences, TokenIndexer
from nnkit.modules._indexer import learn
from nnkit.ops.attention.shares import attention_shares


class _Result(NamedTuple):
    # [B, S, H, d], and the attention's weights if it has made them.
    heads: Tensor
    weights: Tensor | None
    # For tokens [B, S, K], the attention that each got from all heads.
    shares_of: Callable[[Tensor], Tensor]


class LatentAttention(LearningAttention):
    # The functions of the original's file.
    _eager: Callable[..., tuple[Tensor, Tensor]]
    _rotate: Callable[..., tuple[Tensor, Tensor]] | None = None
    _defaults: dict[str, Any]
    _caches_heads: bool

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        original = original_of(cls)
        cls._defaults = layer_defaults(original)
        # Older versions expand the latents before they update the cache. Only the order of the calls shows that.
        names = inspect.unwrap(original.forward).__code__.co_names
        cls._caches_heads = "update" in names and "expand_kv" in names[: names.index("update")]

    def _why_not_call(self: Any, cache: Any, mask: Any = None) -> str | None:
        if self.config._attn_implementation not in ("eager", "sdpa", None):
            return f"attn_implementation is {self.config._attn_implementation!r}"
        if not (self.indexer is None or isinstance(self.indexer, TokenIndexer)):
            return "some of it is not patched"
        if not (cache is None or isinstance(cache, transformers.Cache)):
            return f"the cache is a {type(cache).__name__}"
        length = 0 if cache is None else cache.get_seq_length(self.layer_idx)
        # Once used, a static cache counts on the device.
        if isinstance(length, Tensor) or length:
            return "the cache has held earlier tokens"
        # It reads bool [B, S], and running counts of the real tokens.
        if not (mask is None or (isinstance(mask, Tensor) and mask.ndim <= 2 and not mask.is_floating_point())):
            return "attention_mask is not [batch, length]"
        return None

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        if self.dense:
            raise ValueError(f"dense: expected False, as only DeepSeek-V4 has that mode, got {self.dense}")
        given = as_keywords(self._defaults, args, kwargs)
        mask, cache, indices = given["attention_mask"], cache_in(given), given.get("prev_topk_indices")
        if reason := self._why_not_call(cache, mask):
            stop_learning(self, cache, reason)
        if reason or (self.indexer is None and indices is None):
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        numbers: Any = None if self.indexer is None else number_tokens(hidden_states, given)
        sequences = Sequences(mask, given.get("position_embeddings"), cache, numbers)

        q_resid = self.q_a_layernorm(self.q_a_proj(hidden_states))
        q, q_rot, latents, k_rot = self._project(hidden_states, q_resid, sequences)
        choice = None
        if self.indexer is not None:
            choice = self.indexer(hidden_states=hidden_states, q_resid=q_resid, sequences=sequences)
            indices = choice.indices

        if reason := self._why_dense(q.device):
            hand_over(self, reason)
        dense = reason or given.get("output_attentions", self.config.output_attentions)
        heads, weights, shares_of = (self._attend_densely if dense else self._attend)(q, q_rot, latents, k_rot, indices)
        y = self.o_proj(heads.flatten(2))
        if choice is not None and needs_grad(*choice.scoring):
            y = learn(y, choice.losses(shares_of), numbers > 0, self._loss)
        return self._outputs(y, weights, indices)

    def _outputs(self, y: Tensor, weights: Tensor | None, indices: Tensor) -> tuple[Tensor | None, ...]:
        return y, weights

    def _project(self: Any, x: Tensor, q_resid: Tensor, sequences: Sequences) -> tuple[Tensor, ...]:
        """Plain and rotated channels of the queries [B, S, H, ·], then of the keys [B, 1, S, ·], which it caches."""
        q = self.q_b_proj(q_resid).unflatten(-1, (-1, self.qk_head_dim))
        q, q_rot = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        latents, k_rot = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latents, k_rot = self.kv_a_layernorm(latents).unsqueeze(1), k_rot.unsqueeze(2)
        if self._rotate is not None:
            q_rot, k_rot = self._rotate(q_rot, k_rot, *sequences.position_embeddings, unsqueeze_dim=2)
        k_rot = k_rot.transpose(1, 2)
        if sequences.cache is not None:
            kept = self.expand_kv(latents, k_rot) if self._caches_heads else (latents, k_rot)
            sequences.cache.update(*kept, self.layer_idx)
        return q, q_rot, latents, k_rot

    def _why_dense(self: Any, device: torch.device) -> str | None:
        if self.training and self.attention_dropout:
            return "the kernels have no attention dropout"
        if not can_bypass(self.kv_b_proj, nn.Linear, device):
            return "its kv_b_proj has an adapter or a hook, or is quantised, sharded or offloaded by itself"
        return None

    def _attend(self: Any, q: Tensor, q_rot: Tensor, latents: Tensor, k_rot: Tensor, indices: Tensor) -> _Result:
        matrices, rank = self.kv_b_proj.weight.unflatten(0, (q.shape[2], -1)), self.kv_lora_rank
        to_keys, to_values = matrices.split([self.qk_nope_head_dim, self.v_head_dim], 1)
        q = einsum(q, to_keys, "b s h d, h d r -> b s h r")
        # Under autocast the rotated channels are float32, and would widen the rest.
        q, kv = torch.cat([q, q_rot.to(q.dtype)], -1), torch.cat([latents, k_rot], -1).squeeze(1).to(q.dtype)
        out, lse = ops.sparse_attention(q, kv, indices, scale=self.scaling, value_dim=rank, return_lse=True)

        def shares_of(rows: Tensor) -> Tensor:
            # The op divides by √D. The keys take the rest of the scale, being the smaller operand.
            return attention_shares(q, kv.detach() * (self.scaling * math.sqrt(kv.shape[-1])), rows, lse)

        return _Result(einsum(out, to_values, "b s h r, h d r -> b s h d"), None, shares_of)

    def _attend_densely(
        self: Any, q: Tensor, q_rot: Tensor, latents: Tensor, k_rot: Tensor, indices: Tensor
    ) -> _Result:
        """transformers' attention over our choice of keys, so that documents stay apart and the indexer learns."""
        q, (batch, length) = torch.cat([q, q_rot], -1).transpose(1, 2), q.shape[:2]
        keys, values = self.expand_kv(latents, k_rot)
        # The first column takes the index -1.
        listed = q.new_zeros((batch, length, 1 + length), dtype=torch.bool)
        listed = listed.scatter_(-1, indices.long() + 1, True)[..., 1:].contiguous()
        implementation, mask = self.config._attn_implementation, listed.unsqueeze(1)
        if implementation != "sdpa":
            mask = q.new_zeros(()).where(mask, torch.finfo(q.dtype).min)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, self._eager)
        dropout = self.attention_dropout if self.training else 0.0
        heads, weights = attend(self, q, keys, values, mask, dropout=dropout, scaling=self.scaling)
        return _Result(heads, weights, functools.partial(_dense_shares, q, keys, listed, self.scaling))


def _dense_shares(q: Tensor, keys: Tensor, listed: Tensor, scale: float, rows: Tensor) -> Tensor:
    """`attention_shares` for q and keys [B, H, S, D]. Head by head, as sdpa never holds all heads' scores either."""
    total = torch.zeros_like(listed, dtype=torch.float32)
    for own_q, own_keys in zip(q.detach().unbind(1), keys.detach().unbind(1), strict=True):
        total += ((own_q * scale) @ own_keys.mT).float().where(listed, -math.inf).softmax(-1)
    return total.gather(-1, rows.long().clamp_min(0)).where(rows >= 0, 0)
