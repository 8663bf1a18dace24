"""int4_gemm and Int4Linear beside torch's int8 and 16-bit products. --tokens is M, and --width is N and K."""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import nnkit
from benchmarks.workload import FORWARD, GRAPH, Step, Workload
from tests.cases.case import Maker

# (N, K) of the attention's input and output projections, and of the feed-forward layer's.
LLAMA_70B = ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672))
LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
GROUP_SIZE = 128


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    tokens, width = options.tokens, options.width

    def resized(m: int, n: int, k: int) -> tuple[int, int, int]:
        return tokens or m, width or n, math.ceil(width / GROUP_SIZE) * GROUP_SIZE if width else k

    for shape, m in itertools.product(LLAMA_70B + LLAMA_8B, (256, 512, 1024, 2048)):
        yield _product(*resized(m, *shape))
    calls = [*itertools.product(LLAMA_70B, (1, 8, 32), [GRAPH]), *itertools.product(LLAMA_70B, [1], [FORWARD])]
    for shape, m, mode in [*calls, (LLAMA_70B[0], 2048, GRAPH)]:
        for group_size in (32, GROUP_SIZE, None):
            yield _layer(*resized(m, *shape), group_size, mode)


def _product(m: int, n: int, k: int) -> Workload:
    contenders = {name: partial(_product_step, contender=name) for name in ("nnkit", "int_mm", "linear")}
    if m <= 16 or n % 8:
        # Its limits on a GPU.
        del contenders["int_mm"]
    product = Workload("quant", "int4_gemm", GRAPH, m, {"n": n, "k": k}, contenders, torch.uint8, brief=True)
    return replace(product, kernels=m, footprint=2 * (m + n) * k + 8 * m * n, details={"operations": 2 * m * n * k})


def _layer(m: int, n: int, k: int, group_size: int | None, mode: str) -> Workload:
    sizes: dict[str, Any] = {"n": n, "k": k, "group_size": group_size}
    contenders = {"nnkit": partial(_layer_step, int4=True), "linear": partial(_layer_step, int4=False)}
    # With many tokens the product sets the pace, not the bytes.
    floor = n * k // 2 + 2 * m * (n + k) if m <= 32 else None
    layer = Workload("quant", "int4_linear", mode, m, sizes, contenders, floor_bytes=floor, brief=True)
    # Converting holds the bfloat16 layer, and float32 copies of it.
    return replace(layer, kernels=(m, group_size), footprint=16 * n * k)


def _product_step(workload: Workload, device: torch.device, contender: str) -> Step:
    shapes = [(rows, workload.sizes["k"] // 2) for rows in (workload.tokens, workload.sizes["n"])]
    packed = [torch.randint(256, shape, dtype=torch.uint8, device=device) for shape in shapes]
    if contender == "nnkit":
        return Step(partial(nnkit.ops.int4_gemm, *packed))
    a, b = map(nnkit.functional.unpack_int4, packed)
    # B is column-major, which is `_int_mm`'s fast layout.
    return Step(partial(torch._int_mm, a, b.T) if contender == "int_mm" else partial(F.linear, a.half(), b.half()))


def _layer_step(workload: Workload, device: torch.device, int4: bool) -> Step:
    n, k, group_size = workload.sizes.values()
    linear = nn.Linear(k, n, bias=False, device=device, dtype=workload.dtype)
    layer = nnkit.Int4Linear.from_linear(linear, group_size=group_size) if int4 else linear
    x = Maker((workload.tokens,), workload.dtype, device).activation(k)
    return Step(lambda: layer(x), weight_bytes=sum(tensor.nbytes for tensor in layer.state_dict().values()))
