"""DeepSeek-V3.2's patched classes. Its MLPs have no clamp to fuse, and stay as they are."""

from transformers.models.deepseek_v32 import modeling_deepseek_v32 as original

from nnkit.integrations.transformers._experts import Experts
from nnkit.integrations.transformers._latent_attention import LatentAttention
from nnkit.integrations.transformers._latent_model import LatentModel
from nnkit.integrations.transformers._mhc import layer_defaults
from nnkit.integrations.transformers._moe import MoE
from nnkit.integrations.transformers._plain_layer import PlainLayer
from nnkit.integrations.transformers._router import GroupedRouter
from nnkit.integrations.transformers._token_indexer import RotaryIndexer


class DeepseekV32Model(LatentModel, original.DeepseekV32Model):
    _makes_square_mask = hasattr(original, "create_causal_mask")


class DeepseekV32DecoderLayer(PlainLayer, original.DeepseekV32DecoderLayer):
    _defaults = layer_defaults(original.DeepseekV32DecoderLayer)


class DeepseekV32Attention(LatentAttention, original.DeepseekV32Attention):
    _eager = staticmethod(original.eager_attention_forward)
    _rotate = staticmethod(original.apply_rotary_pos_emb_interleave)


class DeepseekV32Indexer(RotaryIndexer, original.DeepseekV32Indexer):
    _rotate = staticmethod(original.apply_rotary_pos_emb)
    _compact = staticmethod(original.prepare_indexer_keys) if hasattr(original, "prepare_indexer_keys") else None


class DeepseekV32TopkRouter(GroupedRouter, original.DeepseekV32TopkRouter):
    pass


class DeepseekV32MoE(MoE, original.DeepseekV32MoE):
    pass


class DeepseekV32Experts(Experts, original.DeepseekV32Experts):
    pass
