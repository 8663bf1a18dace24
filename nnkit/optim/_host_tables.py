"""A host table's sparse gradient goes to the kernels of the GPU that reads the table."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from nnkit._precision import compute_dtype
from nnkit._torch import sparse_indices, sparse_values
from nnkit.functional.engram.lookup import sparse_tensor
from nnkit.modules._host_memory import can_pin, host_empty, pin, pinned_for
from nnkit.ops.engram.host_gradient import kernels_take, side_stream
from nnkit.ops.engram.sparse_rows import has_sparse_rows

# A table's gradient and its two numbers for each row may take this share of a GPU's memory.
_MOST_SHARE = 1 / 8


def staging_device(op: str, param: Tensor, momentum: Tensor | None = None) -> torch.device | None:
    """Where `op` stages the rows of a host table, if it does. Triton's interpreter stages them on the CPU.

    The first such step pins the momentum.
    """
    if not (can_pin(param) and param.grad is not None and has_sparse_rows(param.grad)):
        return None
    device, tensors = pinned_for(param) or param.device, [param] if momentum is None else [param, momentum]
    takes = functools.partial(kernels_take, op, device, tensors)
    if not takes(_limit(param.grad, tensors, device)):
        return None
    if device.type == "cuda" and momentum is not None:
        pin(momentum, device)
        if not takes(None if pinned_for(momentum) else "the host table's momentum is not pinned"):
            return None
    return device


def _limit(grad: Tensor, tensors: list[Tensor], device: torch.device) -> str | None:
    if device.type == "cuda":
        values = sparse_values(grad)
        needed = 8 * len(grad) + values.nbytes + values.numel() * compute_dtype(values).itemsize
        if needed > _MOST_SHARE * torch.cuda.get_device_properties(device).total_memory:
            return "the host table's gradient and row norms would take over an eighth of the GPU's memory"
    # Any other layout would be copied first, into memory that the GPU cannot read.
    if not all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors):
        return "the host table is not contiguous"
    return None


def pinnable(momentum: Tensor, param: Tensor) -> Tensor:
    """The momentum, in memory that can be pinned if its table's is. That of a copied optimizer needs to move."""
    if pinned_for(param) is None or can_pin(momentum):
        return momentum
    return host_empty(momentum.shape, momentum.dtype).copy_(momentum)


def sent_to(device: torch.device, grad: Tensor) -> Tensor:
    """A sparse gradient's copy. The caller must wait for the device before anything writes to `grad`."""
    indices, values = (each(grad).to(device, non_blocking=True) for each in (sparse_indices, sparse_values))
    return sparse_tensor(indices, values, grad.shape, grad.is_coalesced())


class Aside:
    """Work that waits for the bus, on a stream beside the GPU's other work."""

    def __init__(self, device: torch.device) -> None:
        self.stream: Any = side_stream(device) if device.type == "cuda" else None

    def catch_up(self) -> None:
        """Later work here follows all that the GPU has been given so far."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def wait(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()
