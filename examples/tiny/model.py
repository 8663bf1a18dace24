"""A byte-level transformer. Each of mHC, Engram and MoE drops in at the lines that test its switch."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import nnkit
from tiny.settings import Settings

VOCAB_SIZE = 256


class Transformer(nn.Module):
    def __init__(self, settings: Settings, recompute: bool = False) -> None:
        super().__init__()
        self.activation_dtype = getattr(torch, settings.dtype)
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

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens [batch, time] -> float32 logits [batch, time, VOCAB_SIZE]."""
        rows = [] if self.hash is None else list(self.hash(tokens))
        kwargs: list[dict[str, Tensor]] = [{} for _ in self.stack.layers]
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
    sublayer = nn.Sequential(RMSNorm(settings.width), branch)
    if settings.mhc:
        return nnkit.MHCBlock(sublayer, settings.width, streams=settings.streams)
    return PlainResidual(sublayer)


def feed_forward(settings: Settings) -> nn.Module:
    if settings.moe:
        # Each step calls nnkit.balance_experts, or a few experts would take every token.
        return nnkit.MoE(settings.width, settings.expert_size, settings.experts, settings.top_k)
    # As wide as the experts that one token meets: its top_k and the shared one.
    size = settings.expert_size * (settings.top_k + 1)
    return nn.Sequential(linear(settings.width, 2 * size), nnkit.SwiGLU(), linear(size, settings.width))


# The rest is what any transformer has.


class PlainResidual(nn.Module):
    def __init__(self, sublayer: nn.Module) -> None:
        super().__init__()
        self.sublayer = sublayer

    def forward(self, x: Tensor) -> Tensor:
        return x + self.sublayer(x.squeeze(-2)).unsqueeze(-2)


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
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "b t (qkv h d) -> qkv b h t d", qkv=3, h=self.heads).unbind()
        y = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.out(rearrange(y, "b h t d -> b t (h d)"))

    def rotate(self, x: Tensor) -> Tensor:
        cos, sin = (table[: x.shape[-2]].to(x.dtype) for table in (self.cos, self.sin))
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class RMSNorm(nn.RMSNorm):
    """Keeps x's dtype under autocast. torch's fused kernel also needs the weight in that dtype."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), eps=1e-6)


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer
