"""GLM-5-next's patched classes. Its head is a mean of the streams, and stays as it is."""

from typing import Any

from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as original

from nnkit import ops
from nnkit.functional.moe.moe_topk_gate import check_routing_settings
from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._indexer import Indexer
from nnkit.integrations.transformers._mhc import HyperConnection, as_keywords, layer_defaults, run_blocks
from nnkit.integrations.transformers._part import Part
from nnkit.integrations.transformers._swiglu import MLP
from nnkit.ops.moe.router_logits import router_logits

_DEFAULTS = layer_defaults(original.Glm5NextTextDecoderLayer)
# What the layer and its linear attention call the cache. The second pair is transformers 5.17's.
_CACHE, _LINEAR_CACHE = ("cache", "cache") if "cache" in _DEFAULTS else ("past_key_values", "cache_params")


class Glm5NextTextDecoderLayer(Part, original.Glm5NextTextDecoderLayer):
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
            return self.mlp(self.post_attention_layernorm(mixed))

        hidden_states, (topk_indices,) = run_blocks(self, hidden_states, attention, mlp)
        return hidden_states, topk_indices


class Glm5NextTextHyperConnection(HyperConnection, original.Glm5NextTextHyperConnection):
    pass


def _routing(router: Any) -> dict[str, Any]:
    return {
        "top_k": router.top_k,
        "scoring": "sigmoid",
        "route_scale": router.routed_scaling_factor,
        "normalize": router.norm_topk_prob,
        "num_groups": router.num_group,
        "top_groups": router.topk_group,
    }


class Glm5NextTextTopkRouter(Part, original.Glm5NextTextTopkRouter):
    @staticmethod
    def _why_not(module: Any) -> str | None:
        try:
            check_routing_settings(module.num_experts, **_routing(module))
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = router_logits(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        return logits, *ops.moe_topk_gate(logits, bias=self.e_score_correction_bias, **_routing(self))


class Glm5NextTextExperts(Experts, original.Glm5NextTextExperts):
    pass


class Glm5NextTextMLP(MLP, original.Glm5NextTextMLP):
    _limit_name = "swiglu_limit"


class Glm5NextTextIndexer(Indexer, original.Glm5NextTextIndexer):
    pass


PARTS = (
    Glm5NextTextDecoderLayer,
    Glm5NextTextHyperConnection,
    Glm5NextTextTopkRouter,
    Glm5NextTextExperts,
    Glm5NextTextMLP,
    Glm5NextTextIndexer,
)
