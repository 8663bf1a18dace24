"""From a sublayer's output to the next streams."""

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype


def check_mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> None:
    check.tensor("x", x, (..., "streams", "width"))
    check.tensor("y", y, (*x.shape[:-2], x.shape[-1]), device=x.device)
    check.tensor("post", post, x.shape[:-1], device=x.device)
    check.tensor("comb", comb, (*x.shape[:-1], x.shape[-2]), device=x.device)


def mhc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams x'ⱼ = postⱼ·y + Σᵢ comb[i, j]·xᵢ, in x's shape and dtype.

    y is [..., d], x [..., n, d], post [..., n] and comb [..., n, n].
    """
    check_mhc_post(y, x, post, comb)
    dtype = compute_dtype(y, x, post, comb)
    mixed = post.to(dtype).unsqueeze(-1) * y.to(dtype).unsqueeze(-2)
    # Not a matrix product, which torch's TF32 setting would let round the streams.
    for weights, stream in zip(comb.to(dtype).unbind(-2), x.to(dtype).unbind(-2), strict=True):
        mixed = torch.addcmul(mixed, weights.unsqueeze(-1), stream.unsqueeze(-2))
    return mixed.to(x.dtype)
