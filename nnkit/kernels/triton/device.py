"""Device functions that every family uses."""

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The interpreter truncates to bfloat16 and multiplies bfloat16 matrices wrongly, so both are spelt out for it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as float32, with zeros where masked."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of DTYPE."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        result = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def narrow_for_reuse(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`narrow`, for a value that more arithmetic follows.

    There the compiler would convert one value at a time, at a quarter of the rate of the paired
    instruction, and redo all that led to it in a matrix operand's layout. Marking it impure stops that.
    On Blackwell it stays pure: the pipeliner moves it to an earlier stage there, and cannot predicate a side effect.
    """
    if not INTERPRETED and tl.bfloat16 == DTYPE and target_info.is_cuda():
        PURE: tl.constexpr = target_info.cuda_capability_geq(10, 0)
        result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [value], tl.bfloat16, PURE, 2)
    else:
        result = narrow(value, DTYPE)
    return result


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(value, pointers.dtype.element_ty), mask)


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A tile's row numbers [ROWS, 1], in int64 so that offsets can pass 2³¹."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def own_rows(rows: int, ROWS: tl.constexpr) -> tl.tuple:
    """This program's row numbers [ROWS, 1], and which exist. The others repeat the last, so that loads need no mask."""
    row = tile_rows(tl.program_id(0), ROWS)
    return tl.minimum(row, rows - 1), row < rows


@triton.jit
def own_tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Row [ROWS, 1] and column [1, COLUMNS] numbers, on a flat grid with one program per tile."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    return tile_rows(program // BLOCKS, ROWS), program % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def loop_bound(count: tl.tensor) -> tl.tensor:
    """`loop_count`, for a count that the device computes."""
    return count.handle.data.item() if INTERPRETED else count


@triton.jit
def await_inputs() -> None:
    """The first step of a kernel that is launched with `overlapped`, or that precedes one."""
    if not INTERPRETED and target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        # Started beside a later wave, the next kernel's programs would crowd on the multiprocessors that finish first.
        if tl.num_programs(0) <= 512:
            gdc_launch_dependents()


@triton.jit
def admit_neighbour() -> None:
    """Let the next kernel run beside this one, if that is launched with `overlapped` and calls `outlast_neighbour`."""
    if not INTERPRETED and target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def outlast_neighbour() -> None:
    """The last step of a kernel that runs beside the one before it. Later work then follows both."""
    # Only one program waits, since each that does holds its place on a multiprocessor.
    if not INTERPRETED and target_info.cuda_capability_geq(9, 0):  # noqa: SIM102 (resolved at compile time)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()


@triton.jit
def lane_sums(values: tl.tensor) -> tl.tensor:
    """Sum each 8 neighbours of a row. One thread holds them, so this needs no shuffle."""
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 8, 8)), 2)


@triton.jit
def order_key(score: tl.tensor) -> tl.tensor:
    """An int32 in the order of the scores, since only integers have a one-instruction maximum over a warp.

    NaN gets the key of +inf, and -0 that of 0.
    """
    bits = tl.where(score < float("inf"), score, float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(2**31) - bits, bits)


@triton.jit
def from_order_key(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, -(2**31) - key, key).to(tl.float32, bitcast=True)


@triton.jit
def registers(chunk: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """A chunk [ROWS, LANES·VECTOR] as VECTOR tensors [ROWS, LANES]."""
    if VECTOR == 1:
        parts = (chunk,)
    elif VECTOR == 2:
        first, second = tl.split(tl.reshape(chunk, (chunk.shape[0], chunk.shape[1] // 2, 2)))
        parts = (first, second)
    else:
        even, odd = tl.split(tl.reshape(chunk, (chunk.shape[0], chunk.shape[1] // 4, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        parts = (first, second, third, fourth)
    return parts


@triton.jit
def sigmoid(logit: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1.0 + tl.exp(-logit))


@triton.jit
def quick_sigmoid(logit: tl.tensor) -> tl.tensor:
    """Within a few float32 ulps. Flushing subnormals takes it from 12 instructions to 4."""
    if not INTERPRETED and target_info.is_cuda():
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        result = tl.inline_asm_elementwise(code, "=f,f", [logit * -1.4426950408889634], tl.float32, True, 1)
    else:
        result = tl.sigmoid(logit)
    return result
