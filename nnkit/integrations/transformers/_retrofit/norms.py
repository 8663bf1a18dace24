"""Runs Llama's RMSNorm as one kernel. The launches that this spares repay a part of mHC's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from nnkit._precision import no_autocast
from nnkit.integrations.transformers._part import can_bypass


def is_like_llamas(kind: Any) -> bool:
    """Many families have a copy of that class. Others of such a name have another formula, as Gemma's does."""
    return _instructions(kind.forward) == _instructions(LlamaRMSNorm.forward)


def _instructions(function: Callable[..., Any]) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return None if code is None else (code.co_code, code.co_names, code.co_consts)


def run_norm(norm: Any, kind: type, x: Tensor) -> Tensor:
    """`kind` is a class like Llama's, which `norm` may no longer be."""
    if not can_bypass(norm, kind, x.device) or norm.weight.dtype != x.dtype:
        return norm(x)
    with no_autocast(x.device):
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
