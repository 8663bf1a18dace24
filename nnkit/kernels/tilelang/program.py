"""Wraps a kernel's body in the persistent program that feeds it rows."""

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any

import tilelang.language.common as T
from nnkit.kernels.tilelang.operands import Slot
from nnkit.kernels.tilelang.plan import ROW_ROLES, WARP, Plan
from nnkit.kernels.tilelang.team import Expr, Row, Team
from tilelang.language.eager.builder import Builder

# The parameter that gives the rows where no operand's shape does.
ROW_COUNT = "row_count"


def _dtype(slot: Slot) -> str:
    return str(slot.dtype).removeprefix("torch.")


class _Program:
    """Declares the parameters: the count of programs, then one for each slot."""

    def __init__(self, plan: Plan, slots: Mapping[str, Slot], builder: Builder) -> None:
        self.plan, self.slots = plan, {name: slot for name, slot in slots.items() if name != ROW_COUNT}
        self.language: Any = importlib.import_module(f"tilelang.{plan.dialect.name}.language")
        self.rows, self.programs = T.dynamic("rows", "int64"), builder.arg("programs", T.int32())
        self.given = {name: builder.arg(name, self._parameter(name, slot)) for name, slot in slots.items()}
        self.rows = self.given.get(ROW_COUNT, self.rows)
        self.held: dict[str, Any] = {}
        self.exchange = None

    def _parameter(self, name: str, slot: Slot) -> Any:
        if slot.role == "number":
            return T.dtype(_dtype(slot))()
        count = self.rows if slot.role in ROW_ROLES else T.dynamic(f"{name}_count", "int64")
        return T.Tensor((count,) if slot.role == "whole" else (count, slot.size), _dtype(slot))

    def grid(self) -> Any:
        threads = {"threads": self.plan.threads} if self.plan.dialect.name == "cuda" else {}
        return self.language.Kernel(self.programs, **threads)

    def threaded(self) -> Any:
        """Ascend has threads only inside a vector function. Elsewhere they are the whole program."""
        if self.plan.dialect.name == "ascend":
            return self.language.SimtVF(threads=self.plan.threads)
        return contextlib.nullcontext()

    def thread(self) -> Expr:
        return T.int32(0) if self.plan.dialect.name == "cpu" else self.language.get_thread_binding()

    def allocate(self) -> None:
        for name in self.plan.on_chip:
            slot = self.slots[name]
            self.held[name] = self.language.alloc_shared((self.plan.teams, slot.size), _dtype(slot))
        if self.plan.lanes > WARP:
            self.exchange = self.language.alloc_shared((self.plan.exchange_size,), "float32")

    def steps(self, count: Expr) -> Any:
        """The loop over a program's tiles. Left to itself, Ascend's scheduler would choose how much buffer to take."""
        if self.plan.dialect.name != "ascend":
            return T.serial(count)
        copied = [self.held[name] for name in self.named(*ROW_ROLES) if name in self.held]
        single = dict.fromkeys([*self.held.values(), *(() if self.exchange is None else (self.exchange,))], 1)
        if single:
            self.language.annotate_buffer_versions(single | dict.fromkeys(copied, self.plan.versions))
        if self.plan.versions == 1:
            return T.serial(count)
        # Its analysis cannot tell that the body writes every element of an output.
        return T.Pipelined(count, num_stages=2, annotations={"multi_buffer_eligible": copied})

    def named(self, *roles: str) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.role in roles]

    def view(self, name: str, team: Team, program: Expr, position: Expr) -> Any:
        """The body's argument `name`. `position` is that of the team's row in its tile."""
        role, own = self.slots[name].role, team.thread // team.lanes
        if role == "number":
            return self.given[name]
        if role == "whole":
            return Row(team, self.given[name])
        if name in self.held:
            return Row(team, self.held[name], own if role == "sums" else position)
        return Row(team, self.given[name], program * self.plan.teams + own if role == "sums" else team.row)


@T.macro
def _settle_sums(self: _Program, program: Expr, clear: bool) -> None:
    """Clears the sums, or writes out those that are on chip."""
    for name in [name for name in self.named("sums") if clear or name in self.held]:
        with self.threaded():
            team = Team(self.plan._replace(vector=1), self.thread(), None, T.bool(True), None)
            sums = self.view(name, team, program, None)
            # Other threads may own these columns in the body.
            if team.lanes > 1:
                T.sync_threads()
            for column in team.columns(self.slots[name].size):
                if clear:
                    sums[column] = 0.0
                else:
                    self.given[name][program * self.plan.teams + team.thread // team.lanes, column] = sums[column]
            if team.lanes > 1:
                T.sync_threads()


@T.macro
def _persist(self: _Program, body: Any, constants: Mapping[str, Any]) -> None:
    teams = self.plan.teams
    with self.grid() as program:
        if self.plan.dialect.name == "cuda" and self.plan.resident > 1:
            self.language.annotate_min_blocks_per_sm(self.plan.resident)
        self.allocate()
        _settle_sums(self, program, True)
        # The programs take turns over the tiles, and there are no more programs than tiles.
        steps = T.cast(T.truncdiv(T.truncdiv(self.rows - 1, teams) - program, self.programs) + 1, "int32")
        for step in self.steps(steps):
            first = (T.cast(step, "int64") * self.programs + program) * teams
            # Ascend leaves the rest of a partly copied buffer as it was, so a tail's teams must not read there.
            count = T.cast(T.min(self.rows - first, teams), "int32") if teams > 1 else 1
            for name in [name for name in self.named("reads", "updates") if name in self.held]:
                self.language.copy(self.given[name][first : first + count, :], self.held[name][0:count, :])
            with self.threaded():
                # As variables. Inlined into every index, these would keep TileLang's prover busy for seconds.
                position, row, live = T.alloc_var("int32"), T.alloc_var("int64"), T.alloc_var("int32")
                live = T.cast(self.thread() // self.plan.lanes < count, "int32")
                position = T.min(self.thread() // self.plan.lanes, count - 1)
                row = first + position
                team = Team(self.plan, self.thread(), row, live != 0 if teams > 1 else T.bool(True), self.exchange)
                body(team, **{name: self.view(name, team, program, position) for name in self.slots}, **constants)
            for name in [name for name in self.named("writes", "updates") if name in self.held]:
                self.language.copy(self.held[name][0:count, :], self.given[name][first : first + count, :])
        _settle_sums(self, program, False)


def build(body: Any, plan: Plan, slots: Mapping[str, Slot], constants: Mapping[str, Any]) -> Any:
    """The PrimFunc that runs the macro `body(team, **arguments)` on every row.

    `T.prim_func` wants its parameters written out, and these vary with the call.
    """
    builder = Builder()
    with builder.prim_func(body.name.lstrip("_")):
        _persist(_Program(plan, slots, builder), body, constants)
    return builder.get()
