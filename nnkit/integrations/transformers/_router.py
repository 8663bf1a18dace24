"""transformers' routers on `moe_topk_gate`, counting their load as `nnkit.Router` does."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from nnkit import ops
from nnkit._shards import is_distributed
from nnkit.functional.moe.moe_topk_gate import check_routing_settings
from nnkit.integrations.transformers._part import Part
from nnkit.modules._balanced import Balanced
from nnkit.ops.moe.router_logits import router_logits


class Router(Part, Balanced):
    """A subclass says in `_routing(module)` how the original scores, normalises and groups."""

    @classmethod
    def _why_not(cls: Any, module: Any) -> str | None:
        try:
            scale = module.routed_scaling_factor
            check_routing_settings(module.num_experts, module.top_k, route_scale=scale, **cls._routing(module))
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    def _adopt(self: Any, model: nn.Module) -> None:
        self._start_counting()
        if is_distributed(self.weight):
            self._mesh = self.weight.device_mesh

    def _route(self: Any, hidden_states: Tensor, real: Tensor | None, **choice: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Padding, where the bool `real` is False, is routed as in the original, and is no load."""
        logits = router_logits(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        scale = self.routed_scaling_factor
        weights, indices = ops.moe_topk_gate(logits, self.top_k, route_scale=scale, **self._routing(self), **choice)
        counted = indices if real is None else indices.where(real.reshape(-1, 1).to(indices.device), -1)
        return logits, self._count(logits, weights, counted), indices


class TopKRouter(Router):
    """Its bias stays float32, as 16 bits would round balancing's steps away, and a resumed run's bias too."""

    e_score_correction_bias: Tensor

    def _adopt(self, model: nn.Module) -> None:
        super()._adopt(model)
        self._widen(self.e_score_correction_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.e_score_correction_bias
        super()._apply(fn, recurse)
        if self.e_score_correction_bias.dtype != before.dtype:
            self._widen(before)
        return self

    def _widen(self, exact: Tensor) -> None:
        if (bias := self.e_score_correction_bias).itemsize < 4:
            self.e_score_correction_bias = exact.to(bias.device).float()

    def forward(self, hidden_states: Tensor, *, real: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        return self._route(hidden_states, real, bias=self.e_score_correction_bias)


class GroupedRouter(TopKRouter):
    """DeepSeek-V3's: sigmoid scores, and a choice of groups before that of experts."""

    @staticmethod
    def _routing(module: Any) -> dict[str, Any]:
        groups = {"num_groups": module.num_group, "top_groups": module.topk_group}
        return {"scoring": "sigmoid", "normalize": module.norm_topk_prob, **groups}
