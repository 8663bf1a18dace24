"""Tokenises a text, and cuts it into training and held-out sequences that share no token."""

import argparse
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from tiny import UserError
from torch import Tensor

HELD_OUT_SHARE = 0.1
# A text is tokenised whole, unless it has more than both of these: in all, and for each token that the run needs.
ENOUGH_CHARACTERS, ENOUGH_PER_TOKEN = 2**21, 32


class Sequences:
    """`training` and `held_out` are [count, seq_len + 1] on the CPU: inputs and their successors."""

    def __init__(self, text: str, tokenizer: Any, vocab_size: int, flags: argparse.Namespace) -> None:
        self.batch_size, self.steps, self.seed = flags.batch_size, flags.steps, flags.seed
        length = flags.seq_len + 1
        wanted = max(flags.steps * flags.batch_size, int(flags.eval_sequences / HELD_OUT_SHARE))
        ids = _tokenize(text, tokenizer, length, wanted)
        if (count := len(ids) // length) <= flags.batch_size:
            raise UserError(
                f"--data: the text has {len(ids)} tokens, and a batch and one held-out sequence need "
                f"{(flags.batch_size + 1) * length}; add text, or lower --seq-len or --batch-size"
            )
        if ids.max() >= vocab_size:
            raise UserError(f"--model: its tokenizer gives the id {ids.max()}, past its {vocab_size} embeddings")

        sequences = ids[: count * length].view(count, length)
        split = max(int(count * (1 - HELD_OUT_SHARE)), flags.batch_size)
        self.training = sequences[:split]
        self.held_out = _unseen(sequences[split:], self.training, flags.eval_sequences)
        # A model whose tokenizer starts every text with a marker does badly without it.
        if tokenizer(text[:100]).input_ids[:1] == [tokenizer.bos_token_id]:
            self.training[:, 0] = self.held_out[:, 0] = tokenizer.bos_token_id

    def batches(self) -> Iterator[Tensor]:
        """One for each step, and the same on every call. Each pass over the text has a new order."""
        generator, count = torch.Generator().manual_seed(self.seed), len(self.training)
        orders = (torch.randperm(count, generator=generator)[count % self.batch_size :] for _ in itertools.count())
        batches = (self.training[chosen] for order in orders for chosen in order.split(self.batch_size))
        return itertools.islice(batches, self.steps)


def _tokenize(text: str, tokenizer: Any, length: int, wanted: int) -> Tensor:
    """In pieces that end with a line, as a tokenizer needs much memory. A large text gives evenly spaced pieces."""
    size = min(64 * length, ENOUGH_CHARACTERS)
    stride = max(len(text) // max(ENOUGH_CHARACTERS, ENOUGH_PER_TOKEN * length * wanted), 1)
    pieces = itertools.islice(re.finditer(rf"(?s).{{1,{size}}}[^\n]{{0,{size}}}", text), 0, None, stride)
    encoded = (tokenizer(piece[0], add_special_tokens=False, verbose=False).input_ids for piece in pieces)
    return torch.cat([torch.tensor(ids, dtype=torch.int64) for ids in encoded])


def _unseen(candidates: Tensor, training: Tensor, count: int) -> Tensor:
    """Up to `count` evenly spaced candidates, less those that the training text holds too: Engram learns by heart."""
    count, seen = min(count, len(candidates)), training.int().numpy().tobytes()
    spaced = candidates[torch.arange(count) * len(candidates) // count]
    unseen = [sequence for sequence in spaced if sequence.int().numpy().tobytes() not in seen]
    if not unseen:
        raise UserError("--data: the end of the text, which is held out, only repeats the rest; remove the copies")
    return torch.stack(unseen)
