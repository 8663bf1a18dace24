"""Counts each training pass's expert choices once, however often checkpointing runs its forward.

Backward runs once per pass under every kind of checkpointing, so that is where the counting is done.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from nnkit._torch import in_backward, is_called_from, is_exporting, is_fake, is_transformed
from nnkit.backend import candidate
from nnkit.functional.moe import expert_load as eager
from nnkit.ops._entry import op
from nnkit.ops._kernel import kernel
from nnkit.ops._limits import routing_limit

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@kernel()
def expert_load_forward(logits: Tensor, indices: Tensor) -> Tensor:
    return indices.new_empty(logits.shape[-1])


def _limit(logits: Tensor, indices: Tensor) -> str | None:
    return routing_limit(indices.shape[-1], logits.shape[-1])


expert_load = op(eager.expert_load, eager.check_expert_load, limit=_limit, definition_on=("tilelang",))(
    expert_load_forward
)


def key_for(owner: Any) -> Tensor:
    """By this a compiled backward finds `owner.expert_counts`.

    It cannot be given the counts, as offloading would swap them for a copy, nor a number, which would compile anew
    for every router. The key is on the CPU, where reading it waits for nothing.
    """
    _owners[id(owner)] = owner
    return torch.tensor([id(owner)], device="cpu")


def _add(counts: Tensor, load: Tensor) -> None:
    # Through `data`, or a compiled pass that still awaits its backward would find a saved tensor changed.
    counts.data.add_(load)


@torch.library.custom_op("nnkit::count_beside_gradient", mutates_args=())
def _count_beside_gradient(grad: Tensor, load: Tensor, key: Tensor) -> Tensor:
    """Passing the gradient on keeps this call alive, and in backward.

    A declared change of the counts would become a sum and a copy. The compiler may move that sum to forward,
    and then it loses whatever other passes count before the copy.
    """
    if (owner := _owners.get(int(key))) is not None:
        _add(owner.expert_counts, load)
    return grad.clone(memory_format=torch.contiguous_format)


_count_beside_gradient.register_fake(lambda grad, load, key: grad.new_empty(grad.shape))


class _CountInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, load: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(load, key)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _count_beside_gradient(grad, *ctx.saved_tensors), None, None


def _count_unless_repeated(load: Tensor, counts: Tensor) -> None:
    # Non-reentrant checkpointing repeats a pass when backward unpacks a saved tensor. The reentrant kind does so
    # from a node of the graph, and its repeat is the first run with gradients.
    if not (in_backward() and is_called_from("unpack_hook")):
        _add(counts, load)


_count_in_forward = torch.library.custom_op("nnkit::count_in_forward", _count_unless_repeated, mutates_args=("counts",))


def count_once(logits: Tensor, weights: Tensor, indices: Tensor, counts: Tensor, key: Tensor) -> Tensor:
    """Have `indices` [..., k] added to `counts` [E], once. The pass must go on with the weights that come back."""
    compiling = torch.compiler.is_compiling()
    faked = not compiling and is_fake(indices)
    if faked or is_transformed() or is_exporting():
        return weights
    # Where there is no kernel for this, a router must still run, and the gate has already warned of a limit.
    fused = candidate(logits.device.type) == "triton" and _limit(logits, indices) is None
    load = (expert_load if fused else eager.expert_load)(logits, indices)
    if not weights.requires_grad:
        # A frozen router on frozen inputs has no backward.
        (_count_in_forward if compiling else _count_unless_repeated)(load, counts)
    elif compiling:
        return _CountInBackward.apply(weights, load, key)
    else:
        weights.register_hook(lambda _: _add(counts, load))
    return weights
