"""Launches that skip Triton's search for the compiled kernel, which takes longer than a small kernel runs."""

import operator
from typing import Any

import torch

from triton import knobs


class Direct:
    """`Direct(kernel)(programs, options, *arguments)` does what `kernel[(programs,)](*arguments, **options)` does.

    The first argument is a tensor. Tensors are aligned, and their parameters' names end in `_ptr`. Run-time numbers
    are annotated, which fixes their type.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._compiled = kernel, dict[Any, Any]()
        # The interpreter compiles nothing, and on ROCm a kernel also depends on its tensors' sizes.
        self._enabled = hasattr(kernel, "params") and torch.version.hip is None
        if self._enabled:
            params = kernel.params
            self._constants = operator.itemgetter(*(param.num for param in params if param.is_constexpr))
            self._pointers = [param.num for param in params if param.name.endswith("_ptr")]
            numbers = [param for param in params if not param.is_constexpr and param.num not in self._pointers]
            if unfixed := [param.name for param in numbers if param.annotation not in ("i32", "i64", "fp32")]:
                raise TypeError(f"kernel: expected numbers annotated as int, tl.int64 or float, got {unfixed}")
            self._specialized = [
                each.num for each in numbers if each.annotation != "fp32" and not each.do_not_specialize
            ]

    def __call__(self, programs: int, options: dict[str, Any], *arguments: Any) -> None:
        # Only Triton's own launch calls the hooks of a profiler such as Proton.
        if not self._enabled or getattr(knobs.runtime.launch_enter_hook, "calls", True):
            self._kernel[(programs,)](*arguments, **options)
            return
        device, plain = arguments[0].get_device(), list(arguments)
        key = [device, self._constants(arguments), *options.items()]
        for at in self._pointers:
            if (tensor := arguments[at]) is not None:
                key += (at, tensor.dtype)
                plain[at] = tensor.data_ptr()
        for at in self._specialized:
            key += (arguments[at] == 1, arguments[at] % 16 == 0)
        compiled = self._compiled.get(found := tuple(key))
        if compiled is None:
            self._compiled[found] = self._kernel[(programs,)](*arguments, **options)
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            # The three that are None: launch metadata, and the hooks before and after.
            compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *plain)
