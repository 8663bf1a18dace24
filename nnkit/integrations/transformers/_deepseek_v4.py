"""DeepSeek-V4's patched classes."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import SqrtSoftplusActivation
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from nnkit import ops
from nnkit._precision import at_least_float32, no_autocast
from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._hash_router import HashRouter
from nnkit.integrations.transformers._indexer import Indexer
from nnkit.integrations.transformers._mhc import (
    DecoderLayer,
    HyperConnection,
    as_keywords,
    layer_defaults,
    norm_eps,
    run_blocks,
)
from nnkit.integrations.transformers._moe import MoE, padding_for
from nnkit.integrations.transformers._part import Part
from nnkit.integrations.transformers._router import TopKRouter
from nnkit.integrations.transformers._swiglu import MLP
from nnkit.integrations.transformers._v4_attention import Attention, Compressor, LearningIndexer
from nnkit.integrations.transformers._v4_model import CompressingModel
from nnkit.modules._roles import HoldsMixing

_DEFAULTS = layer_defaults(original.DeepseekV4DecoderLayer)
_SCORING = {SqrtSoftplusActivation: "sqrtsoftplus", nn.Sigmoid: "sigmoid"}


class DeepseekV4Model(CompressingModel, original.DeepseekV4Model):
    pass


class DeepseekV4DecoderLayer(DecoderLayer, original.DeepseekV4DecoderLayer):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = as_keywords(_DEFAULTS, args, kwargs)
        input_ids = kwargs.pop("input_ids")

        def attention(mixed: Tensor) -> Tensor:
            normed = self.input_layernorm(mixed)
            # Hooks on the attention get it as they did: by name where the layer names the other arguments.
            if "attention_mask" in _DEFAULTS:
                return self.self_attn(hidden_states=normed, **kwargs)[0]
            return self.self_attn(normed, **kwargs)[0]

        def moe(mixed: Tensor) -> Tensor:
            padding = padding_for(self.mlp, kwargs.get("attention_mask"), mixed)
            return self.mlp(self.post_attention_layernorm(mixed), input_ids=input_ids, **padding)

        return run_blocks(self, hidden_states, attention, moe)[0]


class DeepseekV4HyperConnection(HyperConnection, original.DeepseekV4HyperConnection):
    pass


class DeepseekV4HyperHead(Part, HoldsMixing, original.DeepseekV4HyperHead):
    def forward(self, x: Tensor) -> Tensor:
        return ops.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, self.eps, norm_eps(self.input_norm))


class _Scoring:
    @staticmethod
    def _routing(module: Any) -> dict[str, Any]:
        if (kind := type(module.score_fn)) not in _SCORING:
            raise TypeError(f"the kernels score by sqrtsoftplus or sigmoid, got {kind.__name__}")
        return {"scoring": _SCORING[kind], "normalize": True, "num_groups": 1, "top_groups": None}


class DeepseekV4TopKRouter(_Scoring, TopKRouter, original.DeepseekV4TopKRouter):
    pass


class DeepseekV4HashRouter(_Scoring, HashRouter, original.DeepseekV4HashRouter):
    pass


class DeepseekV4SparseMoeBlock(MoE, original.DeepseekV4SparseMoeBlock):
    pass


class DeepseekV4Experts(Experts, original.DeepseekV4Experts):
    pass


class DeepseekV4MLP(MLP, original.DeepseekV4MLP):
    _limit_name = "limit"


class DeepseekV4Attention(Attention, original.DeepseekV4Attention):
    pass


if hasattr(original, "DeepseekV4Compressor"):

    class DeepseekV4Compressor(Compressor, original.DeepseekV4Compressor):
        pass

else:
    # transformers 5.17 has one for each kind of layer.
    class DeepseekV4CSACompressor(Compressor, original.DeepseekV4CSACompressor):
        pass

    class DeepseekV4HCACompressor(Compressor, original.DeepseekV4HCACompressor):
        pass


class DeepseekV4Indexer(LearningIndexer, Indexer, original.DeepseekV4Indexer):
    pass


class DeepseekV4RMSNorm(Part, original.DeepseekV4RMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        # torch's fused kernel takes one dtype.
        if x.dtype != weight.dtype:
            wide = at_least_float32(x.dtype)
            x, weight = x.to(wide), weight.to(wide)
        with no_autocast(x.device):
            return F.rms_norm(x, weight.shape, weight, self.variance_epsilon).to(hidden_states.dtype)


class DeepseekV4UnweightedRMSNorm(Part, original.DeepseekV4UnweightedRMSNorm):
    """For transformers' attention. Its queries are eight times as wide as a stream, and it widens them to float32."""

    def forward(self, x: Tensor) -> Tensor:
        with no_autocast(x.device):
            return F.rms_norm(x, x.shape[-1:], eps=norm_eps(self))
