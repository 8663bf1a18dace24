"""What the kernels over residual streams decline."""

# Their loops over streams, and backward's over Sinkhorn rounds, are unrolled into registers.
MAX_STREAMS = 8
MAX_SINKHORN_ITERS = 64
# Offsets within fn, up to 128 padded rows of 8 streams, are 32-bit.
MAX_WIDTH = 2**20


def stream_limit(streams: int, width: int = 1, sinkhorn_iters: int = 1) -> str | None:
    """Why the kernels decline these sizes, or None."""
    if streams > MAX_STREAMS:
        return f"the kernels take up to {MAX_STREAMS} streams, got {streams}"
    if width > MAX_WIDTH:
        return f"the kernels take widths up to {MAX_WIDTH}, got {width}"
    if sinkhorn_iters > MAX_SINKHORN_ITERS:
        return f"the kernels take up to {MAX_SINKHORN_ITERS} Sinkhorn rounds, got {sinkhorn_iters}"
    return None
