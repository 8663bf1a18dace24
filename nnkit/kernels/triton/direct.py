"""Launches that skip Triton's search for the compiled kernel, which takes longer than a small kernel runs."""

import operator
from typing import Any

import torch


class Direct:
    """`Direct(kernel)(programs, options, *arguments)` does what `kernel[(programs,)](*arguments, **options)` does.

    The first argument is a tensor, and every tensor is aligned. Run-time numbers are annotated, which fixes their type.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._compiled = kernel, dict[Any, Any]()
        # The interpreter compiles nothing, and on ROCm a kernel also depends on its tensors' sizes.
        self._enabled = hasattr(kernel, "params") and torch.version.hip is None
        if self._enabled:
            params = kernel.params
            self._constants = operator.itemgetter(*(param.num for param in params if param.is_constexpr))
            self._pointers = [param.num for param in params if param.name.endswith("_ptr")]
            self._specialized = [
                param.num for param in params if param.annotation in ("i32", "i64") and not param.do_not_specialize
            ]

    def __call__(self, programs: int, options: dict[str, Any], *arguments: Any) -> None:
        if not self._enabled:
            self._kernel[(programs,)](*arguments, **options)
            return
        key = (
            arguments[0].get_device(),
            self._constants(arguments),
            *options.items(),
            *[None if (tensor := arguments[at]) is None else tensor.dtype for at in self._pointers],
            *[(arguments[at] == 1, arguments[at] % 16 == 0) for at in self._specialized],
        )
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self._kernel[(programs,)](*arguments, **options)
        else:
            compiled[programs, 1, 1](*arguments)
