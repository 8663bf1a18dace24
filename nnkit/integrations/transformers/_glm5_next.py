"""GLM-5-next's patched classes. Its head is a mean of the streams, and stays as it is."""

from typing import Any

from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as original

from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._indexer import Indexer
from nnkit.integrations.transformers._mhc import DecoderLayer, HyperConnection, as_keywords, layer_defaults, run_blocks
from nnkit.integrations.transformers._moe import MoE, padding_for
from nnkit.integrations.transformers._router import TopKRouter
from nnkit.integrations.transformers._swiglu import MLP

_DEFAULTS = layer_defaults(original.Glm5NextTextDecoderLayer)
# What the layer and its linear attention call the cache. The second pair is transformers 5.17's.
_CACHE, _LINEAR_CACHE = ("cache", "cache") if "cache" in _DEFAULTS else ("past_key_values", "cache_params")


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


class Glm5NextTextTopkRouter(TopKRouter, original.Glm5NextTextTopkRouter):
    @staticmethod
    def _routing(module: Any) -> dict[str, Any]:
        groups = {"num_groups": module.num_group, "top_groups": module.topk_group}
        return {"scoring": "sigmoid", "normalize": module.norm_topk_prob, **groups}


class Glm5NextTextMoE(MoE, original.Glm5NextTextMoE):
    pass


class Glm5NextTextExperts(Experts, original.Glm5NextTextExperts):
    pass


class Glm5NextTextMLP(MLP, original.Glm5NextTextMLP):
    _limit_name = "swiglu_limit"


class Glm5NextTextIndexer(Indexer, original.Glm5NextTextIndexer):
    pass
