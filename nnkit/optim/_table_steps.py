"""The Sinkhorn rule's part in a step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nnkit import _checks as check
from nnkit._rehearsal import foreseen
from nnkit._shards import first_row, is_distributed, local_part, rows_like
from nnkit.functional.sinkhorn.momentum_update import MOMENTUM_DTYPES
from nnkit.functional.sinkhorn.update import Rule, check_rule, check_update_tensors
from nnkit.modules._host_memory import can_pin
from nnkit.ops.engram.sparse_rows import has_sparse_rows, merge_rows
from nnkit.ops.sinkhorn.sparse_update import LazyMomentum, StepRows, sparse_scratch, sparse_update
from nnkit.ops.sinkhorn.update import GradNorms, dense_scratch, dense_update, select_update
from nnkit.optim import _sharded as sharded
from nnkit.optim._host_tables import Aside, pinnable, sent_to, staging_device
from nnkit.optim._replicas import Replicas
from nnkit.optim._steps import LAZY_FIELDS, Entry, Steps, check_rounding, dense, take_scratch

# For the momentum of all host tables that a GPU steps.
_MOST_STAGED_BYTES = 2**30


class TableSteps(Steps):
    def __init__(self, entries: list[Entry], replicas: Replicas) -> None:
        super().__init__(entries, replicas)
        tables = [_Table(entry) for entry in entries]
        self.gradients = {table.param: table.norms.rows for table in tables}
        self.states = {table.param: table.state for table in tables}
        self.tables = [table for table in tables if not table.is_staged]
        self.scratch = [(table.device, table.scratch) for table in self.tables]
        staged: dict[torch.device, list[_Table]] = {}
        for table in tables:
            if table.is_staged:
                staged.setdefault(table.device, []).append(table)
        self.staged = [_StagedTables(*each) for each in staged.items()]

    @staticmethod
    def check_settings(group: dict[str, Any]) -> None:
        check_rule(Rule.of(group))
        check.choice("momentum_dtype", group["momentum_dtype"], MOMENTUM_DTYPES)
        check_rounding(group)

    @staticmethod
    def check_parameter(name: str, param: Tensor, group: dict[str, Any]) -> None:
        if param.ndim != 2:
            raise ValueError(
                f"{name}: expected a matrix [rows, width], got shape {list(param.shape)}. "
                "nnkit.split_parameters(model) separates the tables from what another optimizer should train"
            )
        check.tensor(name, param, (..., "width"))
        sharded.check_layout(name, param)

    def surrounding(self) -> list[contextlib.AbstractContextManager[None]]:
        return [tables.running() for tables in self.staged]

    def branch_off(self) -> None:
        for tables in self.staged:
            tables.aside.catch_up()

    def apply(self, finite: Tensor, factor: Tensor | None) -> None:
        for tables in self.staged:
            tables.apply(finite, factor)
        for table in self.tables:
            table.state["step"] += table.apply(finite, factor)


class _StagedTables:
    """The host tables that one GPU steps, in turn. They hold their memory while the other rules take theirs."""

    def __init__(self, device: torch.device, tables: list["_Table"]) -> None:
        self.tables, self.aside, room = tables, Aside(device), _MOST_STAGED_BYTES
        self.coasting = [table.listed.coasting for table in tables if table.listed]
        for rows in self.coasting:
            room -= rows.make_room(room)
        with self.aside.entered():
            # A stream keeps its blocks to itself, so a size that crept up would leave one behind at each step.
            self.spare = take_scratch(device, 2 ** max(table.scratch for table in tables).bit_length())
        self.finite: Tensor | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The momentum sets out before the norm is known. Afterwards the CPU may read and free all that was touched."""
        try:
            self.aside.catch_up()
            with self.aside.entered():
                for rows in self.coasting:
                    rows.stage()
            yield
        finally:
            self.aside.wait()
            with self.aside.entered():
                if self.finite is not None and self.finite:
                    for table in self.tables:
                        table.state["step"] += 1

    def apply(self, finite: Tensor, factor: Tensor | None) -> None:
        self.spare.clear()
        with self.aside.entered():
            for table in self.tables:
                self.finite = table.apply(finite, factor)


