"""The workloads of each command, most important first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks import large_tables, networks
from benchmarks.grids import int4, topk
from benchmarks.workload import FORWARD, GRAPH, STEP, TRAINING, Workload
from nnkit.backend import IMPLEMENTED
from tests.cases import CASES

HEADLINES = ("mhc_block", "mhc_stack", "engram_gate", "sinkhorn_update")
DECODING_TOKENS = (1, 32)
GRIDS = {"topk": topk.workloads, "int4": int4.workloads}
# The grids time these cases, so `ops` does not.
IN_GRIDS = ("topk", "sample", "int4_gemm", "int4_linear")
STACK_BLOCKS = 8
STACKS: dict[str, dict[str, Any]] = {
    "mhc_stack": {},
    "mhc_stack_single_pass": {"single_pass": True},
    "mhc_stack_recompute": {"recompute": "auto"},
}


def workloads(suite: str, tokens: int | None = None, width: int | None = None) -> dict[str, Workload]:
    """A suite's workloads by key. `tokens` and `width` replace the full sizes."""
    if suite == "ops":
        listed: Iterable[Workload] = sorted([*_ops(tokens, width), *_lookups(tokens, width)], key=_rank)
    elif suite == "tilelang":
        ported = [each for each in _ops(tokens, width) if "tilelang" in IMPLEMENTED.get(each.name, ())]
        listed = [replace(each, details={"tilelang": True}) for each in ported if not (each.decoding or each.build)]
    elif suite in GRIDS:
        listed = GRIDS[suite](tokens, width)
    elif suite == "engram":
        listed = [*_optimizer_steps(tokens or 2**24, width or 256), *_host_tables(tokens)]
    else:
        listed = _model(tokens or 8192, width or 7168)
    return {workload.key: workload for workload in listed}


def _rank(workload: Workload) -> tuple[int, bool]:
    if workload.decoding:
        return len(HEADLINES), False
    place = (index for index, name in enumerate(HEADLINES) if workload.name.startswith(name))
    return next(place, len(HEADLINES) + 1), workload.name in HEADLINES and workload.mode == FORWARD


def _of_case(case: Any, shape: Any, tokens: int, width: int | None, mode: str) -> Workload:
    sizes = shape.sizes | ({"width": width} if width and "width" in shape.sizes else {})
    floor = case.floor(tokens, shape.dtype.itemsize, **sizes)[mode == TRAINING] if case.floor else None
    workload = Workload(case.name, mode, tokens, sizes, shape.dtype, floor_bytes=floor, footprint=floor or 0)
    if case.name != "moe_experts" or tokens <= max(DECODING_TOKENS):
        return workload
    # With many tokens the products set the pace, not the bytes.
    flops = (18 if mode == TRAINING else 6) * tokens * sizes["top_k"] * sizes["width"] * sizes["expert_size"]
    return replace(workload, floor_bytes=None, footprint=2 * workload.footprint, details={"flops": flops})


def _ops(tokens: int | None, width: int | None) -> Iterator[Workload]:
    for case in CASES.values():
        for shape in () if case.name in IN_GRIDS else case.shapes:
            decoding = shape.tokens <= max(DECODING_TOKENS)
            for mode in (FORWARD, GRAPH) if decoding else (TRAINING, FORWARD) if case.differentiable else (FORWARD,):
                workload = _of_case(case, shape, shape.tokens if decoding else tokens or shape.tokens, width, mode)
                yield replace(workload, decoding=decoding)

    case = CASES["mhc_block"]
    for shape in case.shapes:
        block = _of_case(case, shape, tokens or shape.tokens, width, TRAINING)
        for name, settings in STACKS.items():
            # Fusing across borders moves fewer bytes than a lone block must, so its floor does not apply.
            yield replace(
                block,
                name=name,
                floor_bytes=None,
                footprint=2 * block.footprint,
                blocks=STACK_BLOCKS,
                build=partial(networks.stack_step, blocks=STACK_BLOCKS, **settings),
                baseline=block.key,
            )
        for count in DECODING_TOKENS:
            for mode in (FORWARD, GRAPH) if count < block.tokens else ():
                # The floor counts activations only, and here the weights outweigh them.
                yield replace(_of_case(case, shape, count, width, mode), floor_bytes=None, decoding=True)


def _model(tokens: int, width: int) -> Iterator[Workload]:
    layers = networks.Layers.at(tokens, width)
    row = tokens * width * 2
    plain = Workload(
        "transformer_plain",
        TRAINING,
        tokens,
        {"width": width},
        footprint=250 * row,
        build=partial(networks.transformer_step, residual="plain"),
        details=vars(layers),
    )
    yield plain
    sizes = {"streams": networks.STREAMS, "width": width}
    for residual in ("blocks", "stack", "recompute"):
        build = partial(networks.transformer_step, residual=residual)
        yield replace(plain, name=f"transformer_mhc_{residual}", sizes=sizes, build=build, baseline=plain.key)
    for name, recompute in (("deep_stack", None), ("deep_stack_recompute", "auto")):
        build = partial(networks.stack_step, blocks=32, recompute=recompute)
        details = {"blocks": 32, "sublayer": "identity"}
        yield Workload(name, TRAINING, tokens, sizes, footprint=200 * row, build=build, details=details)


def _lookups(tokens: int | None, width: int | None) -> Iterator[Workload]:
    sizes, table_size = {"columns": 24, "width": width or 256}, 100 if tokens else 2**20
    values = (tokens or 8192) * sizes["columns"] * sizes["width"]
    for name, read in (("engram_hash_and_lookup", 2 * values), ("engram_hash_and_fp8_lookup", values + values // 32)):
        workload = Workload(
            name,
            FORWARD,
            tokens or 8192,
            sizes,
            floor_bytes=read + 2 * values,
            footprint=2 * table_size * sizes["columns"] * sizes["width"],
            build=partial(large_tables.lookup_step, fp8="fp8" in name),
            builds_eager=True,
            details={"table_size": table_size},
        )
        yield from (workload, replace(workload, mode=GRAPH))


def _optimizer_steps(rows: int, width: int) -> Iterator[Workload]:
    step = partial(large_tables.optimizer_step, kind="sparse")
    sparse = Workload("step_sparse", FORWARD, rows, {"width": width}, torch.float32, footprint=16 * rows * width)
    yield replace(sparse, build=step)
    yield replace(sparse, name="step_sparse_coasting", build=partial(step, turns=5), baseline=sparse.key)
    for kind in ("dense", "adamw"):
        yield replace(sparse, name=f"step_{kind}", build=partial(step, kind=kind), baseline=sparse.key)


def _host_tables(tokens: int | None) -> Iterator[Workload]:
    """At full size, the `gpu` preset with a table of 32 GiB."""
    details = {"preset": "tiny" if tokens else "gpu", "warm_up_steps": 1 if tokens else large_tables.WARM_UP_STEPS}
    sizes, step = {"rows": 2**10 if tokens else 2**27}, large_tables.preset_step
    on_host = Workload("preset_host", FORWARD, tokens or 8192, sizes, footprint=2**36, details=details)
    on_host = replace(on_host, build=partial(step, host=True), rival=partial(step, host=False))
    yield on_host
    yield replace(on_host, name="preset_host_no_prefetch", build=partial(step, host=True, prefetch=False))
    # With its momentum and dense gradient, the large table would not fit on the device.
    training = replace(on_host, name="preset_device", mode=STEP, sizes={}, build=on_host.rival, rival=None)
    yield training
    yield replace(on_host, mode=STEP, baseline=training.key, rival=None)
