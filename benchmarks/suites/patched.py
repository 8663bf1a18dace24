"""A training step of transformers' DeepSeek-V4 with V4-Flash's sizes and a few layers, patched and unpatched."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import nnkit
from benchmarks import measure, profiler
from benchmarks.suites import positive
from benchmarks.workload import STEP, Result, Workload
from nnkit.modules import _attention_steps

# One layer slides, and then the two kinds of compression alternate.
_ATTENTION = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
_HASH_LAYERS = 2
# What torch can allocate on an 80 GB card, beside the CUDA context.
_CARD_BYTES = 78 * 2**30
_FIRST_LENGTH = 2048
_SHAPES = [(8, 512), (4, 1024), (2, 2048), (16, 512), (1, 4096)]
# By the end of a module's class name. A module inside another takes its time out of the outer one's.
_PARTS = {
    "DecoderLayer": "mHC",
    "HyperHead": "mHC",
    "Attention": "attention",
    "Indexer": "indexer",
    "Router": "router",
    "SparseMoeBlock": "shared expert",
    "Experts": "experts",
}


def _shape(text: str) -> tuple[int, int]:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"expected BATCHxLENGTH, got {text!r}")
    batch, length = map(positive, text.split("x"))
    return batch, length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shapes", nargs="+", type=_shape, default=_SHAPES, metavar="BxS", help="default: %(default)s")
    add("--layers", type=positive, default=4, help="default: %(default)s")
    add("--experts", type=positive, default=32, help="of V4-Flash's 256 (default: %(default)s)")
    add("--shrink", type=int, choices=(1, 2, 4, 8, 16, 32), default=1, help="divides widths, heads and vocabulary")
    add("--steps", type=positive, default=3, help="timed steps of each model and shape (default: %(default)s)")
    add("--checkpointing", action="store_true", help="recompute each layer in backward, in both models")
    add("--longest", type=positive, metavar="S", help="also find the longest sequence up to S that trains in 80 GB")
    parser.set_defaults(time_limit=1200)


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    sizes = {name: getattr(options, name) for name in ("layers", "experts", "shrink")}
    sizes["checkpointing"] = options.checkpointing or None
    contenders, details = {"nnkit": None, "transformers": None}, {"steps": options.steps}
    for batch, length in options.shapes:
        yield Workload(
            "patched", "v4", STEP, batch, {"length": length} | sizes, contenders, measure=_measure, details=details
        )
    if options.longest:
        yield Workload("longest", "v4", STEP, 1, {"length": options.longest} | sizes, contenders, measure=_find_longest)


def _config(layers: int, experts: int, shrink: int) -> Any:
    from transformers import DeepseekV4Config

    flash = DeepseekV4Config()
    names = ["vocab_size", "hidden_size", "moe_intermediate_size", "num_attention_heads", "head_dim", "q_lora_rank"]
    names += ["o_lora_rank", "index_n_heads", "index_topk"]
    return DeepseekV4Config(
        **{name: getattr(flash, name) // shrink for name in names},
        n_routed_experts=experts,
        num_experts_per_tok=min(flash.num_experts_per_tok, experts),
        num_hidden_layers=layers,
        layer_types=[_ATTENTION[layer and 2 - layer % 2] for layer in range(layers)],
        mlp_layer_types=["hash_moe" if layer < _HASH_LAYERS else "moe" for layer in range(layers)],
    )


def prepare(workload: Workload, device: torch.device, contender: str) -> tuple[Any, Any, Callable[..., float]]:
    """The model, its optimizer, and a step that returns the loss. Both contenders get the same weights and tokens."""
    from transformers import AutoModelForCausalLM

    from nnkit.integrations.transformers import patch

    torch.manual_seed(0)
    config = _config(*(workload.sizes[name] for name in ("layers", "experts", "shrink")))
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=workload.dtype).train()
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):
                # A fresh table would send every token to expert 0.
                table.copy_(torch.rand(len(table), config.n_routed_experts).topk(table.shape[1]).indices)
    if workload.sizes["checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if contender == "nnkit":
        patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(length: int = workload.sizes["length"]) -> float:
        # Fresh tokens each step: a batch that is learnt by heart would skew the routing.
        ids = torch.randint(config.vocab_size, (workload.tokens, length), device=device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, optimizer, step


def calls_of(model: Any, optimizer: torch.optim.Optimizer) -> list[tuple[object, str, str]]:
    parts = {each: _PARTS[end] for each in model.modules() for end in _PARTS if type(each).__name__.endswith(end)}
    norms = [norm for layer in model.model.layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
    # What the whole model does around its base model is the output layer and the loss.
    parts |= dict.fromkeys([model.model, *norms], "other") | {model: "head"}
    calls = [(module, "forward", part) for module, part in parts.items()]
    # A patched indexer chooses and learns outside its forward.
    indexing = [(nnkit.ops, "indexer_topk", "indexer"), (_attention_steps, "learn", "indexer")]
    return [*calls, *indexing, (optimizer, "step", "optimizer")]


def _measure(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    # As a user would run it.
    nnkit.set_backend("auto")
    model, optimizer, step = prepare(workload, device, contender)
    losses: list[float] = []
    yield measure.time_training(lambda: losses.append(step()), device, 1, workload.details["steps"])
    experts = "nnkit" if contender == "nnkit" else model.get_experts_implementation()[""]
    yield {"losses": losses, "parameters": model.num_parameters(), "experts_implementation": experts}
    if device.type == "cuda":
        measure.start_profiler()
        yield profiler.by_part(step, calls_of(model, optimizer))


def _find_longest(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    """Doubles the length until memory runs out. The result is that of the last length that trained."""
    nnkit.set_backend("auto")
    if on_gpu := device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(_CARD_BYTES / torch.cuda.mem_get_info()[1], 1.0))
    step, most = prepare(workload, device, contender)[2], workload.sizes["length"]
    length = first = min(_FIRST_LENGTH // workload.sizes["shrink"], most)
    while length <= most:
        try:
            # The optimizer's state is there from the second step on.
            result = measure.time_training(functools.partial(step, length), device, 0, 1)
        except torch.OutOfMemoryError:
            if length == first:
                raise
            yield {"too_long": length}
            return
        yield result | {"longest": length}
        length *= 2
        if on_gpu:
            torch.cuda.empty_cache()
