"""Tiny models of the families with latent attention or an n-gram memory, and how to compare them."""

import copy
import functools

import torch

import nnkit
from tests.integrations.models import SHARED, VOCABULARY, assert_close, glm5_next, randomized, transformers

EOS = VOCABULARY - 1
_LATENT = {name: value for name, value in SHARED.items() if not name.startswith(("hc_", "swiglu", "router_"))} | {
    "num_hidden_layers": 2,
    "mlp_layer_types": ["sparse", "dense"],
    "intermediate_size": 16,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
    "n_group": 4,
    "topk_group": 2,
    "index_topk": 4,
}


def deepseek_v32(**settings):
    # YaRN changes the softmax's scale.
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope = {"rope_parameters": yarn | {"original_max_position_embeddings": 8}, "max_position_embeddings": 320}
    return transformers.DeepseekV32ForCausalLM(transformers.DeepseekV32Config(**_LATENT | rope | settings))


def glm_moe_dsa(**settings):
    config = _LATENT | {"indexer_types": ["full", "shared"], "attention_bias": True}
    return transformers.GlmMoeDsaForCausalLM(transformers.GlmMoeDsaConfig(**config | settings))


def sparse_glm5_next(**settings):
    """Without linear attention, which is transformers' own and mixes packed documents."""
    layers = {"layer_types": ["full_attention"] * 2, "indexer_types": ["full", "shared"], "num_hidden_layers": 2}
    return glm5_next(**layers | {"mlp_layer_types": ["dense"] * 2, "index_kpool": 3} | settings)


def qwen4_exp(**settings):
    config = {name: SHARED[name] for name in ("vocab_size", "hidden_size", "moe_intermediate_size", "rms_norm_eps")}
    config |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "hc_count": 2, "hc_lowrank": 4}
    config |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    config |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    config |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    config |= {"indexer_budget": 32, "indexer_compress_ratio": 2}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 8}
    config |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 30, "eos_token_id": EOS, "pad_token_id": 0}
    return transformers.Qwen4ExpForCausalLM(transformers.Qwen4ExpTextConfig(**config | settings))


LATENT = {"deepseek_v32": deepseek_v32, "glm_moe_dsa": glm_moe_dsa, "glm5_next": sparse_glm5_next}
BUILDERS = LATENT | {"qwen4_exp": qwen4_exp}


@functools.cache
def _built(family):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return randomized(BUILDERS[family]())


def pair(family, device, **settings):
    """A patched model, and an unpatched one with the same weights."""
    model = copy.deepcopy(randomized(BUILDERS[family](**settings)) if settings else _built(family)).to(device)
    return nnkit.integrations.transformers.patch(copy.deepcopy(model)), model


def step(model, ids, **arguments):
    """The real tokens' logits, and the gradients of a loss that depends on no others."""
    model.zero_grad()
    real = arguments.get("attention_mask")
    real = torch.ones_like(ids, dtype=torch.bool) if real is None or real.ndim != 2 else real.bool()
    logits = model.train()(input_ids=ids, **arguments).logits[real]
    torch.nn.functional.cross_entropy(logits, ids[real]).backward()
    return logits, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(ours, theirs, ids, **arguments):
    """But for the indexer, which transformers does not train."""
    (logits, grads), expected = (step(model, ids, **arguments) for model in (ours, theirs))
    assert_close((logits, {name: grad for name, grad in grads.items() if ".indexer." not in name}), expected)
