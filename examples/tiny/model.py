"""A byte-level transformer. Each of mHC, Engram and MoE drops in at the lines that test its switch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nnkit
from tiny.settings import Settings

VOCAB_SIZE = 256


class Cache(NamedTuple):
    """What decoding remembers of up to seq_len tokens. Forward updates it in place, and no shape ever changes."""

    # [1]: how many tokens it holds. On the device, so that a CUDA graph can move it on.
    position: Tensor
    ngrams: nnkit.EngramCache | None
    # For each layer of the stack: attention's keys and values, Engram's own cache, or nothing.
    layers: list[tuple[Tensor, ...]]

    def tensors(self) -> list[Tensor]:
        return [self.position, *(self.ngrams or ()), *(tensor for layer in self.layers for tensor in layer)]


class Transformer(nn.Module):
    def __init__(self, settings: Settings, recompute: bool = False) -> None:
        super().__init__()
        self.activation_dtype, self.seq_len = getattr(torch, settings.dtype), settings.seq_len
        self.embed = nn.Embedding(VOCAB_SIZE, settings.width)
        nn.init.normal_(self.embed.weight, std=0.02)

        # Engram hashes the tokens once for all its layers, each of which owns a table.
        self.hash, table_rows = None, {}
        if settings.engram:
            self.hash = nnkit.NgramHash(
                VOCAB_SIZE, settings.engram_table_size, layers=settings.engram_layers, heads=settings.engram_heads
            )
            table_rows = dict(zip(settings.engram_layers, self.hash.num_rows, strict=True))

        layers = []
        for index in range(settings.layers):
            if index in table_rows:
                layers.append(engram(table_rows[index], settings))
            layers += [residual(Attention(settings), settings), residual(feed_forward(settings), settings)]

        # mHC widens the residual to [batch, time, streams, width]. A plain residual is one stream.
        # MHCStack runs its layers in order, and fuses those that are neighbouring MHCBlocks.
        self.expand = nnkit.MHCExpand(settings.streams) if settings.mhc else nn.Unflatten(-1, (1, settings.width))
        self.stack = nnkit.MHCStack(layers, recompute="auto" if recompute else None)
        self.reduce = nnkit.MHCHead(settings.width, streams=settings.streams) if settings.mhc else nn.Flatten(-2)

        self.norm = RMSNorm(settings.width)
        self.lm_head = linear(settings.width, VOCAB_SIZE)

    def new_cache(self, batch_size: int) -> Cache:
        layers: list[tuple[Tensor, ...]] = []
        for layer in self.stack.layers:
            owner = next((part for part in layer.modules() if isinstance(part, nnkit.Engram | Attention)), None)
            layers.append(() if owner is None else owner.new_cache(batch_size))
        position = torch.zeros(1, dtype=torch.int64, device=self.embed.weight.device)
        return Cache(position, None if self.hash is None else self.hash.new_cache(batch_size), layers)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """tokens [batch, time] -> float32 logits [batch, time, VOCAB_SIZE]. They follow those in `cache`, if given."""
        kwargs: list[dict[str, Any]] = [{} for _ in self.stack.layers]
        if cache is not None:
            positions = cache.position + torch.arange(tokens.shape[1], device=tokens.device)
            cache.position.add_(tokens.shape[1])
            for layer, own, held in zip(self.stack.layers, kwargs, cache.layers, strict=True):
                if held:
                    own["cache"] = held if isinstance(layer, nnkit.Engram) else (*held, positions)
        rows = [] if self.hash is None else list(self.hash(tokens, cache=None if cache is None else cache.ngrams))
        for layer, own in zip(self.stack.layers, kwargs, strict=True):
            if isinstance(layer, nnkit.Engram):
                own["rows"] = rows.pop(0)
                # A table in host memory sends its rows while the layers before it run.
                layer.prefetch(own["rows"])
        # The weights stay float32: in bfloat16, most of AdamW's small updates would round away.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.activation_dtype == torch.bfloat16):
            x = self.expand(self.embed(tokens).to(self.activation_dtype))
            x = self.reduce(self.stack(x, kwargs))
            return self.lm_head(self.norm(x)).float()


def engram(table_rows: int, settings: Settings) -> nn.Module:
    return nnkit.Engram(
        settings.width,
        table_rows,
        heads=settings.engram_heads,
        row_width=settings.engram_row_width,
        streams=settings.streams if settings.mhc else 1,
        sparse=settings.host_tables,
        storage="host" if settings.host_tables else "device",
    )


def residual(branch: nn.Module, settings: Settings) -> nn.Module:
    """MHCBlock stands where `x + sublayer(x)` would. The sublayer keeps its pre-norm either way."""
    sublayer = PreNorm(RMSNorm(settings.width), branch)
    if settings.mhc:
        return nnkit.MHCBlock(sublayer, settings.width, streams=settings.streams)
    return PlainResidual(sublayer)


def feed_forward(settings: Settings) -> nn.Module:
    if settings.moe:
        # HybridOptimizer balances its router, or a few experts would take every token.
        return nnkit.MoE(settings.width, settings.expert_size, settings.experts, settings.top_k)
    # As wide as the experts that one token meets: its top_k and the shared one.
    size = settings.expert_size * (settings.top_k + 1)
    return nn.Sequential(linear(settings.width, 2 * size), nnkit.SwiGLU(), linear(size, settings.width))


# The rest is what any transformer has.


class PreNorm(nn.Sequential):
    """A norm and then a branch, which gets the keyword arguments."""

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:  # type: ignore[override]
        norm, branch = self
        return branch(norm(x), **kwargs)


class PlainResidual(nn.Module):
    def __init__(self, sublayer: nn.Module) -> None:
        super().__init__()
        self.sublayer = sublayer

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        return x + self.sublayer(x.squeeze(-2), **kwargs).unsqueeze(-2)


class Attention(nn.Module):
    """Causal self-attention with rotary positions."""

    cos: Tensor
    sin: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.qkv = linear(settings.width, 3 * settings.width)
        self.out = linear(settings.width, settings.width)
        pairs = settings.width // settings.heads // 2
        angles = torch.outer(torch.arange(settings.seq_len), 10_000 ** (-torch.arange(pairs) / pairs))
        # Both are [seq_len, 1, 1, 2, pairs], to turn the two halves of every query and key in one go.
        for name, halves in (("cos", [angles.cos(), angles.cos()]), ("sin", [-angles.sin(), angles.sin()])):
            table = torch.stack(halves, dim=1)[:, None, None].to(getattr(torch, settings.dtype))
            self.register_buffer(name, table, persistent=False)

    def new_cache(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Keys and values [batch, heads, seq_len, head size]."""
        shape = (batch_size, self.heads, len(self.cos), 2 * self.cos.shape[-1])
        return self.cos.new_zeros(shape), self.cos.new_zeros(shape)

    def forward(self, x: Tensor, cache: tuple[Tensor, Tensor, Tensor] | None = None) -> Tensor:
        """`cache` holds the keys and values so far, and the positions [time] of x's tokens among them."""
        qk, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).split([2, 1], dim=2)
        q, k = self.rotate(qk, slice(x.shape[1]) if cache is None else cache[2]).unbind(2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.squeeze(2).transpose(1, 2)
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            keys, values, positions = cache
            keys.index_copy_(2, positions, k)
            values.index_copy_(2, positions, v)
            visible = torch.arange(keys.shape[2], device=x.device) <= positions.view(1, 1, -1, 1)
            y = F.scaled_dot_product_attention(q, keys, values, attn_mask=visible)
        return self.out(y.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor, positions: slice | Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        return (halves * self.cos[positions] + halves.flip(-2) * self.sin[positions]).flatten(-2)


class RMSNorm(nn.RMSNorm):
    """Keeps x's dtype under autocast. torch's fused kernel also needs the weight in that dtype."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), eps=1e-6)


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer
