"""Reads `CompressedAttention`'s settings from the config of transformers' DeepSeek-V4."""

from typing import Any

from nnkit import _checks as check

_NAMES = {
    "num_heads": "num_attention_heads",
    "window": "sliding_window",
    "index_heads": "index_n_heads",
    "index_dim": "index_head_dim",
    "eps": "rms_norm_eps",
} | {name: name for name in ("hidden_size", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank", "index_topk")}
# What YaRN must have, if the config says so at all. Without `attention_factor`, transformers would scale the scores.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def settings_from_config(config: Any, layer: int) -> dict[str, Any]:
    check.choice("config.model_type", getattr(config, "model_type", None), ("deepseek_v4",))
    check.integer("layer", layer, low=0, high=len(config.layer_types) - 1)
    check.choice("config.attention_dropout", config.attention_dropout, (0,))
    kind = config.layer_types[layer]
    ratio = config.compress_rates.get(kind)
    if (ratio == 4) != (kind == "compressed_sparse_attention"):
        raise ValueError(
            f"config.compress_rates: expected 4 for the layers with an indexer alone, got {ratio} for {kind}"
        )
    rope = config.rope_parameters["main" if ratio is None else "compress"]
    settings = {name: getattr(config, theirs) for name, theirs in _NAMES.items()} | {"ratio": ratio}
    settings |= {"rope_dim": int(config.head_dim * rope["partial_rotary_factor"]), "rope_base": rope["rope_theta"]}
    check.choice("config's rope_type", rope["rope_type"], ("default", "yarn"))
    if rope["rope_type"] == "yarn":
        check.choice("config's attention_factor", rope.get("attention_factor"), (1,))
        for name, value in _YARN.items():
            check.choice(f"config's {name}", rope.get(name), (None, value))
        settings |= {"yarn_factor": rope["factor"], "yarn_length": rope["original_max_position_embeddings"]}
    return settings
