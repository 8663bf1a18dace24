"""V4's attention on the steps of `CompressedAttention`. Given any mask but `Tokens`, it runs transformers' code."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from nnkit._precision import compute_dtype
from nnkit.functional.attention.layout import find_blocks
from nnkit.integrations.transformers._learning import LearningAttention
from nnkit.integrations.transformers._mhc import as_keywords, layer_defaults, norm_eps
from nnkit.integrations.transformers._part import Part, cache_in
from nnkit.integrations.transformers._v4_cache import store_entries, store_keys
from nnkit.integrations.transformers._v4_tokens import Tokens
from nnkit.modules._attention_steps import AttentionSteps, Entries
from nnkit.modules._compressor import compress
from nnkit.modules._indexer import score

_DEFAULTS = layer_defaults(original.DeepseekV4Attention)
# After transformers 5.17, the rotary embedding gives each angle once for both channels of its pair.
_REPEATS = 2 if hasattr(original.DeepseekV4RotaryEmbedding, "recomposition_frequencies") else 1


class Prompt(NamedTuple):
    """What a compressor and its indexer need besides the layer's input."""

    tokens: Tokens
    spans: Tensor
    entry_turns: Tensor
    turns: Tensor
    latent: Tensor
    cache: Any
    layer: int


def _turns(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos[..., ::_REPEATS], sin[..., ::_REPEATS]], -2).to(compute_dtype(cos))


def _entries(part: Any, name: str, x: Tensor, prompt: Prompt) -> Tensor:
    values, gates = part.kv_proj(x), part.gate_proj(x)
    entries = compress(part, values, gates, prompt.spans, prompt.entry_turns)
    if prompt.cache is not None:
        store_entries(prompt.cache, prompt.layer, name, part, prompt.tokens, entries, values, gates)
    return entries


class Compressor(Part):
    """It and its indexer are called as modules, since a hook may have to fetch their parameters."""

    def forward(self: Any, *args: Any, prompt: Prompt | None = None, **kwargs: Any) -> Any:
        if prompt is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        indexer = getattr(self, "indexer", None)
        return _entries(self, "compressor", args[0], prompt), None if indexer is None else indexer(*args, prompt=prompt)


class LearningIndexer(Part):
    def forward(self: Any, *args: Any, prompt: Prompt | None = None, **kwargs: Any) -> Any:
        if prompt is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        # Its loss must not move the rest of the model.
        x, latent = args[0].detach(), prompt.latent.detach()
        return score(self, x, latent, prompt.turns, _entries(self, "indexer", x, prompt))


class Attention(LearningAttention, AttentionSteps):
    @staticmethod
    def _why_not(module: Any) -> str | None:
        widths = [each.head_dim for each in module.modules() if hasattr(each, "head_dim")]
        return f"the kernels rotate heads of even width, got {widths}" if any(each % 2 for each in widths) else None

    def _indexer(self: Any) -> Any:
        return getattr(self.compressor, "indexer", None)

    def _output(self: Any, heads: Tensor) -> Tensor:
        return self.o_b_proj(self.o_a_proj(heads.flatten(-2).unflatten(-1, (self.config.o_groups, -1))).flatten(-2))

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        given = as_keywords(_DEFAULTS, args, kwargs)
        mask, cache = given["attention_mask"], cache_in(given)
        tokens = mask.get("sliding_attention") if isinstance(mask, dict) else mask
        if not isinstance(tokens, Tokens):
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]

        x, live, positions = tokens.padding_last(hidden_states), tokens.live, tokens.positions
        angles = given["position_embeddings"][self.rope_layer_type]
        turns = _turns(*(tokens.padding_last(each.expand(len(x), -1, -1)) for each in angles))
        latent, q, kv = self._project(x, turns, norm_eps(self.q_b_norm))
        if cache is not None:
            store_keys(cache, self.layer_idx, tokens, kv)

        seen, count = None, 0
        if self.compressor is not None:
            ratio = self.compressor.compress_rate
            count = x.shape[1] // ratio
            blocks = find_blocks(positions, live, ratio, count, positions.new_zeros(len(x)))
            entry_turns = _turns(*self.compressor.rotary_emb(x, blocks.positions, layer_type=self.rope_layer_type))
            prompt = Prompt(tokens, blocks.spans, entry_turns, turns, latent, cache, self.layer_idx)
            entries, scoring = self.compressor(x, prompt=prompt)
            kv = torch.cat([entries, kv], -2)
            topk = None if scoring is None or self.dense else self._indexer().index_topk
            seen = Entries(count, blocks.visible, scoring, topk)
        return tokens.in_place(self._attend(q, kv, turns, positions, live, self.sliding_window, count, seen)), None
