"""The launches that lead from the streams to a sublayer's input, and back."""

from typing import Any

from torch import Tensor

from nnkit.kernels.triton.mhc import hopper
from nnkit.kernels.triton.mhc.coefficients import finish_coefficients
from nnkit.kernels.triton.mhc.coefficients_backward import finish_backward, start_backward
from nnkit.kernels.triton.mhc.pre_apply_mix import pre_grad
from nnkit.kernels.triton.mhc.project import project
from nnkit.kernels.triton.mhc.project_backward import launch


def enter_forward(x: Tensor, carried: Tensor | None, fn: Tensor, *rest: Any, update: Any = None) -> None:
    """With `update`, the arguments of mhc_post, x is first made from them."""
    scale, base, iters, eps, norm_eps, mixed, *outputs = rest
    if carried is not None:
        partials, unmixed = project(x, fn, update, carried, mixed), None
    elif hopper.takes(x) and (update is None or update[0].dtype == x.dtype):
        partials, unmixed = hopper.project_and_mix(x, fn, scale, base, eps, norm_eps, mixed, update)
    else:
        partials = project(x, fn, update)
        unmixed = len(partials)
    mixing = None if unmixed is None else (mixed, unmixed)
    finish_coefficients(partials, x, scale, base, iters, eps, norm_eps, *outputs, mixing=mixing)


def enter_inference(x: Tensor, *rest: Any) -> None:
    *entry, mixed, post, comb = rest
    enter_forward(x, None, *entry, mixed, None, post, comb, None)


def enter_backward(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *rest: Any) -> None:
    pre, comb, stats, grad_mixed, grad_post, grad_comb, grad_out, iters, eps, grad_x, grad_fn, *grad_small = rest
    (streams, width), tokens = x.shape[-2:], x.shape[:-2].numel()
    grad_projection, x_factor = fn.new_empty(tokens, len(fn)), fn.new_empty(tokens)
    inputs = (x, grad_projection, fn, x_factor, pre, grad_mixed, comb, grad_out)

    def start(grad_pre: Tensor | None, spare_rows: int = 0) -> Tensor:
        grads, sizes = (grad_pre, grad_post, grad_comb), (iters, streams, width)
        return start_backward(stats, scale, base, grads, sizes, eps, grad_projection, x_factor, spare_rows)

    if hopper.takes(x):
        # Its kernel adds all that follows from the gradient of pre, and a head has no other coefficient.
        rows = hopper.backward_grid(x, comb is None)[1]
        sums = fn.new_empty(rows, len(base) + len(scale)) if comb is None else start(None, rows)
        hopper.project_backward(inputs, stats, scale, base, grad_x, grad_fn, sums[-rows:])
    else:
        grad_pre = fn.new_empty(tokens, streams)
        pre_grad(grad_mixed, x, grad_pre)
        sums = start(grad_pre)
        launch(inputs, grad_x, grad_fn)
    finish_backward(sums, *grad_small)
