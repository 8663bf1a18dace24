"""Times a training step of transformers' DeepSeek-V4 with V4-Flash's sizes and a few layers, unpatched and patched."""

import argparse
import datetime
import gc
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import nnkit
from benchmarks.command import _command, _positive, _save, _versions
from benchmarks.parts import Timeline
from nnkit.integrations.transformers import patch

_PROGRAM = "python -m benchmarks.patched"
# One layer slides, and then the two kinds of compression alternate.
_ATTENTION = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
_HASH_LAYERS = 2
_WARM_UP_STEPS = 2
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
    batch, length = map(_positive, text.split("x"))
    return batch, length


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(_PROGRAM, description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs", "benchmarks-patched.json"), help="default: %(default)s")
    add("--shapes", nargs="+", type=_shape, default=_SHAPES, metavar="BxS", help="default: %(default)s")
    add("--layers", type=_positive, default=4, help="default: %(default)s")
    add("--experts", type=_positive, default=32, help="of V4-Flash's 256 (default: %(default)s)")
    add("--shrink", type=int, choices=(1, 2, 4, 8, 16, 32), default=1, help="divides widths, heads and vocabulary")
    add("--steps", type=_positive, default=3, help="timed steps of each model and shape (default: %(default)s)")
    add("--checkpointing", action="store_true", help="recompute each layer in backward, in both models")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks that it runs")
    return parser


def _sizes(options: argparse.Namespace) -> dict[str, Any]:
    flash, layers = transformers.DeepseekV4Config(), range(options.layers)
    names = ["vocab_size", "hidden_size", "moe_intermediate_size", "num_attention_heads", "head_dim", "q_lora_rank"]
    names += ["o_lora_rank", "index_n_heads", "index_topk"]
    return {name: getattr(flash, name) // options.shrink for name in names} | {
        "n_routed_experts": options.experts,
        "num_experts_per_tok": min(flash.num_experts_per_tok, options.experts),
        "num_hidden_layers": options.layers,
        "layer_types": [_ATTENTION[layer and 2 - layer % 2] for layer in layers],
        "mlp_layer_types": ["hash_moe" if layer < _HASH_LAYERS else "moe" for layer in layers],
    }


def _model(sizes: dict[str, Any], device: torch.device) -> Any:
    """The same random bfloat16 weights on every call."""
    torch.manual_seed(0)
    with device:
        config = transformers.DeepseekV4Config(**sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):
                # A fresh table would send every token to expert 0.
                table.copy_(torch.rand(len(table), config.n_routed_experts).topk(table.shape[1]).indices)
    return model.train()


def _parts(model: Any) -> dict[nn.Module, str]:
    parts = {
        each: part for each in model.modules() for end, part in _PARTS.items() if type(each).__name__.endswith(end)
    }
    norms = [norm for layer in model.model.layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
    # What the whole model does around its base model is the output layer and the loss.
    return parts | dict.fromkeys([model.model, *norms], "rest") | {model: "head"}


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor, *, by_part: bool = False) -> dict[str, float]:
    """The milliseconds of each phase, or of each part, and the loss."""
    timeline = Timeline(ids.device)
    timeline.mark("rest" if by_part else "forward_backward")
    with timeline.following(_parts(model) if by_part else {}):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        if by_part:
            timeline.follow_backward(loss)
        loss.backward()
    timeline.mark("optimizer")
    optimizer.step()
    optimizer.zero_grad()
    return timeline.milliseconds() | {"loss": loss.item()}


def _measure(variant: str, shape: tuple[int, int], options: argparse.Namespace) -> dict[str, Any]:
    device = torch.device(options.device)
    model = _model(_sizes(options), device)
    if options.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if variant == "patched":
        patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # Fresh tokens each step: a batch that is learnt by heart would skew the routing.
    batches = torch.randint(model.config.vocab_size, (_WARM_UP_STEPS + options.steps + 1, *shape), device=device)

    warm_up = [_step(model, optimizer, ids) for ids in batches[:_WARM_UP_STEPS]]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
    timed = [_step(model, optimizer, ids) for ids in batches[_WARM_UP_STEPS:-1]]
    memory = torch.cuda.memory_stats() if device.type == "cuda" else {}
    parts = _step(model, optimizer, batches[-1], by_part=True)
    totals = [step["forward_backward"] + step["optimizer"] for step in timed]
    return {
        "parameters": model.num_parameters(),
        "experts_implementation": "nnkit" if variant == "patched" else model.get_experts_implementation()[""],
        "step_ms": statistics.median(totals),
        "steps_ms": totals,
        "forward_backward_ms": statistics.median(step["forward_backward"] for step in timed),
        "peak_bytes": memory.get("allocated_bytes.all.peak"),
        # Near the device's limit the allocator frees its cache and tries again, which slows a step.
        "allocation_retries": memory.get("num_alloc_retries"),
        "losses": [step.pop("loss") for step in (*warm_up, *timed, parts)],
        "parts_ms": parts,
    }


def _attempt(variant: str, shape: tuple[int, int], options: argparse.Namespace) -> dict[str, Any]:
    # Until a collection, the last model's cycles hold its memory.
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return _measure(variant, shape, options)
    except torch.OutOfMemoryError as error:
        return {"error": str(error)[:300], "out_of_memory": True}


def _summary(result: dict[str, Any]) -> str:
    if "error" in result:
        return "out of memory"
    memory = "" if result["peak_bytes"] is None else f", {result['peak_bytes'] / 2**30:.1f} GiB"
    memory += " (slowed by lack of memory)" if result["allocation_retries"] else ""
    parts = ", ".join(f"{part} {spent:.1f}" for part, spent in result["parts_ms"].items())
    times = f"{result['step_ms']:.1f} ms, {result['forward_backward_ms']:.1f} without the optimizer"
    return f"{times}{memory}, loss {result['losses'][0]:.4f} to {result['losses'][-1]:.4f}\n    ms by part: {parts}"


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"{_PROGRAM}: needs a CUDA device; --device cpu --shrink 32 --shapes 1x16 only checks that it runs")
    run: dict[str, Any] = {
        "suite": "patched",
        "command": _command(_PROGRAM),
        "date": datetime.date.today().isoformat(),
        "card": torch.cuda.get_device_name() if options.device == "cuda" else "CPU",
        "versions": _versions(),
        "backend": nnkit.backend_for(options.device),
        "config": _sizes(options),
        "optimizer": "fused AdamW, with state in the parameters' dtype",
        "checkpointing": options.checkpointing,
        "shapes": {},
    }
    _save(run, options.out)
    for shape in options.shapes:
        key = "x".join(map(str, shape))
        record = run["shapes"][key] = {}
        for variant in ("unpatched", "patched"):
            record[variant] = _attempt(variant, shape, options)
            _save(run, options.out)
            print(f"{key} {variant}: {_summary(record[variant])}", flush=True)
        if not any("error" in result for result in record.values()):
            record["speed_up"] = record["unpatched"]["step_ms"] / record["patched"]["step_ms"]
            _save(run, options.out)
            print(f"{key}: {record['speed_up']:.2f}× per step", flush=True)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
