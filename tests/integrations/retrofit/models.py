"""Tiny language models of each layout, and retrofitted ones whose additions matter."""

import pytest
import torch

import nnkit

transformers = pytest.importorskip("transformers")
retrofit = nnkit.integrations.transformers.retrofit

SLIDING = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 3},
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "qwen3": {"tie_word_embeddings": True},
    "phi3": {},
    "olmo2": {},
    "gemma2": {"final_logit_softcapping": 2.0, **SLIDING},
    "mixtral": {"num_local_experts": 4},
}
PARTS = {
    "both": {},
    "mHC alone": {"engram_layers": ()},
    "Engram alone": {"streams": None},
    "two Engrams": {"streams": 3, "engram_layers": (1, 0), "max_ngram": 4, "token_map": torch.arange(32) // 2},
}
SMALL = {"table_size": 50, "heads": 2, "row_width": 8}


def build(kind="llama", **changes):
    sizes = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 16}
    inner = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 32}
    ids = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": None}
    settings = sizes | inner | ids | FAMILIES.get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def additions(model):
    return {name: each for name, each in model.named_parameters() if ".mhc." in name or ".engram." in name}


def trained(kind="llama", **settings):
    model = retrofit(build(kind), **SMALL | settings)
    for param in additions(model).values():
        torch.nn.init.normal_(param, std=0.5)
    return model


def tokens(batch=2, length=8):
    return torch.randint(32, (batch, length))


def left_padding(*counts, length=8):
    return (torch.arange(length) >= torch.tensor(counts).unsqueeze(1)).long()


def cache_of(output):
    """transformers 5.17 has the second name."""
    return output["cache" if "cache" in output else "past_key_values"]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
