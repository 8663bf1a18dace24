"""Refuses the calls in which transformers' code would mix packed documents, or misread a cache."""

from typing import Any

import torch
import transformers
from torch import Tensor

from nnkit import _checks as check
from nnkit.integrations.transformers._documents import MARKERS, are_packed, number_tokens

# Whether transformers' own layers, but for V4's, keep to `cu_seq_lens_q` and `seq_idx`, or raise where they cannot.
READS_BOUNDS = hasattr(transformers.masking_utils, "create_compression_mask")

_PACKED = (
    "cache: expected one document in each row, got one that was filled from packed position_ids. "
    "Give each prompt its own row"
)


def refuse_packed(inputs: Tensor, call: dict[str, Any], reason: str) -> None:
    if inputs.shape[1] > 1 and any(call.get(name) is not None for name in MARKERS):
        message = f"position_ids: expected one document in each row where {reason}, got packed ones, which would mix"
        _refuse(are_packed(number_tokens(inputs, call)), f"{message}. Give each document its own row")


def note_packing(cache: Any, numbers: Tensor) -> None:
    """Decoding from packed rows is wrong. Training never decodes, and so does not wait to find out."""
    cache.nnkit_faults = {_PACKED: are_packed(numbers)}


def check_faults(cache: Any) -> None:
    if faults := getattr(cache, "nnkit_faults", None):
        # One that has been reset is as good as new.
        for message, fault in faults.items() if cache.get_seq_length() else ():
            _refuse(fault, message)
        cache.nnkit_faults = {}


def _refuse(fault: Tensor, message: str) -> None:
    """Waits for the device where it can, as an assertion there would end the CUDA context."""
    if torch.compiler.is_compiling():
        check.require(~fault, message)
    elif fault:
        raise ValueError(message)
