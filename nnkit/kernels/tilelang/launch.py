"""Compiles a kernel's body for the tensors' device, once for each set of widths and dtypes, and runs it."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilelang
from nnkit.kernels.tilelang import limits
from nnkit.kernels.tilelang.operands import Number, Operand, Slot, Sums
from nnkit.kernels.tilelang.plan import DIALECTS, ROW_ROLES, Dialect, Plan, Split, make_plan
from nnkit.kernels.tilelang.program import ROW_COUNT, build
from tilelang.backend.target import determine_target

# The kernels mask their own tails, and place their own barriers.
_PASSES = {"tl.disable_safe_memory_legalize": True, "tl.disable_thread_storage_sync": True}
# A CPU runs its programs in turn. Several keep the sums short, and so accurate.
_CPU_PROGRAMS = 16
# What an H100's multiprocessor holds of programs that keep sums, and of those sums in its shared memory.
_MOST_SUMMING, _SUMS_PER_CORE = 6, 48 * 1024
# TileLang's C reads a float's bits through a pointer.
CPU_FLAGS = ["-O2", "-fno-strict-aliasing"]


class Variant(NamedTuple):
    """All that a kernel is compiled for."""

    body: Any
    split: Split
    slots: tuple[tuple[str, Slot], ...]
    constants: tuple[tuple[str, Any], ...]

    def program(self, dialect: Dialect) -> tuple[Plan, Any]:
        plan = make_plan(dialect, self.split, dict(self.slots))
        return plan, build(self.body, plan, dict(self.slots), dict(self.constants))


def lower(function: Any, target: Any) -> Any:
    with determine_target(target, return_object=True) as chosen, tilelang.transform.PassContext(config=_PASSES):
        return tilelang.lower(function, target=chosen)


def lower_for_ascend(variant: Variant, plan: Plan, function: Any) -> str:
    """A kernel's AscendC. Raises ValueError if, with the buffer that lowering gave it, a vector core cannot run it."""
    lowered = lower(function, "ascend")
    (kernel,) = lowered.device_mod.functions.values()
    buffer_bytes = int(kernel.attrs.get("dyn_shared_memory_buf", 0))
    copied = [(name, slot.row_bytes) for name, slot in variant.slots if name in plan.on_chip and slot.role in ROW_ROLES]
    limits.check(variant.body.name.lstrip("_"), buffer_bytes, plan.threads, copied)
    return lowered.kernel_source


@functools.cache
def _cores(device: torch.device) -> int:
    if device.type == "npu":
        return importlib.import_module("torch_npu").npu.get_device_properties(device.index).vector_core_num
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else _CPU_PROGRAMS


@functools.cache
def _compiled(variant: Variant, device: torch.device) -> tuple[Plan, Callable[..., None]]:
    plan, function = variant.program(DIALECTS[device.type])
    if device.type == "npu":
        lower_for_ascend(variant, plan, function)
    options: dict[str, Any] = {"target": plan.dialect.name}
    if device.type == "cpu":
        options = {"target": "c", "execution_backend": "cython", "compile_flags": CPU_FLAGS}
    with _without_progress_messages():
        return plan, tilelang.compile(function, pass_configs=_PASSES, **options)


@contextlib.contextmanager
def _without_progress_messages() -> Iterator[None]:
    """TileLang would print two lines a kernel to the program's standard output."""
    logger = logging.getLogger("tilelang.jit.kernel")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def run(body: Any, rows: int, split: Split, /, **arguments: Any) -> Any:
    """Run the macro `body(team, **arguments)` on `rows` rows. See `operands` for the kinds of argument.

    If one of them is `Sums`, this returns every team's, as a tensor [teams, size].
    """
    slots, constants, values, device = [], [], [], None
    for name, argument in arguments.items():
        value: Any = None
        if isinstance(argument, Operand):
            tensor = argument.tensor.detach()
            tensor, device = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, tensor.device
            size = 0 if argument.role == "whole" else tensor.numel() // max(rows, 1)
            slot, value = Slot(argument.role, tensor.dtype, size), tensor.view((rows, size) if size else -1)
        elif isinstance(argument, Sums):
            slot = Slot("sums", torch.float32, argument.size)
        elif isinstance(argument, Number):
            slot, value = Slot("number", torch.int64), argument.value
        elif isinstance(argument, float):
            slot, value = Slot("number", torch.float32), argument
        else:
            constants.append((name, argument))
            continue
        slots.append((name, slot))
        values.append(value)
    if not any(slot.role in ROW_ROLES for _, slot in slots):
        slots.append((ROW_COUNT, Slot("number", torch.int64)))
        values.append(rows)
    summed = next((slot.size for _, slot in slots if slot.role == "sums"), None)
    if rows == 0:
        return None if summed is None else torch.zeros(1, summed, dtype=torch.float32, device=device)

    plan, kernel = _compiled(Variant(body, split, tuple(slots), tuple(constants)), device)
    per_core = plan.dialect.programs_per_core
    if summed is not None:
        # More programs than are resident at once would only make more sums to add up.
        per_core = min(per_core, _MOST_SUMMING, max(_SUMS_PER_CORE // (plan.teams * summed), 2))
    programs = min(_cores(device) * per_core, -(-rows // plan.teams))
    sums: Tensor | None = None
    if summed is not None:
        sums = torch.empty(programs * plan.teams, summed, dtype=torch.float32, device=device)
    kernel(programs, *(sums if value is None else value for value in values))
    return sums


def over_streams(x: Tensor) -> tuple[int, Split, dict[str, int]]:
    """The rows, the split and the sizes of a kernel that takes a token of x [..., streams, width] as a row."""
    streams, width = x.shape[-2:]
    return x.shape[:-2].numel(), Split(width, x.dtype), {"streams": streams, "width": width}
