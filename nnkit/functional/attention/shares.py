"""How much attention each listed key got. The indexer learns to predict it."""

from einops import einsum
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import as_operands, compute_dtype, no_autocast
from nnkit.functional.attention.keys import check_indices, check_queries_and_keys, rows_at


def check_attention_shares(q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor) -> None:
    check_queries_and_keys(q, "kv", kv)
    check_indices(indices, q)
    check.tensor("lse", lse, q.shape[:-1], dtypes=check.WIDE_FLOATS, device=q.device)


def attention_shares(q: Tensor, kv: Tensor, indices: Tensor, lse: Tensor) -> Tensor:
    """Σ over heads of exp(q·key/√D - lse), as [..., T, K] in at least float32, with 0 for no key and no gradient.

    The arguments are those of `sparse_attention` and its `lse`, which covers the token's other keys and the sink.
    """
    check_attention_shares(q, kv, indices, lse)
    kv, q = as_operands("kv", kv.detach(), q.detach())
    dtype = compute_dtype(q)
    keys, present = rows_at(kv.to(dtype), indices)
    with no_autocast(q.device):
        scores = einsum(q.to(dtype), keys, "... h d, ... k d -> ... h k") * q.shape[-1] ** -0.5
    return (scores - lse.detach().to(dtype).unsqueeze(-1)).exp().sum(-2).where(present, 0)
