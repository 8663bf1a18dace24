"""Activations."""

# A stored model that holds one of these as its activation names it by this path.
from nnkit.ops.activation.gelu_fast import gelu_fast
from nnkit.ops.activation.silu_and_mul import scaled_silu_and_mul, silu_and_mul

__all__ = ["gelu_fast", "scaled_silu_and_mul", "silu_and_mul"]
