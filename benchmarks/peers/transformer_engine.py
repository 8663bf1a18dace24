"""TransformerEngine's Triton mHC block."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import TRAINING, Step, Workload


def runs(workload: Workload) -> bool:
    # It tunes anew for every token count, and it is a training library.
    return workload.name == "mhc_block" and workload.sizes["streams"] == 4 and not workload.decoding


def step(workload: Workload, arguments: dict[str, Any]) -> Step:
    from transformer_engine.pytorch.triton.mhc import mhc_fused_expand_combine, mhc_generate_mix_and_aggregate

    # Streams are its last axis: x is [sequence, batch, width, streams].
    tokens, streams, width = arguments["x"].shape
    x = arguments["x"].mT.contiguous().view(tokens, 1, width, streams)
    phi = arguments["fn"].unflatten(1, (streams, width)).mT.flatten(1).contiguous()
    alpha, beta = arguments["scale"], arguments["base"].unsqueeze(0)
    # Its fastest setting: a norm weight selects the fused weight gradient, and no buffer accumulates x's gradient.
    ones = torch.ones_like(phi[0])

    def block() -> Tensor:
        mixed, post, comb = mhc_generate_mix_and_aggregate(x, phi, alpha, beta, norm_weight=ones, use_split_k=True)
        return mhc_fused_expand_combine(mixed, None, post, x, comb, streams)

    return Step(block, [x, phi, alpha, beta] if workload.mode == TRAINING else ())
