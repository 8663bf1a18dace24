"""Calls a launcher of `nnkit.kernels`: directly, or as a custom op where torch must see the call."""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from nnkit._signature import signature_of
from nnkit._torch import FLOP_FORMULAS, announce_flops, count_dispatch_modes, current_gpu, shorten_operator_log

P = ParamSpec("P")
R = TypeVar("R")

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
        written, uncopied = ([list(signature.parameters).index(each) for each in names] for names in (mutates, strided))

        def fill(backend: str, *arguments: Any) -> Any:
            outputs, alignment = allocate(*arguments), _ALIGNMENT[backend]
            listed = () if outputs is None else outputs if isinstance(outputs, tuple) else (outputs,)
            dense = [each if at in uncopied else _dense(each, alignment) for at, each in enumerate(arguments)]
            getattr(_kernels(backend, family, file or own_file), name)(*dense, *listed)
            for at in written:
                if dense[at] is not arguments[at]:
                    arguments[at].detach().copy_(dense[at])
            return outputs

        def launch(found: Any, arguments: tuple[Any, ...]) -> Any:
            backend, first = arguments[:2]
            if asserts is not None and (first.is_cpu or backend == "tilelang"):
                asserts(*arguments[1:])
            if backend == "tilelang":
                with nullcontext() if first.is_cpu else torch.get_device_module(first.device).device(first.device):
                    outputs = fill(*arguments)
            elif first.is_cuda and first.get_device() != current_gpu():
                with torch.cuda.device(first.device):
                    return launch(found, arguments)
            else:
                outputs = _kernels("triton", "launch").call(fill, found, arguments)
            for at in written:
                if arguments[1 + at] is not None:
                    torch.autograd.graph.increment_version(arguments[1 + at])
            return outputs

        op_name = f"{family}_{name}"
        schema = "(str backend, " + torch.library.infer_schema(allocate, mutates_args=mutates)[1:]

        @torch.library.custom_op(f"nnkit::{op_name}", mutates_args=mutates, schema=schema)
        def custom_op(*arguments: Any) -> Any:
            return launch(signature_of(arguments), arguments)

        if flops is not None:
            FLOP_FORMULAS[getattr(torch.ops.nnkit, op_name)] = lambda backend, *arguments, out_val: flops(*arguments)

        @custom_op.register_fake
        def trace(backend: str, *arguments: Any) -> Any:
            # Only now, because importing the compiler takes seconds.
            shorten_operator_log()
            return allocate(*arguments)

        def run(*arguments: Any) -> Any:
            # The dispatcher would triple the cost of a call, so only what needs it goes through it. A tensor
            # without a signature may be fake, distributed or still arriving, with no memory to hand to a kernel.
            if not (torch.compiler.is_compiling() or count_dispatch_modes()) and (found := signature_of(arguments)):
                return launch(found, arguments)
            announce_flops()
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                return custom_op(*arguments)

        backend_first = inspect.Parameter("backend", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=str)
        vars(run)["__signature__"] = signature.replace(parameters=[backend_first, *signature.parameters.values()])
        # `launch` is for an op that is this kernel alone, and so has the signature at hand.
        run.__name__, vars(run)["launch"] = name, launch
        return run

    return decorate


@functools.cache
def _kernels(*path: str) -> Any:
    return importlib.import_module(".".join(["nnkit.kernels", *path]))


def _dense(value: Any, alignment: int) -> Any:
    if isinstance(value, list):
        return [_dense(each, alignment) for each in value]
    if not isinstance(value, Tensor) or (value.is_contiguous() and value.data_ptr() % alignment == 0):
        return value
    return value.detach().clone(memory_format=torch.contiguous_format)


def floats(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised float32 tensor on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


def like(tensor: Tensor) -> Tensor:
    """An uninitialised tensor of the same shape and dtype, always contiguous."""
    return tensor.new_empty(tensor.shape)
