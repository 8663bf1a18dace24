"""The router of an MoE layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnkit import _checks as check
from nnkit import ops
from nnkit._checks import checked_ids
from nnkit._precision import at_least_float32
from nnkit._shards import is_distributed, normal_, share_first
from nnkit.functional.moe.balance import sequence_balance_loss
from nnkit.functional.moe.moe_topk_gate import check_routing_settings
from nnkit.modules._layer import Layer
from nnkit.modules._projection import INIT_STD
from nnkit.ops.moe.expert_load import count_once, key_for
from nnkit.ops.moe.router_logits import router_logits


class Routing(NamedTuple):
    """float32 logits [..., num_experts], float32 weights [..., top_k] and int64 indices [..., top_k]."""

    logits: Tensor
    weights: Tensor
    indices: Tensor


class Router(Layer):
    """Chooses `top_k` experts for each token of x [..., hidden_size], as `moe_topk_gate` describes.

    The selection bias is the float32 buffer `e_score_correction_bias`. With `hash_vocab_size` there is
    no bias: the buffer `tid2eid` [hash_vocab_size, top_k] fixes each token id's experts, and the
    logits only weight them.

    `expert_counts` [num_experts] holds the tokens of each expert since the last `balance_experts`. A pass in
    training mode with gradients enabled is in it by the end of its backward, less its tokens that are not finite.
    """

    _float32_names = ("e_score_correction_bias",)
    _constant_names = ("tid2eid",)
    e_score_correction_bias: Tensor | None
    tid2eid: Tensor | None
    # The ranks that the weight is sharded over.
    _mesh: Any = None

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
        # Not a buffer: DistributedDataParallel would overwrite it with rank 0's before each pass.
        self.expert_counts, self._counts_key = self._no_counts(), key_for(self)
        self.reset_parameters()

    def _initialise(self) -> None:
        normal_(self.weight, INIT_STD)
        self._move_counts()
        self.expert_counts.zero_()
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias.zero_()
        if self.tid2eid is not None and not self.tid2eid.is_meta:
            self.tid2eid.copy_(_deal_experts(len(self.tid2eid), self.top_k, self.num_experts))
            self._share_table()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # This is how `fully_shard` puts its shard in place. Later, the weight may be the gathered one.
        if name == "weight" and self._mesh is None and is_distributed(value):
            self._mesh = value.device_mesh
            self._share_table()

    def _share_table(self) -> None:
        """Ranks that fill shards are often seeded apart."""
        if self._mesh is not None and self.tid2eid is not None and not self.tid2eid.is_meta:
            share_first(self.tid2eid, self._mesh)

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
        if self.training and torch.is_grad_enabled():
            # Loaders and sharding move parameters and buffers without calling `to`.
            self._move_counts()
            weights = count_once(logits, weights, indices, self.expert_counts, self._counts_key)
        return Routing(logits, weights, indices)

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

    def _no_counts(self) -> Tensor:
        return torch.zeros(self.num_experts, dtype=torch.int64, device=self.weight.device)

    def _move_counts(self) -> None:
        """Keep the counts beside the one buffer. The weight may be offloaded."""
        buffer = self.e_score_correction_bias if self.tid2eid is None else self.tid2eid
        counts, device = self.expert_counts, (self.weight if buffer is None else buffer).device
        if counts.device != device:
            self.expert_counts = torch.zeros_like(counts, device=device) if counts.is_meta else counts.to(device)

    def train(self, mode: bool = True) -> Self:
        # Forward would move them too, but may not inside a compiled checkpoint.
        self._move_counts()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._move_counts()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._move_counts()
        # After a rollback, the abandoned step's load must not move the restored bias.
        self.expert_counts.data.zero_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._counts_key = key_for(self)
        # Routers pickled by the first release have no counts.
        if "expert_counts" not in state:
            self.expert_counts = self._no_counts()

    def extra_repr(self) -> str:
        names = ["hidden_size", "num_experts", "top_k", "scoring", "route_scale", "normalize"]
        names += ["num_groups", "top_groups"] if self.num_groups > 1 else []
        names += ["hash_vocab_size"] if self.hash_vocab_size is not None else []
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _deal_experts(tokens: int, top_k: int, num_experts: int) -> Tensor:
    """A random table [tokens, top_k] in which a token's experts differ, and the experts' loads by at most 1."""
    # A block of tokens goes round its own order of the experts a whole number of times.
    block = num_experts // math.gcd(num_experts, top_k)
    orders = torch.rand(-(-tokens // block), num_experts, device="cpu", dtype=torch.float32).argsort(stable=True)
    turns = torch.arange(min(block, tokens) * top_k, device="cpu") % num_experts
    return orders[:, turns].view(-1, top_k)[:tokens][torch.randperm(tokens, device="cpu")]
