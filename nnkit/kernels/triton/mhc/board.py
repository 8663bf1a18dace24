"""A board in device memory, through which the programs of one launch hand each other partial sums.

It starts blank, all bits set, and a value is its own flag, so neither side needs a fence. A reader peeks early, does
other work, and reads again only if something was blank. The launch must be cooperative: then all its programs run at
once, and every wait ends.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _reading(count: int, stride: int, again: bool) -> tuple[str, str]:
    """PTX and its constraints. The operands are the values, their address, and a mask or else the values so far."""
    loads = "".join(f"@p ld.relaxed.gpu.global.b32 ${i}, [${count}+{4 * stride * i}];" for i in range(count))
    if again:
        highest = "".join(f"max.u32 top, top, ${i};" for i in range(count))
        # Starting from the clock keeps ptxas from moving the check up, to where it would wait for the loads.
        check = f"mov.u32 top, %clock; shr.u32 top, top, 1; {highest} setp.eq.u32 p, top, 0xffffffff; @!p bra done;"
        code = f"{{.reg .pred p; .reg .b32 top; check: {check} {loads} bra check; done:}}"
        return code, "=r," * count + "l," + ",".join(map(str, range(count)))
    zeros = "".join(f"mov.b32 ${i}, 0;" for i in range(count))
    return f"{{.reg .pred p; setp.ne.u32 p, ${count + 1}, 0; {zeros} {loads}}}", "=&r," * count + "l,r"


@triton.constexpr_function
def _words(count: int) -> tuple[tl.dtype, ...]:
    return (tl.int32,) * count


@triton.jit
def pin(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Put float32 values on the board. A NaN with the bits of a blank becomes another NaN."""
    code: tl.constexpr = (
        "{.reg .pred p; setp.ne.u32 p, $3, 0; min.u32 $0, $2, 0xfffffffe; @p st.relaxed.gpu.global.b32 [$1], $0;}"
    )
    operands = (pointers, values.to(tl.int32, bitcast=True), mask.to(tl.int32))
    tl.inline_asm_elementwise(code, "=&r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def peek(pointers: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    """Start to read COUNT values from each pointer, or zeros where masked."""
    ASM: tl.constexpr = _reading(COUNT, STRIDE, False)
    return tl.inline_asm_elementwise(ASM[0], ASM[1], (pointers, mask.to(tl.int32)), _words(COUNT), False, 1)


@triton.jit
def await_sum(seen: tl.tuple, pointers: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """The sum, in order, of what `peek` gave, once none is blank. In PTX each thread can loop on its own."""
    ASM: tl.constexpr = _reading(len(seen), STRIDE, True)
    seen = tl.inline_asm_elementwise(ASM[0], ASM[1], (pointers,) + seen, _words(len(seen)), False, 1)
    total = seen[0].to(tl.float32, bitcast=True)
    for i in tl.static_range(1, len(seen)):
        total += seen[i].to(tl.float32, bitcast=True)
    return total
