"""Norm and rotation in one pass. Backward reads the result, which attention keeps anyway, and not the input."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.attention import rotate as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import head_limit


@kernel()
def rotate_forward(x: Tensor, turns: Tensor, inverse: bool) -> Tensor:
    return like(x)


@kernel()
def norm_and_rotate_forward(x: Tensor, turns: Tensor, inverse: bool, eps: float) -> tuple[Tensor, Tensor]:
    return like(x), floats(x, *x.shape[:-1])


@kernel()
def norm_and_rotate_backward(grad: Tensor, turns: Tensor, inverse: bool, out: Tensor, rstd: Tensor) -> Tensor:
    return like(out)


def _turn_back(backend: str, grad: Tensor, turns: Tensor, inverse: bool) -> Tensor:
    return rotate_forward(backend, grad, turns, not inverse)


_rotated = differentiable(rotate_forward, _turn_back, wrt=["x"])
_normed = differentiable(norm_and_rotate_forward, norm_and_rotate_backward, wrt=["x"], keeps=["rstd"])


@op(eager.rotate, eager.check_rotate, limit=lambda x, *_: head_limit(x.shape[-1]))
def rotate(backend: str, x: Tensor, turns: Tensor, eps: float | None, inverse: bool) -> Tensor:
    turns = turns.detach()
    return _rotated(backend, x, turns, inverse) if eps is None else _normed(backend, x, turns, inverse, eps)
