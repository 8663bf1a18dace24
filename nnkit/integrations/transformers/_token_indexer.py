"""The indexers of DeepSeek-V3.2 and both GLMs, which choose tokens or pools of tokens, on `indexer_topk`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from nnkit import ops
from nnkit.integrations.transformers._guards import note_packing
from nnkit.integrations.transformers._indexer import Indexer
from nnkit.integrations.transformers._pools import find_pools
from nnkit.modules._indexer import Scoring, divergence
from nnkit.ops.attention.indexer_scores import indexer_scores


class Sequences(NamedTuple):
    """What a layer is told of sequences that start in this call, in transformers' forms."""

    mask: Any
    position_embeddings: Any
    cache: Any
    # From `number_tokens`, in a layer that has an indexer.
    numbers: Any


class Choice(NamedTuple):
    # [B, S, K]: the tokens to attend to, or -1.
    indices: Tensor
    # [B, S, k]: the chosen pools, and [B, S, k, size]: their tokens.
    pools: Tensor
    rows: Tensor
    scoring: Scoring

    def losses(self, shares_of: Callable[[Tensor], Tensor]) -> Tensor:
        """[B, S], given how much attention any listed tokens got. A pool's target is the sum over its tokens."""
        shares = shares_of(self.rows.flatten(2))
        return divergence(shares.view_as(self.rows).sum(-1), indexer_scores(*self.scoring, self.pools), self.pools)


class TokenIndexer(Indexer):
    """A subclass turns each token's key into a state in `_prepare`, and writes those to the cache in `_remember`."""

    def forward(self: Any, *args: Any, sequences: Sequences | None = None, **kwargs: Any) -> Any:
        """A `Choice` for our attention, which gives `sequences`. For transformers' own, the indices."""
        if sequences is None:
            return super().forward(*args, **kwargs)
        return self._choose(*args, sequences=sequences, **kwargs)

    def _choose(self: Any, hidden_states: Tensor, q_resid: Tensor, sequences: Sequences) -> Choice:
        # Its loss must not move the rest of the model.
        x, q_resid = hidden_states.detach(), q_resid.detach()
        q = self.wq_b(q_resid).unflatten(-1, (-1, self.head_dim))
        q, states = self._prepare(x, q, self.k_norm(self.wk(x)), sequences)
        if sequences.cache is not None:
            with torch.no_grad():
                self._remember(states.detach(), sequences)
            if isinstance(sequences.cache, DynamicCache):
                note_packing(sequences.cache, sequences.numbers)

        size, with_tail = self._pooling()
        pools = find_pools(sequences.numbers, size)
        batch = torch.arange(x.shape[0], device=x.device).view(-1, 1, 1)
        # transformers may keep this projection in float32.
        weights = self.weights_proj(x.to(self.weights_proj.weight.dtype))
        scoring = Scoring(q, self._pool(states[batch, pools.rows]), weights)
        chosen = ops.indexer_topk(*scoring, self.index_topk // size, begin=pools.begin, end=pools.end)
        rows = pools.rows[batch, chosen]
        # The tail comes first, as the kernels stop at a list's last key.
        indices = torch.cat([pools.tail, rows.flatten(2)], -1) if with_tail else rows.flatten(2)
        return Choice(indices, chosen, rows, scoring)

    def _pooling(self) -> tuple[int, bool]:
        """The tokens in a pool, and whether a token attends to its unfinished one."""
        return 1, False

    def _pool(self, states: Tensor) -> Tensor:
        """The keys [B, P, d] of pools whose tokens have the states [B, P, size, ...]."""
        return states.squeeze(-2)


class RotaryIndexer(TokenIndexer):
    """Rotates the first channels of its queries and keys."""

    # transformers' functions. There is no `_compact` in versions whose cache takes the keys with their padding.
    _rotate: Callable[..., tuple[Tensor, Tensor]]
    _compact: Callable[..., Tensor] | None

    def _prepare(self: Any, x: Tensor, q: Tensor, keys: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        width, (cos, sin) = self.qk_rope_head_dim, sequences.position_embeddings
        q_rot, k_rot = self._rotate(q[..., :width], keys[:, :, None, :width], cos, sin, unsqueeze_dim=2)
        return torch.cat([q_rot, q[..., width:]], -1), torch.cat([k_rot.squeeze(2), keys[..., width:]], -1)

    def _remember(self: Any, keys: Tensor, sequences: Sequences) -> None:
        cache, mask = sequences.cache, sequences.mask
        if self._compact is None:
            cache.update_indexer(keys, self.layer_idx)
        else:
            cache.update_compressed_states(self._compact(keys, mask), self.layer_idx, mask, keys.shape[1])
