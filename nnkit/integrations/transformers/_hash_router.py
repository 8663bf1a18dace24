"""DeepSeek-V4's hash router. transformers leaves its table zero, which sends every token to expert 0."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from nnkit._shards import is_distributed
from nnkit._torch import is_called_from, is_fake
from nnkit.backend import _warn_once
from nnkit.integrations.transformers._router import Router
from nnkit.modules.router import deal_experts


class HashRouter(Router):
    tid2eid: Any
    top_k: int
    # The layer's number. It alone decides the table, so ranks agree however they are seeded.
    _seed = 0

    def _adopt(self, model: nn.Module) -> None:
        super()._adopt(model)
        layers: list[Any] = [each for each in model.modules() if hasattr(each, "ffn_hc") and self in each.modules()]
        self._seed = layers[-1].layer_idx if layers else 0
        has_values = not (self.weight.is_meta or self.tid2eid.is_meta or is_fake(self.weight))
        if has_values and not self.tid2eid.any():
            if not (self._was_loaded() or any(map(_has_trained, layers))):
                self._deal()
            # Under FSDP, from_pretrained may leave all of a rank's tensors zero until the first rank sends its own.
            elif _any(self.weight):
                _warn_once(
                    "a hash layer sends every token to expert 0. nnkit keeps its tid2eid of zeros, as the layer "
                    "was loaded or trained so. To pretrain, patch the model as soon as it is made from its config"
                )
        self._shield()

    def _was_loaded(self) -> bool:
        # from_pretrained marks what it loads. A move drops a buffer's mark, and a deep copy a parameter's.
        return any(getattr(each, "_is_hf_initialized", False) for each in (self.weight, self.tid2eid))

    def _deal(self) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        self.tid2eid.copy_(deal_experts(len(self.tid2eid), self.top_k, self.num_experts, generator))

    def _shield(self) -> None:
        """transformers' initialisation, which would zero the table, skips a tensor with this mark."""
        self.tid2eid._is_hf_initialized = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if is_called_from("to_empty") and not self.tid2eid.is_meta:
            self._deal()
        self._shield()
        return self

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None, *, real: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if input_ids is None:
            raise ValueError("input_ids: expected the token ids that hash routing looks up, got None")
        return self._route(hidden_states, real, indices=self.tid2eid[input_ids.reshape(-1)].long())


def _has_trained(layer: nn.Module) -> bool:
    """`load_state_dict` leaves no mark. But these start at zero, and the first step moves them."""
    starts = [each for name, each in layer.named_parameters() if name.endswith(("sinks", "ffn_hc.base"))]
    return all(map(_any, starts))


def _any(tensor: Any) -> bool:
    return bool((tensor.full_tensor() if is_distributed(tensor) else tensor).any())
