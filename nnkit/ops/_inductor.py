"""Keeps a deep model from hanging Inductor before torch 2.13."""

import functools
from typing import Any

import torch


@functools.cache
def shorten_operator_log() -> None:
    """On first meeting a custom op, Inductor words a log line, shown or not, that spells out each argument's history.

    Through a chain of fused kernels that text is exponential in the depth. Later versions word it only on demand.
    """
    if torch.__version__ >= "2.13":
        return
    from torch._inductor.exc import OperatorIssue

    def operator_str(target: Any, args: list[Any], kwargs: dict[str, Any]) -> str:
        return f"  target: {target}"

    OperatorIssue.operator_str = staticmethod(operator_str)  # type: ignore[method-assign]
