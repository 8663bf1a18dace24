"""What retrofit.py prints."""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import nnkit
from retrofitting.sequences import Sequences


def describe_run(model: Any, data: Sequences, flags: argparse.Namespace) -> str:
    passes = flags.steps * flags.batch_size / len(data.training)
    return (
        f"Model: {flags.model}, {model.num_parameters():,} parameters, in float32 on {flags.device}\n"
        f"Backend: {nnkit.backend_for(flags.device)}\n"
        f"Text: {len(data.training):,} sequences to train on, and {len(data.held_out):,} held out\n"
        f"Training: {flags.steps} steps of {flags.batch_size} x {flags.seq_len} tokens, {passes:.2g} passes over them"
    )


def describe_additions(model: nn.Module, new: list[nn.Parameter], token_map: Tensor | None) -> str:
    blocks = sum(isinstance(module, nnkit.MHCBlock) for module in model.modules())
    in_engram = sum(param.numel() for param in _last(model, nnkit.Engram).parameters())
    in_blocks = sum(param.numel() for param in new) - in_engram
    hashed = "the token ids, as this tokenizer has no token map"
    if token_map is not None:
        hashed = f"{len(token_map):,} tokens as {len(token_map.unique()):,}"
    return f"Added: {in_blocks:,} parameters in {blocks} mHC blocks, and {in_engram:,} in Engram, which hashes {hashed}"


@torch.no_grad()
def describe_use(model: nn.Module, tokens: Tensor) -> str:
    """Both figures start at 0, and stay there unless the new parameters train."""
    shares = {}

    def share(part: Tensor, whole: Tensor) -> float:
        # Token by token, or a first token's huge activations would hide the rest.
        return (part.flatten(-2).norm(dim=-1) / whole.flatten(-2).norm(dim=-1)).nanmean().item()

    def after_stack(_module: nn.Module, _inputs: Any, x: Tensor) -> None:
        shares["streams"] = share(x - x.mean(-2, keepdim=True), x)

    def after_engram(_module: nn.Module, inputs: Any, x: Tensor) -> None:
        shares["engram"] = share(x - inputs[0], x)

    with (
        _last(model, nnkit.MHCStack).register_forward_hook(after_stack),
        _last(model, nnkit.Engram).register_forward_hook(after_engram),
    ):
        model(tokens)
    return (
        f"After fine-tuning: the last streams differ from their mean by {shares['streams']:.2%}, "
        f"and Engram changes its streams by {shares['engram']:.2%}"
    )


def describe_losses(plain: tuple[Tensor, Tensor], retrofitted: tuple[Tensor, Tensor]) -> str:
    """Each argument holds the held-out sequences' losses before and after."""
    lines = ["", "| Held-out loss, nats per token | Before | After |", "|---|---|---|"]
    for name, (before, after) in {"Plain": plain, "With mHC and Engram": retrofitted}.items():
        lines.append(f"| {name} | {before.mean():.4f} | {after.mean():.4f} |")
    gaps = retrofitted[1] - plain[1]
    error = f" (standard error {gaps.std() / len(gaps) ** 0.5:.4f} over the sequences)" if len(gaps) > 1 else ""
    return "\n".join([*lines, "", f"With minus without: {gaps.mean():+.4f}{error}"])


def _last(model: nn.Module, kind: type[nn.Module]) -> nn.Module:
    return [module for module in model.modules() if isinstance(module, kind)][-1]
