"""mhc_coefficients, with one read of x in each direction. The kernels take fn, scale and base in float32."""

from typing import Any

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.mhc import coefficients as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import stream_limit
from nnkit.ops.mhc._outputs import coefficients_and_stats


@kernel()
def coefficients_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return coefficients_and_stats(x, fn)


@kernel("coefficients_backward")
def coefficients_backward(
    stats: Tensor,
    scale: Tensor,
    base: Tensor,
    grad_pre: Tensor,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    width: int,
    iters: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The projection's gradient, the factor of x in its own gradient, and the gradients of scale and base."""
    tokens = stats.shape[:-1]
    return floats(stats, *tokens, base.shape[0]), floats(stats, *tokens), like(scale), like(base)


@kernel("project_backward")
def project_backward(
    x: Tensor,
    grad_projection: Tensor,
    fn: Tensor,
    x_factor: Tensor,
    pre: Tensor | None,
    grad_mixed: Tensor | None,
    comb: Tensor | None,
    grad_out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and fn. That of x includes what comes through pre and through comb, where given."""
    return like(x), like(fn)


@kernel("block")
def enter_backward(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    pre: Tensor,
    comb: Tensor | None,
    stats: Tensor,
    grad_mixed: Tensor,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    grad_out: Tensor | None,
    iters: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, fn, scale and base, where x was mixed by its own pre. A head has no post, comb or update."""
    return like(x), like(fn), like(scale), like(base)


def _backward(
    backend: str,
    grad: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    stats: Tensor,
    iters: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grad_projection, x_factor, *small = coefficients_backward(
        backend, stats, scale, base, grad, grad_post, grad_comb, x.shape[-1], iters, eps
    )
    return *project_backward(backend, x, grad_projection, fn, x_factor, None, None, None, None), *small


_coefficients = differentiable(
    coefficients_forward, _backward, wrt=["x", "fn", "scale", "base"], returns=["pre", "post", "comb"], keeps=["stats"]
)


def _limit(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, *_: float) -> str | None:
    return stream_limit(x.shape[-2], x.shape[-1], iters)


@op(eager.mhc_coefficients, eager.check_mhc_coefficients, limit=_limit)
def mhc_coefficients(backend: str, x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *numbers: float) -> Any:
    return _coefficients(backend, x, fn.float(), scale.float(), base.float(), *numbers)
