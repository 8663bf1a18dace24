"""Launch settings: tiles, grids, and what they need to know of the device."""

import functools
from typing import Any, NamedTuple

import torch
from torch import distributed

import triton
import triton.language as tl

# Read once, as Triton reads it when it defines a kernel.
_INTERPRETED = triton.knobs.runtime.interpret
# Whether this Triton has run the tests on a GPU. Only then is anything used that it does not promise to keep.
IS_TESTED_VERSION = triton.__version__.startswith("3.6.")
# Triton 3.10 stops fusing multiply-adds by default, and 3.9 warns of any launch that does not choose.
FUSING = {"enable_fp_fusion": True}
# Launch options that keep a kernel's `tl.device_assert`, which saves the launches of a separate check.
ASSERTING = {"debug": True, "sanitize_overflow": False}


class Tile(NamedTuple):
    """Launch settings. They depend on widths, dtypes and the device, never on the token count."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 1
    # For kernels that loop over tokens: programs per multiprocessor.
    occupancy: int = 1

    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}
        return sizes | FUSING


class Hardware(NamedTuple):
    multiprocessors: int
    # Hopper's 227 KiB of shared memory per program, which the deepest pipelines need. Others have 64 to 163.
    large_shared_memory: bool
    has_tf32: bool
    # The Gluon kernels are written for Hopper alone, and Gluon is experimental.
    has_gluon: bool = False


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type == "meta" and torch.cuda.is_initialized():
        # A rehearsal's tensors stand for the current GPU's.
        device = torch.device("cuda")
    if device.type != "cuda":
        # The interpreter. Two multiprocessors are enough to exercise the partial sums.
        return Hardware(2, large_shared_memory=True, has_tf32=True)
    properties: Any = torch.cuda.get_device_properties(device)
    nvidia = torch.version.hip is None
    large_shared_memory = nvidia and properties.shared_memory_per_block_optin >= 227 * 1024
    has_gluon = nvidia and properties.major == 9 and IS_TESTED_VERSION and not _INTERPRETED
    return Hardware(properties.multi_processor_count, large_shared_memory, nvidia, has_gluon)


def has_peers() -> bool:
    """Whether a collective may hold multiprocessors while it waits for another rank.

    A cooperative launch needs nearly all of them at once, so the two could wait for each other for ever.
    """
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@functools.cache
def overlapped(device: torch.device) -> dict[str, bool]:
    """Launch options that let Hopper start a kernel while the one before ends. It must wait, as `await_inputs` does."""
    return {"launch_pdl": True} if hardware(device).large_shared_memory and not _INTERPRETED else {}


# Triton's own two go through its constexpr machinery, at a few microseconds a call.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


@functools.cache
def row_tile(width: int, columns: int, elements: int, warps: int = 4, stages: int = 1, occupancy: int = 1) -> Tile:
    """A tile of `elements` values and at most `columns` columns. Narrow rows are taken several at a time."""
    columns = min(columns, max(power_of_two(width), 16))
    return Tile(max(elements // columns, 1), columns, warps, stages, occupancy)


def share_rows(rows: int, tile: Tile, device: torch.device, siblings: int = 1) -> tuple[int, Any]:
    """How many programs take turns over `rows`, and how many tiles each takes.

    `siblings` programs work on every tile, each on its own part of it.
    """
    tiles = cdiv(rows, tile.rows)
    programs = max(min(_filling(hardware(device).multiprocessors * tile.occupancy, siblings), tiles), 1)
    return programs, loop_count(cdiv(tiles, programs))


@functools.cache
def _filling(slots: int, siblings: int) -> int:
    """Groups of `siblings` programs for the fewest waves that leave under 5% of the slots idle."""
    waves = next((waves for waves in range(1, 4) if waves * slots % siblings < 0.05 * waves * slots), 4)
    return waves * slots // siblings


def rows_per_program(rows: int, width: int) -> int:
    """One, for kernels that give a row a program. The interpreter's time goes by programs, so it takes many."""
    return max(min(power_of_two(rows), 2**19 // width), 1) if _INTERPRETED else 1


def loop_count(count: int) -> Any:
    """A kernel argument that bounds a loop. Triton 3.6's interpreter fails on a plain int under NumPy 2.4."""
    return tl.constexpr(count) if _INTERPRETED else count
