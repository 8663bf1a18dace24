"""The router of an MoE layer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit import ops
from nnkit.functional import _checks as check
from nnkit.functional._precision import compute_dtype, no_autocast
from nnkit.functional._values import checked_ids
from nnkit.functional.routing import check_routing_settings
from nnkit.modules._float32 import KeepsFloat32, at_least_float32
from nnkit.modules._projection import INIT_STD


class Routing(NamedTuple):
    """float32 logits [..., num_experts], float32 weights [..., top_k] and int64 indices [..., top_k]."""

    logits: Tensor
    weights: Tensor
    indices: Tensor


class Router(KeepsFloat32):
    """Chooses `top_k` experts for each token of x [..., hidden_size], as `moe_topk_gate` describes.

    The selection bias is the float32 buffer `e_score_correction_bias`. With `hash_vocab_size` there is
    no bias: the buffer `tid2eid` [hash_vocab_size, top_k] fixes each token id's experts, and the
    logits only weight them.
    """

    _float32_names = ("e_score_correction_bias",)
    e_score_correction_bias: Tensor | None
    tid2eid: Tensor | None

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
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias.zero_()
        if self.tid2eid is not None:
            # Dealing the experts out in turn balances them, and gives a token distinct ones.
            turns = torch.arange(self.tid2eid.numel(), device=self.tid2eid.device)
            self.tid2eid.copy_(turns.view_as(self.tid2eid) % self.num_experts)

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

        dtype = compute_dtype(x, self.weight)
        with no_autocast(x.device):
            logits = F.linear(x.to(dtype), self.weight.to(dtype))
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
        return Routing(logits, weights, indices)

    def extra_repr(self) -> str:
        names = ["hidden_size", "num_experts", "top_k", "scoring", "route_scale", "normalize"]
        names += ["num_groups", "top_groups"] if self.num_groups > 1 else []
        names += ["hash_vocab_size"] if self.hash_vocab_size is not None else []
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
