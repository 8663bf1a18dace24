"""Chooses and launches the Gluon kernels, which take V4's heads of 512 channels on Hopper.

Triton's own layouts make both halves of a program compute the same scores, and its pipeline gathers too late.
"""

from typing import Any

from torch import Tensor

from nnkit.kernels.triton.tiles import FUSING, cdiv, hardware

_OPTIONS = {"num_warps": 8, **FUSING}


def takes(q: Tensor, value_dim: int) -> bool:
    fits = q.shape[-1] == value_dim == 512 and q.element_size() == 2 and q.shape[-2] > 16
    return fits and hardware(q.device).has_gluon


def forward(tokens: int, heads: int, *arguments: Any) -> None:
    # Gluon's names change between versions, so only one that will run it imports it.
    from nnkit.kernels.triton.attention.hopper_forward import _attend_on_hopper

    _attend_on_hopper[(tokens * cdiv(heads, 64),)](*arguments, heads, **_OPTIONS)


def backward(tokens: int, heads: int, *arguments: Any) -> None:
    from nnkit.kernels.triton.attention.hopper_backward import _attend_backward_on_hopper

    _attend_backward_on_hopper[(tokens * cdiv(heads, 64),)](*arguments, heads, **_OPTIONS)
