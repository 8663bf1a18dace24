"""mhc_post, one pass in each direction."""

from torch import Tensor

from nnkit._autograd import differentiable
from nnkit.functional.mhc import post as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import floats, kernel, like
from nnkit.ops._limits import limit_of_streams


@kernel()
def post_forward(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return like(x)


@kernel()
def post_backward(
    grad: Tensor, y: Tensor, x: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return like(y), like(x), like(post), like(comb)


@kernel()
def post_branch_grads(grad: Tensor, y: Tensor, x: Tensor, post: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of y, post and comb, without that of x."""
    return like(y), like(post), floats(x, *post.shape, post.shape[-1])


_post = differentiable(post_forward, post_backward, wrt=["y", "x", "post", "comb"])
mhc_post = op(eager.mhc_post, eager.check_mhc_post, limit=lambda y, x, *_: limit_of_streams(x))(_post)
