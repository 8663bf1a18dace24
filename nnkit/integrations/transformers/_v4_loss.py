"""transformers' loss, a chunk of tokens at a time. At once it holds three float32 copies of the logits."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

# Logits in a chunk: 2 GiB in float32, which is 4,152 of V4's tokens.
_AT_ONCE = 2**29


def use_chunked_loss(model: Any) -> None:
    """Unless the model has been given another loss."""
    if model.loss_function is ForCausalLMLoss:
        model.loss_function = chunked_loss


def chunked_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if logits.numel() <= _AT_ONCE:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    # Backward widens each chunk again.
    run = functools.partial(checkpoint, ForCausalLMLoss, use_reentrant=False, preserve_rng_state=False)
    size = max(_AT_ONCE // vocab_size, 1)
    chunks = zip(logits.reshape(-1, vocab_size).split(size), targets.flatten().split(size), strict=True)
    return torch.stack([run(rows, None, vocab_size, count, ignore_index, wanted) for rows, wanted in chunks]).sum()
