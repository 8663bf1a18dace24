import itertools

import torch
from torch.nn import functional as F

from nnkit import functional
from nnkit.functional.attention.indexer_scores import indexer_scores
from nnkit.functional.attention.pool import pool
from nnkit.functional.attention.rotate import frequencies, rotate, turns_at
from nnkit.functional.attention.shares import attention_shares
from tests.every_module.cases.case import ModuleCase, mask, near_one


def documents(x, mask, document_ids):
    """The rows of x, flattened, that make up each document."""
    rows = torch.arange(x.shape[:-1].numel()).view(x.shape[:-2].numel(), x.shape[-2]).tolist()
    live = None if mask is None else mask.flatten().tolist()
    ids = None if document_ids is None else document_ids.flatten().tolist()
    for sequence in rows:
        kept = [row for row in sequence if live is None or live[row]]
        yield from (list(group) for _, group in itertools.groupby(kept, lambda row: ids and ids[row]))


class Reference:
    """One document at a time, with every key listed by its index."""

    def __init__(self, state, settings, x):
        self.state, self.settings, self.wide = state, settings, torch.promote_types(x.dtype, torch.float32)
        base = settings.rope_base or (160_000 if settings.ratio else 10_000)
        yarn = (settings.yarn_factor, settings.yarn_length)
        self.speeds = frequencies(settings.rope_dim, base, *yarn, self.wide, x.device)

    def linear(self, x, name):
        return F.linear(x, self.state[name + ".weight"])

    def norm(self, x, name):
        weight = self.state[name + ".weight"]
        return F.rms_norm(x.to(self.wide), weight.shape, weight, self.settings.eps).to(x.dtype)

    def rotate(self, x, step=1, **options):
        return rotate(x, turns_at(torch.arange(len(x), device=x.device) * step, self.speeds), **options)

    def entries(self, x, prefix):
        ratio = self.settings.ratio
        ends = torch.arange(1, len(x) // ratio + 1, device=x.device) * ratio
        parts = (self.linear(x, prefix + "kv_proj"), self.linear(x, prefix + "gate_proj"))
        spans = torch.stack([ends * 0, ends], -1)
        pooled = pool(*parts, self.state[prefix + "position_bias"], spans, 2 if ratio == 4 else 1)
        return self.rotate(self.norm(pooled, prefix + "kv_norm")[:, None], ratio)[:, 0]

    def __call__(self, x):
        """The output, and each token's indexer loss."""
        settings, position = self.settings, torch.arange(len(x), device=x.device)[:, None]
        latent = self.norm(self.linear(x, "q_a_proj"), "q_a_norm")
        q = self.rotate(self.linear(latent, "q_b_proj").unflatten(-1, (-1, settings.head_dim)), eps=settings.eps)
        keys = self.rotate(self.norm(self.linear(x, "kv_proj"), "kv_norm")[:, None])[:, 0]
        entries = self.entries(x, "compressor.") if settings.ratio else keys[:0]
        entry = torch.arange(len(entries), device=x.device)
        chosen = entry.where(entry < (position + 1) // (settings.ratio or 1), -1)
        if settings.ratio == 4:
            prefix = "compressor.indexer."
            own_q = self.linear(latent.detach(), prefix + "q_b_proj").unflatten(-1, (-1, settings.index_dim))
            weights = self.linear(x.detach(), prefix + "scorer.weights_proj")
            scoring = (self.rotate(own_q), self.entries(x.detach(), prefix), weights)
            chosen = chosen if settings.dense else functional.indexer_topk(*scoring, settings.index_topk)
        near = position - torch.arange(settings.window, device=x.device)
        indices, kv = torch.cat([chosen, (near + len(entries)).where(near >= 0, -1)], -1), torch.cat([entries, keys])
        heads, lse = functional.sparse_attention(q, kv, indices, self.state["sinks"], return_lse=True)

        groups = self.rotate(heads, inverse=True).flatten(1).chunk(settings.o_groups, 1)
        narrowed = map(F.linear, groups, self.state["o_a_proj.weight"].chunk(settings.o_groups))
        out = self.linear(torch.cat(list(narrowed), 1), "o_b_proj")
        if settings.ratio != 4:
            return out, out.new_zeros(len(x), dtype=self.wide)
        target = F.normalize(attention_shares(q, kv, chosen, lse), 1, -1, eps=1e-37)
        predicted = indexer_scores(*scoring, chosen).masked_fill(chosen < 0, -1e30).log_softmax(-1)
        return out, F.kl_div(predicted, target, reduction="none").sum(-1)


class AddLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, losses):
        ctx.dtype = losses.dtype
        return out.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.to(ctx.dtype).square().sum(-1).sqrt()


def reference(state, settings, x, mask=None, document_ids=None):
    layer, flat = Reference(state, settings, x), x.flatten(0, -2)
    # An empty document gives every parameter a gradient.
    lists = [torch.tensor(rows, dtype=torch.int64, device=x.device) for rows in [[], *documents(x, mask, document_ids)]]
    out = torch.cat([AddLosses.apply(*layer(flat[rows])) for rows in lists])
    return out.new_zeros(flat.shape).index_copy(0, torch.cat(lists), out).view(x.shape)


def inputs(make, settings):
    document_ids = (make.uniform(*make.lead) < 0.06).cumsum(-1) % 2
    return {"x": make.activation(settings.hidden_size), "mask": mask(make), "document_ids": document_ids}


NARROW = {"hidden_size": 12, "q_lora_rank": 10, "o_lora_rank": 6, "index_heads": 3, "index_dim": 8}
MODULES = [
    ModuleCase(
        name="CompressedAttention",
        sizes=(
            NARROW | {"num_heads": 4, "head_dim": 16, "rope_dim": 4, "o_groups": 2},
            NARROW | {"num_heads": 3, "head_dim": 10, "rope_dim": 8, "o_groups": 1},
        ),
        choices={
            "ratio": [4, 3, None],
            "window": [3, 1, 80],
            "index_topk": [2, 30],
            "dense": [False, True],
            "rope_base": [50.0, 900.0],
            "yarn_factor": [4.0, 1.0],
            "yarn_length": [256],
            "eps": [1e-3],
        },
        changeable=("window", "index_topk", "dense", "rope_base", "yarn_factor"),
        values={"kv_norm.weight": near_one, "q_a_norm.weight": near_one},
        float32=("sinks", "position_bias", "kv_norm.weight", "q_a_norm.weight"),
        inputs=inputs,
        options={"mask": True, "document_ids": True},
        reference=reference,
        rounds_inside=True,
        sequential=True,
        tilelang=True,
        cache_settings={"max_length": 40},
    ),
]
