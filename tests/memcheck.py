"""Launches the kernels of some ops at odd sizes, for compute-sanitizer to watch, and prints their names as JSON.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m tests.memcheck triton mhc_post large_tables
"""

import json
import sys

import torch

import nnkit
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import run

# Tokens and sizes beyond the op's odd ones, for the kernels and the paths that those do not reach.
FURTHER = {
    "moe_experts": [(3, {}), (201, {}), (201, {"width": 264, "expert_size": 72})],
    "engram_conv": [(3, {"width": 4117})],
    "mhc_block": [(tokens, {"streams": 4, "width": 4608}) for tokens in (37, 1061)],
    "mhc_head": [(1061, {"streams": 4, "width": 4608})],
    "mhc_stack": [(37, {"streams": 4, "width": 1536, "single_pass": False})],
    "rotate": [(37, {"eps": 1e-6})],
    "engram_gate": [(3, {"width": 8213})],
    "orthogonalize": [(2, {"width": 421, "height": 277}), (2, {"width": 101, "height": 203})],
    "sparse_attention": [
        (37, {"heads": 67, "head_dim": 512, "value_dim": 512, "keys": 333, "max_range": reach}) for reach in (19, 301)
    ],
    "topk": [(3, {"length": 40001})],
    "sample": [(3, {"most": 5}), (3, {"vocabulary": 33008, "most": 5, "top_logprobs": 3}), (3, {"vocabulary": 4099})],
    "int4_gemm": [(131, {})],
    "int4_linear": [(3, {}), (131, {})],
}


def record_launches(backend):
    launched = set()
    if backend == "triton":
        import triton

        launch = triton.JITFunction.run
        triton.JITFunction.run = lambda self, *args, **kwargs: (
            launched.add(self.__name__) or launch(self, *args, **kwargs)
        )
    else:
        from nnkit.kernels.tilelang import launch

        compiled = launch._compiled
        launch._compiled = lambda variant, device: launched.add(variant.body.name) or compiled(variant, device)
    return launched


def large_tables(device):
    """What no case reaches: FP8 and host tables, and a sparse step with rows that coast."""
    for settings in ({"fp8": True, "row_width": 96}, {"sparse": True}, {"sparse": True, "storage": "host"}):
        table = nnkit.Engram(8, 997, **{"row_width": 37} | settings, device=device).embed
        optimizer = None if table.fp8 else nnkit.SinkhornOptimizer(table.parameters(), 0.1, weight_decay=0.1)
        for _ in range(2):
            rows = table(torch.randint(997, (37, 3), device=device))
            if optimizer:
                rows.square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()


def main(backend, *names, device="cuda"):
    launched = record_launches(backend)
    nnkit.set_backend(backend)
    for name in names:
        if name == "large_tables":
            large_tables(device)
            continue
        case = CASES[name]
        for tokens, sizes in [(37, {}), *FURTHER.get(name, ())]:
            run(case, case.op, case.inputs(Maker((tokens,), torch.bfloat16, device), **case.odd | sizes))
    torch.get_device_module(device).synchronize()
    print("launched:", json.dumps(sorted(launched)))


if __name__ == "__main__":
    main(*sys.argv[1:])
