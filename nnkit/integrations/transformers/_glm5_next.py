"""GLM-5-next's patched classes. Its head is a mean of the streams, and stays as it is."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.models.glm5_next import modeling_glm5_next as original

from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._guards import READS_BOUNDS, refuse_packed
from nnkit.integrations.transformers._latent_attention import LatentAttention
from nnkit.integrations.transformers._latent_model import LatentModel
from nnkit.integrations.transformers._mhc import DecoderLayer, HyperConnection, as_keywords, layer_defaults, run_blocks
from nnkit.integrations.transformers._moe import MoE, padding_for
from nnkit.integrations.transformers._router import GroupedRouter
from nnkit.integrations.transformers._swiglu import MLP
from nnkit.integrations.transformers._token_indexer import Sequences, TokenIndexer

_DEFAULTS = layer_defaults(original.Glm5NextTextDecoderLayer)
# What the layer and its linear attention call the cache. The second pair is transformers 5.17's.
_CACHE, _LINEAR_CACHE = ("cache", "cache") if "cache" in _DEFAULTS else ("past_key_values", "cache_params")


class Glm5NextTextModel(LatentModel, original.Glm5NextTextModel):
    def _prepare(self, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        # Its linear attention hands these to its kernels under the names that they came with.
        has_bounds = READS_BOUNDS and all(call.get(name) is not None for name in ("seq_idx", "cu_seqlens"))
        if "linear_attention" in self.config.layer_types and not has_bounds:
            refuse_packed(inputs, call, "the model has linear attention")
        return super()._prepare(inputs, call)


class Glm5NextTextDecoderLayer(DecoderLayer, original.Glm5NextTextDecoderLayer):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        kwargs = as_keywords(_DEFAULTS, args, kwargs)

        def attention(mixed: Tensor) -> tuple[Tensor, Tensor | None]:
            normed = self.input_layernorm(mixed)
            if self.block_type != "linear_attention":
                y, _, topk_indices = self.self_attn(hidden_states=normed, **kwargs)
                return y, topk_indices
            passed = {name: value for name, value in kwargs.items() if name not in _DEFAULTS}
            passed[_LINEAR_CACHE] = kwargs[_CACHE]
            return self.self_attn(hidden_states=normed, attention_mask=kwargs["attention_mask"], **passed), None

        def mlp(mixed: Tensor) -> Tensor:
            padding = padding_for(self.mlp, kwargs["attention_mask"], mixed)
            return self.mlp(self.post_attention_layernorm(mixed), **padding)

        hidden_states, (topk_indices,) = run_blocks(self, hidden_states, attention, mlp)
        return hidden_states, topk_indices


class Glm5NextTextHyperConnection(HyperConnection, original.Glm5NextTextHyperConnection):
    pass


class Glm5NextTextTopkRouter(GroupedRouter, original.Glm5NextTextTopkRouter):
    pass


class Glm5NextTextMoE(MoE, original.Glm5NextTextMoE):
    pass


class Glm5NextTextExperts(Experts, original.Glm5NextTextExperts):
    pass


class Glm5NextTextMLP(MLP, original.Glm5NextTextMLP):
    _limit_name = "swiglu_limit"


class Glm5NextTextAttention(LatentAttention, original.Glm5NextTextAttention):
    _eager = staticmethod(original.eager_attention_forward)

    def _outputs(self, y: Tensor, weights: Tensor | None, indices: Tensor) -> tuple[Tensor | None, ...]:
        return y, weights, indices if self.next_skip_topk else None


class Glm5NextTextIndexer(TokenIndexer, original.Glm5NextTextIndexer):
    """A token's state is its key and a gate for each channel. Nothing is rotated."""

    def _pooling(self) -> tuple[int, bool]:
        return self.index_kpool, self.index_kpool_always_select_tail

    def _prepare(self, x: Tensor, q: Tensor, keys: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return q, torch.cat([keys, F.linear(x, self.index_kpool_compress_gate)], -1)

    def _pool(self, states: Tensor) -> Tensor:
        keys, gates = states.chunk(2, -1)
        shares = (gates.float() + self.index_kpool_compress_ape.float()).softmax(-2)
        return (keys * shares.to(keys.dtype)).sum(-2)

    def _remember(self, states: Tensor, sequences: Sequences) -> None:
        cache, mask, size = sequences.cache, sequences.mask, self.index_kpool
        if hasattr(original, "prepare_compression_groups"):
            groups, tail = original.prepare_compression_groups(states, mask, size)
            pooling = {"group_size": size, "tail": tail, "groups": groups}
            cache.update_compressed_states(self._pool(groups), self.layer_idx, mask, states.shape[1], **pooling)
        else:
            cache.update_indexer(torch.cat([states, mask.unsqueeze(-1).to(states.dtype)], -1), self.layer_idx)
