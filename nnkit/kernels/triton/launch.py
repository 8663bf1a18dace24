"""The one launch path. A launcher's Python, and Triton's search for a compiled kernel, outlast a small kernel's run.

So once a signature has come a few times, a call is recorded as a plan: a function with a line for each allocation,
other torch call and launch. Later calls run the plan on their own tensors.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

import triton
from nnkit import _signature
from nnkit._rehearsal import foreseen, is_rehearsing
from nnkit._signature import KNOWN, remember
from nnkit._torch import EMPTY_STRIDED, are_function_modes_off, current_gpu, matmul_precision, raw_stream
from nnkit.kernels.triton.compiling import note_launch, start_triton, take_over
from nnkit.kernels.triton.tiles import IS_TESTED_VERSION, has_peers
from triton.tools.tensor_descriptor import TensorDescriptor

_RUNTIME = triton.knobs.runtime
# Calling a compiled kernel is not public API. Elsewhere, plans go through Triton's own launch.
_DIRECT = IS_TESTED_VERSION and torch.version.hip is None and not _RUNTIME.interpret


class _Thread(threading.local):
    recorder: "_Recorder | None" = None


_thread = _Thread()


def call(launcher: Callable[..., Any], signature: Any, arguments: Sequence[Any]) -> Any:
    """`launcher(*arguments)`. What it does may depend only on their signature, TF32 and `has_peers`."""
    before, after = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    # Only Triton's own launch calls the hooks of a profiler such as Proton.
    if signature is None or getattr(before, "calls", before) or getattr(after, "calls", after):
        return launcher(*arguments)
    key = (launcher, signature, matmul_precision(), has_peers())
    # The plan, or until there is one, the number of calls so far.
    known = KNOWN.get(key, 0)
    if callable(known):
        return known(*arguments)
    if is_rehearsing():
        return launcher(*arguments)
    if known < _signature.CALLS_BEFORE_PLAN or are_function_modes_off():
        remember(key, known + 1)
        start_triton()
        # Only the first call with a signature can lack a kernel.
        with nullcontext() if known else foreseen(launcher, *arguments):
            return launcher(*arguments)
    result, plan = _Recorder().record(launcher, arguments)
    remember(key, plan)
    return result


class _Recorder(TorchFunctionMode):
    """Writes a plan's source. Its arguments and results are v0, v1, ..., and all else is a constant c0, c1, ..."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        # Each tensor's variable, and its index if that holds several.
        self.places: Any = WeakTensorKeyDictionary()
        # The last line that needs each variable. Scratch is freed there, as early as the launcher could.
        self.last_line: dict[str, int] = {}
        self.is_launching = False

    def record(self, launcher: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
        # A tensor that is given twice must get two variables.
        arguments = [_aliased(each) for each in arguments]
        parameters = [self.variable(each) for each in arguments]
        try:
            _thread.recorder = self
            with self:
                result = launcher(*arguments)
        finally:
            _thread.recorder = None
        ending = f"return {self.source(result)}"
        for name, line in self.last_line.items():
            if name not in parameters and line < len(self.lines):
                self.lines[line] += f"; del {name}"
        exec("\n    ".join([f"def plan({', '.join(parameters)}):", *self.lines, ending]), self.constants)
        return result, self.constants.pop("plan")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # What gives neither tensors nor None has only asked for a part of the signature.
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if not self.is_launching and (first is None or isinstance(first, Tensor)):
            if getattr(function, "__name__", None) == "new_empty" and result.device.type in EMPTY_STRIDED:
                function, kwargs = EMPTY_STRIDED[result.device.type], None
                args = (tuple(result.shape), result.stride(), result.dtype)
            line = self.source_of_call(function, args, kwargs or {})
            self.lines.append(f"{self.variable(result)} = {line}")
        return result

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self.is_launching = True
        compiled = kernel[grid](*arguments, **options)
        if _DIRECT:
            # Triton unloads the code of a kernel that nothing holds.
            self.source(compiled)
            values = map(self.address, (*arguments, *(options[name] for name in kernel.arg_names[len(arguments) :])))
            stream = self.source_of_call(raw_stream, (current_gpu(),), {})
            run, flags = _innermost(compiled.run)
            # The three that are None: launch metadata, and the hooks before and after.
            code = map(self.source, (compiled.function, *flags, compiled.packed_metadata, None, None, None))
            listed = [*map(self.source, (*grid, 1, 1)[:3]), stream, *code, *values]
            self.lines.append(f"{self.source(run)}({', '.join(listed)})")
        else:
            self.lines.append(self.source_of_call(kernel[grid], arguments, options))
        self.is_launching = False

    def variable(self, value: Any) -> str:
        self.last_line[name := f"v{len(self.last_line)}"] = len(self.lines)
        for index, each in enumerate(value) if isinstance(value, (tuple, list)) else [(None, value)]:
            if isinstance(each, Tensor):
                self.places[each] = (name, index)
        return name

    def source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            name, index = self.places[value]
            self.last_line[name] = len(self.lines)
            return name if index is None else f"{name}[{index}]"
        if isinstance(value, TensorDescriptor):
            return self.source_of_call(_descriptor, (vars(value) | {"base": None}, value.base), {})
        if isinstance(value, (tuple, list)) and not all(isinstance(each, int) for each in value):
            return ("[{}]" if isinstance(value, list) else "({},)").format(", ".join(map(self.source, value)))
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def address(self, value: Any) -> str:
        """Given a tensor, Triton asks the driver where it lies. Only pinned host memory needs that."""
        if isinstance(value, tuple) and value:
            return f"({', '.join(map(self.address, value))},)"
        return self.source(value) + (".data_ptr()" if isinstance(value, Tensor) and value.is_cuda else "")

    def source_of_call(self, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> str:
        listed = [*map(self.source, arguments), *(f"{name}={self.source(each)}" for name, each in options.items())]
        return f"{self.source(function)}({', '.join(listed)})"


def _innermost(run: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What launches a compiled kernel, and its further arguments. `run` itself only adds scratch, if there is any."""
    if getattr(run, "global_scratch_size", True) or run.profile_scratch_size:
        return run, ()
    return run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)


def _aliased(value: Any) -> Any:
    if isinstance(value, list):
        return [_aliased(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


def _descriptor(fields: dict[str, Any], base: Tensor) -> TensorDescriptor:
    """Without its constructor, whose checks the recorded one has passed."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {**fields, "base": base}
    return descriptor


class Kernel:
    """A Triton function that the host launches, by `kernel[grid](*arguments, **options)`."""

    def __init__(self, function: Any) -> None:
        self.function = function
        take_over(function)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        if is_rehearsing():
            return functools.partial(note_launch, self.function, grid)
        recorder = _thread.recorder
        return self.function[grid] if recorder is None else functools.partial(recorder.launch, self.function, grid)


def jit_kernel(jit: Callable[..., Any] = triton.jit, **options: Any) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit(**options)` or Gluon's, for a kernel."""
    return lambda function: Kernel(jit(**options)(function))
