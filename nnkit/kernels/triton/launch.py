"""The launch of every kernel. Triton's own searches for the compiled kernel for longer than a small one runs."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import triton
from nnkit._torch import current_gpu, raw_stream
from triton.tools.tensor_descriptor import TensorDescriptor

# The versions on which launching a compiled kernel directly has been tested. It is not Triton's public API.
_TESTED = ("3.6.", "3.9.")
# The interpreter compiles nothing, and on ROCm a kernel also depends on its tensors' sizes.
_DIRECT = triton.__version__.startswith(_TESTED) and not triton.knobs.runtime.interpret and torch.version.hip is None
_RUNTIME = triton.knobs.runtime


class Kernel:
    """`kernel[grid](*arguments, **options)`, as in Triton. Only the first launch of each variant goes through Triton.

    Run-time arguments come first, and by position.
    """

    def __init__(self, function: Any) -> None:
        self.function, self._variants = function, dict[tuple[Any, ...], tuple[Any, ...]]()
        params = function.params if _DIRECT else []
        self._names = [param.name for param in params]
        runtime = [param for param in params if not param.is_constexpr]
        if [param.num for param in runtime] != list(range(len(runtime))):
            raise TypeError(f"{function.__name__}: expected every constexpr after the run-time arguments")
        # An annotation fixes a number's type, so only its value can make another variant.
        numbers = [param for param in runtime if param.annotation in ("i32", "i64", "fp32")]
        self._specialized = [each.num for each in numbers if each.annotation != "fp32" and not each.do_not_specialize]
        self._operands, self._count = [param.num for param in runtime if param not in numbers], len(runtime)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return MethodType(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Only Triton's own launch calls the hooks of a profiler such as Proton.
        before, after = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
        if not _DIRECT or getattr(before, "calls", before) or getattr(after, "calls", after):
            self.function[grid](*arguments, **options)
            return
        device, values = current_gpu(), list(arguments)
        key = [device, arguments[self._count :], *options, *options.values()]
        for at in self._operands:
            value = arguments[at]
            if value is None:
                key.append(None)
            elif (type(value) is Tensor or type(value) is nn.Parameter) and value.is_cuda:
                # Given a tensor, Triton would ask the driver where it lies.
                values[at] = address = value.data_ptr()
                key += (value.dtype, address % 16)
            else:
                key.append(_describe(value))
        for at in self._specialized:
            key += (arguments[at] == 1, arguments[at] % 16 == 0)

        variant = self._variants.get(found := tuple(key))
        if variant is None:
            compiled = self.function[grid](*arguments, **options)
            by_keyword = [options[name] for name in self._names[len(arguments) :]]
            self._variants[found] = (compiled.run, compiled.function, compiled.packed_metadata, by_keyword)
            return
        run, function, metadata, by_keyword = variant
        x, y, z = (*grid, 1, 1)[:3]
        # The three that are None: launch metadata, and the hooks before and after.
        run(x, y, z, raw_stream(device), function, metadata, None, None, None, *values, *by_keyword)


def _describe(value: Any) -> Any:
    """What Triton compiles apart, of an argument without a type annotation."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, tuple(value.block_shape), value.padding
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    return float if type(value) is float else (type(value), value)


def jit_kernel(**options: Any) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit(**options)`, for a function that the host launches."""
    return lambda function: Kernel(triton.jit(**options)(function))
