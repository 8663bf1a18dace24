"""The mHC kernels' outputs. x is [..., n, d] throughout, and fn, scale and base are float32."""

from torch import Tensor

from nnkit.ops._kernel import floats, kernel, like


def _one_stream(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


def _per_stream(x: Tensor) -> Tensor:
    return floats(x, *x.shape[:-1])


def _per_pair(x: Tensor) -> Tensor:
    return floats(x, *x.shape[:-1], x.shape[-2])


def _stats(x: Tensor, fn: Tensor) -> Tensor:
    return floats(x, *x.shape[:-2], fn.shape[0] + 1)


@kernel("mhc.expand")
def expand_forward(x: Tensor, streams: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], streams, x.shape[-1]))


@kernel("mhc.expand")
def expand_backward(grad: Tensor) -> Tensor:
    return _one_stream(grad)


@kernel("mhc.sinkhorn")
def sinkhorn_forward(logits: Tensor, iters: int, eps: float) -> Tensor:
    return like(logits)


@kernel("mhc.sinkhorn")
def sinkhorn_backward(logits: Tensor, grad: Tensor, iters: int, eps: float) -> Tensor:
    return like(logits)


@kernel("mhc.pre_apply_mix")
def mix_forward(x: Tensor, pre: Tensor) -> Tensor:
    return _one_stream(x)


@kernel("mhc.pre_apply_mix")
def mix_backward(grad: Tensor, x: Tensor, pre: Tensor) -> tuple[Tensor, Tensor]:
    return like(x), like(pre)


@kernel("mhc.pre_apply_mix")
def mix_coefficient_grad(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of pre alone."""
    return _per_stream(x)


@kernel("mhc.post")
def post_forward(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return like(x)


@kernel("mhc.post")
def post_backward(
    grad: Tensor, y: Tensor, x: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return like(y), like(x), like(post), like(comb)


@kernel("mhc.post")
def post_branch_grads(grad: Tensor, y: Tensor, x: Tensor, post: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of y, post and comb, without that of x."""
    return like(y), _per_stream(x), _per_pair(x)


@kernel("mhc.coefficients")
def coefficients_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The statistics that backward needs, pre, post and comb."""
    return _stats(x, fn), _per_stream(x), _per_stream(x), _per_pair(x)


@kernel("mhc.coefficients")
def head_forward(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor]:
    """The statistics that backward needs, and the head's mix."""
    return _stats(x, fn), _per_stream(x)


@kernel("mhc.coefficients_backward")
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


@kernel("mhc.project_backward")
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


@kernel("mhc.enter")
def enter_forward(
    x: Tensor, carried: Tensor | None, fn: Tensor, scale: Tensor, base: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """x mixed by `carried`, or else by its own pre; then the outputs of `coefficients_forward`."""
    return _one_stream(x), _stats(x, fn), _per_stream(x), _per_stream(x), _per_pair(x)


@kernel("mhc.enter")
def border_forward(
    x: Tensor,
    y: Tensor,
    post: Tensor,
    comb: Tensor,
    carried: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The updated streams, then the outputs of `enter_forward` for them."""
    return like(x), _one_stream(x), _stats(x, fn), _per_stream(x), _per_stream(x), _per_pair(x)


@kernel("mhc.border_backward")
def border_backward(
    grad_projection: Tensor,
    fn: Tensor,
    x_factor: Tensor,
    pre: Tensor,
    grad_mixed: Tensor,
    comb: Tensor,
    grad_out: Tensor,
    y: Tensor,
    before: Tensor,
    last_post: Tensor,
    last_comb: Tensor,
    carried: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The outputs of `project_backward`, then the gradients of y, last_post, last_comb and, if `carried`, pre."""
    grad_pre = floats(before, *before.shape[:-2], before.shape[-2] if carried else 0)
    return like(before), like(fn), like(y), like(last_post), like(last_comb), grad_pre


@kernel("mhc.multilayer_recompute")
def multilayer_recompute(
    x: Tensor, pres: list[Tensor], ys: list[Tensor], posts: list[Tensor], combs: list[Tensor]
) -> list[Tensor]:
    """A layer input for each pre, then the streams after each update."""
    return [_one_stream(x) for _ in pres] + [like(x) for _ in posts]
