"""The workloads of int4_gemm and Int4Linear. `tokens` is M, and `width` is N and, rounded up to whole groups, K."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import nnkit
from benchmarks.workload import FORWARD, GRAPH, Grid, Step, Workload, layer_step
from tests.cases.case import Maker

# (N, K) of the attention's input and output projections, and of the feed-forward layer's.
LLAMA_70B = ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672))
LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
GROUP_SIZE = 128


def workloads(tokens: int | None, width: int | None) -> Iterator[Workload]:
    def sizes(n: int, k: int) -> dict[str, Any]:
        return {"n": width, "k": math.ceil(width / GROUP_SIZE) * GROUP_SIZE} if width else {"n": n, "k": k}

    for shape, m in itertools.product(LLAMA_70B + LLAMA_8B, (256, 512, 1024, 2048)):
        yield _product(tokens or m, sizes(*shape))
    calls = [*itertools.product(LLAMA_70B, (1, 8, 32), [GRAPH]), *itertools.product(LLAMA_70B, [1], [FORWARD])]
    for shape, m, mode in [*calls, (LLAMA_70B[0], 2048, GRAPH)]:
        for group_size in (32, GROUP_SIZE, None):
            yield _layer(tokens or m, sizes(*shape) | {"group_size": group_size}, mode)


def _product(m: int, sizes: dict[str, Any]) -> Workload:
    n, k = sizes["n"], sizes["k"]
    return Workload(
        "int4_gemm",
        GRAPH,
        m,
        sizes,
        torch.uint8,
        footprint=2 * (m + n) * k + 8 * m * n,
        build=_product_step,
        # Tiles and splits may follow all three sizes, so it compiles on the very operands, which are small packed.
        grid=Grid(_operands, kernels=("product", m), compile_tokens=m),
        details={"operations": 2 * m * n * k},
    )


def _layer(m: int, sizes: dict[str, Any], mode: str) -> Workload:
    n, k, decoding = sizes["n"], sizes["k"], m <= 32
    return Workload(
        "int4_linear",
        mode,
        m,
        sizes,
        # With many tokens the product sets the pace, not the bytes.
        floor_bytes=n * k // 2 + 2 * m * (n + k) if decoding else None,
        # Converting holds the bfloat16 layer, and float32 copies of it.
        footprint=16 * n * k,
        decoding=decoding,
        build=_layer_step,
        grid=Grid(_layer_and_input, kernels=(m, sizes["group_size"]), compile_tokens=m),
    )


def _operands(workload: Workload, device: torch.device) -> dict[str, Any]:
    generator = torch.Generator(device).manual_seed(0)
    return {
        name: torch.randint(
            256, (rows, workload.sizes["k"] // 2), dtype=torch.uint8, device=device, generator=generator
        )
        for name, rows in (("a_packed", workload.tokens), ("b_packed", workload.sizes["n"]))
    }


def _layer_and_input(workload: Workload, device: torch.device) -> dict[str, Any]:
    n, k = workload.sizes["n"], workload.sizes["k"]
    linear = nn.Linear(k, n, bias=False, device=device, dtype=workload.dtype)
    return {"linear": linear, "x": Maker((workload.tokens,), workload.dtype, device).activation(k)}


def _product_step(workload: Workload, device: torch.device) -> Step:
    a_packed, b_packed = _operands(workload, device).values()
    return Step(lambda: nnkit.ops.int4_gemm(a_packed, b_packed))


def _layer_step(workload: Workload, device: torch.device) -> Step:
    linear, x = _layer_and_input(workload, device).values()
    return layer_step(nnkit.Int4Linear.from_linear(linear, group_size=workload.sizes["group_size"]), x)
