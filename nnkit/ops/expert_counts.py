"""Counts each training pass's expert choices once, however often checkpointing runs its forward.

Backward runs once per pass under every kind of checkpointing, so that is where the counting is done.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from nnkit.functional.balance import add_counts
from nnkit.ops.router_logits import is_transformed

_COUNTS_LOST = (
    "a compiled Router's expert counts were copied with the saved tensors, as offloading does, so balance_experts "
    "will not see this pass. Keep the Router out of torch.compile or out of the offloading"
)


def _add(counts: Tensor, indices: Tensor) -> None:
    # Through `data`, or a compiled pass that still awaits its backward would find a saved tensor changed.
    add_counts(counts.data, indices)


@torch.library.custom_op("nnkit::mark_counts", mutates_args=())
def _mark_counts(weights: Tensor, counts: Tensor) -> Tensor:
    """Lets backward tell the router's own counts from a copy. Passing the weights on keeps this call alive."""
    counts.untyped_storage().holds_expert_counts = True  # type: ignore[attr-defined]
    return weights.clone(memory_format=torch.contiguous_format)


_mark_counts.register_fake(lambda weights, counts: weights.new_empty(weights.shape))


@torch.library.custom_op("nnkit::count_beside_gradient", mutates_args=())
def _count_beside_gradient(grad: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """Passing the gradient on keeps this call alive, and in backward.

    A declared change of `counts` would become a sum and a copy. The compiler may move that sum to forward,
    and then it loses whatever other passes count before the copy.
    """
    if not getattr(counts.untyped_storage(), "holds_expert_counts", False):
        warnings.warn(_COUNTS_LOST, RuntimeWarning, stacklevel=1)
    _add(counts, indices)
    return grad.clone(memory_format=torch.contiguous_format)


_count_beside_gradient.register_fake(lambda grad, indices, counts: grad.new_empty(grad.shape))


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(indices, counts)
        return _mark_counts(weights, counts)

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


def count_once(weights: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """Have `indices` [..., k] added to `counts` [E], once. The pass must go on with the weights that come back."""
    compiling = torch.compiler.is_compiling()
    faked = not compiling and isinstance(indices, torch._subclasses.FakeTensor)
    if faked or is_transformed():
        return weights
    if not weights.requires_grad:
        # A frozen router on frozen inputs has no backward.
        (_count_in_forward if compiling else _count_unless_repeated)(indices, counts)
    elif compiling:
        return _CountInBackward.apply(weights, indices, counts)
    else:
        # The caller may renumber its indices in place, as for another rank's experts.
        chosen = indices.clone()
        weights.register_hook(lambda _: _add(counts, chosen))
    return weights
