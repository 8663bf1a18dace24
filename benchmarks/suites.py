"""The workloads of each command, most important first."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import networks
from benchmarks.workload import FORWARD, GRAPH, TRAINING, Workload
from tests.cases import CASES

HEADLINES = ("mhc_block", "mhc_stack", "engram_gate", "sinkhorn_update")
DECODING_TOKENS = (1, 32)
STACK_BLOCKS = 8
STACKS: dict[str, dict[str, Any]] = {
    "mhc_stack": {},
    "mhc_stack_single_pass": {"single_pass": True},
    "mhc_stack_recompute": {"recompute": "auto"},
}


def workloads(suite: str, tokens: int | None = None, width: int | None = None) -> dict[str, Workload]:
    """A suite's workloads by key. `tokens` and `width` replace the full sizes."""
    listed = sorted(_ops(tokens, width), key=_rank) if suite == "ops" else _model(tokens or 8192, width or 7168)
    return {workload.key: workload for workload in listed}


def _rank(workload: Workload) -> tuple[int, bool]:
    if workload.decoding:
        return len(HEADLINES), False
    place = (index for index, name in enumerate(HEADLINES) if workload.name.startswith(name))
    return next(place, len(HEADLINES) + 1), workload.name in HEADLINES and workload.mode == FORWARD


def _of_case(case: Any, shape: Any, tokens: int, width: int | None, mode: str) -> Workload:
    sizes = shape.sizes | ({"width": width} if width and "width" in shape.sizes else {})
    floor = case.floor(tokens, shape.dtype.itemsize, **sizes)[mode == TRAINING] if case.floor else None
    return Workload(case.name, mode, tokens, sizes, shape.dtype, floor_bytes=floor, footprint=floor or 0)


def _ops(tokens: int | None, width: int | None) -> Iterator[Workload]:
    for case in CASES.values():
        for shape in case.shapes:
            for mode in (TRAINING, FORWARD) if case.differentiable else (FORWARD,):
                yield _of_case(case, shape, tokens or shape.tokens, width, mode)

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
