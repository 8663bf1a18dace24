"""Fused, trainable PyTorch layers of DeepSeek-V4-class models."""

from nnkit import functional, ops
from nnkit.backend import get_backend, set_backend, use_backend
from nnkit.modules.engram_gate import EngramGate
from nnkit.modules.mhc import MHCBlock, MHCExpand, MHCHead

__all__ = [
    "EngramGate",
    "MHCBlock",
    "MHCExpand",
    "MHCHead",
    "functional",
    "get_backend",
    "ops",
    "set_backend",
    "use_backend",
]
