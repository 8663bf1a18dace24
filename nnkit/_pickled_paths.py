"""A stored model may hold an op, as its activation for instance. Version 0.1.0 pickled ops by these paths."""

import sys

from nnkit import functional, ops

_IN_BOTH = {
    "activation": "gelu_fast scaled_silu_and_mul silu_and_mul",
    "quant": "dequantize quantize silu_and_mul_quant",
    "selection": "topk",
    "sinkhorn": "sinkhorn_finalize sinkhorn_momentum_update sinkhorn_step sinkhorn_update",
}
_IN_OPS = {"mhc.block": "mhc_stack", "mhc.coefficients": "mhc_head mhc_sinkhorn"}
_IN_FUNCTIONAL = {"mhc": " ".join(name for name in functional.__all__ if name.startswith("mhc_"))}
_GONE = ("experts", "gate", "hash", "int4", "routing")


def register() -> None:
    for layer, own, gone in ((functional, _IN_FUNCTIONAL, ["stack"]), (ops, _IN_OPS, ["mhc.mixing", "mhc.recompute"])):
        sys.modules.update({f"{layer.__name__}.{path}": layer for path in (*_GONE, *gone)})
        for path, names in (_IN_BOTH | own).items():
            vars(sys.modules[f"{layer.__name__}.{path}"]).update({name: vars(layer)[name] for name in names.split()})
