"""Chooses and launches the Gluon kernels, which save a pass over four bfloat16 streams in each direction on Hopper.

fn fits on the chip only when split by columns among programs, but the mix needs sums over whole tokens. So the programs
exchange those through a board. Triton's own pipeline cannot keep a tile while they do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnkit.kernels.triton.partial_sums import sum_partials
from nnkit.kernels.triton.tiles import FUSING, cdiv, hardware, has_peers

_OPTIONS = {"num_warps": 8, "launch_cooperative_grid": True, **FUSING}
# Streams of up to so many values stay in L2 for a second pass, which beats blanking a board.
_CACHED = 2**24


def takes(x: Tensor) -> bool:
    (streams, width), found = x.shape[-2:], hardware(x.device)
    fits = x.dtype == torch.bfloat16 and streams == 4 and width % 512 == 0 and 1024 <= width <= 8192
    return fits and found.has_gluon and width // 128 <= found.multiprocessors and not has_peers()


def _grid(x: Tensor, columns: int, occupancy: int = 1) -> tuple[int, int, int]:
    """The splits of the width, the programs that share each, and their turns. All must fit on the device at once."""
    splits, tiles = x.shape[-1] // columns, cdiv(x.shape[:-2].numel(), 16)
    programs = max(min(hardware(x.device).multiprocessors * occupancy // splits, tiles), 1)
    return splits, programs, cdiv(tiles, programs)


def _blank_board(like: Tensor, size: int) -> Tensor:
    return like.new_full((size,), -1, dtype=torch.int32).view(torch.float32)


def project_and_mix(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, norm_eps: float, mixed: Tensor, update: Any
) -> tuple[Tensor, int]:
    """Returns the partial sums of `project`, and how many tokens it has left unmixed: all or none."""
    # Gluon's names change between versions, so only one that will run it imports it.
    from nnkit.kernels.triton.mhc.hopper_forward import _project_and_mix_on_hopper

    (splits, programs, turns), tokens = _grid(x, 256), x.shape[:-2].numel()
    partials, mixed_tokens = fn.new_empty(tokens, splits, len(fn) + 1), tokens if x.numel() > _CACHED else 0
    board = _blank_board(fn, tokens * splits * 5) if mixed_tokens else partials
    _project_and_mix_on_hopper[(splits, programs)](
        *(x, fn, scale, base, partials, board, mixed, *(update or (None,) * 4)),
        *(tokens, mixed_tokens, turns, eps, norm_eps, x.shape[-1], len(fn)),
        **_OPTIONS,
    )
    return partials, tokens - mixed_tokens


def backward_grid(x: Tensor, is_head: bool) -> tuple[int, int, int]:
    # A head's programs are small enough for two to share a multiprocessor, and each fills the other's waits.
    return _grid(x, 128, 2 if is_head else 1)


def project_backward(
    inputs: Sequence[Any], stats: Tensor, scale: Tensor, base: Tensor, grad_x: Tensor, grad_fn: Tensor, sums: Tensor
) -> None:
    """`inputs` are those of the plain kernel, less all that follows from the gradient of pre.

    `sums`, a row for each program that shares a split, receives that part of the gradients of base and scale.
    """
    from nnkit.kernels.triton.mhc.hopper_backward import _project_backward_on_hopper

    is_head, tokens = inputs[-1] is None, grad_x.shape[:-2].numel()
    splits, programs, turns = backward_grid(grad_x, is_head)
    partials, board = grad_fn.new_empty(programs, *grad_fn.shape), _blank_board(grad_fn, tokens * splits * 4)
    _project_backward_on_hopper[(splits, programs)](
        *(*inputs, stats, scale, base, grad_x, partials, sums, board, tokens, turns, grad_x.shape[-1], len(grad_fn)),
        maxnreg=128 if is_head else None,
        **_OPTIONS,
    )
    sum_partials(partials, grad_fn)
