"""Qwen4's patched classes. Its n-gram memory is Engram with the short convolution, and other hash constants."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.qwen4_exp import modeling_qwen4_exp as original

from nnkit.backend import _warn_once
from nnkit.functional.engram.conv import TAPS
from nnkit.functional.engram.hash import MAX_ROWS
from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._guards import READS_BOUNDS, refuse_packed
from nnkit.integrations.transformers._learning import REMEDY, trains_indexer
from nnkit.integrations.transformers._mhc import as_keywords, layer_defaults
from nnkit.integrations.transformers._model import Model
from nnkit.integrations.transformers._part import Part, cache_in, can_bypass, hand_over
from nnkit.modules._roles import WholeLayer
from nnkit.ops.engram.conv import engram_conv
from nnkit.ops.engram.hash import engram_rows

_HASH_DEFAULTS = layer_defaults(original.Qwen4ExpTextNGramEmbedding)
_MEMORY_DEFAULTS = layer_defaults(original.Qwen4ExpTextPLELayer)
# Which of a layer's convolution states in the cache holds what.
_VALUES, _IDS = 1, 2


def _starts(cache: Any, layer: int, state: int) -> bool:
    """Whether there is no past to read. A cache that can be rolled back needs every position, not just the last."""
    if cache is None:
        return True
    return not (cache.has_previous_state(layer, state_idx=state) or cache.layers[layer].record_past)


class Qwen4ExpTextModel(Model, original.Qwen4ExpTextModel):
    def _prepare(self, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        if not (READS_BOUNDS and all(call.get(name) is not None for name in ("seq_idx", "cu_seq_lens_q"))):
            positions = call["position_ids"]
            if positions is not None and positions.ndim == 3:
                # Three sets are an image's axes, which do not count up. Otherwise the first is the text's.
                positions = None if len(positions) == 3 else positions[0]
            reason = "Qwen4's linear attention and n-gram memory cannot see their bounds"
            refuse_packed(inputs, call | {"position_ids": positions}, reason)
        if self.training and trains_indexer(self, None):
            _warn_once(f"Qwen4's indexer gets no gradient, so it does not learn and DDP fails on it. {REMEDY}")
        return {}


class Qwen4ExpTextDecoderLayer(Part, WholeLayer, original.Qwen4ExpTextDecoderLayer):
    pass


class Qwen4ExpTextNGramEmbedding(Part, original.Qwen4ExpTextNGramEmbedding):
    @staticmethod
    def _why_not(module: Any) -> str | None:
        if module.total_vocab_size > MAX_ROWS:
            return f"the kernels number up to {MAX_ROWS} rows, got {module.total_vocab_size}"
        if not 0 <= module.eos_token_id < module.unigram_vocab_size:
            return f"the kernels take an eos_token_id in the vocabulary, got {module.eos_token_id}"
        return None

    def forward(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = as_keywords(_HASH_DEFAULTS, args, kwargs)
        cache, eos, reach = cache_in(given), self.eos_token_id, self.context_len
        if not _starts(cache, self.layer_idx, _IDS):
            return super().forward(input_ids, *args, **kwargs)
        ids = input_ids.long()
        if cache is not None:
            cache.update_conv_state(F.pad(ids, (reach, 0), value=eos), self.layer_idx, _IDS, conv_kernel_size=reach)
        # No n-gram reaches past an end-of-sequence token, or into another packed sequence.
        ends = ids[:, :-1] == eos
        if given.get("seq_idx") is not None:
            ends = ends | (given["seq_idx"].diff() != 0)
        sizes = self.ngram_heads_vocab_sizes.view(1, reach, -1)
        constants = (self.layer_multipliers[None], sizes, self.ngram_heads_offsets[None], self.unigram_vocab_size)
        rows = engram_rows(ids, *constants, eos, document_ids=F.pad(ends.cumsum(-1), (1, 0)))[0][0]
        # A table too large for the accelerator may be kept on the host.
        table = self.ngram_embedding.weight
        return self.ngram_embedding(rows if table.is_meta else rows.to(table.device)).to(ids.device).flatten(-2)


class Qwen4ExpTextPLELayer(Part, original.Qwen4ExpTextPLELayer):
    @staticmethod
    def _why_not(module: Any) -> str | None:
        (taps,) = module.conv1d.kernel_size
        return None if taps == TAPS else f"the kernels' convolution has {TAPS} taps, got {taps}"

    def _can_fuse(self, device: torch.device) -> bool:
        norms = (self.norm_query, self.norm_key, self.norm_conv)
        plain = all(can_bypass(each, original.Qwen4ExpTextRMSNorm, device) for each in norms)
        if plain and can_bypass(self.conv1d, nn.Conv1d, device):
            return True
        hand_over(self, "its norms or its convolution are wrapped, hooked, sharded or offloaded by themselves")
        return False

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = as_keywords(_MEMORY_DEFAULTS, args, kwargs)
        cache, mask = cache_in(given), given["conv_mask"]
        if not (_starts(cache, self.layer_idx, _VALUES) and self._can_fuse(hidden_states.device)):
            return super().forward(hidden_states, *args, **kwargs)
        passed = {name: value for name, value in given.items() if name not in _MEMORY_DEFAULTS}
        rows = self.ple_embedding(given["input_ids"], cache, **passed)
        kv = torch.cat([self.key_proj(rows), self.value_proj(rows)], -1)

        shape, reach = (self.hc_count, self.hidden_size), self.short_conv_state_len
        x, past = hidden_states.unflatten(-1, shape), {}
        if cache is not None:
            past["history"] = x.new_zeros((len(x), reach, hidden_states.shape[-1]), dtype=torch.float32)
            past["last_document"] = x.new_zeros(len(x), dtype=torch.int64)
        norms = (self.norm_query, self.norm_key, self.norm_conv)
        query_scale, key_scale, conv_scale = ((1 + norm.weight.float()).view(shape) for norm in norms)
        out, history = engram_conv(
            *(x, kv, query_scale, key_scale, conv_scale),
            weight=self.conv1d.weight.view(*shape, TAPS),
            dilation=self.conv1d.dilation[0],
            eps=self.norm_key.eps,
            norm_eps=self.norm_conv.eps,
            mask=None if mask is None else mask.bool(),
            document_ids=given.get("seq_idx"),
            **past,
        )
        if history is not None:
            cache.update_conv_state(history.mT.to(x.dtype), self.layer_idx, _VALUES, conv_kernel_size=reach)
        # The op adds to the streams, and so does the decoder layer.
        return out.flatten(-2) - hidden_states


class Qwen4ExpTextExperts(Experts, original.Qwen4ExpTextExperts):
    pass
