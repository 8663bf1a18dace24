"""Steps on Engram's tables: lookups, optimizer steps, and the example's model with a table in host memory."""

import dataclasses
import functools
import importlib
import itertools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

import nnkit
from benchmarks.workload import FORWARD, Step, Workload

# DeepSeek-V4.1's.
VOCABULARY, DISTINCT_TOKENS, MAX_NGRAM = 129280, 99092, 4
LIVE_SHARE = 20
# A row coasts for some 200 steps, so a sparse step's cost rises until then.
WARM_UP_STEPS = 200


def lookup_step(workload: Workload, device: torch.device, fp8: bool) -> Step:
    """From token ids to one layer's rows. Random tokens make nearly every row a different one."""
    heads, width = workload.sizes["columns"] // (MAX_NGRAM - 1), workload.sizes["width"]
    settings: dict[str, Any] = {"max_ngram": MAX_NGRAM, "heads": heads, "device": device}
    token_map = torch.arange(VOCABULARY) % DISTINCT_TOKENS
    hasher = nnkit.NgramHash(VOCABULARY, workload.details["table_size"], token_map=token_map, **settings)
    table = nnkit.Engram(1, hasher.num_rows[0], row_width=width, fp8=fp8, dtype=workload.dtype, **settings).embed
    input_ids = torch.randint(VOCABULARY, (1, workload.tokens), device=device)
    return Step(lambda: table(hasher(input_ids)[0]))


def optimizer_step(workload: Workload, device: torch.device, kind: str, turns: int = 1) -> Step:
    """`kind` is "sparse", "dense" or "adamw". One row in 20 is live, and has a gradient once in `turns` steps."""
    rows, width = workload.tokens, workload.sizes["width"]
    table = nn.Parameter(torch.zeros(rows, width, device=device))
    live = torch.randperm(rows, device=device)[: max(rows // LIVE_SHARE, turns)]
    grads = [
        torch.sparse_coo_tensor(
            ids[None], torch.randn(len(ids), width, device=device), table.shape, check_invariants=True
        )
        for ids in live.tensor_split(turns)
    ]
    upcoming = itertools.cycle(grads if kind == "sparse" else [grad.to_dense() for grad in grads])
    optimizer = torch.optim.AdamW([table], fused=True) if kind == "adamw" else nnkit.SinkhornOptimizer([table], 1e-3)

    def step() -> None:
        table.grad = next(upcoming)
        optimizer.step()

    for _ in range(turns):
        step()
    return Step(step)


@functools.cache
def _host_layer(*sizes: int, **settings: Any) -> nnkit.Engram:
    """Filling and pinning take many seconds, so the workloads share one."""
    return nnkit.Engram(*sizes, sparse=True, storage="host", **settings)


def preset_step(workload: Workload, device: torch.device, host: bool, prefetch: bool = True) -> Step:
    """The example's model, whose first Engram layer gets a table of `workload.sizes["rows"]`, if that is given."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example, text, presets = map(importlib.import_module, ("train_tiny", "tiny.text", "tiny.settings"))
    settings = presets.PRESETS[workload.details["preset"]].settings
    settings = dataclasses.replace(settings, host_tables=host, batch_size=max(workload.tokens // settings.seq_len, 1))
    trainer = example.Trainer(settings, text.Corpus(text.load_text([], None), settings.seq_len, device), device)
    model = trainer.model
    if "rows" in workload.sizes:
        _enlarge_first_table(model, workload.sizes["rows"], host, device)
    for layer in model.stack.layers:
        # Workloads share the large layer, so each sets this afresh.
        vars(layer).pop("prefetch", None)
        if not prefetch:
            layer.prefetch = lambda rows: None

    if workload.mode == FORWARD:
        # Random bytes make nearly every trigram's rows different ones, which text would not.
        batches = itertools.cycle(torch.randint(256, (16, settings.batch_size, settings.seq_len), device=device))
        return Step(lambda: model(next(batches)))
    trainer.optimizers = example.build_optimizers(model, settings, device)

    @torch.enable_grad()
    def train() -> None:
        # A host table's optimizer runs on the CPU, which the named backend would refuse.
        with nnkit.use_backend("auto" if host else nnkit.get_backend()):
            trainer.step()

    for _ in range(workload.details["warm_up_steps"] if host else 1):
        train()
    return Step(train)


def _enlarge_first_table(model: Any, rows: int, host: bool, device: torch.device) -> None:
    place, small = next(each for each in enumerate(model.stack.layers) if isinstance(each[1], nnkit.Engram))
    large = nnkit.NgramHash(model.hash.vocab_size, rows // small.columns, heads=small.heads)
    model.hash.vocab_sizes[0], model.hash.offsets[0] = large.vocab_sizes[0], large.offsets[0]
    build = _host_layer if host else nnkit.Engram
    model.stack.layers[place] = build(
        small.hidden_size, large.num_rows[0], heads=small.heads, row_width=small.row_width, device=device
    )
