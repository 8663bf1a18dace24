"""A Llama of SmolLM2-135M's sizes, retrofitted, in turns with the original: a training step, and cached decoding."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.workload import FORWARD, STEP, Step, Workload

_PROMPT = 128


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    sizes = {"width": options.width or 576, "layers": 2 if options.width else 30}
    ours, original = (partial(_step, retrofitted=flag) for flag in (True, False))
    for name, mode, tokens in [("step", STEP, 2048), ("step", STEP, 8 * 2048), ("decoded_token", FORWARD, 1)]:
        tokens = tokens if mode == FORWARD else tokens * (options.tokens or 2048) // 2048
        yield Workload("retrofit", name, mode, tokens, sizes, {"nnkit": ours}, rival=original)


def _step(workload: Workload, device: torch.device, retrofitted: bool) -> Step:
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

    from nnkit.integrations.transformers import retrofit

    width, layers = workload.sizes["width"], workload.sizes["layers"]
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": width * 256 // 3}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    with device:
        config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
        model = AutoModelForCausalLM.from_config(config, dtype=workload.dtype)
    model = retrofit(model) if retrofitted else model
    shape = (1, _PROMPT) if workload.mode == FORWARD else (max(workload.tokens // 2048, 1), min(workload.tokens, 2048))
    ids = torch.randint(config.vocab_size, shape, device=device)
    if workload.mode == FORWARD:
        # By position, as the cache's name differs between versions.
        with torch.no_grad():
            model.eval()(ids, None, None, cache := DynamicCache(config=config))

        def decode() -> Tensor:
            logits = model(ids[:, -1:], None, None, cache).logits
            # cuDNN's attention makes a plan for each new length, which would hide all else.
            cache.crop(-1)
            return logits

        return Step(decode)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    @torch.enable_grad()
    def step() -> Tensor:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Step(step)
