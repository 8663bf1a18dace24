"""Generates text a token at a time. A step touches only tensors that stay put, so one CUDA graph can replay it."""

import torch
from torch import Tensor

import nnkit
from tiny import graphs
from tiny.model import Transformer


class Decoder:
    """Continues `batch_size` texts. Row i draws from `seed` + i, so a graph gives the tokens that plain steps do."""

    def __init__(
        self, model: Transformer, sampler: nnkit.TopKSampler, batch_size: int = 1, seed: int = 0, graph: bool = False
    ) -> None:
        self.model, self.sampler = model, sampler
        self.cache = model.new_cache(batch_size)
        device = self.cache.position.device
        # The tokens in the cache, and then the one that the next step reads.
        self.window = torch.zeros(batch_size, model.seq_len + 1, dtype=torch.int64, device=device)
        self.seeds = torch.arange(batch_size, device=device) + seed
        self.draws = torch.zeros_like(self.seeds)
        self._replay = self._capture() if graph else None

    @torch.no_grad()
    def start(self, context: Tensor) -> None:
        """Forget the text so far, and read `context` [batch, 1 to seq_len] in one pass."""
        batch_size, length = context.shape
        if batch_size != len(self.window) or not 1 <= length <= self.model.seq_len:
            expected = f"[{len(self.window)}, 1 to {self.model.seq_len}]"
            raise ValueError(f"context: expected shape {expected}, got {list(context.shape)}")
        # In place, because a graph holds on to the addresses.
        for tensor, blank in zip(self.cache.tensors(), self.model.new_cache(batch_size).tensors(), strict=True):
            tensor.copy_(blank)
        self.window[:, :length] = context
        if length > 1:
            self.model(context[:, :-1], self.cache)

    def step(self) -> Tensor:
        """Add a token to `window`, which must have room. Returns its logits, which a graph's next step overwrites."""
        if self._replay is None:
            return self._step()
        graph, logits = self._replay
        graph.replay()
        return logits

    def generate(self, prompt: Tensor, length: int) -> Tensor:
        """The `length` tokens that follow `prompt` [batch, time]."""
        seq_len = self.model.seq_len
        pieces, context = [prompt[:, :0]], prompt[:, -seq_len:]
        while length > 0:
            self.start(context)
            first = context.shape[1]
            count = min(length, seq_len + 1 - first)
            for _ in range(count):
                self.step()
            pieces.append(self.window[:, first : first + count].clone())
            length -= count
            # The model has never seen a position past seq_len, so a full window starts again from its later half.
            context = self.window[:, -max(seq_len // 2, 1) :].clone()
        return torch.cat(pieces, dim=1)

    @torch.no_grad()
    def _step(self) -> Tensor:
        logits = self.model(self.window.index_select(1, self.cache.position), self.cache)[:, 0]
        tokens = self.sampler(logits, seeds=self.seeds, positions=self.draws)
        # The model has moved the position on. Counting the draws on the device makes each replay's a fresh one.
        self.window.index_copy_(1, self.cache.position, tokens.unsqueeze(1))
        self.draws.add_(1)
        return logits

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        stream = torch.cuda.Stream(self.window.device)
        graphs.warm_up(stream, self._step)
        self.draws.zero_()
        return graphs.capture(stream, self._step)
