"""Calls a launcher of `nnkit.kernels`: directly, or as a custom op where torch must see the call."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from nnkit._autograd import TENSOR_TYPES
from nnkit._torch import FLOP_FORMULAS, announce_flops, count_dispatch_modes, current_gpu, shorten_operator_log

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = frozenset({Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype})
# A misaligned view would make Triton compile anew and sum in another order. Ascend copies 32 bytes at a time.
_ALIGNMENT = {"triton": 16, "tilelang": 32}


def kernel(
    file: str | None = None,
    *,
    mutates: tuple[str, ...] = (),
    strided: tuple[str, ...] = (),
    asserts: Callable[..., None] | None = None,
    flops: Callable[..., int] | None = None,
) -> Callable[[Callable[P, R]], Callable[Concatenate[str, P], R]]:
    """Turn a typed function that only allocates outputs into `run(backend, *arguments)`, which fills them.

    The launcher has the same name, in the same family and file under `nnkit.kernels.<backend>`, or else in `file`.
    It gets the arguments and then the outputs, all contiguous and aligned, with their device current.
    `mutates` names the arguments that it writes to, and `strided` those that it takes as they lie.
    Arguments are positional, and the first is a tensor. `asserts` and `flops` take them too: one checks their values
    wherever no Triton kernel on a GPU does, and the other counts for FlopCounterMode.
    """

    def decorate(allocate: Callable[..., Any]) -> Any:
        name, (family, own_file) = allocate.__name__, allocate.__module__.split(".")[-2:]
        signature = inspect.signature(allocate)
        parameters = list(signature.parameters.values())
        written = [at for at, each in enumerate(parameters) if each.name in mutates]
        tensors = [at for at, each in enumerate(parameters) if each.annotation in (*TENSOR_TYPES, list[Tensor])]
        made_dense = [at for at in tensors if parameters[at].name not in strided]

        @functools.cache
        def launchers(backend: str) -> dict[str, Any]:
            return vars(importlib.import_module(f"nnkit.kernels.{backend}.{family}.{file or own_file}"))

        def launch(backend: str, *arguments: Any) -> Any:
            first, dense, alignment = arguments[0], arguments, _ALIGNMENT[backend]
            if asserts is not None and (first.is_cpu or backend == "tilelang"):
                asserts(*arguments)
            outputs = allocate(*arguments)
            listed = outputs if type(outputs) is tuple else () if outputs is None else (outputs,)
            for at in made_dense:
                value = arguments[at]
                if value is not None and (
                    isinstance(value, list) or not value.is_contiguous() or value.data_ptr() % alignment
                ):
                    dense = (*dense[:at], _dense(value, alignment), *dense[at + 1 :])
            # torch_npu's transfer_to_npu makes `is_cuda` true on an NPU, which Triton never gets.
            if (backend == "triton" and first.is_cuda and first.get_device() == current_gpu()) or first.is_cpu:
                launchers(backend)[name](*dense, *listed)
            else:
                with _current(first.device):
                    launchers(backend)[name](*dense, *listed)
            for at in written:
                if arguments[at] is not None:
                    if dense[at] is not arguments[at]:
                        arguments[at].detach().copy_(dense[at])
                    torch.autograd.graph.increment_version(arguments[at])
            return outputs

        op_name = f"{family}_{name}"
        schema = "(str backend, " + torch.library.infer_schema(allocate, mutates_args=mutates)[1:]
        custom_op = torch.library.custom_op(f"nnkit::{op_name}", launch, mutates_args=mutates, schema=schema)
        if flops is not None:
            FLOP_FORMULAS[getattr(torch.ops.nnkit, op_name)] = lambda backend, *arguments, out_val: flops(*arguments)

        @custom_op.register_fake
        def trace(backend: str, *arguments: Any) -> Any:
            # Only now, because importing the compiler takes seconds.
            shorten_operator_log()
            return allocate(*arguments)

        def run(backend: str, *arguments: Any) -> Any:
            # The dispatcher would triple the cost of a call, so only what needs it goes through it.
            if not (torch.compiler.is_compiling() or count_dispatch_modes() or _has_subclass(arguments)):
                return launch(backend, *arguments)
            announce_flops()
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                return custom_op(backend, *arguments)

        backend_first = inspect.Parameter("backend", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=str)
        vars(run)["__signature__"], run.__name__ = signature.replace(parameters=[backend_first, *parameters]), name
        return run

    return decorate


def _current(device: torch.device) -> AbstractContextManager[Any]:
    # Meta tensors come only from compiling ahead of time.
    return nullcontext() if device.type == "meta" else torch.get_device_module(device).device(device)


def _has_subclass(arguments: Sequence[Any]) -> bool:
    """A fake, distributed or still arriving tensor has no memory of its own to hand to a kernel."""
    return not _PLAIN.issuperset(map(type, arguments)) and any(
        _has_subclass(each) if type(each) is list else isinstance(each, Tensor)
        for each in arguments
        if type(each) not in _PLAIN
    )


def _dense(value: Any, alignment: int) -> Any:
    if isinstance(value, list):
        return [_dense(tensor, alignment) for tensor in value]
    if value.is_contiguous() and value.data_ptr() % alignment == 0:
        return value
    return value.detach().clone(memory_format=torch.contiguous_format)


def floats(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised float32 tensor on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


def like(tensor: Tensor) -> Tensor:
    """An uninitialised tensor of the same shape and dtype, always contiguous."""
    return tensor.new_empty(tensor.shape)
