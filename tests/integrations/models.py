"""Tiny transformers models with every kind of layer, and weights that make each part matter."""

import copy
import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 50
SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_attention_heads": 2,
    "q_lora_rank": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    # A score is exactly 0 where all heads' are, and torch.topk promises no order among ties.
    "index_n_heads": 32,
    "index_head_dim": 8,
    # None is a default of nnkit's, and each is large enough to show.
    "swiglu_limit": 0.8,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-2,
    "rms_norm_eps": 3e-2,
    "router_aux_loss_coef": 0.5,
    "pad_token_id": 0,
    "eos_token_id": None,
}


def deepseek_v4(**settings):
    config = SHARED | {
        "num_hidden_layers": 2,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "head_dim": 16,
        "partial_rotary_factor": 0.25,
        "sliding_window": 4,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_topk": 3,
    }
    return transformers.DeepseekV4ForCausalLM(transformers.DeepseekV4Config(**config | settings))


def glm5_next(**settings):
    # The name of the second kind differs between versions, and both translate this one.
    text = SHARED | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "dense"],
        "intermediate_size": 16,
        "num_key_value_heads": 2,
        "kv_lora_rank": 8,
        "v_head_dim": 8,
        "qk_nope_head_dim": 8,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "n_group": 4,
        "topk_group": 2,
        "index_topk": 6,
        "index_kpool": 2,
    }
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "patch_size": 2}
    vision |= {"out_hidden_size": 32, "projection_intermediate_size": 16}
    ids = {"image_token_id": VOCABULARY - 1, "video_token_id": VOCABULARY - 2}
    config = transformers.Glm5NextConfig(text_config=text | settings, vision_config=vision, **ids)
    return transformers.Glm5NextForConditionalGeneration(config)


FAMILIES = {"deepseek_v4": deepseek_v4, "glm5_next": glm5_next}


@torch.no_grad()
def randomized(model):
    """A fresh model's biases and hash tables are 0, and its branches too small to move the logits."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif tensor.ndim > 1:
            tensor.normal_(std=1.0 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model


@functools.cache
def _built(family):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return randomized(FAMILIES[family]())


def tiny(family, device="cpu"):
    return copy.deepcopy(_built(family)).to(device)


def tokens(device="cpu", batch=2, length=12):
    """Neither padding nor an image's placeholder."""
    return torch.randint(1, VOCABULARY - 2, (batch, length)).to(device)


def train_step(model, ids, **arguments):
    """The outputs, and the gradient of each parameter that gets one."""
    model.zero_grad()
    output = model.train()(input_ids=ids, labels=ids, use_cache=False, **arguments)
    output.loss.backward()
    return output, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
