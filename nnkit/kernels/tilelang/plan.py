"""Lays a kernel out for a dialect: how many threads share a row, and which operands are held on chip."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from nnkit.kernels.tilelang import limits
from nnkit.kernels.tilelang.operands import Slot

WARP = 32
# A team of several warps exchanges this many values at a time.
EXCHANGED = 8
ROW_ROLES = ("reads", "writes", "updates")


class Dialect(NamedTuple):
    name: str
    threads: int
    # The columns of a wide row that one thread takes, and the bytes that it loads at once.
    columns_per_thread: int
    vector_bytes: int
    on_chip_bytes: int
    programs_per_core: int
    # Rows of such a size in bytes are copied on chip, if they fit. Others are reached in device memory.
    copies_multiples_of: int | None = None


DIALECTS = {
    # 512 threads have 64 registers each.
    "npu": Dialect("ascend", 512, 8, 0, limits.SIMT_BUFFER_BYTES, 1, limits.COPY_ALIGNMENT),
    # The smallest cards have 99 KiB of shared memory.
    "cuda": Dialect("cuda", 256, 32, 16, 96 * 1024, 16),
    "cpu": Dialect("cpu", 1, 1, 0, 0, 1),
}


class Split(NamedTuple):
    """The `width` columns that a row's threads share. With a `dtype` they are data in bulk, else a few items."""

    width: int = 1
    dtype: torch.dtype | None = None
    most_lanes: int = limits.SIMT_THREADS
    # The CUDA compiler holds back registers, so that a multiprocessor can run this many programs at once.
    resident: int = 1


class Plan(NamedTuple):
    """A program has `teams` teams of `lanes` threads. In each step, a team takes a row."""

    dialect: Dialect
    teams: int
    lanes: int
    vector: int
    on_chip: tuple[str, ...]
    # With 2, one step's copies overlap another's arithmetic.
    versions: int
    resident: int

    @property
    def threads(self) -> int:
        return self.teams * self.lanes

    @property
    def exchange_size(self) -> int:
        return self.threads // WARP * EXCHANGED if self.lanes > WARP else 0


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _padded(size: int) -> int:
    return -(-size // limits.COPY_ALIGNMENT) * limits.COPY_ALIGNMENT


def make_plan(dialect: Dialect, split: Split, slots: Mapping[str, Slot]) -> Plan:
    """The row count plays no part, so it compiles nothing and leaves a row's sums in the same order."""
    vector, threads, summed = 1, dialect.threads, [name for name, slot in slots.items() if slot.role == "sums"]
    if split.dtype is None:
        lanes = min(_power_of_two(split.width), WARP, threads)
        if dialect.name == "cuda" and lanes == 1:
            # At a thread a row, larger programs would leave most multiprocessors idle.
            threads = 2 * WARP
    else:
        vector = min(max(dialect.vector_bytes // split.dtype.itemsize, 1), split.width & -split.width)
        # Each team has sums of its own, so a kernel with sums takes fewer and larger teams.
        shares = -(-split.width // dialect.columns_per_thread) * (2 if summed else 1)
        lanes = min(_power_of_two(shares), threads, split.most_lanes)
    plan = Plan(dialect, threads // lanes, lanes, vector, (), 1, split.resident)

    unit = dialect.copies_multiples_of
    copied = [name for name, slot in slots.items() if unit and slot.role in ROW_ROLES and slot.row_bytes % unit == 0]
    free, on_chip = dialect.on_chip_bytes - 4 * plan.exchange_size, []
    for name in summed + copied:
        if (size := _padded(plan.teams * slots[name].row_bytes)) <= free:
            free -= size
            on_chip.append(name)
    second_version = sum(plan.teams * slots[name].row_bytes for name in copied if name in on_chip)
    return plan._replace(on_chip=tuple(on_chip), versions=2 if 0 < second_version <= free else 1)
