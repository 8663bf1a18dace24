"""The launches that lead from the streams to a sublayer's input, and back."""

from typing import Any

from torch import Tensor

from nnkit.kernels.tilelang.mhc.coefficients import coefficients_forward
from nnkit.kernels.tilelang.mhc.coefficients_backward import coefficients_backward
from nnkit.kernels.tilelang.mhc.pre_apply_mix import pre_apply_mix_forward, pre_grad
from nnkit.kernels.tilelang.mhc.project_backward import project_backward


def enter_forward(x: Tensor, carried: Tensor | None, *rest: Any) -> None:
    *entry, mixed, pre, post, comb, stats = rest
    coefficients_forward(x, *entry, pre, post, comb, stats)
    pre_apply_mix_forward(x, pre if carried is None else carried, mixed)


def enter_inference(x: Tensor, fn: Tensor, *rest: Any) -> None:
    *entry, mixed, post, comb = rest
    pre, stats = post.new_empty(post.shape), post.new_empty(*x.shape[:-2], len(fn) + 1)
    enter_forward(x, None, fn, *entry, mixed, pre, post, comb, stats)


def enter_backward(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, pre: Tensor, *rest: Any) -> None:
    comb, stats, grad_mixed, grad_post, grad_comb, grad_out, iters, eps, grad_x, grad_fn, *grad_small = rest
    tokens, grad_pre = x.shape[:-2].numel(), pre.new_empty(pre.shape)
    grad_projection, x_factor = fn.new_empty(tokens, len(fn)), fn.new_empty(tokens)
    pre_grad(grad_mixed, x, grad_pre)
    grads = (grad_pre, grad_post, grad_comb)
    coefficients_backward(stats, scale, base, *grads, x.shape[-1], iters, eps, grad_projection, x_factor, *grad_small)
    project_backward(x, grad_projection, fn, x_factor, pre, grad_mixed, comb, grad_out, grad_x, grad_fn)
