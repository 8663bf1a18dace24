"""Runs a backend's ops on a device against their definitions on the CPU, which alone is sure to have float64."""

import importlib
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from nnkit import _signature
from nnkit import backend as selection
from nnkit._diagnose import trial
from nnkit._diagnose.accuracy import Deviation
from nnkit._diagnose.case import TOKENS, Case, Maker
from nnkit._diagnose.devices import Refusal, fault_of
from nnkit._diagnose.text import field, one_line, say
from nnkit.backend import BY_DEFINITION, IMPLEMENTED

_PACKAGE = Path(__file__).parents[1]
_SUBJECT, _FIGURES = "{:<28}{:<10}{:<9}", "{:>9}{:>10}  "


class Row(NamedTuple):
    case: Case
    dtype: str
    size: str


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    worst: Deviation | None = None


def default_backend(device: torch.device) -> str:
    """The kernel backend that the setting names, or else the one for the device, opted into or not."""
    if selection.get_backend() in selection.KERNEL_BACKENDS:
        return selection.get_backend()
    if device.type in ("cuda", "npu"):
        return "triton" if device.type == "cuda" else "tilelang"
    if device.type != "cpu":
        raise Refusal(f"no kernels run on {device.type}. --backend eager checks the definitions there")
    refusals = {name: _why_not(name, device) for name in ("tilelang", "triton")}
    for name, reason in refusals.items():
        if reason is None:
            return name
    reasons = ". ".join(f"{name}: {reason}" for name, reason in refusals.items())
    raise Refusal(f"no kernels run on this CPU. Name an accelerator with --device, or mend one of these. {reasons}")


def _why_not(backend: str, device: torch.device) -> str | None:
    try:
        reason = selection.why_not_on(backend, device.type, device.index)
        if reason is None:
            importlib.import_module(backend)
    except Exception as error:
        return f"it does not load: {one_line(error)}"
    return reason


def _is_definition(case: Case, backend: str) -> bool:
    return backend in BY_DEFINITION.get(case.name, ())


def _measure(row: Row, backend: str, device: torch.device) -> Deviation:
    case, dtype = row.case, torch.float32 if row.case.integer else getattr(torch, row.dtype)
    arguments = case.inputs(Maker((TOKENS[row.size],), dtype, "cpu"), **getattr(case, row.size))
    with (
        selection.use_backend(backend),
        trial.poisoned_allocations(),
        mock.patch.object(_signature, "CALLS_BEFORE_PLAN", 0),
    ):
        # The second run replays the plans that the first records, as most of a training run does.
        for _ in range(2 if backend == "triton" and device.type == "cuda" else 1):
            result = trial.run(case, case.op, arguments, lambda tensor: tensor.to(device, copy=True))
    result = trial.Result(*trial.map_tensors(torch.Tensor.cpu, [result.outputs, result.grads]))
    # Among equals, a bound that is not 0 says more.
    return max(trial.deviations(case, arguments, result), key=lambda each: (each.severity, each.bound))


def _outcome(row: Row, backend: str, device: torch.device) -> Outcome:
    try:
        worst = _measure(row, backend, device)
    except Exception as error:
        if isinstance(error, ValueError) and str(error).startswith(f"backend {backend!r} cannot run "):
            return Outcome("declined", str(error).partition(": ")[2])
        return Outcome("FAILED", f"crashed{_place_of(error)}: {one_line(error)}")
    return Outcome("ok", "", worst) if worst.ok else Outcome("FAILED", worst.what, worst)


def _place_of(error: Exception) -> str:
    """The last line of the library that the error passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_relative_to(_PACKAGE) and not path.is_relative_to(Path(__file__).parent):
            return f" in {path.relative_to(_PACKAGE).as_posix()}:{frame.lineno}"
    return ""


def _run_rows(rows: Sequence[Row], backend: str, device: torch.device) -> Counter[str]:
    say("\n" + (_SUBJECT + _FIGURES).format("op", "dtype", "size", "error", "bound") + "result")
    tally: Counter[str] = Counter()
    for done, row in enumerate(rows, 1):
        # Before the run, so that the last line names an op that hangs or ends the process.
        say(_SUBJECT.format(row.case.label, row.dtype, row.size), end="")
        verdict, detail, worst = _outcome(row, backend, device)
        figures = (f"{worst.error:.3g}", f"{worst.bound:.3g}") if worst else ("-", "-")
        result = verdict + " (definition)" * _is_definition(row.case, backend)
        say(_FIGURES.format(*figures) + result + (detail and f": {detail}"))
        tally[result if verdict == "ok" else verdict] += 1
        if verdict == "FAILED" and rows[done:] and (fault := fault_of(device)):
            say(f"\nAfter {row.case.label}, {device} no longer works in this process: {fault}")
            if others := dict.fromkeys(each.case.label for each in rows[done:] if each.case is not row.case):
                say(f"To check the rest, run again with --ops {' '.join(others)}")
            tally["not run"] = len(rows) - done
            break
    return tally


def check(
    cases: Sequence[Case], backend: str, device: torch.device, dtypes: Sequence[str], sizes: Sequence[str]
) -> bool:
    """Prints the table, and returns whether all that ran passed. Raises `Refusal` if nothing ran."""
    without_kernel = [case for case in cases if backend not in ("eager", *IMPLEMENTED.get(case.name, ()))]
    lacking = [case for case in without_kernel if not _is_definition(case, backend)]
    rows = [
        Row(case, dtype, size)
        for case in cases
        if case not in lacking
        for dtype in (["integer"] if case.integer else dtypes)
        for size in sizes
    ]
    field("checking", f"{backend} against the definitions in float64 on the CPU")
    if definitions := [case.label for case in cases if _is_definition(case, backend)]:
        field("definition", f"by design, torch runs these on {device}: {' '.join(definitions)}")
    if lacking:
        field("no kernel", " ".join(case.label for case in lacking))
    if not rows:
        raise Refusal(f"nothing to check: {backend} has no kernel for these ops")
    if backend != "eager" and (reason := _why_not(backend, device)):
        raise Refusal(f"nothing to check: {backend} cannot run on {device}: {reason}")
    # These would announce each compilation, and each masked lane's division by 0, in the middle of a row.
    logging.getLogger("tilelang").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    # The float32 bounds assume no TF32, which some containers switch on by default.
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        tally = _run_rows(rows, backend, device)
    finally:
        torch.set_float32_matmul_precision(precision)
    say("\n" + ", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    if tally["declined"] == len(rows):
        raise Refusal(f"nothing was checked: {backend} declined every row")
    return not tally["FAILED"]
