"""What a kernel's body is written with: the team of threads that shares a row, and views of that row."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import tilelang.language.common as T
from nnkit.kernels.tilelang.plan import EXCHANGED, WARP, Plan
from tilelang.language.eager.builder import Builder

# A value of the device program, and an array in a thread's registers.
Expr = Any
Local = Any


def _inside(frame: Any) -> Any:
    return Builder.current().with_frame(frame)


class Team:
    """The `lanes` threads that share the kernel's row number `row`, as seen by the thread `lane`.

    Past the last row a team is not `live`: it repeats that row, to take part in exchanges, and stores nothing.
    """

    def __init__(self, plan: Plan, thread: Expr, row: Expr, live: Expr, exchange: Any) -> None:
        self.plan, self.thread, self.row, self.live, self.exchange = plan, thread, row, live, exchange
        self.lanes, self.vector, self.lane = plan.lanes, plan.vector, thread % plan.lanes

    def columns(self, width: int) -> Iterator[Expr]:
        """Loops over this thread's columns of `width`, giving the first of each `vector`. The tail is masked."""
        stride = self.lanes * self.vector
        with _inside(T.serial(-(-width // stride))) as step:
            yield from self._below(step * stride + self.lane * self.vector, width, stride)

    def slots(self, count: int) -> int:
        """The most items that a thread has of `count`."""
        return -(-count // self.lanes)

    def items(self, count: int) -> Iterator[tuple[Expr, Expr]]:
        """Loops over this thread's items of `count`, giving each one's slot in the thread, and its number."""
        with _inside((T.unroll if self.lanes > 1 else T.serial)(self.slots(count))) as slot:
            for item in self._below(slot * self.lanes + self.lane, count, self.lanes):
                yield slot, item

    def _below(self, index: Expr, end: int, stride: int) -> Iterator[Expr]:
        if end % stride == 0:
            yield index
            return
        with _inside(T.If(index < end)), _inside(T.Then()):
            yield index

    def cells(self, parts: int) -> Iterator[tuple[Expr, Expr]]:
        """Loops over an array that `Row.load` gives, or `empty` makes."""
        with _inside(T.unroll(parts)) as part, _inside(T.unroll(self.vector)) as cell:
            yield part, cell

    def empty(self, parts: int = 1) -> Local:
        return T.alloc_local((parts, self.vector), "float32")

    def sum(self, values: Local) -> None:
        """Replaces each of a thread's `values` by the team's total, which has the same bits in every thread."""
        self.reduce(values, operator.add)

    def reduce(self, values: Local, combine: Callable[[Expr, Expr], Expr]) -> None:
        """`sum` with another operation. In a team of several warps, the values are float32."""
        _across_lanes(self, values, 0, int(values.shape[0]), min(self.lanes, WARP), combine)
        for first in range(0, int(values.shape[0]) if self.lanes > WARP else 0, EXCHANGED):
            _across_warps(self, values, first, min(int(values.shape[0]) - first, EXCHANGED), combine)

    def shuffle(self, value: Expr, distance: int) -> Expr:
        if self.plan.dialect.name == "ascend":
            return T.call_extern(value.dtype, "asc_shfl_xor", value, distance)
        return T.call_extern(value.dtype, "__shfl_xor_sync", T.uint32(2**32 - 1), value, distance)


@T.macro
def _across_lanes(team: Team, values: Local, first: int, count: int, lanes: int, combine: Any) -> None:
    for distance in [1 << bit for bit in range(lanes.bit_length() - 1)]:
        for at in T.unroll(first, first + count):
            other = team.shuffle(values[at], distance)
            values[at] = combine(values[at], other)


@T.macro
def _across_warps(team: Team, values: Local, first: int, count: int, combine: Any) -> None:
    warps = team.lanes // WARP
    if team.thread % WARP == 0:
        for at in T.unroll(count):
            team.exchange[team.thread // WARP * EXCHANGED + at] = values[first + at]
    T.sync_threads()
    for at in T.unroll(count):
        values[first + at] = team.exchange[(team.thread // team.lanes * warps + team.lane % warps) * EXCHANGED + at]
    T.sync_threads()
    _across_lanes(team, values, first, count, warps, combine)


class Row:
    """A team's row of an operand, wherever it is held. Floats come out as float32, and round once on the way in."""

    def __init__(self, team: Team, buffer: Any, *row: Expr) -> None:
        self.team, self.buffer, self.row = team, buffer, row
        self.dtype = str(buffer.dtype)

    def __getitem__(self, column: Expr) -> Expr:
        value = self.buffer[(*self.row, column)]
        return T.cast(value, "float32") if "float" in self.dtype else value

    def __setitem__(self, column: Expr, value: Expr) -> None:
        with _inside(T.If(self.team.live)), _inside(T.Then()):
            T.buffer_store(self.buffer, T.cast(value, self.dtype), [*self.row, column])

    def load(self, column: Expr, parts: int = 1, stride: int = 0) -> Local:
        """An array [parts, vector] of the elements from `column`, `column + stride` and so on."""
        return self.gather(lambda part: part * stride + column, parts)

    def gather(self, start: Callable[[Expr], Expr], parts: int, length: int = 0) -> Local:
        """An array [parts, length or vector] of the elements from each `start(part)`, a multiple of that length."""
        if not length:
            return _gather(self, start, parts, self.team.vector, self.team.vector)
        widest = max(8 * self.team.plan.dialect.vector_bytes // self.buffer.dtype.bits, 1)
        return _gather(self, start, parts, length, math.gcd(length, widest))

    def store(self, column: Expr, values: Local, stride: int = 0) -> None:
        _store(self, column, values, stride)


@T.macro
def _gather(row: Row, start: Callable[[Expr], Expr], parts: int, length: int, vector: int) -> Local:
    stored, values = T.alloc_local((parts, length), row.dtype), T.alloc_local((parts, length), "float32")
    for part in T.unroll(parts):
        for first in list(range(0, length, vector)):
            for cell in T.vectorized(vector):
                stored[part, first + cell] = row.buffer[(*row.row, start(part) + first + cell)]
    for part in T.unroll(parts):
        for cell in T.unroll(length):
            values[part, cell] = T.cast(stored[part, cell], "float32")
    return values


@T.macro
def _store(row: Row, column: Expr, values: Local, stride: int) -> None:
    parts = int(values.shape[0])
    rounded = T.alloc_local((parts, row.team.vector), row.dtype)
    for part, cell in row.team.cells(parts):
        rounded[part, cell] = T.cast(values[part, cell], row.dtype)
    if row.team.live:
        for part in T.unroll(parts):
            for cell in T.vectorized(row.team.vector):
                row.buffer[(*row.row, part * stride + column + cell)] = rounded[part, cell]


@T.macro
def filled(count: int, value: Expr = 0.0, dtype: str = "float32") -> Local:
    values = T.alloc_local((count,), dtype)
    for at in T.unroll(count):
        values[at] = value
    return values


def sigmoid(value: Expr) -> Expr:
    return 1.0 / (1.0 + T.exp(-value))


def magnitude(value: Expr) -> Expr:
    """`T.abs`, which the cpu dialect lacks."""
    return T.Select(value < 0.0, -value, value)
