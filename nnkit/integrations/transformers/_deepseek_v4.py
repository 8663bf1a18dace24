"""DeepSeek-V4's patched classes."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import SqrtSoftplusActivation
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as original

from nnkit import ops
from nnkit._precision import no_autocast
from nnkit.integrations.transformers._experts import Experts, Router
from nnkit.integrations.transformers._indexer import Indexer
from nnkit.integrations.transformers._mhc import HyperConnection, as_keywords, layer_defaults, norm_eps, run_blocks
from nnkit.integrations.transformers._part import Part
from nnkit.integrations.transformers._swiglu import MLP

_DEFAULTS = layer_defaults(original.DeepseekV4DecoderLayer)
_SCORING = {SqrtSoftplusActivation: "sqrtsoftplus", nn.Sigmoid: "sigmoid"}


class DeepseekV4DecoderLayer(Part, original.DeepseekV4DecoderLayer):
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
            return self.mlp(self.post_attention_layernorm(mixed), input_ids=input_ids)

        return run_blocks(self, hidden_states, attention, moe)[0]


class DeepseekV4HyperConnection(HyperConnection, original.DeepseekV4HyperConnection):
    pass


class DeepseekV4HyperHead(Part, original.DeepseekV4HyperHead):
    def forward(self, x: Tensor) -> Tensor:
        return ops.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, self.eps, norm_eps(self))


class _Router(Router):
    @staticmethod
    def _routing(module: Any) -> dict[str, Any]:
        if (kind := type(module.score_fn)) not in _SCORING:
            raise TypeError(f"the kernels score by sqrtsoftplus or sigmoid, got {kind.__name__}")
        return {"scoring": _SCORING[kind], "normalize": True, "num_groups": 1, "top_groups": None}


class DeepseekV4TopKRouter(_Router, original.DeepseekV4TopKRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._route(hidden_states, bias=self.e_score_correction_bias)


class DeepseekV4HashRouter(_Router, original.DeepseekV4HashRouter):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if input_ids is None:
            raise ValueError("input_ids: expected the token ids that hash routing looks up, got None")
        return self._route(hidden_states, indices=self.tid2eid[input_ids.reshape(-1)].long())


class DeepseekV4Experts(Experts, original.DeepseekV4Experts):
    pass


class DeepseekV4MLP(MLP, original.DeepseekV4MLP):
    _limit_name = "limit"


class DeepseekV4Indexer(Indexer, original.DeepseekV4Indexer):
    pass


class DeepseekV4UnweightedRMSNorm(Part, original.DeepseekV4UnweightedRMSNorm):
    """The queries' norm. They are eight times as wide as a stream, and the original widens them to float32."""

    def forward(self, x: Tensor) -> Tensor:
        with no_autocast(x.device):
            return F.rms_norm(x, x.shape[-1:], eps=self.eps if hasattr(self, "eps") else self.variance_epsilon)
