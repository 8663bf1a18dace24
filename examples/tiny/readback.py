"""Brings a step's measurements to the host, without emptying the device's queue."""

from collections.abc import Callable

import torch
from torch import Tensor

from tiny.run_folder import Row


def start_reading(tensors: dict[str, Tensor]) -> Callable[[], Row]:
    """Start one copy of the tensors. The function that comes back waits for it, and gives numbers and lists.

    On a GPU, it does not wait for work that was queued in between.
    """
    flat = torch.cat([tensor.float().flatten() for tensor in tensors.values()])
    copy = flat.to("cpu", non_blocking=flat.is_cuda)
    arrival = torch.cuda.current_stream(flat.device).record_event() if flat.is_cuda else None

    def finish() -> Row:
        if arrival is not None:
            arrival.synchronize()
        parts = copy.split([tensor.numel() for tensor in tensors.values()])
        return {
            name: part.view(tensor.shape).to(tensor.dtype).tolist()
            for (name, tensor), part in zip(tensors.items(), parts, strict=True)
        }

    return finish
