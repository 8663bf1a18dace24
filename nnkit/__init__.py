"""Fused, trainable PyTorch layers of DeepSeek-V4-class models."""

from nnkit import _pickled_paths, data, distributed, functional, integrations, ops
from nnkit.backend import backend_for, get_backend, set_backend, use_backend
from nnkit.functional.engram.hash import engram_offsets
from nnkit.graphs import Graphed, why_not_graphed
from nnkit.modules.activation import SwiGLU
from nnkit.modules.amax_gain import amax_gain
from nnkit.modules.attention import CompressedAttention
from nnkit.modules.attention_cache import AttentionCache
from nnkit.modules.balance import ExpertLoad, balance_experts
from nnkit.modules.engram import Engram
from nnkit.modules.engram_cache import EngramCache
from nnkit.modules.engram_gate import EngramGate
from nnkit.modules.engram_loader import load_engram
from nnkit.modules.int4_convert import convert_to_int4
from nnkit.modules.int4_linear import Int4Linear
from nnkit.modules.mhc import MHCBlock, MHCExpand, MHCHead
from nnkit.modules.mhc_stack import MHCStack
from nnkit.modules.moe import Experts, MoE
from nnkit.modules.ngram_hash import NgramHash
from nnkit.modules.norm import RMSNorm
from nnkit.modules.router import Router, Routing
from nnkit.modules.sampler import Draw, TopKSampler
from nnkit.modules.stack_cache import StackCache
from nnkit.modules.token_map import compressed_token_map
from nnkit.optim import HybridOptimizer, Muon, SinkhornOptimizer, clip_grad_norm_, split_parameters

_pickled_paths.register()

__all__ = [
    "AttentionCache",
    "CompressedAttention",
    "Draw",
    "Engram",
    "EngramCache",
    "EngramGate",
    "ExpertLoad",
    "Experts",
    "Graphed",
    "HybridOptimizer",
    "Int4Linear",
    "MHCBlock",
    "MHCExpand",
    "MHCHead",
    "MHCStack",
    "MoE",
    "Muon",
    "NgramHash",
    "RMSNorm",
    "Router",
    "Routing",
    "SinkhornOptimizer",
    "StackCache",
    "SwiGLU",
    "TopKSampler",
    "amax_gain",
    "backend_for",
    "balance_experts",
    "clip_grad_norm_",
    "compressed_token_map",
    "convert_to_int4",
    "data",
    "distributed",
    "engram_offsets",
    "functional",
    "get_backend",
    "integrations",
    "load_engram",
    "ops",
    "set_backend",
    "split_parameters",
    "use_backend",
    "why_not_graphed",
]
