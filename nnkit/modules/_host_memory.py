"""CPU tensors that can be pinned where they lie, so that a GPU reads them directly.

torch's pinned allocator will not do for a table: it rounds up to a power of two, keeps freed memory, and
needs CUDA before the model has been given a device.
"""

import contextlib
import math
import mmap
import os
import sys
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

_PORTABLE_AND_MAPPED = 3


class _Pages(mmap.mmap):
    """The memory under one storage, which keeps it alive. It is unpinned before it is unmapped."""

    tried_pinning = False
    device: torch.device | None = None
    unpin: Any = None

    def __del__(self) -> None:
        if self.unpin is not None:
            self.unpin()

    def advise(self, option: int) -> None:
        # Not every kernel knows every option, and none is needed for a right result.
        with contextlib.suppress(OSError):
            self.madvise(option)


_pages_at: weakref.WeakValueDictionary[int, _Pages] = weakref.WeakValueDictionary()
# In a forked child, a pinned table's addresses may come to hold other memory, which freeing the table would unmap.
_kept_after_fork: list[_Pages] = []
if sys.platform == "linux":
    os.register_at_fork(after_in_child=lambda: _kept_after_fork.extend(_pages_at.values()))


def _pages_of(tensor: Tensor) -> _Pages | None:
    # A subclass, such as a DTensor, may have no memory of its own.
    is_plain = tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)
    return _pages_at.get(tensor.untyped_storage().data_ptr()) if is_plain else None


def can_pin(tensor: Tensor) -> bool:
    return _pages_of(tensor) is not None


def pinned_for(tensor: Tensor) -> torch.device | None:
    """The GPU that `pin` first made this tensor readable for."""
    return None if (pages := _pages_of(tensor)) is None else pages.device


def host_empty(shape: torch.Size | tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor that `pin` accepts."""
    tensor, size = torch.empty(0, dtype=dtype, device="cpu"), math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or type(tensor) is not Tensor:
        return tensor.new_empty(shape)
    try:
        pages = _Pages(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate a host table of {size / 2**30:,.1f} GiB: {error.strerror}") from None
    # Random rows of a large table would miss the TLB on every read with small pages.
    pages.advise(mmap.MADV_HUGEPAGE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    _pages_at[storage.data_ptr()] = pages
    return tensor.set_(storage).resize_(shape)


def empty_beside(param: Tensor, dtype: torch.dtype) -> Tensor:
    """Uninitialised state with a value for each of the parameter's, which `pin` accepts if it accepts that."""
    return host_empty(param.shape, dtype) if can_pin(param) else param.new_empty(param.shape, dtype=dtype)


def pin(tensor: Tensor, device: torch.device) -> None:
    """Pin a tensor from `host_empty`, once. Any other is left as it is."""
    address = tensor.untyped_storage().data_ptr()
    pages = _pages_at.get(address)
    if pages is None or pages.tried_pinning:
        return
    pages.tried_pinning = True
    runtime, process, current_process = torch.cuda.cudart(), os.getpid(), os.getpid
    with torch.cuda.device(device):
        error = runtime.cudaHostRegister(address, len(pages), _PORTABLE_AND_MAPPED)
    if int(error):
        # CUDA keeps the error for the next launch to report, so one launch is spent on it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
        reason = runtime.cudaGetErrorString(error)
        warnings.warn(f"nnkit cannot pin a host table of {len(pages) / 2**30:,.1f} GiB: {reason}", RuntimeWarning, 2)
        return
    pages.device = device
    pages.unpin = lambda: current_process() == process and runtime.cudaHostUnregister(address)
    # A fork, as for a DataLoader's workers, would copy every pinned page at once.
    pages.advise(mmap.MADV_DONTFORK)
