"""Counts each training pass's expert choices once, however often checkpointing runs its forward.

Backward runs once per pass under every kind of checkpointing, so that is where the counting is done.
"""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from nnkit._torch import in_backward, is_called_from, is_exporting, is_fake, is_transformed
from nnkit.functional.moe.balance import add_counts

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def key_for(owner: Any) -> Tensor:
    """By this a compiled backward finds `owner.expert_counts`.

    It cannot be given the counts, as offloading would swap them for a copy, nor a number, which would compile anew
    for every router. The key is on the CPU, where reading it waits for nothing.
    """
    _owners[id(owner)] = owner
    return torch.tensor([id(owner)], device="cpu")


def _add(counts: Tensor, indices: Tensor) -> None:
    # Through `data`, or a compiled pass that still awaits its backward would find a saved tensor changed.
    add_counts(counts.data, indices)


@torch.library.custom_op("nnkit::count_beside_gradient", mutates_args=())
def _count_beside_gradient(grad: Tensor, indices: Tensor, key: Tensor) -> Tensor:
    """Passing the gradient on keeps this call alive, and in backward.

    A declared change of the counts would become a sum and a copy. The compiler may move that sum to forward,
    and then it loses whatever other passes count before the copy.
    """
    if (owner := _owners.get(int(key))) is not None:
        _add(owner.expert_counts, indices)
    return grad.clone(memory_format=torch.contiguous_format)


_count_beside_gradient.register_fake(lambda grad, indices, key: grad.new_empty(grad.shape))


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, indices: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(indices, key)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _count_beside_gradient(grad, *ctx.saved_tensors), None, None


def _count_unless_repeated(indices: Tensor, counts: Tensor) -> None:
    # Non-reentrant checkpointing repeats a pass when backward unpacks a saved tensor. The reentrant kind does so
    # from a node of the graph, and its repeat is the first run with gradients.
    if not (in_backward() and is_called_from("unpack_hook")):
        _add(counts, indices)


_count_in_forward = torch.library.custom_op("nnkit::count_in_forward", _count_unless_repeated, mutates_args=("counts",))


def count_once(logits: Tensor, weights: Tensor, indices: Tensor, counts: Tensor, key: Tensor) -> Tensor:
    """Have `indices` [..., k] added to `counts` [E], once. The pass must go on with the weights that come back.

    A token whose `logits` are not finite has made no choice, and is left out.
    """
    compiling = torch.compiler.is_compiling()
    faked = not compiling and is_fake(indices)
    if faked or is_transformed() or is_exporting():
        return weights
    # A new tensor, too: the caller may renumber its indices in place, as for another rank's experts.
    chosen = indices.where(torch.linalg.vector_norm(logits.detach(), math.inf, -1, keepdim=True) < math.inf, -1)
    if not weights.requires_grad:
        # A frozen router on frozen inputs has no backward.
        (_count_in_forward if compiling else _count_unless_repeated)(chosen, counts)
    elif compiling:
        return _CountInBackward.apply(weights, chosen, key)
    else:
        weights.register_hook(lambda _: _add(counts, chosen))
    return weights
