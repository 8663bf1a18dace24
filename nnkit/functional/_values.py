"""Checks of what a tensor holds, which never make the host wait for an accelerator."""

import torch
from torch import Tensor


def require(holds: Tensor, message: str) -> None:
    """Raise unless every element of `holds` is True: at once on a CPU, asynchronously elsewhere."""
    if holds.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def checked_ids(name: str, ids: Tensor, count: int) -> Tensor:
    """Require ids in [0, count). The int64 result is safe to index with before a failure is reported."""
    ids = ids.long()
    safe = ids.clamp(0, count - 1)
    message = f"{name}: expected ids from 0 to {count - 1}"
    if ids.device.type == "cpu" and not torch.compiler.is_compiling() and not torch.equal(safe, ids):
        raise ValueError(f"{message}, got {ids[safe != ids][0]}")
    torch._assert_async((safe == ids).all(), message)
    return safe
