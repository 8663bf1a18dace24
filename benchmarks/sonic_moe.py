"""SonicMoE's experts, without its router. Its products are quack's, whose tuner is replaced by a shorter one.

quack would compile up to 22 tilings of each of six products, at seconds apiece. Here eight compile side by side, each
in a process that fills quack's disk cache. Every timed job then chooses among them anew, with the device to itself.
"""

import contextlib
import functools
import gc
import math
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.workload import Step
from tests.cases import CASES
from tests.cases.case import Maker

# Rows, columns, whether two warpgroups take turns, and programs to a cluster. Every product takes the first.
TILINGS = [
    (128, 192, True, 2),
    (128, 256, False, 2),
    (256, 128, False, 2),
    (256, 192, False, 2),
    (128, 128, True, 2),
    (192, 128, True, 2),
    (128, 256, False, 1),
    (256, 128, False, 1),
]
# For the Triton kernel that sums a token's rows: columns, rows and warps.
_SUM_TILES = [(512, 8, 4), (1024, 1, 4), (1024, 2, 4), (2048, 1, 4), (2048, 2, 4), (2048, 8, 8)]
_COMPILE_S = 110
# Set while others use the device: the one tiling to run, untimed.
_compiled_tiling: int | None = None


def _runs(product: Callable[[], Any]) -> bool:
    try:
        product()
    except Exception:
        traceback.print_exc()
        return False
    return True


def _milliseconds(product: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(product, warmup=5, rep=25, return_mode="median") if _runs(product) else math.inf


def _choose(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    offered = {}
    for config in tuner.prune_configs(kwargs):
        if not (tile := config.kwargs["config"]).swap_ab:
            offered[tile.tile_m, tile.tile_n, tile.pingpong, tile.cluster_m] = config

    def product(config: Any) -> Callable[[], Any]:
        return lambda: tuner.fn(*args, **kwargs, **config.all_kwargs())

    if _compiled_tiling is None:
        return min((offered[each] for each in TILINGS if each in offered), key=lambda one: _milliseconds(product(one)))
    config = offered.get(TILINGS[_compiled_tiling])
    return config if config is not None and _runs(product(config)) else offered[TILINGS[0]]


def _tune_anew() -> None:
    """Drops every earlier choice, which may have been made on a shared device or for another load."""
    from quack.autotuner import Autotuner
    from quack.epilogue.frontend import EpiMod
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as sums

    chosen = {}

    def call(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        shapes = [each.shape for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        key = (id(tuner), *map(kwargs.get, tuner.keys), *shapes)
        if key not in chosen:
            chosen[key] = _choose(tuner, args, kwargs)
        tuner.best_config = chosen[key]
        return tuner.fn(*args, **kwargs, **chosen[key].all_kwargs())

    Autotuner.__call__ = call
    # A product with a fused epilogue replays its first launch without asking the tuner.
    for each in gc.get_objects():
        if issubclass(type(each), EpiMod):
            each._call_cache.clear()
    sums.configs = [
        each for each in sums.configs if (each.kwargs["BLOCK_H"], each.kwargs["BLOCK_K"], each.num_warps) in _SUM_TILES
    ]
    sums.cache.clear()


def step(arguments: dict[str, Any], training: bool) -> Step:
    """Forward always keeps what backward needs."""
    # Its compiler reads this on import.
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
    from sonicmoe import functional as sonic

    _tune_anew()
    x, weights, indices = arguments["x"], arguments["weights"].float(), arguments["indices"].int()
    (tokens, top_k), slots, experts = indices.shape, indices.numel(), len(arguments["down_proj"])
    # The gate's rows and up's alternate, and experts are the last axis, though still the outermost in memory.
    gate_up = arguments["gate_up_proj"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).permute(1, 2, 0).detach()
    down, swiglu = arguments["down_proj"].permute(1, 2, 0).detach(), sonic.ActivationType.SWIGLU

    def forward() -> Tensor:
        loads, offsets, *order = (indices.new_empty(size) for size in (experts, experts + 1, slots, slots, slots))
        sonic.TC_topk_router_metadata_triton(indices, experts, loads, offsets, *order)
        # No biases, and the same number of experts for every token.
        rest = (*order, None, False, swiglu)
        hidden, pre = sonic._UpProjection.apply(x, gate_up, None, offsets, slots, top_k, *rest, False, False)
        return sonic._DownProjection.apply(hidden, pre, down, None, weights, offsets, tokens, top_k, *rest)

    return Step(forward, [x, gate_up, down, weights] if training else ())


@functools.cache
def _start_compilers() -> tuple[list[subprocess.Popen[bytes]], float]:
    commands = ([sys.executable, "-m", __name__, str(tiling)] for tiling in range(1, len(TILINGS)))
    return [subprocess.Popen(each, stdin=subprocess.DEVNULL) for each in commands], time.monotonic() + _COMPILE_S


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """This process compiles the first tiling. What the others leave undone, the first timed job compiles."""
    compilers, deadline = _start_compilers()
    try:
        with mock.patch(f"{__name__}._compiled_tiling", 0):
            yield
    finally:
        for compiler in compilers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                compiler.wait(deadline - time.monotonic())
            compiler.kill()
            compiler.wait()


if __name__ == "__main__":
    # quack's kernels serve any sizes.
    _compiled_tiling, _make = int(sys.argv[1]), Maker((2048,), torch.bfloat16, torch.device("cuda"))
    step(CASES["moe_experts"].inputs(_make, 2048, 768, 16, 8, load="uniform"), training=True)()
