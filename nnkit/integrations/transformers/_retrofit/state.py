"""What a retrofitted model does with a state dict before it loads it."""

import re
from typing import Any

import torch
from torch import nn

ADDITIONS = ("mhc", "engram", "ngram_hash")
# In version 0.1.0, the last layer held the hash and one stack of all the blocks and the Engram.
_OLD_KEY = re.compile(r"(?P<layers>\w+)\.\d+\.(?:hash|stack\.layers\.(?P<step>\d+))\.(?P<rest>.+)")


def is_addition(key: str) -> bool:
    return not set(key.split(".")).isdisjoint(ADDITIONS)


def upgrade_first_release(decoder: Any, state_dict: dict[str, Any], prefix: str) -> None:
    old = {key: found for key in state_dict if (found := _OLD_KEY.fullmatch(key.removeprefix(prefix)))}
    engram = next((int(found["step"]) for found in old.values() if found["rest"].startswith("wkv.")), None)
    for key, found in old.items():
        layers, step, rest = found["layers"], int(found["step"]) if found["step"] else None, found["rest"]
        if step is None:
            new = f"ngram_hash.{rest}"
        elif step == engram:
            new = f"{layers}.{step // 2}.engram.{rest}"
        else:
            layer, block = divmod(step - (engram is not None and step > engram), 2)
            inner = rest.removeprefix("sublayer.") if rest.startswith("sublayer.") else f"mhc.layers.{block}.{rest}"
            new = f"{layers}.{layer}.{inner}"
        state_dict[prefix + new] = state_dict.pop(key)
        if new == "ngram_hash.multipliers" and decoder.ngram_hash is not None:
            # It may have had no map. One that it had takes this one's place.
            identity = torch.arange(decoder.ngram_hash.vocab_size, device=state_dict[prefix + new].device)
            state_dict.setdefault(prefix + "ngram_hash.token_map", identity)


def check_additions(decoder: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """PEFT and Trainer load with strict=False, which would drop what other settings of `retrofit` have added."""
    given = {key for key in state_dict if key.startswith(prefix) and is_addition(key)}
    if not given:
        return
    own = {prefix + name for name, _ in (*decoder.named_parameters(), *decoder.named_buffers())}
    if unknown := sorted(given - own):
        raise ValueError(f"state_dict: expected one from a model retrofitted with the same settings, got {unknown[0]}")
