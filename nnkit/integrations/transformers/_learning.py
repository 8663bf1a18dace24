"""What every family's attention keeps of its indexer's learning, and what it says when that stops."""

from typing import Any

import torch
from torch import Tensor, nn

from nnkit._autograd import needs_grad
from nnkit.integrations.transformers._part import Part, hand_over

REMEDY = 'Freeze the parameters with ".indexer." in their names'


class LearningAttention(Part):
    # DeepSeek's warm-up, in which a token sees every entry.
    dense = False
    # No buffer, which a cast would round and DDP would overwrite with the first rank's.
    _loss: Tensor

    def _adopt(self, model: nn.Module) -> None:
        self._loss = torch.zeros((), dtype=torch.float32, device="cpu")

    def _place_loss(self: Any) -> None:
        """The model calls this. A compiled checkpoint lets the layer write to a tensor, but not replace it."""
        param = next(self.parameters())
        if self._loss.device != param.device and not param.is_meta:
            self._loss = torch.zeros_like(self._loss, device=param.device)

    def _loss_record(self) -> Tensor:
        return self._loss

    def _indexer(self: Any) -> Any:
        return self.indexer

    @property
    def indexer_loss(self) -> Tensor | None:
        """For logging: the mean KL loss of the last pass that trained the indexer. None if there is no indexer."""
        return None if self._indexer() is None else self._loss.clone()


def trains_indexer(module: nn.Module, cache: Any) -> bool:
    """Whether a call of `module` is meant to train an indexer in it. Decoding is not, even without `no_grad`."""
    if not (torch.is_grad_enabled() and (module.training or cache is None)):
        return False
    return needs_grad(*(param for name, param in module.named_parameters() if "indexer." in name))


def stop_learning(module: nn.Module, cache: Any, reason: str) -> None:
    """For a call that runs transformers' attention."""
    if trains_indexer(module, cache):
        hand_over(module, f"{reason}, so its attention runs there and the indexer does not learn. {REMEDY}")
