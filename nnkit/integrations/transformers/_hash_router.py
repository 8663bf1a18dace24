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
        # Otherwise it comes from the meta device, and `init_weights` may yet have to replace what `to_empty` left.
        if _is_marked(self):
            self._shield()

    def _was_loaded(self) -> bool:
        # from_pretrained marks what it loads. A move drops a buffer's mark, and a deep copy a parameter's.
        return _is_marked(self.weight) or _is_marked(self.tid2eid)

    def _deal(self) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        self.tid2eid = deal_experts(len(self.tid2eid), self.top_k, self.num_experts, generator).to(self.tid2eid)
        self._shield()

    def _shield(self) -> None:
        """transformers' initialisation, which would zero the table, skips a tensor with this mark."""
        self.tid2eid._is_hf_initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # transformers marks a module once it has initialised it.
        if name == "_is_hf_initialized" and value and not (_is_marked(self.tid2eid) or self.tid2eid.is_meta):
            self._deal()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.tid2eid
        super()._apply(fn, recurse)
        # `Module.type` casts integers too.
        if self.tid2eid.dtype != before.dtype:
            self.tid2eid = before.to(self.tid2eid.device)
        if is_called_from("to_empty", "torch.") and not self.tid2eid.is_meta:
            self._deal()
        elif _is_marked(before):
            self._shield()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if prefix + "tid2eid" in state_dict:
            self._shield()

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None, *, real: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if input_ids is None:
            raise ValueError("input_ids: expected the token ids that hash routing looks up, got None")
        return self._route(hidden_states, real, indices=self.tid2eid[input_ids.reshape(-1)].long())


def _is_marked(owner: nn.Module | Tensor) -> bool:
    return getattr(owner, "_is_hf_initialized", False)


def _has_trained(layer: nn.Module) -> bool:
    """`load_state_dict` leaves no mark. But these start at zero, and the first step moves them."""
    starts = [each for name, each in layer.named_parameters() if name.endswith(("sinks", "ffn_hc.base"))]
    return any(map(_any, starts))


def _any(tensor: Any) -> bool:
    return bool((tensor.full_tensor() if is_distributed(tensor) else tensor).any())
