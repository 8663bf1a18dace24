"""The steps that `CompressedAttention` shares with transformers' patched layer, whose parts have the same names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnkit import ops
from nnkit._autograd import needs_grad
from nnkit.functional.attention import layout
from nnkit.modules._indexer import Attended, Scoring, entry_losses, learn
from nnkit.ops.attention.rotate import rotate


class Entries(NamedTuple):
    """The first `rows` of a layer's keys, of which each token sees the range in `visible` [..., S, 2]."""

    rows: int
    visible: Tensor
    # Where there is an indexer: its scores, and how many it chooses. Without a `topk` it only learns.
    scoring: Scoring | None
    topk: int | None


class AttentionSteps:
    """A mixin. Padding, where the bool `live` [..., S] is False, has been moved to the end of each sequence."""

    def _output(self, heads: Tensor) -> Tensor:
        """The projections of heads [..., S, H, D] back to the hidden size."""
        raise NotImplementedError

    def _loss_record(self) -> Tensor:
        """The scalar that the indexer's mean loss is written to."""
        raise NotImplementedError

    def _projections(self: Any) -> list[nn.Module]:
        """The parts that may have 16 bits, be they wrapped or replaced."""
        return [part for name, part in self.named_modules() if name.endswith("_proj")]

    def _project(self: Any, x: Tensor, turns: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        """The queries' latent, the queries, and the tokens' own keys."""
        latent = self.q_a_norm(self.q_a_proj(x))
        q = rotate(self.q_b_proj(latent).unflatten(-1, (self.num_heads, self.head_dim)), turns, eps)
        return latent, q, rotate(self.kv_norm(self.kv_proj(x)).unsqueeze(-2), turns).squeeze(-2)

    def _attend(
        self: Any,
        q: Tensor,
        kv: Tensor,
        turns: Tensor,
        positions: Tensor,
        live: Tensor,
        window: int,
        first_row: int,
        entries: Entries | None,
    ) -> Tensor:
        """The layer's output. The first token's own key is in `first_row` of `kv`."""
        ranges, max_range, chosen = [layout.windows(positions, live, window, first_row)], window, None
        if entries is not None and entries.scoring is not None and entries.topk is not None:
            begin, end = entries.visible.unbind(-1)
            # Memory goes by the slots, filled or not. The compiler would make a graph for each number of them.
            topk = entries.topk if torch.compiler.is_compiling() else min(entries.topk, max(entries.rows, 1))
            chosen = ops.indexer_topk(*entries.scoring, topk, begin=begin, end=end)
        elif entries is not None:
            ranges, max_range = [*ranges, entries.visible], max(window, entries.rows)
        heads, lse = ops.sparse_attention(
            q, kv, chosen, self.sinks, ranges=torch.stack(ranges, -2), max_range=max_range, return_lse=True
        )
        out = self._output(rotate(heads, turns, inverse=True))
        if entries is None or entries.scoring is None or not needs_grad(*entries.scoring):
            return out
        losses = entry_losses(entries.scoring, Attended(q, kv, lse), chosen, entries.visible)
        return learn(out, losses, live, self._loss_record())
