"""Counts each training pass's expert choices once, however often checkpointing runs its forward.

Backward runs once per pass under every kind of checkpointing, so that is where the counting is done.
"""

from typing import Any

import torch
from torch import Tensor

from nnkit.backend import _untraced
from nnkit.functional.balance import add_counts
from nnkit.ops.router_logits import is_transformed


def _add(counts: Tensor, indices: Tensor) -> None:
    # Through `data`, or a compiled pass that still awaits its backward would find a saved tensor changed.
    add_counts(counts.data, indices)


@torch.library.custom_op("nnkit::count_beside_gradient", mutates_args=())
def _count_beside_gradient(grad: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """Passing the gradient on keeps this call alive, and in backward.

    A declared change of `counts` would become a sum and a copy. The compiler may move that sum to forward,
    and then it loses whatever other passes count before the copy.
    """
    _add(counts, indices)
    return grad.clone(memory_format=torch.contiguous_format)


_count_beside_gradient.register_fake(lambda grad, indices, counts: grad.new_empty(grad.shape))


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(indices, counts)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _count_beside_gradient(grad, *ctx.saved_tensors), None, None


def _count_unless_repeated(indices: Tensor, counts: Tensor) -> None:
    # Non-reentrant checkpointing repeats a pass during backward, under hooks for the saved tensors.
    # The reentrant kind has none, and its repeat is the first run with gradients.
    in_backward = torch._C._current_graph_task_id() != -1
    if not in_backward or torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        _add(counts, indices)


_count_in_forward = torch.library.custom_op("nnkit::count_in_forward", _count_unless_repeated, mutates_args=("counts",))


@_untraced
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def count_once(weights: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """Have `indices` [..., k] added to `counts` [E], once. The pass must go on with the weights that come back."""
    compiling = torch.compiler.is_compiling()
    faked = not compiling and isinstance(indices, torch._subclasses.FakeTensor)
    if faked or is_transformed() or _is_exporting():
        return weights
    if not weights.requires_grad:
        # A frozen router on frozen inputs has no backward.
        (_count_in_forward if compiling else _count_unless_repeated)(indices, counts)
    elif compiling:
        return _CountInBackward.apply(weights, indices, counts)
    else:
        weights.register_hook(lambda _: _add(counts, indices))
    return weights
