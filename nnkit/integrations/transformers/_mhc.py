"""A decoder layer's two hyper-connections, on nnkit's mHC ops."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nnkit import ops
from nnkit.functional.mhc.block import run_sublayer
from nnkit.integrations.transformers._part import Part
from nnkit.modules._roles import HoldsMixing, ReturnsMixing
from nnkit.modules.mhc_stack import _is_plain

Sublayer = Callable[[Tensor], Any]


def norm_eps(norm: Any) -> float:
    # The first is its name in transformers 5.17.
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def _settings(connection: Any) -> tuple[int, float, float]:
    # transformers runs the first round even when asked for none.
    return max(connection.hc_sinkhorn_iters, 1), connection.hc_eps, norm_eps(connection.input_norm)


class DecoderLayer(Part, HoldsMixing):
    _sublayer_names = ("self_attn", "mlp")


class HyperConnection(Part, ReturnsMixing):
    """Runs only where `run_blocks` cannot fuse it."""

    def forward(self: Any, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pre, post, comb = ops.mhc_coefficients(hidden_streams, self.fn, self.scale, self.base, *_settings(self))
        return post, comb, ops.mhc_pre_apply_mix(hidden_streams, pre)


def run_blocks(layer: Any, x: Tensor, attention: Sublayer, feed_forward: Sublayer) -> tuple[Tensor, tuple[Any, ...]]:
    """The streams after both blocks, and what `attention` returned besides its output."""
    first, second = layer.attn_hc, layer.ffn_hc
    # A hook may fetch or gather the parameters, so those of a hooked module cannot be read from here.
    if all(_is_plain(each, HyperConnection) for each in (first, second)) and _settings(first) == _settings(second):
        fns, scales, bases = [first.fn, second.fn], [first.scale, second.scale], [first.base, second.base]
        x, _, extras = ops.mhc_stack(x, fns, scales, bases, [attention, feed_forward], *_settings(first))
        return x, extras[0]
    x, extra = _run_unfused(first, x, attention)
    return _run_unfused(second, x, feed_forward)[0], extra


def _run_unfused(connection: Any, x: Tensor, sublayer: Sublayer) -> tuple[Tensor, tuple[Any, ...]]:
    post, comb, mixed = connection(x)
    y, extra = run_sublayer(sublayer, mixed)
    return ops.mhc_post(y, x, post, comb), extra or ()


def layer_defaults(layer_class: Any) -> dict[str, Any]:
    """The named arguments of a layer's forward after the streams, in order. They differ between versions."""
    parameters = list(inspect.signature(layer_class.forward).parameters.values())[2:]
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


def as_keywords(defaults: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to a layer whose forward has these `defaults`."""
    if len(args) > len(defaults):
        raise TypeError(f"forward: expected at most {len(defaults) + 1} positional arguments, got {len(args) + 1}")
    keywords = {**defaults, **dict(zip(defaults, args, strict=False), **kwargs)}
    if "cache" in defaults and "past_key_values" in keywords:
        # Its old name, which the layers that say `cache` still accept.
        old = keywords.pop("past_key_values")
        keywords["cache"] = old if keywords["cache"] is None else keywords["cache"]
    return keywords
