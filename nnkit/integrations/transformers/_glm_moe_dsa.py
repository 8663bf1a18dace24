"""GLM-5's patched classes. Its MLPs have no clamp to fuse, and stay as they are."""

from torch import Tensor
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as original

from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._latent_attention import LatentAttention
from nnkit.integrations.transformers._latent_model import LatentModel
from nnkit.integrations.transformers._mhc import layer_defaults
from nnkit.integrations.transformers._moe import MoE
from nnkit.integrations.transformers._plain_layer import PlainLayer
from nnkit.integrations.transformers._router import GroupedRouter
from nnkit.integrations.transformers._token_indexer import RotaryIndexer


class GlmMoeDsaModel(LatentModel, original.GlmMoeDsaModel):
    _makes_square_mask = hasattr(original, "create_causal_mask")


class GlmMoeDsaDecoderLayer(PlainLayer, original.GlmMoeDsaDecoderLayer):
    _defaults = layer_defaults(original.GlmMoeDsaDecoderLayer)


class GlmMoeDsaAttention(LatentAttention, original.GlmMoeDsaAttention):
    _eager = staticmethod(original.eager_attention_forward)
    _rotate = staticmethod(original.apply_rotary_pos_emb_interleave)

    def _outputs(self, y: Tensor, weights: Tensor | None, indices: Tensor) -> tuple[Tensor | None, ...]:
        return y, weights, indices


class GlmMoeDsaIndexer(RotaryIndexer, original.GlmMoeDsaIndexer):
    _rotate = staticmethod(original.apply_rotary_pos_emb_interleave)
    _compact = staticmethod(original.prepare_indexer_keys) if hasattr(original, "prepare_indexer_keys") else None


class GlmMoeDsaTopkRouter(GroupedRouter, original.GlmMoeDsaTopkRouter):
    pass


class GlmMoeDsaMoE(MoE, original.GlmMoeDsaMoE):
    pass


class GlmMoeDsaExperts(Experts, original.GlmMoeDsaExperts):
    pass
