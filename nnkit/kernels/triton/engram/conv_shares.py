"""Sums over a row that several running programs hold, without a second pass.

Each program posts its share of two sums on a board in device memory, and reads the others' a few steps later. A share
is one int64 and its own flag, so nothing needs a fence. Nothing guarantees that a row's programs run at the same
time, so a program waits only while its patience lasts. Then it asks to run again, in a later launch.
"""

import triton
import triton.language as tl
from nnkit.kernels.triton.device import INTERPRETED
from triton.language import target_info

# What the board is filled with. These bits are two NaNs, so a share that happens to have them still counts right.
MISSING = tl.constexpr(-1)
# How often a missing share is read again, which takes some milliseconds.
PATIENCE = tl.constexpr(4096)
# In assembly, since a loop in Triton would need barriers and would stop the enclosing loop's pipelining.
# A warp waits as one, which keeps the code after it free of divergence. It makes the request itself, because the
# compiler may give several threads a copy of one share.
_POLL = tl.constexpr("""{
    .reg .pred missing, any, patient;
    .reg .b32 left;
    mov.b64 $0, $1;
    mov.b32 left, $3;
  poll:
    setp.eq.s64 missing, $0, -1;
    setp.gt.and.s32 patient, left, 0, missing;
    vote.sync.any.pred any, patient, -1;
    @!any bra.uni done;
    sub.s32 left, left, 1;
    @missing ld.relaxed.gpu.global.b64 $0, [$2];
    bra.uni poll;
  done:
    @missing st.global.b64 [$4], 0;
}""")


@triton.jit
def as_share(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return first.to(tl.uint32, bitcast=True).to(tl.int64) | second.to(tl.uint32, bitcast=True).to(tl.int64) << 32


@triton.jit
def sum_shares(shares: tl.tensor, pointers: tl.tensor, patience: tl.tensor, request_ptr: tl.tensor) -> tl.tuple:
    """Both sums over the last axis, once the missing `shares` have come; and the patience, 0 where one has not.

    To run again, a program writes 0 to `request_ptr`. On AMD's GPUs none waits, and all run again.
    """
    if not INTERPRETED and target_info.is_cuda():
        arguments = (shares, pointers, patience, request_ptr)
        shares = tl.inline_asm_elementwise(_POLL, "=&l,l,l,r,l", arguments, tl.int64, False, 1)
    else:
        tl.store(request_ptr, 0, tl.max((shares == MISSING).to(tl.int32)) != 0 if INTERPRETED else None)
    first = tl.sum(shares.to(tl.int32).to(tl.float32, bitcast=True), 2, keep_dims=True)
    second = tl.sum((shares >> 32).to(tl.int32).to(tl.float32, bitcast=True), 2, keep_dims=True)
    return first, second, tl.where(shares == MISSING, 0, patience)
