"""The router of an MoE layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit import ops
from nnkit._checks import checked_ids
from nnkit._precision import at_least_float32
from nnkit._shards import normal_
from nnkit.functional.moe.balance import sequence_balance_loss
from nnkit.functional.moe.moe_topk_gate import check_routing_settings
from nnkit.modules._balanced import Balanced
from nnkit.modules._layer import Layer
from nnkit.modules._projection import INIT_STD
from nnkit.ops.moe.router_logits import router_logits


class Routing(NamedTuple):
    """float32 logits [..., num_experts], float32 weights [..., top_k] and int64 indices [..., top_k]."""

    logits: Tensor
    weights: Tensor
    indices: Tensor


class Router(Balanced, Layer):
    """Chooses `top_k` experts for each token of x [..., hidden_size], as `moe_topk_gate` describes.

    The selection bias is the float32 buffer `e_score_correction_bias`. With `hash_vocab_size` there is
    no bias: the buffer `tid2eid` [hash_vocab_size, top_k] fixes each token id's experts, and the
    logits only weight them.

    `expert_counts` [num_experts] holds the tokens of each expert since the last `balance_experts`. A pass in
    training mode with gradients enabled is in it by the end of its backward, less its tokens that are not finite.
    """

    _float32_names = ("e_score_correction_bias",)

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "sqrtsoftplus",
        route_scale: float = 1.0,
        normalize: bool = True,
        num_groups: int = 1,
        top_groups: int | None = None,
        hash_vocab_size: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.integer("hidden_size", hidden_size)
        check.integer("num_experts", num_experts)
        check_routing_settings(num_experts, top_k, scoring, route_scale, normalize, num_groups, top_groups)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        bias = table = None
        if hash_vocab_size is None:
            bias = torch.empty(num_experts, device=device, dtype=at_least_float32(dtype))
        else:
            check.integer("hash_vocab_size", hash_vocab_size)
            if num_groups > 1:
                raise ValueError(f"num_groups: expected 1 with hash routing, got {num_groups}")
            table = torch.empty(hash_vocab_size, top_k, device=device, dtype=torch.int64)
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.scoring, self.route_scale, self.normalize = scoring, route_scale, normalize
        self.num_groups, self.top_groups, self.hash_vocab_size = num_groups, top_groups, hash_vocab_size
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.register_buffer("e_score_correction_bias", bias)
        self.register_buffer("tid2eid", table)
        self._start_counting()
        self.reset_parameters()

    def _initialise(self) -> None:
        normal_(self.weight, INIT_STD)
        self._move_counts()
        self.expert_counts.zero_()
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias.zero_()
        if self.tid2eid is not None and not self.tid2eid.is_meta:
            self.tid2eid.copy_(deal_experts(len(self.tid2eid), self.top_k, self.num_experts))
            self._share_table()

    def forward(
        self, x: Tensor, *, input_ids: Tensor | None = None, mask: Tensor | None = None, indices: Tensor | None = None
    ) -> Routing:
        """Only hash routing reads `input_ids` [...]. Given `indices` [..., top_k] replace the choice.

        Where the bool `mask` [...] is False, the indices are -1 and the weights 0.
        """
        check.tensor("x", x, (..., self.hidden_size), device=self.weight.device)
        tokens = x.shape[:-1]
        if mask is not None:
            check.tensor("mask", mask, tokens, dtypes=(torch.bool,), device=x.device)
        if indices is not None:
            check.tensor("indices", indices, (*tokens, self.top_k), dtypes=check.INDICES, device=x.device)
        elif self.tid2eid is not None:
            if input_ids is None:
                raise ValueError("input_ids: expected the token ids that hash routing looks up, got None")
            check.tensor("input_ids", input_ids, tokens, dtypes=check.INDICES, device=x.device)
            live_ids = input_ids if mask is None else input_ids.where(mask, 0)
            indices = F.embedding(checked_ids("input_ids", live_ids, self.tid2eid.shape[0]), self.tid2eid)

        logits = router_logits(x, self.weight)
        weights, indices = ops.moe_topk_gate(
            logits,
            self.top_k,
            scoring=self.scoring,
            bias=self.e_score_correction_bias,
            route_scale=self.route_scale,
            normalize=self.normalize,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            mask=mask,
            indices=indices,
        )
        return Routing(logits, self._count(logits, weights, indices), indices)

    def balance_loss(self, routing: Routing, *, unbiased: bool = False) -> Tensor:
        """The sequence-wise balance loss of this router's `routing` of x [..., sequence, hidden_size].

            loss = Σₑ fₑ·Pₑ,   fₑ = num_experts·(expert e's share of the choices),   Pₑ = mean over tokens of sₑ/Σs

        It is averaged over the sequences, and is 1 for an even load. Masked tokens take no part. `unbiased`
        counts each token's `top_k` largest scores, as DeepSeek-V3's report does, instead of its chosen experts.
        """
        if not isinstance(routing, Routing):
            raise TypeError(f"routing: expected a Routing, got {type(routing).__name__}")
        logits, _, indices = routing
        check.tensor("routing.logits", logits, (..., self.num_experts))
        if logits.ndim < 2:
            expected = f"[..., sequence, {self.num_experts}]"
            raise ValueError(f"routing.logits: expected shape {expected}, got {list(logits.shape)}")
        shape = (*logits.shape[:-1], self.top_k)
        check.tensor("routing.indices", indices, shape, dtypes=check.INDICES, device=logits.device)
        check.flag("unbiased", unbiased)
        return sequence_balance_loss(logits, indices, self.scoring, unbiased)

    def extra_repr(self) -> str:
        names = ["hidden_size", "num_experts", "top_k", "scoring", "route_scale", "normalize"]
        names += ["num_groups", "top_groups"] if self.num_groups > 1 else []
        names += ["hash_vocab_size"] if self.hash_vocab_size is not None else []
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def deal_experts(tokens: int, top_k: int, num_experts: int, generator: torch.Generator | None = None) -> Tensor:
    """A random table [tokens, top_k] in which a token's experts differ, and the experts' loads by at most 1."""
    # A block of tokens goes round its own order of the experts a whole number of times.
    block = num_experts // math.gcd(num_experts, top_k)
    draws = torch.rand(-(-tokens // block), num_experts, generator=generator, device="cpu", dtype=torch.float32)
    orders = draws.argsort(stable=True)
    turns = torch.arange(min(block, tokens) * top_k, device="cpu") % num_experts
    return orders[:, turns].view(-1, top_k)[:tokens][torch.randperm(tokens, generator=generator, device="cpu")]
