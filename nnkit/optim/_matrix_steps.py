"""Muon's part in a step. Matrices of one shape are orthogonalised together, in batches of a bounded size."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._precision import compute_dtype
from nnkit._rehearsal import foreseen, stand_in
from nnkit._shards import first_row, is_distributed, local_part, split_dims
from nnkit._torch import foreach_add_
from nnkit.functional.muon.orthogonalize import check_coefficients
from nnkit.functional.sinkhorn.momentum_update import MOMENTUM_DTYPES
from nnkit.functional.sinkhorn.update import check_rate
from nnkit.ops.muon.orthogonalize import matrix_scratch, orthogonalize_
from nnkit.ops.muon.update import advance_rows, descend_rows, pass_scratch, select_step
from nnkit.optim import _sharded as sharded
from nnkit.optim._matrix_layout import Run, on_owners, runs_of
from nnkit.optim._replicas import Replicas, shared_out
from nnkit.optim._steps import Entry, Rates, Steps, check_rounding, dense

# The bytes of a batch with its scratch, unless one matrix needs more. On a GPU that is twelve of 4096 × 4096.
_MOST_SCRATCH, _MOST_ON_A_CPU = 15 * 2**27, 2**28


class _Matrices:
    """This rank's part of a parameter, as rows of `width` values."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.weight, self.grad = entry, local_part(entry.param), dense(entry.gradient())
        self.state = entry.working_state()
        self.buffer, self.width = local_part(self.state["momentum_buffer"]), self.weight.shape[-1]
        check.writable("weight", self.weight)
        self.seed = entry.rounding_seed(self.state["step"])
        self.first_row = first_row(entry.param) * self.weight.shape[1:-1].numel()
        self.is_flat = all(each.is_contiguous() for each in (self.weight, self.grad, self.buffer))

    def rows(self, tensor: Tensor, run: Run) -> Tensor:
        first = run.first
        if self.is_flat:
            tensor = tensor.view(-1, self.width)
        while tensor.ndim > 2:
            index, first = divmod(first, tensor.shape[1:-1].numel())
            tensor = tensor[index]
        return tensor[first : first + run.rows]

    def on_meta(self) -> "_Matrices":
        part = copy.copy(self)
        part.weight, part.grad, part.buffer, part.seed = stand_in((self.weight, self.grad, self.buffer, self.seed))
        part.entry = self.entry._replace(rate=stand_in(self.entry.rate))
        return part


class _Kind(NamedTuple):
    """What the matrices of a batch have in common."""

    height: int
    width: int
    device: torch.device
    dtype: torch.dtype
    backend: str
    coefficients: Any
    # The mesh among whose ranks each is cut, if it is, and the process groups that hold copies.
    mesh: Any
    replicas: tuple[Any, ...]

    def matrix_bytes(self) -> int:
        return self.height * self.width * self.dtype.itemsize

    def iteration_bytes(self) -> int:
        return matrix_scratch(self.backend, self.dtype, self.height, self.width)

    def copies(self) -> int:
        return math.prod(group.size() for group in self.replicas)


_Batch = list[tuple[_Matrices, Run]]


class MatrixSteps(Steps):
    def __init__(self, entries: list[Entry], replicas: Replicas) -> None:
        super().__init__(entries, replicas)
        alike: dict[_Kind, _Batch] = {}
        for entry in entries:
            part = _Matrices(entry)
            self.gradients[entry.param], self.states[entry.param] = part.grad, part.state
            for run in runs_of(entry.param, entry.group["split_rows"], part.is_flat):
                alike.setdefault(_kind_of(part, run, replicas), []).append((part, run))
        self.batches = [(kind, batch) for kind, runs in alike.items() for batch in _batches(kind, runs)]
        self.scratch = [(kind.device, _scratch(kind, batch)) for kind, batch in self.batches]

    @staticmethod
    def check_settings(group: dict[str, Any]) -> None:
        check_rate(group["lr"])
        check.number("momentum", group["momentum"], high=1.0, open_high=True)
        check.flag("nesterov", group["nesterov"])
        check.number("weight_decay", group["weight_decay"])
        check.number("gamma", group["gamma"])
        check_coefficients(group["coefficients"])
        check.choice("momentum_dtype", group["momentum_dtype"], MOMENTUM_DTYPES)
        check_rounding(group)
        if (split := group["split_rows"]) is not None:
            for rows in split if isinstance(split, list | tuple) else [split]:
                check.integer("split_rows", rows)

    @staticmethod
    def check_parameter(name: str, param: Any, group: dict[str, Any]) -> None:
        if param.ndim < 2:
            raise ValueError(
                f"{name}: expected matrices [..., rows, columns], got shape {list(param.shape)}. "
                "nnkit.HybridOptimizer(model, lr) gives each parameter an optimizer that suits it"
            )
        check.tensor(name, param, (..., "rows", "columns"))
        sharded.check_layout(name, param)
        if is_distributed(param) and param.ndim == 2 and len(split_dims(param)) > 1:
            raise ValueError(f"{name}: expected a matrix that one mesh dimension splits, got {param.placements}")
        rows, split = param.shape[-2], 1 if group["split_rows"] is None else group["split_rows"]
        if rows % split if isinstance(split, int) else sum(split) != rows:
            raise ValueError(f"split_rows: expected parts that make up the {rows} rows of {name}, got {split}")

    def apply(self, finite: Tensor, factor: Tensor | None) -> None:
        rates = Rates(finite)
        with foreseen(self._rehearse, finite, factor):
            for kind, batch in self.batches:
                _step(kind, batch, finite.to(kind.device), None if factor is None else factor.to(kind.device), rates)
        steps = [state["step"] for state in self.states.values()]
        for device in {step.device for step in steps}:
            own = [step for step in steps if step.device == device]
            foreach_add_(own, [finite.to(device, torch.int64)] * len(own))

    def _rehearse(self, finite: Tensor, factor: Tensor | None) -> None:
        """`apply` on meta tensors, less what other ranks take part in."""
        for kind, batch in self.batches:
            if kind.backend == "triton" and kind.mesh is None:
                alone = kind._replace(device=finite.device, replicas=())
                _step(alone, [(part.on_meta(), run) for part, run in batch], finite, factor, Rates(finite))


