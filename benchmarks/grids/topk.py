"""The workloads of top-k and the sampler. `tokens` is the batch, and `width` the length of a row."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import nnkit
from benchmarks.workload import FORWARD, Grid, Step, Workload
from tests.cases.case import Maker

BATCHES = (6, 256, 512, 768, 4096)
LENGTHS = (256, 1024, 4096, 16384, 65536, 131072, 262144, 524288, 1048576)
VOCABULARY = 129280
PATTERNS = ("equal", "ascending", "descending")


def workloads(tokens: int | None, width: int | None) -> Iterator[Workload]:
    select, sample = partial(_selection, width=width), partial(_sampling, length=width or VOCABULARY)
    for k, length, batch in itertools.product((512, 1024), LENGTHS, BATCHES):
        yield select("topk_indexer", tokens or batch, width or length, k)
    for batch in BATCHES:
        yield select("topk_sorted", tokens or batch, width or VOCABULARY, 512)
    for batch in BATCHES:
        yield sample("sampler", tokens or batch, top_k=512, temperature=0.8, top_p=0.95, min_p=0.01)
    for batch in BATCHES[:2]:
        yield sample("sampler_top_p", tokens or batch, top_k=None, top_p=0.95)
    for batch, length in ((6, 131072), (256, 16384), (256, 131072), (256, 1048576)):
        for pattern in PATTERNS:
            yield select("topk_pattern", tokens or batch, width or length, 1024, pattern=pattern)
    yield select("topk_large_k", tokens or 256, width or 131072, 4096)
    yield select("topk_odd_length", tokens or 256, width | 1 if width else 131071, 1024)


def _selection(name: str, batch: int, length: int, k: int, width: int | None, pattern: str | None = None) -> Workload:
    """An indexer wants int32 indices in any order. `topk_sorted` is a sampler's call."""
    # A shortened row should still leave something to select.
    k = min(k, max(1, width // 2)) if width else k
    ordered = name == "topk_sorted"
    dtype, result_bytes = (torch.float32, 4 + 8) if ordered else (torch.bfloat16, 4)
    sizes = {"length": length, "k": k, "pattern": pattern}
    floor = batch * (length * dtype.itemsize + k * result_bytes)
    return _workload(name, batch, sizes, dtype, floor, _topk_step, {"sorted": ordered})


def _sampling(name: str, batch: int, length: int, **settings: Any) -> Workload:
    return _workload(name, batch, {"length": length}, torch.float32, batch * (4 * length + 8), _sampler_step, settings)


def _workload(
    name: str, batch: int, sizes: dict[str, Any], dtype: torch.dtype, floor: int, build: Any, settings: dict[str, Any]
) -> Workload:
    # The kernels are the same for every batch.
    rows = min(batch, BATCHES[0])
    grid = Grid(inputs, kernels=(sizes["length"], sizes.get("k"), str(settings)), compile_tokens=rows)
    footprint = 16 * rows * sizes["length"] * dtype.itemsize
    return Workload(name, FORWARD, batch, sizes, dtype, floor, footprint, build=build, grid=grid, details=settings)


def inputs(workload: Workload, device: torch.device) -> dict[str, Any]:
    make, length = Maker((workload.tokens,), workload.dtype, device), workload.sizes["length"]
    pattern = workload.sizes.get("pattern")
    if pattern is None:
        return {"scores": make.activation(length)}
    row = make.normal(length, dtype=workload.dtype)
    row = row.fill_(1) if pattern == "equal" else row.sort(descending=pattern == "descending").values
    return {"scores": row.repeat(workload.tokens, 1)}


def _topk_step(workload: Workload, device: torch.device) -> Step:
    scores, k = inputs(workload, device)["scores"], workload.sizes["k"]
    if workload.details["sorted"]:
        return Step(lambda: nnkit.ops.topk(scores, k, sorted=True))
    return Step(lambda: nnkit.ops.topk(scores, k, indices_type=torch.int32, return_value=False))


def _sampler_step(workload: Workload, device: torch.device) -> Step:
    scores, sampler = inputs(workload, device)["scores"], nnkit.TopKSampler(**workload.details)
    return Step(lambda: sampler(scores))
