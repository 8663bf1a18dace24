"""The host's time for a module's call on a few tokens, beside nn.Linear's in the same process."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

import nnkit
from benchmarks.workload import FORWARD, TRAINING, Result, Workload

STREAMS, VOCABULARY = 4, 128256
# A batch's launches must fit in the device's queue, of about a thousand, or the host would wait for the device.
CALLS, ROUNDS = 10, 50


def workloads(options: argparse.Namespace) -> Iterator[Workload]:
    sizes, details = {"width": options.width or 2048}, {"vocabulary": options.width or VOCABULARY}
    yield Workload(
        "host", "modules", "host", options.tokens or 16, sizes, {"nnkit": None}, measure=_measure, details=details
    )


def _modules(workload: Workload, device: torch.device) -> dict[str, tuple[nn.Module, list[Tensor]]]:
    """Each module and its inputs, which require gradients if it has a backward."""
    width, tokens = workload.sizes["width"], workload.tokens
    factory: dict[str, Any] = {"device": device, "dtype": workload.dtype}

    def leaf(*shape: int) -> Tensor:
        return torch.randn(tokens, *shape, **factory, requires_grad=True)

    streams, logits = leaf(STREAMS, width), torch.randn(tokens, workload.details["vocabulary"], device=device)
    return {
        "nn.Linear": (nn.Linear(width, width, **factory), [leaf(width)]),
        "SwiGLU": (nnkit.SwiGLU(), [leaf(2 * width)]),
        "EngramGate": (nnkit.EngramGate(width, streams=STREAMS, **factory), [streams, leaf((STREAMS + 1) * width)]),
        "MHCBlock": (nnkit.MHCBlock(nn.Identity(), width, streams=STREAMS, **factory), [streams]),
        "MoE": (nnkit.MoE(width, max(width * 3 // 8, 1), 32, 6, shared_experts=1, **factory), [leaf(width)]),
        "TopKSampler": (nnkit.TopKSampler(50, top_p=0.9), [logits]),
        "Int4Linear": (nnkit.Int4Linear(width, width, **factory), [leaf(width).detach()]),
    }


def _batch_us(module: nn.Module, inputs: list[Tensor], mode: str, calls: int) -> float:
    """The mean of calls in a row, on a device that starts idle and is not waited for."""
    training, leaves = mode == TRAINING, [*inputs, *module.parameters()]
    module.train(training)
    with torch.set_grad_enabled(training):
        # An untimed call refills the CPU's caches after the other modules. A cold one would inflate nn.Linear's most.
        out = module(*inputs)
        grad = torch.ones_like(out)
        if training:
            out.backward(grad)
        torch.get_device_module(out.device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            if training:
                for leaf in leaves:
                    leaf.grad = None
                module(*inputs).backward(grad)
            else:
                module(*inputs)
        return 1e6 * (time.perf_counter() - start) / calls


def _measure(workload: Workload, device: torch.device, contender: str) -> Iterator[Result]:
    calls, rounds = (CALLS, ROUNDS) if device.type == "cuda" else (1, 1)
    modules = _modules(workload, device)
    times = {name: defaultdict[str, list[float]](list) for name in modules}
    # The host's speed drifts, so the modules take turns.
    for _ in range(rounds):
        for name, (module, inputs) in modules.items():
            for mode in (FORWARD, TRAINING) if inputs[0].requires_grad else (FORWARD,):
                times[name][mode].append(_batch_us(module, inputs, mode, calls))
    yield {"calls_us": {name: {mode: median(us) for mode, us in each.items()} for name, each in times.items()}}
