"""A lookup in a host table, which runs on a side stream beside the model's other work."""

import functools

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from nnkit._autograd import needs_grad
from nnkit._torch import version, wait_for_scales
from nnkit.functional.engram import lookup as eager
from nnkit.ops._limits import stream_limit
from nnkit.ops.engram.host_gradient import kernels_take, side_stream, with_host_gradient
from nnkit.ops.engram.lookup import lookup_forward


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    """Tells one state of a tensor from another."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version(tensor)


class _Steps:
    """Counts every optimizer's steps, since torch's fused ones leave a parameter's version as it was."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    def _add(self, *_: object) -> None:
        self.count += 1


_steps = functools.cache(_Steps)


def _table_stamp(table: Tensor, scales: Tensor | None) -> tuple[object, ...]:
    return _stamp(table), scales is not None and _stamp(scales), table.requires_grad and _steps().count


def _limit(held: list[Tensor]) -> str | None:
    # Any other layout would be copied first, into memory that the GPU cannot read.
    if all(each.is_pinned() and each.is_contiguous() and each.data_ptr() % 16 == 0 for each in held):
        return stream_limit(1, held[0].shape[1])
    return "the host table is not pinned; one that was assigned or shared stays as it came"


class Fetch:
    """`engram_lookup` of CUDA `rows` in a CPU table. With a kernel, starting it makes the host wait for nothing."""

    _done: torch.cuda.Event | None = None

    def __init__(self, rows: Tensor, table: Tensor, scales: Tensor | None) -> None:
        eager.check_engram_lookup(rows, table, scales, False)
        # Holding the tensors keeps their addresses, which the stamps compare, from being reused.
        self._rows, self._held = rows, [each.detach() for each in (table, scales) if each is not None]
        self.rows_stamp, self._table_stamp = _stamp(rows), _table_stamp(table, scales)
        has_kernel = kernels_take("engram_lookup", rows.device, [table], _limit(self._held))
        # The caller may overwrite its ids before the side stream has read them.
        self._ids, stream = rows.clone(), side_stream(rows.device)
        stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(stream), torch.no_grad():
            if has_kernel:
                self._found = lookup_forward("triton", self._ids, table, scales)
            else:
                self._found = eager.engram_lookup(self._ids, table, scales)
            self._done = stream.record_event()

    def is_current(self, table: Tensor, scales: Tensor | None) -> bool:
        return self._table_stamp == _table_stamp(table, scales)

    def has_same_tensor(self, rows: Tensor) -> bool:
        return not rows.is_inference() and _stamp(rows) == self.rows_stamp

    def has_same_ids(self, rows: Tensor) -> bool:
        """This waits for the device."""
        return rows.device == self._ids.device and torch.equal(rows, self._ids)

    def result(self, rows: Tensor, table: Tensor, sparse: bool) -> Tensor:
        """Waits on the host, so that the caller is free to write to the table afterwards."""
        assert self._done is not None
        self._done.synchronize()
        self._found.record_stream(torch.cuda.current_stream(rows.device))
        if len(self._held) > 1 or not needs_grad(table):
            return self._found
        wait_for_scales()
        found = self._found.clone() if self._found.is_inference() else self._found
        return with_host_gradient(rows, table, sparse, found)

    def __del__(self) -> None:
        # The table and the ids must outlive the kernel, even if nobody wants its result.
        if self._done is not None:
            self._done.synchronize()
