"""What the kernels of several ops decline. Each function gives the reason, or None."""

import torch
from torch import Tensor

from nnkit._torch import is_exporting

# Loops over streams, and backward's over Sinkhorn rounds, are unrolled into registers.
MAX_STREAMS = 8
MAX_SINKHORN_ITERS = 64
# Offsets within fn, up to 128 padded rows of 8 streams, are 32-bit.
MAX_WIDTH = 2**20
# Column numbers are 32-bit.
MAX_ROW = 2**30
# A token's experts are sorted in registers, and the rounds of the choice are unrolled.
MAX_EXPERTS = 1024
MAX_TOP_K = 16
# Attention holds whole heads in shared memory.
MAX_HEAD_DIM = 512


def stream_limit(streams: int, width: int = 1, sinkhorn_iters: int = 1) -> str | None:
    if streams > MAX_STREAMS:
        return f"the kernels take up to {MAX_STREAMS} streams, got {streams}"
    if width > MAX_WIDTH:
        return f"the kernels take widths up to {MAX_WIDTH}, got {width}"
    if sinkhorn_iters > MAX_SINKHORN_ITERS:
        return f"the kernels take up to {MAX_SINKHORN_ITERS} Sinkhorn rounds, got {sinkhorn_iters}"
    return None


def limit_of_streams(x: Tensor, *_: object) -> str | None:
    """`stream_limit` for an op whose first argument is the streams [..., n, d]."""
    return stream_limit(*x.shape[-2:])


def row_limit(width: int, out_dtype: torch.dtype | None = None) -> str | None:
    if width > MAX_ROW:
        return f"the kernels take rows of up to {MAX_ROW} values, got {width}"
    return "the kernels do not write float64" if out_dtype == torch.float64 else None


def routing_limit(top_k: int, experts: int = 1) -> str | None:
    if experts > MAX_EXPERTS:
        return f"the kernels take up to {MAX_EXPERTS} experts, got {experts}"
    return f"the kernels take up to {MAX_TOP_K} experts a token, got {top_k}" if top_k > MAX_TOP_K else None


def head_limit(width: int) -> str | None:
    return f"the kernels take heads of up to {MAX_HEAD_DIM} channels, got {width}" if width > MAX_HEAD_DIM else None


def needs_torch_ops(x: Tensor) -> str | None:
    """Uses of an activation that work with the definition, and would fail on a custom op."""
    if hasattr(type(x), "__tensor_flatten__"):
        return "the kernels take no wrapped tensor, such as a DTensor"
    return "the kernels are left out of torch.export" if is_exporting() else None
