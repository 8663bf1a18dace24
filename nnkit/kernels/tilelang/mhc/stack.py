"""The transition between two blocks. Unlike Triton's, it is the launches of the two, one after the other."""

from typing import Any

from torch import Tensor

from nnkit.kernels.tilelang.mhc.block import enter_forward
from nnkit.kernels.tilelang.mhc.post import post_branch_grads, post_forward
from nnkit.kernels.tilelang.mhc.pre_apply_mix import pre_grad
from nnkit.kernels.tilelang.mhc.project_backward import project_backward


def transition_forward(before: Tensor, y: Tensor, last_post: Tensor, last_comb: Tensor, *rest: Any) -> None:
    *entry, x, mixed, pre, post, comb, stats = rest
    post_forward(y, before, last_post, last_comb, x)
    enter_forward(x, *entry, mixed, pre, post, comb, stats)


def transition_backward(*arguments: Any) -> None:
    *inputs, grad_x, grad_fn, grad_y, grad_post, grad_comb, grad_pre = arguments
    *projection, grad_mixed, comb, grad_out, y, before, last_post, last_comb, carried = inputs
    x = before.new_empty(before.shape)
    post_forward(y, before, last_post, last_comb, x)
    project_backward(x, *projection, grad_mixed, comb, grad_out, grad_x, grad_fn)
    post_branch_grads(grad_x, y, before, last_post, grad_y, grad_post, grad_comb)
    if carried:
        pre_grad(grad_mixed, x, grad_pre)
