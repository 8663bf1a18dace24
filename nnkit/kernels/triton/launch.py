"""The one launch path. A launcher's Python, and Triton's search for a compiled kernel, outlast a small kernel's run.

So both are done only for the first two calls with a signature. The second is recorded as a plan: its allocations,
its other torch calls and its launches. Later calls replay the plan on their own tensors.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

import triton
from nnkit._signature import KNOWN, remember
from nnkit._torch import current_gpu, empty_on_gpu, matmul_precision, raw_stream
from triton.tools.tensor_descriptor import TensorDescriptor

# Calling a compiled kernel is not Triton's public API. On other versions, a plan goes through Triton's own launch.
_TESTED = ("3.6.", "3.9.")
_RUNTIME = triton.knobs.runtime
_DIRECT = triton.__version__.startswith(_TESTED) and torch.version.hip is None and not _RUNTIME.interpret

# Finds a value among those that a replay holds: the arguments, and then each step's result.
Getter = Callable[[list[Any]], Any]


class _Step(NamedTuple):
    function: Callable[..., Any]
    # The arguments that never change, and None for the others.
    constants: list[Any]
    options: dict[str, Any]
    # (position, slot) of the tensors that are passed as addresses, and (position, getter) of the rest.
    addresses: list[tuple[int, int]]
    others: list[tuple[int, Getter]]
    # The slots that no later step reads, so that scratch is freed as early as the launcher frees it.
    last_reads: list[int]


class _Thread(threading.local):
    recorder: "_Recorder | None" = None


_thread = _Thread()


def call(launcher: Callable[..., Any], signature: Any, arguments: Sequence[Any]) -> Any:
    """`launcher(*arguments)`. What it does may depend only on their signature, the device and the TF32 setting."""
    before, after = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    # Only Triton's own launch calls the hooks of a profiler such as Proton.
    if signature is None or getattr(before, "calls", before) or getattr(after, "calls", after):
        return launcher(*arguments)
    key = (launcher, signature, matmul_precision())
    plan = KNOWN.get(key)
    if plan is None:
        # Recording would be wasted on sizes that come only once, as those of a sparse step do.
        remember(key, ())
        return launcher(*arguments)
    if not plan:
        return _Recorder().record(key, launcher, arguments)

    (steps, get_result), held = plan, [*arguments]
    for function, constants, options, addresses, others, last_reads in steps:
        values = constants.copy()
        for at, slot in addresses:
            values[at] = held[slot].data_ptr()
        for at, get in others:
            values[at] = get(held)
        held.append(function(*values, **options))
        for slot in last_reads:
            held[slot] = None
    return get_result(held)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        # Where a replay holds each tensor: its slot, and its index if that holds several.
        self.places: Any = WeakTensorKeyDictionary()
        self.last_reader: dict[int, _Step | None] = {}
        self.slots, self.is_launching = 0, False

    def record(self, key: Any, launcher: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        # A tensor that is given twice must get two places.
        arguments = [_aliased(each) for each in arguments]
        for each in arguments:
            self.hold(each)
        try:
            _thread.recorder = self
            with self:
                result = launcher(*arguments)
        finally:
            _thread.recorder = None
        get_result = self.getter(result, None) or (lambda held: None)
        for slot, step in self.last_reader.items():
            if step is not None:
                step.last_reads.append(slot)
        remember(key, (self.steps, get_result))
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # What gives neither tensors nor None has only asked for a part of the signature.
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if self.is_launching or not (first is None or isinstance(first, Tensor)):
            return result
        if getattr(function, "__name__", None) == "new_empty" and result.is_cuda:
            self.add(empty_on_gpu, (tuple(result.shape), result.stride(), result.dtype), {}, result)
        else:
            self.add(function, args, kwargs or {}, result)
        return result

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self.is_launching = True
        compiled = kernel[grid](*arguments, **options)
        if _DIRECT:
            by_keyword = [options[name] for name in kernel.arg_names[len(arguments) :]]
            # The four that are None: the stream, launch metadata, and the hooks before and after.
            start = (*(*grid, 1, 1)[:3], None, compiled.function, compiled.packed_metadata, None, None, None)
            step = self.add(compiled.run, (*start, *arguments, *by_keyword), {}, None, by_address=True)
            device = current_gpu()
            step.others.append((3, lambda held: raw_stream(device)))
        else:
            self.add(kernel[grid], arguments, options, None)
        self.is_launching = False

    def add(self, function: Any, arguments: Any, options: Any, result: Any, by_address: bool = False) -> _Step:
        step = _Step(function, list(arguments), options, [], [], [])
        if self.getter(tuple(options.values()), step):
            raise TypeError(f"{function}: expected a launcher to pass tensors by position")
        for at, value in enumerate(arguments):
            if get := self.getter(value, step):
                step.constants[at] = None
                # Given a tensor, Triton asks the driver where it lies. Only pinned host memory needs that.
                if by_address and isinstance(value, Tensor) and value.is_cuda and self.places[value][1] is None:
                    step.addresses.append((at, self.places[value][0]))
                else:
                    step.others.append((at, get))
        self.steps.append(step)
        self.last_reader[self.slots] = step
        self.hold(result)
        return step

    def hold(self, value: Any) -> None:
        for index, each in enumerate(value) if isinstance(value, (tuple, list)) else [(None, value)]:
            if isinstance(each, Tensor):
                self.places[each] = (self.slots, index)
        self.slots += 1

    def getter(self, value: Any, reader: _Step | None) -> Getter | None:
        """None for a value that holds no tensor."""
        if isinstance(value, Tensor):
            slot, index = self.places[value]
            self.last_reader[slot] = reader
            return itemgetter(slot) if index is None else lambda held: held[slot][index]
        if isinstance(value, TensorDescriptor):
            return functools.partial(_descriptor, vars(value) | {"base": None}, self.getter(value.base, reader))
        if type(value) not in (tuple, list) or not any(parts := [self.getter(each, reader) for each in value]):
            return None
        kind, getters = type(value), [get or _constant(each) for get, each in zip(parts, value, strict=True)]
        return lambda held: kind([get(held) for get in getters])


def _aliased(value: Any) -> Any:
    if isinstance(value, list):
        return [_aliased(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


def _constant(value: Any) -> Getter:
    return lambda held: value


def _descriptor(fields: dict[str, Any], get_base: Any, held: list[Any]) -> TensorDescriptor:
    """Without its constructor, whose checks the recorded one has passed."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, base=get_base(held))
    return descriptor


class Kernel:
    """A Triton function that the host launches, by `kernel[grid](*arguments, **options)`."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        recorder = _thread.recorder
        return self.function[grid] if recorder is None else functools.partial(recorder.launch, self.function, grid)


def jit_kernel(**options: Any) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit(**options)`, for a kernel."""
    return lambda function: Kernel(triton.jit(**options)(function))
