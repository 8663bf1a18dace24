"""Joins an op to its kernels: output allocation, the custom op for torch.compile, and the choice of backend."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nnkit import backend as _backend
from nnkit.ops._inductor import shorten_operator_log

P = ParamSpec("P")
R = TypeVar("R")

_KERNELS = Path(__file__).parents[1] / "kernels"
_SCALARS = {int, float, bool, str, type(None)}
_PLAIN = {Tensor, torch.nn.Parameter, *_SCALARS}
# A misaligned view would make Triton compile anew and sum in another order. Ascend copies 32 bytes at a time.
_ALIGNMENT = {"triton": 16, "tilelang": 32}
# What TileLang's kernels decline on a CPU. Its C has no bfloat16.
_CPU_LACKS = (torch.bfloat16, torch.float16)
# The mode in which `make_fx` records ops. It would miss a direct launch.
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY

# The kernel backends of each op that has any.
IMPLEMENTED: dict[str, tuple[str, ...]] = {}


def kernel(
    module: str,
    *,
    mutates: tuple[str, ...] = (),
    strided: tuple[str, ...] = (),
    asserts: Callable[..., None] | None = None,
) -> Callable[[Callable[P, R]], Callable[Concatenate[str, P], R]]:
    """Turn a typed function that only allocates outputs into `run(backend, *arguments)`, which fills them.

    The launcher is the function of the same name, less its underscore, in `nnkit.kernels.<backend>.<module>`.
    It gets the arguments and then the outputs, all contiguous and aligned, with their device current.
    `mutates` names the arguments that it writes to, and `strided` those that it takes as they lie.
    Arguments are positional, and the first is a tensor.
    `asserts` takes the arguments too, and checks their values wherever no Triton kernel on a GPU does.
    """

    def decorate(allocate: Callable[P, R]) -> Callable[Concatenate[str, P], R]:
        name = allocate.__name__.lstrip("_")
        parameters = list(inspect.signature(allocate).parameters)
        written, uncopied = ([parameters.index(argument) for argument in names] for names in (mutates, strided))
        allocate_from: Callable[..., Any] = allocate

        @functools.cache
        def launcher(backend: str) -> Callable[..., None]:
            return getattr(importlib.import_module(f"nnkit.kernels.{backend}.{module}"), name)

        def launch(backend: str, *arguments: Any) -> Any:
            if asserts is not None and (arguments[0].is_cpu or backend == "tilelang"):
                asserts(*arguments)
            outputs = allocate_from(*arguments)
            listed = () if outputs is None else outputs if isinstance(outputs, tuple) else (outputs,)
            dense = [
                argument if type(argument) in _SCALARS or at in uncopied else _dense(argument, _ALIGNMENT[backend])
                for at, argument in enumerate(arguments)
            ]
            first = arguments[0]
            # torch_npu's transfer_to_npu makes `is_cuda` true on an NPU, which Triton never gets.
            is_current = backend == "triton" and first.is_cuda and first.get_device() == torch._C._cuda_getDevice()
            if is_current or first.is_cpu:
                launcher(backend)(*dense, *listed)
            else:
                with _current(first.device):
                    launcher(backend)(*dense, *listed)
            for position in written:
                if arguments[position] is None:
                    continue
                if dense[position] is not arguments[position]:
                    arguments[position].detach().copy_(dense[position])
                torch.autograd.graph.increment_version(arguments[position])
            return outputs

        schema = "(str backend, " + torch.library.infer_schema(allocate, mutates_args=mutates)[1:]
        qualified_name = f"nnkit::{module.partition('.')[0]}_{name}"
        custom_op = torch.library.custom_op(qualified_name, launch, mutates_args=mutates, schema=schema)

        @custom_op.register_fake
        def trace(backend: str, *arguments: Any) -> Any:
            # Only now, because importing the compiler takes seconds.
            shorten_operator_log()
            return allocate_from(*arguments)

        def run(backend: str, *arguments: Any) -> Any:
            # The dispatcher would triple the cost of a call, so only what needs it goes through it.
            if torch.compiler.is_compiling() or _has_subclass(arguments) or torch._C._get_dispatch_mode(_MAKE_FX):
                return custom_op(backend, *arguments)
            return launch(backend, *arguments)

        run.source = module.replace(".", "/") + ".py"  # type: ignore[attr-defined]
        return run  # type: ignore[return-value]

    return decorate


def _current(device: torch.device) -> AbstractContextManager[Any]:
    # Meta tensors come only from compiling ahead of time.
    return nullcontext() if device.type == "meta" else torch.get_device_module(device).device(device)


def _has_subclass(arguments: Sequence[Any]) -> bool:
    """A fake, distributed or still arriving tensor has no memory of its own to hand to a kernel."""
    for argument in arguments:
        kind = type(argument)
        if kind not in _PLAIN and (_has_subclass(argument) if kind is list else isinstance(argument, Tensor)):
            return True
    return False


def _dense(argument: Any, alignment: int) -> Any:
    if isinstance(argument, Tensor):
        if argument.is_contiguous() and argument.data_ptr() % alignment == 0:
            return argument
        return argument.detach().clone(memory_format=torch.contiguous_format)
    return [_dense(item, alignment) for item in argument] if isinstance(argument, list) else argument


def selector(op: str, *kernels: Any, or_of: Sequence[Any] = ()) -> Callable[..., str]:
    """Make `select(*tensors, limit=None)`, which names the backend for one call of `op`.

    A backend implements the op if it has a file for each of `kernels`, or else for each of `or_of`.
    `limit` is the reason, if there is one, why the kernels decline this call. `triton_only` names a part of
    the call that TileLang lacks.
    """

    def has(backend: str, needed: Sequence[Any]) -> bool:
        return len(needed) > 0 and all((_KERNELS / backend / each.source).exists() for each in needed)

    implemented = IMPLEMENTED[op] = tuple(
        backend for backend in _backend._KERNEL_BACKENDS if has(backend, kernels) or has(backend, or_of)
    )

    def select(*tensors: Tensor, limit: str | None = None, triton_only: str | None = None) -> str:
        for tensor in tensors:
            if tensor.dtype == torch.float64:
                limit = "the kernels take bfloat16, float16 and float32, got float64"
        if forward_ad._current_level >= 0:
            limit = "the kernels have no forward-mode derivative"
        elif torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
            limit = "the kernels do not run under torch.func or torch.jit.trace"
        device = tensors[0].device
        if _backend._candidate(device.type) == "tilelang":
            limit = limit or _tilelang_limit(tensors, triton_only)
        return _backend._select(op, implemented, device, limit)

    return select


def _tilelang_limit(tensors: Sequence[Tensor], triton_only: str | None) -> str | None:
    if triton_only is not None:
        return f"there is no tilelang kernel for {triton_only}"
    if tensors[0].is_cpu and any(tensor.dtype in _CPU_LACKS for tensor in tensors):
        return "on a CPU the kernels take float32, got 16-bit floats"
    return None


def first_order(backward: Callable[..., R]) -> Callable[..., R]:
    """Refuse to record a backward pass. torch's `once_differentiable` lets some second derivatives come out wrong."""

    def guarded(ctx: Any, *grads: Tensor) -> R:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError('create_graph=True needs nnkit.use_backend("eager"), and stacks without recompute')
        return backward(ctx, *grads)

    return guarded


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def floats(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised float32 tensor on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


def like(tensor: Tensor) -> Tensor:
    """An uninitialised tensor of the same shape and dtype, always contiguous."""
    return tensor.new_empty(tensor.shape)
