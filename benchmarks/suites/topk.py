"""Top-k beside torch.topk. --tokens is the batch, and --width a row's length."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import nnkit
from benchmarks.workload import FORWARD, Build, Step, Workload
from tests.cases.case import Maker

BATCHES = (6, 256, 512, 768, 4096)
LENGTHS = (256, 1024, 4096, 16384, 65536, 131072, 262144, 524288, 1048576)
VOCABULARY = 129280


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    tokens, width = options.tokens, options.width

    def select(name: str, batch: int, length: int, k: int, pattern: str | None = None) -> Workload:
        """An indexer wants int32 indices in any order. `topk_sorted` is a sampler's call."""
        # A shortened row should still leave something to select.
        k, ordered = min(k, max(1, width // 2)) if width else k, name == "topk_sorted"
        dtype, result_bytes = (torch.float32, 4 + 8) if ordered else (torch.bfloat16, 4)
        # torch.topk refuses rows shorter than k.
        contenders: dict[str, Build] = {"nnkit": _topk_step} | ({"torch_topk": _torch_step} if length >= k else {})
        sizes = {"length": length, "k": k, "pattern": pattern}
        workload = Workload("selection", name, FORWARD, tokens or batch, sizes, contenders, dtype)
        return _completed(workload, k * result_bytes, {"sorted": ordered})

    for k, length, batch in itertools.product((512, 1024), LENGTHS, BATCHES):
        yield select("topk_indexer", batch, width or length, k)
    for batch in BATCHES:
        yield select("topk_sorted", batch, width or VOCABULARY, 512)
    for batch, length in ((6, 131072), (256, 16384), (256, 131072), (256, 1048576)):
        for pattern in ("equal", "ascending", "descending"):
            yield select("topk_pattern", batch, width or length, 1024, pattern)
    yield select("topk_large_k", 256, width or 131072, 4096)
    yield select("topk_odd_length", 256, width | 1 if width else 131071, 1024)


def _completed(workload: Workload, result_bytes: int, settings: dict[str, Any]) -> Workload:
    # The kernels are the same for every batch.
    rows, row_bytes = min(workload.tokens, BATCHES[0]), workload.sizes["length"] * workload.dtype.itemsize
    return replace(
        workload,
        floor_bytes=workload.tokens * (row_bytes + result_bytes),
        brief=True,
        kernels=(workload.sizes["length"], workload.sizes.get("k"), str(settings)),
        compile_tokens=rows,
        footprint=16 * rows * row_bytes,
        details=settings,
    )


def scores_of(workload: Workload, device: torch.device) -> Tensor:
    make, length = Maker((workload.tokens,), workload.dtype, device), workload.sizes["length"]
    pattern = workload.sizes.get("pattern")
    if pattern is None:
        return make.activation(length)
    row = make.normal(length, dtype=workload.dtype)
    row = row.fill_(1) if pattern == "equal" else row.sort(descending=pattern == "descending").values
    return row.repeat(workload.tokens, 1)


def _topk_step(workload: Workload, device: torch.device) -> Step:
    scores, k = scores_of(workload, device), workload.sizes["k"]
    if workload.details["sorted"]:
        return Step(lambda: nnkit.ops.topk(scores, k, sorted=True))
    return Step(lambda: nnkit.ops.topk(scores, k, indices_type=torch.int32, return_value=False))


def _torch_step(workload: Workload, device: torch.device) -> Step:
    scores, k, ordered = scores_of(workload, device), workload.sizes["k"], workload.details["sorted"]
    return Step(lambda: torch.topk(scores, k, sorted=ordered))