class _Table:
    def __init__(self, entry: Entry) -> None:
        param, grad, is_new = entry.param, entry.gradient(), not entry.state
        self.param, self.weight, self.state = param, local_part(param), entry.working_state()
        self.buffer = local_part(self.state["momentum_buffer"])
        check_update_tensors(self.weight, self.weight, self.buffer, None)
        if has_sparse_rows(grad) and not is_distributed(param):
            self.buffer = self.state["momentum_buffer"] = pinnable(self.buffer, param)
        staging = staging_device("sinkhorn_update", param, self.buffer)
        self.device, self.is_staged = staging or self.weight.device, staging is not None
        seed = entry.rounding_seed(self.state["step"], first_row(param))
        self.rule = Rule.of(entry.group, None if seed is None else seed.to(self.device))._replace(lr=entry.rate)

        self.listed, on_host = None, can_pin(param)
        if has_sparse_rows(grad):
            self.lazy = _lazy_momentum(self.state, param, is_new, self.device)
            self.backend = select_update(self.lazy.row_norm, *self.lazy, self.weight, on_host=on_host)
            merged = merge_rows(self.backend, sent_to(self.device, grad) if self.is_staged else grad)
            share = self.rule.tau / max(len(param), 1)
            self.listed = StepRows.of(self.backend, *merged, self.lazy, share, self.is_staged)
            self.norms = self.listed.norms
            self.scratch = sparse_scratch(self.backend, self.weight, self.listed, self.lazy, self.rule)
        else:
            self.grad = dense(grad)
            self.backend = select_update(self.weight, self.grad, self.buffer, on_host=on_host)
            # torch.distributed.checkpoint makes the state by such a step. Its rows need no table of scratch.
            if is_distributed(param) and is_new and not entry.group["lr"] and not self.grad.any():
                self.weight, self.grad, self.buffer = self.weight[:0], self.grad[:0], self.buffer[:0]
            self.norms = GradNorms.of(self.grad)
            self.scratch = dense_scratch(self.backend, self.weight, self.grad, self.buffer, self.rule)

    def apply(self, finite: Tensor, factor: Tensor | None) -> Tensor:
        """Returns `finite`, on the device of the step."""
        finite, shard = finite.to(self.device), sharded.row_shard(self.param)
        if factor is not None:
            factor = factor.to(self.norms.total)
            for each in self.norms if self.listed is None else (self.listed.grad, *self.norms):
                each.mul_(factor)
        if self.listed is None:
            settle_momentum(self.state)
            arguments = (self.weight, self.grad, self.buffer, self.rule, self.norms, finite, shard, factor)
            with foreseen(dense_update, self.backend, *arguments):
                dense_update(self.backend, *arguments)
        else:
            sparse_update(self.backend, self.weight, self.listed, self.lazy, self.rule, finite, shard)
        return finite


def settle_momentum(state: dict[str, Tensor]) -> None:
    """Give the buffer the decay that it is owed. The state loses its lazy fields."""
    if "row_decay" in state:
        buffer = local_part(state["momentum_buffer"])
        buffer.mul_(local_part(state["row_decay"]).to(buffer.device).unsqueeze(1))
        del state["row_decay"], state["row_norm"]


def _lazy_momentum(state: dict[str, Tensor], param: Tensor, is_zero: bool, device: torch.device) -> LazyMomentum:
    """This rank's part of the state, which gains the fields that it lacks. Every step scans those, on `device`."""
    buffer = local_part(state["momentum_buffer"])
    if "row_decay" not in state:
        _, *fields = LazyMomentum.of(buffer, param, is_zero)
        state["row_decay"], state["row_norm"] = (rows_like(field, param) for field in fields)
    if not is_distributed(param):
        state.update({field: state[field].to(device) for field in LAZY_FIELDS})
    return LazyMomentum(buffer, local_part(state["row_decay"]), local_part(state["row_norm"]))
