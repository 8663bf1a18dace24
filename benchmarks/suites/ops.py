"""Every op at its case's shapes, stacks of mHC blocks, and Engram's lookups."""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import nnkit
from benchmarks.peers import PEERS, Adapter
from benchmarks.suites.model import stack_step
from benchmarks.workload import FORWARD, GRAPH, TRAINING, Build, Step, Workload
from tests.cases import CASES, FAMILIES
from tests.cases.case import Case, Maker, Shape
from tests.harness import leaves

# Up to so many tokens, the launches matter more than the bytes.
DECODING_TOKENS = 64
# Besides the cases' own. A peer runs these too, and on a few tokens they take only the host's time.
DECODED = {"engram_hash": (32,), "moe_topk_gate": (32,)}
STACK_BLOCKS = 8
STACKS: dict[str, dict[str, Any]] = {
    "mhc_stack": {},
    "mhc_stack_single_pass": {"single_pass": True},
    "mhc_stack_recompute": {"recompute": "auto"},
}
# DeepSeek-V4.1's.
VOCABULARY, DISTINCT_TOKENS, MAX_NGRAM = 129280, 99092, 4


def workloads(options: argparse.Namespace) -> list[Workload]:
    listed = list(of_cases(options))
    headlines = [each for each in listed if CASES[each.name].headline and not each.details.get("decoding")]
    blocks = [each for each in headlines if (each.name, each.mode) == ("mhc_block", TRAINING)]
    rest = sorted((each for each in listed if each not in headlines), key=lambda each: not each.details.get("decoding"))
    return [*headlines, *(stack for block in blocks for stack in _stacks(block)), *rest, *_lookups(options)]


def of_cases(options: argparse.Namespace) -> Iterator[Workload]:
    for family, case in ((family, case) for family, cases in FAMILIES.items() for case in cases if not case.own_suite):
        for shape in case.shapes:
            sizes = shape.sizes | ({"width": options.width} if options.width and "width" in shape.sizes else {})
            decoding = shape.tokens <= DECODING_TOKENS
            shape = Shape(shape.tokens if decoding else options.tokens or shape.tokens, sizes, shape.dtype)
            for mode in (FORWARD, GRAPH) if decoding else (TRAINING, FORWARD) if case.differentiable else (FORWARD,):
                yield _of_case(family, case, shape, mode, decoding)
            for count in case.decoding_tokens or DECODED.get(case.name, ()):
                for mode in (FORWARD, GRAPH) if count < shape.tokens else ():
                    # The floor counts activations only, and here the weights outweigh them.
                    yield replace(_of_case(family, case, replace(shape, tokens=count), mode, True), floor_bytes=None)


def _of_case(family: str, case: Case, shape: Shape, mode: str, decoding: bool) -> Workload:
    tokens, sizes, details = shape.tokens, shape.sizes, dict[str, Any]({"decoding": True} if decoding else {})
    floor = case.floor(tokens, shape.dtype.itemsize, **sizes)[mode == TRAINING] if case.floor else None
    footprint = floor or 0
    if case.operations and not decoding:
        details["operations"] = case.operations(tokens, **sizes)[mode == TRAINING]
        floor, footprint = None, 2 * footprint
    contenders: dict[str, Build] = {"nnkit": partial(_case_step, case.op)}
    workload = Workload(family, case.name, mode, tokens, sizes, contenders, shape.dtype, floor, details=details)
    for op, name, adapter, takes in PEERS:
        if op == case.name and takes(workload):
            contenders[name] = partial(_peer_step, adapter)
    if case.time_compiled and not decoding:
        contenders["compile"] = partial(_definition_step, compiled=True)
    contenders["eager"] = _definition_step
    return replace(workload, kernels=(case.name, str(sizes)), footprint=footprint)


def _arguments(workload: Workload, device: torch.device) -> dict[str, Any]:
    return CASES[workload.name].inputs(Maker((workload.tokens,), workload.dtype, device), **workload.sizes)


def _case_step(function: Callable[..., Any], workload: Workload, device: torch.device) -> Step:
    arguments = _arguments(workload, device)
    tracked = leaves(CASES[workload.name], arguments) if workload.mode == TRAINING else ()
    return Step(lambda: function(**arguments), tracked)


def _peer_step(adapter: Adapter, workload: Workload, device: torch.device) -> Step:
    return adapter(_arguments(workload, device), workload.mode == TRAINING)


@functools.cache
def _compiled(definition: Callable[..., Any]) -> Callable[..., Any]:
    # Every shape and mode is a recompilation of the same code.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(definition, fullgraph=True, dynamic=False)


def _definition_step(workload: Workload, device: torch.device, compiled: bool = False) -> Step:
    case = CASES[workload.name]
    # Where the kernels may round to TF32, so may torch.
    torch.set_float32_matmul_precision("high" if case.tf32 and workload.dtype != torch.float32 else "highest")
    return _case_step(_compiled(case.definition) if compiled else case.definition, workload, device)


def _stacks(block: Workload) -> Iterator[Workload]:
    # Fusing across blocks moves fewer bytes than a lone block must, so its floor does not apply.
    stack = replace(block, floor_bytes=None, blocks=STACK_BLOCKS, baseline=block.key, kernels=None)
    for name, settings in STACKS.items():
        build = partial(stack_step, blocks=STACK_BLOCKS, **settings)
        yield replace(stack, name=name, contenders={"nnkit": build}, footprint=2 * block.footprint)


def _lookups(options: argparse.Namespace) -> Iterator[Workload]:
    tokens, table_size = options.tokens or 8192, 100 if options.tokens else 2**20
    sizes = {"columns": 24, "width": options.width or 256}
    row, details = sizes["columns"] * sizes["width"], {"table_size": table_size}
    values = tokens * row
    for name, read in (("engram_hash_and_lookup", 2 * values), ("engram_hash_and_fp8_lookup", values + values // 32)):
        contenders = dict.fromkeys(("nnkit", "eager"), partial(_lookup_step, fp8="fp8" in name))
        for mode in (FORWARD, GRAPH):
            lookup = Workload("engram", name, mode, tokens, sizes, contenders, details=details)
            yield replace(lookup, floor_bytes=read + 2 * values, footprint=2 * table_size * row)


def _lookup_step(workload: Workload, device: torch.device, fp8: bool) -> Step:
    """From token ids to one layer's rows. Random tokens make nearly every row a different one."""
    heads, width = workload.sizes["columns"] // (MAX_NGRAM - 1), workload.sizes["width"]
    settings: dict[str, Any] = {"max_ngram": MAX_NGRAM, "heads": heads, "device": device}
    token_map = torch.arange(VOCABULARY) % DISTINCT_TOKENS
    hasher = nnkit.NgramHash(VOCABULARY, workload.details["table_size"], token_map=token_map, **settings)
    table = nnkit.Engram(1, hasher.num_rows[0], row_width=width, fp8=fp8, dtype=workload.dtype, **settings).embed
    input_ids = torch.randint(VOCABULARY, (1, workload.tokens), device=device)
    return Step(lambda: table(hasher(input_ids)[0]))