def _step(kind: _Kind, batch: _Batch, finite: Tensor, factor: Tensor | None, rates: Rates) -> None:
    sizes = [run.rows for _, run in batch]
    directions = torch.empty(sum(sizes), kind.width, dtype=kind.dtype, device=kind.device)
    held = [(*each, rows) for each, rows in zip(batch, directions.split(sizes), strict=True) if len(rows)]
    for part, run, rows in held:
        rule = (finite, factor, float(part.entry.group["momentum"]), part.entry.group["nesterov"])
        advance_rows(kind.backend, part.rows(part.grad, run), part.rows(part.buffer, run), rows, *rule)

    iterate = functools.partial(orthogonalize_, kind.backend, coefficients=kind.coefficients)
    iterate_once = functools.partial(shared_out, iterate, kind.replicas)
    if kind.mesh is None:
        iterate_once(directions.view(-1, kind.height, kind.width))
    else:
        on_owners(iterate_once, directions, [run.shares for _, run in batch], *kind.mesh)

    for part, run, rows in held:
        group, weight = part.entry.group, part.rows(part.weight, run)
        descent = (group["gamma"] * math.sqrt(max(kind.height, kind.width)), float(group["weight_decay"]), part.seed)
        descend_rows(kind.backend, rows, weight, rates.of(part.entry, weight), *descent, part.first_row + run.first)


def _kind_of(part: _Matrices, run: Run, replicas: Replicas) -> _Kind:
    param, weight, steps = part.entry.param, part.weight, part.entry.group["coefficients"]
    backend = select_step(run.height, part.width, weight, part.grad, part.buffer)
    dtype = compute_dtype(weight, part.buffer)
    # As in DeepSeek's training. Only a CPU multiplies float32 no slower.
    if dtype == torch.float32 and not (backend != "triton" and weight.is_cpu):
        dtype = torch.bfloat16
    mesh = (param.device_mesh, *split_dims(param)) if run.shares else None
    steps = steps and tuple(map(tuple, steps))
    return _Kind(run.height, part.width, weight.device, dtype, backend, steps, mesh, replicas.of(param))


def _batches(kind: _Kind, runs: _Batch) -> Iterator[_Batch]:
    """Ranks that exchange a batch cut it alike, because nothing here differs among them."""
    most = _MOST_ON_A_CPU if kind.device.type == "cpu" else _MOST_SCRATCH
    most -= pass_scratch(kind.backend, kind.device, kind.dtype, kind.width) * (kind.device.type != "cpu")
    # An exchange holds up to four copies.
    each = kind.matrix_bytes() * (4 if kind.mesh else 1) + kind.iteration_bytes() / kind.copies()
    room = limit = max(int(most / each), 1) * kind.height
    batch: _Batch = []
    for part, run in runs:
        rows = max(run.shares, default=run.height)
        while run.count:
            if room < rows:
                yield batch
                batch, room = [], limit
            taken, run = run.cut(min(run.count, room // rows))
            batch.append((part, taken))
            room -= taken.count * rows
    yield batch


def _scratch(kind: _Kind, batch: _Batch) -> int:
    rows, count = sum(run.rows for _, run in batch), sum(run.count for _, run in batch)
    held = rows * kind.width * kind.dtype.itemsize
    if kind.mesh:
        count = -(-count // len(batch[0][1].shares))
        held += 3 * count * kind.matrix_bytes()
    longest = max(run.rows for _, run in batch)
    passes = pass_scratch(kind.backend, kind.device, kind.dtype, kind.width, longest)
    return held + -(-count // kind.copies()) * kind.iteration_bytes() + passes
