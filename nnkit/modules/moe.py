"""A mixture-of-experts layer, and its experts."""

import torch
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit import ops
from nnkit._shards import normal_
from nnkit._torch import has_pre_hooks
from nnkit.functional.activation.silu_and_mul import check_limit
from nnkit.functional.moe.experts import check_product_dtypes
from nnkit.modules._layer import Layer
from nnkit.modules._projection import INIT_STD, Projection
from nnkit.modules.activation import SwiGLU
from nnkit.modules.router import Router, Routing


class Experts(Layer):
    """`num_experts` SwiGLU networks, stacked as in transformers' checkpoints.

    `gate_up_proj` is [num_experts, 2·expert_size, hidden_size], with the gate's rows first.
    `down_proj` is [num_experts, hidden_size, expert_size].
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        *,
        limit: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.integer("hidden_size", hidden_size)
        check.integer("expert_size", expert_size)
        check.integer("num_experts", num_experts)
        check_limit(limit)
        check.choice("dtype", dtype, (None, *check.FLOATS))
        self.hidden_size, self.expert_size, self.num_experts, self.limit = hidden_size, expert_size, num_experts, limit
        self.gate_up_proj = nn.Parameter(
            torch.empty(num_experts, 2 * expert_size, hidden_size, device=device, dtype=dtype)
        )
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, expert_size, device=device, dtype=dtype))
        self.reset_parameters()

    def _initialise(self) -> None:
        normal_(self.gate_up_proj, INIT_STD)
        normal_(self.down_proj, INIT_STD)

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """Sum each token's experts `indices` [..., k] by `weights` [..., k]. An index out of range is skipped."""
        check.tensor("x", x, (..., self.hidden_size), device=self.down_proj.device)
        return ops.moe_experts(x, self.gate_up_proj, self.down_proj, indices, weights, self.limit)

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, expert_size={self.expert_size}, num_experts={self.num_experts}"
        return f"{sizes}, limit={self.limit}"


class _SharedExperts(nn.Module):
    """The experts that every token visits. Side by side, they are one wider network."""

    def __init__(
        self,
        hidden_size: int,
        width: int,
        limit: float | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.gate_proj = Projection(hidden_size, width, device, dtype)
        self.up_proj = Projection(hidden_size, width, device, dtype)
        self.activation = SwiGLU(limit)
        self.down_proj = Projection(width, hidden_size, device, dtype)

    def reset_parameters(self) -> None:
        for projection in (self.gate_proj, self.up_proj, self.down_proj):
            projection.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(torch.cat([self.gate_proj(x), self.up_proj(x)], -1)))


class MoE(nn.Module):
    """A feed-forward layer on x [..., hidden_size]: `top_k` routed experts plus the shared ones.

    Its parts are `gate` (a `Router`, which takes the routing settings), `experts` and `shared_experts`
    (None if there are 0). The state dict is that of transformers' DeepSeek-V4 `mlp`.
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        shared_experts: int = 1,
        limit: float | None = None,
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
        check.integer("shared_experts", shared_experts, low=0)
        self.gate = Router(
            hidden_size,
            num_experts,
            top_k,
            scoring=scoring,
            route_scale=route_scale,
            normalize=normalize,
            num_groups=num_groups,
            top_groups=top_groups,
            hash_vocab_size=hash_vocab_size,
            device=device,
            dtype=dtype,
        )
        self.experts = Experts(hidden_size, expert_size, num_experts, limit=limit, device=device, dtype=dtype)
        self.num_shared_experts = shared_experts
        self.shared_experts = (
            _SharedExperts(hidden_size, shared_experts * expert_size, limit, device, dtype) if shared_experts else None
        )

    def reset_parameters(self) -> None:
        self.gate.reset_parameters()
        self.experts.reset_parameters()
        if self.shared_experts is not None:
            self.shared_experts.reset_parameters()

    def forward(
        self,
        x: Tensor,
        *,
        input_ids: Tensor | None = None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        return_routing: bool = False,
    ) -> Tensor | tuple[Tensor, Routing]:
        """The output in x's shape, or (output, Routing). `input_ids`, `mask` and `indices` are the router's.

        A masked token visits only the shared experts.
        """
        check.flag("return_routing", return_routing)
        experts, shared_experts = self.experts, self.shared_experts
        if isinstance(x, Tensor) and type(experts) is Experts and not has_pre_hooks(experts):
            # Ahead of the router, which may count the pass. A hook, such as FSDP's, may yet cast the weights.
            check_product_dtypes(x, experts.gate_up_proj, experts.down_proj)
        routing = self.gate(x, input_ids=input_ids, mask=mask, indices=indices)
        y = experts(x, routing.indices, routing.weights)
        if shared_experts is not None:
            y = y + shared_experts(x)
        return (y, routing) if return_routing else y

    def extra_repr(self) -> str:
        return f"shared_experts={self.num_shared_experts}"
