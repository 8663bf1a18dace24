"""DeepSeek-V4's attention: a sliding window, and entries that each stand for a block of earlier tokens."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._precision import at_least_float32, compute_dtype, product_dtype
from nnkit._torch import only_calls_forward
from nnkit.functional.attention import layout
from nnkit.functional.attention.rotate import frequencies, turns_at
from nnkit.modules import attention_cache as caching
from nnkit.modules._attention_config import settings_from_config
from nnkit.modules._attention_steps import AttentionSteps, Entries
from nnkit.modules._compressor import INDEXED_RATIO, Compressor
from nnkit.modules._indexer import Indexer
from nnkit.modules._layer import Layer
from nnkit.modules._norm import RMSNorm
from nnkit.modules._projection import GroupedProjection, Projection
from nnkit.modules.attention_cache import AttentionCache

_PLAIN_BASE, _COMPRESSED_BASE = 10_000.0, 160_000.0


class CompressedAttention(AttentionSteps, Layer):
    """Causal attention over x [..., S, hidden_size], with one head of keys that are also the values.

    A token sees the last `window` tokens, and an entry for each whole block of `ratio` tokens. At ratio 4 an indexer
    chooses `index_topk` of those entries, unless the layer is `dense`. With `ratio=None` there are no entries.
    The indexer learns in each backward pass, from a loss of its own, which each token's gradient weights.

    The last `rope_dim` channels are rotated. `rope_base` is by default 160,000, or 10,000 without entries.
    A `yarn_factor` above 1 stretches a model that was trained on `yarn_length` tokens.
    """

    _float32_names = ("sinks",)

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        ratio: int | None = 4,
        head_dim: int = 512,
        rope_dim: int = 64,
        q_lora_rank: int = 1024,
        o_groups: int = 8,
        o_lora_rank: int = 1024,
        window: int = 128,
        index_heads: int = 64,
        index_dim: int = 128,
        index_topk: int = 512,
        dense: bool = False,
        rope_base: float | None = None,
        yarn_factor: float = 1.0,
        yarn_length: int = 65536,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_heads, self.ratio, self.head_dim = hidden_size, num_heads, ratio, head_dim
        self.rope_dim, self.window, self.index_topk, self.dense, self.eps = rope_dim, window, index_topk, dense, eps
        self.rope_base = (_COMPRESSED_BASE if ratio else _PLAIN_BASE) if rope_base is None else rope_base
        self.yarn_factor, self.yarn_length = yarn_factor, yarn_length
        sizes = {"hidden_size": hidden_size, "num_heads": num_heads, "head_dim": head_dim, "q_lora_rank": q_lora_rank}
        sizes |= {"o_groups": o_groups, "o_lora_rank": o_lora_rank, "index_heads": index_heads, "index_dim": index_dim}
        for name, size in (sizes | {"ratio": 1 if ratio is None else ratio}).items():
            check.integer(name, size)
        check.integer("rope_dim", rope_dim, low=0, high=min(head_dim, index_dim if ratio == 4 else head_dim))
        for name, size in (("head_dim", head_dim), ("index_dim", index_dim), ("rope_dim", rope_dim)):
            if size % 2:
                raise ValueError(f"{name}: expected an even number, got {size}")
        if num_heads % o_groups:
            raise ValueError(f"o_groups: expected a divisor of the {num_heads} heads, got {o_groups}")
        check.number("eps", eps, open_low=True)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        self._check_settings()

        self.sinks = nn.Parameter(torch.zeros(num_heads, device=device, dtype=at_least_float32(dtype)))
        self.q_a_proj = Projection(hidden_size, q_lora_rank, device, dtype)
        self.q_a_norm = RMSNorm(q_lora_rank, eps, device, dtype)
        self.q_b_proj = Projection(q_lora_rank, num_heads * head_dim, device, dtype)
        self.kv_proj = Projection(hidden_size, head_dim, device, dtype)
        self.kv_norm = RMSNorm(head_dim, eps, device, dtype)
        self.o_a_proj = GroupedProjection(o_groups, num_heads // o_groups * head_dim, o_lora_rank, device, dtype)
        self.o_b_proj = Projection(o_groups * o_lora_rank, hidden_size, device, dtype)
        self.compressor: Any = None if ratio is None else Compressor(hidden_size, head_dim, ratio, eps, device, dtype)
        if self.compressor is not None and ratio == INDEXED_RATIO:
            self.compressor.indexer = Indexer(hidden_size, q_lora_rank, index_heads, index_dim, eps, device, dtype)

    @classmethod
    def from_config(
        cls, config: Any, layer: int, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        """A layer like `self_attn` of that `layer` of transformers' DeepSeek-V4 with this config."""
        return cls(**settings_from_config(config, layer), device=device, dtype=dtype)

    def _check_settings(self) -> None:
        """Those that may change between calls."""
        for name in ("window", "index_topk", "yarn_length"):
            check.integer(name, getattr(self, name))
        check.flag("dense", self.dense)
        check.number("rope_base", self.rope_base, low=1, open_low=True)
        check.number("yarn_factor", self.yarn_factor, low=1)

    def _initialise(self) -> None:
        self.sinks.zero_()

    def reset_parameters(self) -> None:
        for part in self.modules():
            if isinstance(part, Layer):
                Layer.reset_parameters(part)

    @property
    def indexer(self) -> Any:
        """The part that chooses the entries, or None. Freezing it stops its loss."""
        return getattr(self.compressor, "indexer", None)

    @property
    def indexer_loss(self) -> Tensor | None:
        """For logging only: the mean KL loss of the last pass that trained the indexer, or 0. None without one."""
        return None if self.indexer is None else self.indexer.loss.clone()

    def new_cache(self, *batch_shape: int, max_length: int, dtype: torch.dtype | None = None) -> AttentionCache:
        """A cache for sequences that have not begun, each of up to `max_length` tokens, not counting padding.

        A piece that does not fit raises on a CPU. On a GPU its sequence gets NaN and stays where it was.
        """
        for size in batch_shape:
            check.integer("batch_shape", size, low=0)
        check.integer("max_length", max_length)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        entries, dtype = max_length // self.ratio + 1 if self.ratio else 0, dtype or product_dtype(self.o_a_proj.weight)
        return caching.blank_cache(batch_shape, self._cache_sizes(), entries, max_length, dtype, self.sinks.device)

    def _cache_sizes(self) -> caching.CacheSizes:
        pending = [(0, 0) if part is None else part.pending_shape for part in (self.compressor, self.indexer)]
        return caching.CacheSizes(self.window, self.head_dim, getattr(self.indexer, "head_dim", 0), *pending)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: AttentionCache | None = None,
    ) -> Tensor:
        """A token whose bool `mask` [..., S] is False is skipped as if it were not there, and gets zeros.

        A new document starts wherever `document_ids` [..., S] changes. The sequences continue from `cache`.
        """
        self._check_settings()
        check.tensor("x", x, (..., "tokens?", self.hidden_size), device=self.sinks.device)
        for name, given, dtypes in (("mask", mask, (torch.bool,)), ("document_ids", document_ids, check.INDICES)):
            if given is not None:
                check.tensor(name, given, x.shape[:-1], dtypes=dtypes, device=x.device)
        # A wrapper or a hook may cast its input or its weight.
        is_plain = type(first := self.q_a_proj) is Projection and only_calls_forward(first)
        if is_plain and product_dtype(x) != product_dtype(first.weight):
            raise TypeError(f"x: expected the projections' dtype {first.weight.dtype}, or autocast, got {x.dtype}")
        live = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
        run = self._run if mask is None else self._run_padded
        if cache is None:
            return run(x, live, document_ids, None)
        fits = caching.check_cache(cache, self._cache_sizes(), live.sum(-1)).unsqueeze(-1)
        return run(x, live & fits, document_ids, cache).masked_fill((live & ~fits).unsqueeze(-1), torch.nan)

    def _run_padded(self, x: Tensor, live: Tensor, document_ids: Tensor | None, cache: AttentionCache | None) -> Tensor:
        # With the padding moved to the end, windows and blocks are runs of rows.
        order = (~live).argsort(stable=True)
        x, moved = layout.rows_of(x.where(live.unsqueeze(-1), 0), order), live.gather(-1, order)
        out = self._run(x, moved, None if document_ids is None else document_ids.gather(-1, order), cache)
        return layout.rows_of(out, order.argsort()).where(live.unsqueeze(-1), 0)

    def _run(self, x: Tensor, live: Tensor, document_ids: Tensor | None, cache: AttentionCache | None) -> Tensor:
        length, tokens = x.shape[-2], live.sum(-1)
        if cache is None:
            earlier = first_position = torch.zeros_like(tokens)
        else:
            earlier, first_position = cache.entries, cache.positions
        positions = layout.positions_in_documents(length, document_ids, first_position, cache and cache.document_ids)
        rope = (self.rope_dim, self.rope_base, self.yarn_factor, self.yarn_length)
        speeds = frequencies(*rope, compute_dtype(x), x.device)
        turns = turns_at(positions, speeds)

        latent, q, keys = self._project(x, turns, self.eps)
        entries, scoring, pending = keys[..., :0, :], None, [None, None]
        if self.ratio is not None:
            most = (length if cache is None else length + self.ratio - 1) // self.ratio
            blocks = layout.find_blocks(positions, live, self.ratio, most, earlier)
            pooling = (x, blocks.spans, turns_at(blocks.positions, speeds))
            entries, pending[0] = self.compressor(*pooling, cache and cache.pending)
            if self.indexer is not None:
                scoring, pending[1] = self.indexer(*pooling, cache and cache.index_pending, latent, turns)

        # The keys are the entries, then a cache's last window, then these tokens'.
        if cache is None:
            kv, count, first_row = torch.cat([entries, keys], -2), entries.shape[-2], entries.shape[-2]
        else:
            count, first_row = cache.index_keys.shape[-2], cache.keys.shape[-2] - self.window
            kv = caching.with_keys(caching.with_entries(cache.keys, entries, earlier, count), keys, self.window)
            if scoring is not None:
                scoring = scoring._replace(keys=caching.with_entries(cache.index_keys, scoring.keys, earlier, count))
        topk = None if self.dense else self.index_topk
        seen = None if self.ratio is None else Entries(count, blocks.visible, scoring, topk)
        out = self._attend(q, kv, turns, positions, live, self.window, first_row, seen)
        if cache is not None:
            made = None if self.ratio is None else blocks.visible[..., 1]
            caching.advance(cache, kv, pending, made, positions, document_ids, tokens)
        return out

    def _output(self, heads: Tensor) -> Tensor:
        return self.o_b_proj(self.o_a_proj(heads.flatten(-2)))

    def _loss_record(self) -> Tensor:
        return self.indexer.loss

    def extra_repr(self) -> str:
        names = ["hidden_size", "num_heads", "ratio", "head_dim", "rope_dim", "window", "rope_base", "yarn_factor"]
        names += ["index_topk", "dense"] * (self.indexer is not None)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
