"""Runs an op on a case's arguments, forward and backward, and compares it with its definition."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nnkit._diagnose.accuracy import FLOAT32_FLOOR, TF32_FLOOR, Deviation, against_eager
from nnkit._diagnose.case import Arguments, Case, Maker
from nnkit._signature import KNOWN

Copy = Callable[[Tensor], Tensor]

# Fits every integer dtype, and is not the 0 that fresh memory holds and that a right result often has.
_POISON = 85


def map_tensors(function: Copy, value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return [map_tensors(function, item) for item in value] if isinstance(value, list) else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def in_float64(arguments: Arguments) -> Arguments:
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, arguments)


def prepare(case: Case, arguments: Arguments, copy: Copy = torch.clone) -> Arguments:
    """Copies of the arguments, with gradients switched on."""
    arguments = map_tensors(lambda tensor: copy(tensor.detach()), arguments)
    for tensor in leaves(case, arguments):
        tensor.requires_grad_()
    return arguments


def leaves(case: Case, arguments: Arguments) -> list[Tensor]:
    return tensors_in([arguments.get(name) for name in case.differentiable])


def upstream(
    outputs: Sequence[Tensor], steady: Tensor | None = None, device: torch.device | None = None
) -> list[Tensor]:
    """Random gradients that every dtype holds exactly. With all ones, Sinkhorn's true gradient is zero."""
    grads = []
    for seed, output in enumerate(outputs):
        make = Maker((), output.dtype, device or output.device, 100 + seed)
        grad = make.normal(*output.shape).mul_(32).round_().div_(32)
        if steady is not None:
            grad *= steady.reshape(steady.shape + (1,) * (grad.ndim - steady.ndim))
        grads.append(grad.to(output.dtype))
    return grads


@dataclass
class Result:
    outputs: list[Tensor]
    grads: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return self.outputs + self.grads


def run(case: Case, function: Callable[..., Any], arguments: Arguments, copy: Copy = torch.clone) -> Result:
    """Outputs (with the arguments updated in place) and gradients. `copy` lays out or moves every input."""
    steady = case.steady(arguments) if case.steady else None
    # Each kind of device draws other numbers, so the gradients are drawn where the arguments were.
    source = tensors_in(arguments)[0].device
    arguments = prepare(case, arguments, copy)
    outputs = tensors_in(function(**arguments)) + [arguments[name] for name in case.mutates]
    grads = []
    if case.differentiable:
        tracked = [output for output in outputs if output.requires_grad]
        incoming = [copy(grad) for grad in upstream(tracked, steady, source)]
        grads = list(torch.autograd.grad(tracked, leaves(case, arguments), incoming, materialize_grads=True))
    return Result([output.detach() for output in outputs], grads)


def deviations(case: Case, arguments: Arguments, actual: Result) -> Iterator[Deviation]:
    """Measures a result against the definition, which runs on the arguments' device."""
    if case.compare:
        yield from case.compare(arguments, actual.outputs)
        return
    eager, truth = (run(case, case.definition, each) for each in (arguments, in_float64(arguments)))
    floor = TF32_FLOOR if case.tf32 and arguments["x"].dtype != torch.float32 else FLOAT32_FLOOR
    names = [f"output {position}" for position in range(len(eager.outputs) - len(case.mutates))] + [*case.mutates]
    names += [f"gradient of {name}" for name in case.differentiable for _ in tensors_in(arguments.get(name))]
    for name, ours, theirs, exact in zip(names, actual.tensors, eager.tensors, truth.tensors, strict=True):
        is_rounded = case.rounds_inside and name.startswith("gradient")
        inner_eps = torch.finfo(eager.grads[0].dtype).eps if is_rounded else 0.0
        yield from against_eager(name, ours, theirs, exact, floor, inner_eps)


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fills what the ops allocate, so that an element that a kernel skips shows."""
    new_empty = Tensor.new_empty

    # By its name, a plan knows an allocation.
    @functools.wraps(new_empty)
    def poisoned(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tensor = new_empty(self, *args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else _POISON)

    # Plans that were recorded outside would not fill, and those from inside must not go on filling.
    with mock.patch.object(Tensor, "new_empty", poisoned), mock.patch.dict(KNOWN, clear=True):
        yield
